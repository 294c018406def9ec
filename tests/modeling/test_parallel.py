"""Layers on their own shards give the values and gradients of one device, for less work each."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import TEXT, flattened, relative_error
from jax.sharding import NamedSharding, PartitionSpec

import audex_jax
from audex_jax.backend.devices import make_mesh
from audex_jax.checkpoint.saving.adapters import apply_lora, new_lora
from audex_jax.common.caching import size_in_bytes
from audex_jax.training import trainable
from audex_jax.training.loop import Step, default_optimizer
from audex_jax.training.recipe import Recipe
from modeling.backbone import Layer
from modeling.config import (
    AttentionConfig,
    DeltaConfig,
    LayerConfig,
    MambaConfig,
    MLPConfig,
    MoEConfig,
)
from modeling.layers.moe import MoE
from modeling.ops import cpu, experts

pytestmark = pytest.mark.ci_only
MOE = MoEConfig(8, 2, MLPConfig(8), MLPConfig(8, bias=True), shared_gate=True)
LAYERS = {
    "gqa": LayerConfig(AttentionConfig(8, 2, 4, biased=("key", "out"), gated=True), MOE),
    "mamba": LayerConfig(MambaConfig(8, 2, 4, 4, bias=True), MLPConfig(16, bias=True)),
    "delta": LayerConfig(DeltaConfig(4, 2, 4, 4)),
}


def on_mesh(tree, sizes):
    return jax.device_put(tree, NamedSharding(make_mesh(sizes), PartitionSpec()))


def random_params(module, x):
    rng, shapes = np.random.default_rng(0), jax.eval_shape(module.init, jax.random.key(0), x)
    return jax.tree.map(
        lambda a: rng.standard_normal(a.shape, "f4") / 3, nn.unbox(shapes)["params"]
    )


@pytest.mark.parametrize("name", LAYERS)
def test_values_and_gradients(name):
    layer, x = Layer(LAYERS[name], 1e-5), np.random.default_rng(1).standard_normal((2, 9, 8), "f4")
    params = random_params(layer, x)
    lora = jax.tree.map(lambda leaf: leaf + 0.1, new_lora(params, 2, ["*"], 0))

    @jax.jit
    @jax.value_and_grad
    def loss(trees):
        y, state = layer.apply({"params": apply_lora(*trees)}, x)
        return jnp.sum(y**2) + sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(state))

    want = flattened(loss((params, lora)))
    for sizes in ({"model": 4}, {"data": 2, "model": 2}):
        sharded = on_mesh((params, lora), sizes)
        assert "manual_computation" in loss.lower(sharded).as_text()
        np.testing.assert_allclose(flattened(loss(sharded)), want, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("tokens", [2, 200])
def test_a_device_multiplies_for_its_own_tokens_and_drops_none(tokens, monkeypatch):
    rows, usual = [], experts._run_tiles

    def counted(stacks, config, tiles, ids):
        jax.debug.callback(lambda: rows.append(tiles.shape[0] * tiles.shape[1]))
        return usual(stacks, config, tiles, ids)

    def run(params):
        rows.clear()
        y = jax.block_until_ready(jax.jit(partial(moe.apply))({"params": params}, x))
        jax.effects_barrier()
        return y, sum(rows)

    monkeypatch.setattr(experts, "_run_tiles", counted)
    moe = MoE(MoEConfig(16, 4, MLPConfig(8)))
    x = np.random.default_rng(1).standard_normal((1, tokens, 8), "f4")
    params = random_params(moe, x) | {"router_bias": np.zeros(16, "f4")}
    skewed = params | {"router_bias": np.repeat(np.float32([9, 0, 0, 0]), 4)}  # all on one device
    for weights in (params, skewed):
        (want, alone), (got, in_all) = run(weights), run(on_mesh(weights, {"model": 4}))
        assert relative_error(got, want) < 1e-5
        assert in_all <= 2 * alone  # it would be 4 times if each ran every token


def test_the_cpus_kernel_stays_on(monkeypatch):
    shapes = set()
    tts = audex_jax.load(mesh={"model": 2})
    if not cpu.is_registered:
        pytest.skip("there is no compiler")
    monkeypatch.setattr(
        cpu, "suits", lambda rows, weight: cpu._can_take(rows, weight) and shapes.add(weight.shape)
    )
    tts.speak(TEXT, max_steps=2)
    layer = tts.params["lm"]["backbone"]["layer_1"]["moe"]
    for whole in (
        layer["up"]["weight"],
        layer["shared"]["up"]["weight"],
        tts.params["lm"]["head"]["weight"],
    ):
        assert whole.sharding.shard_shape(whole.shape) in shapes


@pytest.mark.parametrize("full", [False, True])
def test_training_divides_weights_and_adams_state_over_data(model, full):
    tts = model("audex/dense", mesh=make_mesh({"data": 2, "model": 2}))
    trained = trainable.init_params(tts, Recipe(full=full))
    state = Step(None, default_optimizer(1.0, 9, 0), trained).init(trained)
    for tree in (trained, state):
        shards = [leaf.addressable_shards[0].data for leaf in jax.tree.leaves(tree)]
        assert size_in_bytes(shards) <= (0.26 if full else 0.51) * size_in_bytes(tree)
