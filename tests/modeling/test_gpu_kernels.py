"""Each GPU kernel against its plain definition, in the interpreter and with race detection."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import trials
from helpers import needs_new_jax, relative_error
from jax.sharding import PartitionSpec

from audex_jax.backend.catalogue import KERNELS
from audex_jax.backend.devices import make_mesh
from modeling.config import (
    AttentionConfig,
    DeltaConfig,
    MambaConfig,
    MLPConfig,
    MoEConfig,
    RotaryConfig,
)
from modeling.layers.moe import run_sharded_experts
from modeling.ops.dispatch import Backend, using
from modeling.ops.linear import Linear, linear
from modeling.rotary import frequency_table, interleaved_rotary

pytestmark = [needs_new_jax, pytest.mark.ci_only]

INTERPRETED = Backend("cpu", frozenset(KERNELS), interpret=True)
MOE = MoEConfig(4, 2, MLPConfig(72))
HALF_ROTARY = RotaryConfig(frequency_table(1e4, 16))


@pytest.fixture(autouse=True)
def no_races(capsys):
    from jax.experimental.pallas import mosaic_gpu as plgpu

    with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)):
        yield
    jax.effects_barrier()
    assert "RACE DETECTED" not in capsys.readouterr().out


def traced(call, operands, backend):
    with using(backend):
        return jax.jit(lambda *arguments: call(*arguments)).trace(*operands)


def check(trial):
    kernel, plain = (traced(*trial[:2], backend) for backend in (INTERPRETED, Backend("gpu")))
    assert "mpmd_map" in str(kernel.jaxpr), "no kernel took the call"
    got, want = (program.lower().compile()(*trial.operands) for program in (kernel, plain))
    assert trial.error(got, want) <= trial.tolerance
    return got


def test_a_load_that_is_not_waited_for_is_detected(capsys):
    from jax._src.dispatch import runtime_tokens
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from modeling.ops.gpu.launching import array_of, launch

    def body(x, out, tile, barrier):
        plgpu.copy_gmem_to_smem(x, tile, barrier)
        out[...] = tile[...]
        plgpu.barrier_wait(barrier)

    scratch = {"tile": plgpu.SMEM((128,), jnp.float32), "barrier": plgpu.Barrier()}
    run = launch(body, "racy", {"block": 1}, array_of(128), scratch)
    try:
        run(jnp.ones(128)).block_until_ready()
        report = capsys.readouterr().out
    except jax.errors.JaxRuntimeError as error:  # as from JAX 0.12.2 on
        report = str(error)
        runtime_tokens.clear()  # or the next wait for effects raises it again
    assert "RACE DETECTED" in report


@pytest.mark.parametrize(
    ("form", "rows", "width"),
    [
        ("bfloat16", 1, 2304),  # more steps than the pipeline has stages
        ("float32", 3, 100),
        ("int8", 67, 200),
        ("int4", 2, 200),
        ("fp8", 9, 320),
        ("bfloat16", 37, 1300),
        ("int4", 520, 128),
        ("float32", 515, 64),
    ],
)
def test_projections_of_ragged_sizes(form, rows, width):
    check(trials.projection(form, rows, width, (20, 8)))


@pytest.mark.parametrize(
    ("form", "config"),
    [
        ("bfloat16", MLPConfig(72, "silu", bias=True)),
        ("float32", MLPConfig(40, "gelu", gated=False)),
        ("int8", MLPConfig(72, "relu2", gated=False)),
        ("int4", MLPConfig(96, "silu")),
    ],
)
def test_a_feed_forward_with_its_norm_and_residual(form, config):
    check(trials.feed_forward(form, 5, 56, config))


def force_tiling(monkeypatch, is_allowed):
    """Small products would never get the tilings that large ones do."""
    from modeling.ops.gpu import tiling

    fitting = tiling._fitting_tilings
    monkeypatch.setattr(tiling, "_fitting_tilings", lambda work: filter(is_allowed, fitting(work)))


@pytest.mark.parametrize(
    ("form", "rows", "height", "splits"),
    [("bfloat16", 136, 128, 2), ("int8", 3, 8, 3), ("bfloat16", 192, 192, 1)],
)
def test_tall_tiles_and_columns_divided_among_blocks(form, rows, height, splits, monkeypatch):
    force_tiling(monkeypatch, lambda tiling: (tiling.x.rows, tiling.splits) == (height, splits))
    new = trials.Operands()
    x, layer = new.normal(rows, 384, dtype=jnp.bfloat16), new.linear(form, 16, 384, has_bias=True)
    check(trials.Trial(linear, (x, layer, new.normal(rows, 16)), trials.tolerance_of(form)))


def test_int8_weights_are_expanded_to_the_last_bit():
    weight = trials.Operands().matrix("int8", 16, 64)
    expanded = check(trials.Trial(linear, (jnp.eye(64), Linear(weight))))
    assert np.array_equal(expanded.T, weight.expanded())


@pytest.mark.parametrize("form", ["bfloat16", "int8"])
def test_a_norm_that_is_divided_between_two_launches(form):
    check(trials.block_end(form, 520, 64, 64, "gelu_tanh"))


@pytest.mark.parametrize(
    ("form", "tokens"),
    [
        ("bfloat16", 1),
        ("int8", 2),
        ("int4", 5),
        ("fp8", 3),
        ("float32", 3),
        ("bfloat16", 70),
    ],
)
def test_experts_of_ragged_sizes(form, tokens):
    check(trials.experts(form, tokens, 56, MOE))


def test_an_expert_that_gets_every_token_and_ones_that_get_none():
    config = MoEConfig(8, 1, MLPConfig(64, "relu2", gated=False))
    trial = trials.experts("bfloat16", 35, 64, config)  # more rows than a tile has
    x, experts, ids, weights = trial.operands
    unread = jax.tree.map(lambda stack: stack.at[:5].set(np.nan).at[6:].set(np.nan), experts)
    check(trial._replace(operands=(x, unread, np.full_like(ids, 5), weights)))


def test_experts_that_another_device_holds_add_nothing():
    trial = trials.experts("bfloat16", 3, 64, MOE)
    ids = np.array([[-2, 3], [4, 7], [0, 5]], np.int32)
    got = check(trial._replace(operands=(*trial.operands[:2], ids, trial.operands[3])))
    assert got[0].any() and not got[1].any()


def test_experts_for_a_prompt_with_a_last_tile_past_the_matrix(monkeypatch):
    from modeling.ops.gpu import experts

    monkeypatch.setattr(experts, "MAX_SORTING_BLOCKS", 8)
    force_tiling(monkeypatch, lambda tiling: (tiling.x.rows, tiling.weight.rows) == (128, 128))
    check(trials.experts("bfloat16", 83, 192, MoEConfig(4, 2, MLPConfig(192, gated=False))))


@pytest.mark.parametrize(
    "ids",
    [[[3, 1]], [[3, 1], [1, 2]], [[3, 1], [1, 2], [0, 2]]],
    ids=["a lone token", "grouped by pair", "grouped by expert"],
)
def test_a_finished_slot_reads_no_expert(ids, monkeypatch):
    from modeling.ops.gpu import experts, matmul

    def counted(*arguments):
        jax.debug.callback(lambda: tiles.append(1))
        return matmul.multiply(*arguments)

    tiles, config = [], MoEConfig(4, 2, MLPConfig(24))
    monkeypatch.setattr(experts, "multiply", counted)
    force_tiling(monkeypatch, lambda tiling: tiling.weight.rows == 64)  # a tile for each product
    trial = trials.experts("bfloat16", len(ids), 64, config)
    x, stacks, _, weights = trial.operands
    kernel = traced(*trial[:2], INTERPRETED).lower().compile()
    for running in range(len(ids) + 1):
        routed = np.where(np.arange(len(ids))[:, None] < running, ids, -1).astype(np.int32)
        tiles.clear()
        got = np.asarray(kernel(x, stacks, routed, weights))
        jax.effects_barrier()
        assert len(tiles) == 2 * len(np.unique(routed[:running]))
        assert not got[running:].any()
        assert trial.error(got, trial.call(x, stacks, routed, weights)) <= trial.tolerance


def test_experts_inside_shard_map():
    trial, mesh = trials.experts("bfloat16", 3, 64, MOE), make_mesh({"model": 2})
    x, experts, *routing = trial.operands
    experts = jax.device_put(experts, jax.NamedSharding(mesh, PartitionSpec("model")))
    check(trial._replace(call=partial(run_sharded_experts, MOE), operands=(experts, x, *routing)))


@pytest.mark.parametrize(
    ("tokens", "config"),
    [
        (1, replace(MOE, experts=7, chosen=3, scale=2.5)),
        (5, replace(MOE, scoring="softmax", shared_gate=True, normalise=False)),
    ],
)
def test_the_router(tokens, config):
    check(trials.router(tokens, 56, config))


@pytest.mark.parametrize(
    ("dtype", "lengths", "config"),
    [
        # An empty cache, a tile's edge, and the last free place.
        ("bfloat16", (0, 64, 127), AttentionConfig(3, 1, 64, HALF_ROTARY, qk_norm=True)),
        # A full cache drops the write.
        ("float32", (63, 128), AttentionConfig(2, 1, 24, interleaved_rotary(1e4, 24), gated=True)),
        ("bfloat16", (100,), AttentionConfig(4, 2, 256, HALF_ROTARY, gated=True)),
    ],
)
def test_decode_attention(dtype, lengths, config):
    check(trials.decode_attention(dtype, lengths, 128, config))


def test_attention_reads_only_the_filled_tiles(monkeypatch):
    from modeling.ops.gpu import attention

    monkeypatch.setattr(attention, "MIN_BLOCKS", 1)  # so that one block's pipeline wraps around
    trial = trials.decode_attention("bfloat16", (300,), 512, AttentionConfig(2, 1, 64))
    x, cache, *rest = trial.operands
    want, _ = check(trial)
    spoilt = (x, jax.tree.map(lambda leaf: leaf.at[:, :, 320:].set(np.nan), cache), *rest)
    got, _ = traced(trial.call, spoilt, INTERPRETED).lower().compile()(*spoilt)
    assert np.array_equal(got, want)


@pytest.mark.parametrize("shape", [(1, 37, 2, 24), (2, 64, 1, 64)])
def test_bidirectional_attention(shape):
    check(trials.whole_attention(shape, interleaved_rotary(1e4, shape[-1])))


def test_a_mamba_step_with_an_idle_row():
    trial = trials.mamba_step(2, MambaConfig(4, 6, 2, 12, step_limits=(0.1, 1.0)))
    _, after = check(trial)
    assert np.array_equal(after.ssm[1], trial.operands[1].ssm[1])


def test_a_gated_delta_step_with_an_idle_row():
    trial = trials.delta_step(2, DeltaConfig(4, 12, 2, 8))
    _, after = check(trial)
    assert np.array_equal(after.conv[1], trial.operands[1].conv[1])


@pytest.mark.parametrize(("size", "count", "keeps_crossing"), [(100, 100, False), (5001, 32, True)])
def test_top_k_draws_the_same_tokens(size, count, keeps_crossing):
    assert len(set(check(trials.top_k(24, size, count, keeps_crossing)).tolist())) > 12


@pytest.mark.parametrize("keeps_crossing", [False, True])
def test_top_k_on_rows_that_are_hard_to_search(keeps_crossing):
    trial = trials.top_k(12, 90, 32, keeps_crossing)
    logits, *rest = trial.operands
    rows = [
        np.zeros(90),
        np.where(np.arange(90) % 30 == 7, logits[0], -np.inf),
        np.where(np.arange(90) % 2, logits[1], -3e38),
        1 + np.spacing(np.float32(1)) * np.arange(90),
        2.0 ** -np.arange(90),
        np.round(logits[2]) + 0.5,
    ]
    check(trial._replace(operands=(np.array(rows * 2, np.float32), *rest)))
    spoilt = (np.full((12, 90), np.nan, np.float32), *rest)
    tokens = traced(trial.call, spoilt, INTERPRETED).lower().compile()(*spoilt)
    assert ((tokens >= 0) & (tokens < 90)).all()


def test_a_call_that_needs_too_much_shared_memory_takes_the_plain_path(monkeypatch):
    from modeling.ops.gpu import linear, tiling

    monkeypatch.setattr(linear, "MAX_NORMED_VALUES", 40_960)  # so that a block holds the whole gain
    monkeypatch.setattr(tiling, "MAX_SHARED_BYTES", 128 * 1024)
    fitting, too_wide = (trials.projection("float32", 1, n, (8,)) for n in (2048, 40_960))
    assert "mpmd_map" in str(traced(*fitting[:2], INTERPRETED).jaxpr)
    assert "mpmd_map" not in str(traced(*too_wide[:2], INTERPRETED).jaxpr)


def test_a_kernel_has_the_plain_definitions_gradients():
    trial = trials.feed_forward("float32", 2, 16, MLPConfig(8))
    gradient = jax.grad(lambda *operands: jnp.sum(trial.call(*operands) ** 2), (0, 1, 2))
    by_x, *_ = check(trial._replace(call=gradient))
    nudged = [(trial.operands[0].at[1, 3].add(by), *trial.operands[1:]) for by in (1e-2, -1e-2)]
    up, down = (jnp.sum(trial.call(*operands[:4], trial.operands[4]) ** 2) for operands in nudged)
    assert relative_error(by_x[1, 3], (up - down) / 2e-2) < 1e-2
