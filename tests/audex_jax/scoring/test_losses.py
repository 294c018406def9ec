"""Scoring and training as a GPU does them: in mixed precision, with fused attention."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import TEXT, as_on_a_gpu, flattened, relative_error

import audex_jax
from audex_jax.backend import attention
from audex_jax.backend.devices import make_mesh
from audex_jax.backend.selection import choose_backend
from audex_jax.training.trainable import merge_params
from modeling.backbone import Layer
from modeling.config import AttentionConfig, LayerConfig
from modeling.layers import moe
from modeling.ops.dispatch import Backend, using

slow = pytest.mark.slow
FRAMES = np.random.default_rng(0).integers(0, 64, (100, 1))


@pytest.fixture(scope="module")
def mixed():
    return as_on_a_gpu(audex_jax.load(dtype="bfloat16"), cacheless_attention="xla")


@pytest.fixture
def fused_calls(monkeypatch):
    """The shape of the queries and the options of each call of fused attention."""
    calls, usual = [], jax.nn.dot_product_attention

    def noting(queries, *others, **options):
        calls.append((queries.shape, options))
        return usual(queries, *others, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", noting)
    return calls


@pytest.mark.ci_only
def test_mixed_precision_gives_float32s_gradient(nano, mixed):
    batch = nano.batch([TEXT, "Hello there."], [FRAMES, FRAMES[:70]])

    def gradient(tts, dtype, remat):
        def loss(trained):
            return tts.loss(merge_params(None, trained, dtype), batch, remat=remat)

        return flattened(jax.jit(jax.grad(loss))(nano.params["lm"]))

    got, want = gradient(mixed, "bfloat16", True), gradient(nano, "float32", False)
    assert 0 < np.linalg.norm(got - want) < 0.03 * np.linalg.norm(want)


@slow
def test_loss_logprobs_and_score_take_fused_attention_unless_in_float32(nano, mixed, fused_calls):
    batch = mixed.batch(TEXT, FRAMES)
    jax.eval_shape(mixed.loss, nano.params, batch)
    assert not fused_calls
    for run in (
        partial(jax.eval_shape, mixed.loss, mixed.params, batch),
        partial(jax.eval_shape, mixed.logprobs, mixed.params, batch),
        partial(mixed.score, TEXT, FRAMES),
    ):
        fused_calls.clear()
        run()
        assert fused_calls
        for shape, options in fused_calls:
            assert shape[1] % 64 == 0 and options["is_causal"] and "mask" not in options


@slow
@pytest.mark.parametrize("window", [None, 9, 4096])
def test_fused_attention_and_its_gradients_equal_the_plain_ones(window):
    gap = attention.cacheless_disagreement(AttentionConfig(4, 2, 16, window=window), "xla")
    assert gap < attention.TOLERANCE / 4


@slow
def test_the_trial_catches_a_right_result_with_a_wrong_gradient(monkeypatch):
    usual = jax.nn.dot_product_attention

    def ignoring_the_keys_gradient(queries, keys, values, **options):
        return usual(queries, jax.lax.stop_gradient(keys), values, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", ignoring_the_keys_gradient)
    assert attention.cacheless_disagreement(AttentionConfig(4, 2, 16), "xla") > attention.TOLERANCE


def test_a_wrong_gradient_costs_only_training_its_fused_attention(mixed, monkeypatch):
    monkeypatch.setattr(attention, "_setup_obstacle", lambda dtype, mesh: None)
    monkeypatch.setattr(attention, "disagreement", lambda *_: 0.0)

    def libraries(choice, gap):
        monkeypatch.setattr(attention, "cacheless_disagreement", lambda *_: gap)
        backend = choose_backend("off", choice, mixed.params["lm"], mixed._family.head, None)
        return backend.fused_attention, backend.cacheless_attention

    assert libraries("auto", 0.0) == ("cudnn", "cudnn")
    assert libraries("auto", 1.0) == libraries("auto", np.nan) == ("cudnn", None)
    assert libraries("xla", 0.0) == (None, None)


@slow
@pytest.mark.parametrize(("heads", "local_heads"), [(4, 2), (3, 3)])
def test_on_a_mesh_each_device_attends_with_the_heads_that_it_holds(
    heads, local_heads, fused_calls
):
    layer = Layer(LayerConfig(AttentionConfig(heads, heads, 8)), 1e-5)
    x = np.random.default_rng(0).standard_normal((2, 9, 8), "f4")
    variables = jax.jit(layer.init)(jax.random.key(0), x)
    want, _ = layer.apply(variables, x)
    mesh = make_mesh({"data": 2, "model": 2})
    with using(Backend("gpu", cacheless_attention="xla")):
        got, _ = jax.jit(layer.apply)(
            jax.device_put(variables, jax.NamedSharding(mesh, jax.P())), x
        )
    assert [shape for shape, _ in fused_calls] == [(1, 64, local_heads, 8)]
    assert relative_error(got, want) < 0.01


@slow
def test_padding_reads_no_expert(nano, monkeypatch):
    routed, usual = [], moe.run_sharded_experts

    def noting(config, experts, x, ids, weights):
        jax.debug.callback(routed.append, jnp.sum(ids[:, 0] != moe.NO_EXPERT))
        return usual(config, experts, x, ids, weights)

    monkeypatch.setattr(moe, "run_sharded_experts", noting)
    batch = nano.batch(TEXT, FRAMES)
    jax.block_until_ready(jax.jit(nano.loss)(nano.params, batch))
    jax.effects_barrier()
    last_speech = np.flatnonzero(batch.loss_mask[0])[-1]
    assert last_speech < batch.loss_mask.shape[1] - 1
    assert routed and all(count == last_speech for count in routed)
