"""The model of our kernels' time, and the tuning that it guides."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
import trials
from helpers import needs_new_jax

from audex_jax.backend.catalogue import KERNELS
from audex_jax.backend.hardware import PLUGINS
from audex_jax.common.provenance import installed
from modeling.config import AttentionConfig, MLPConfig, MoEConfig
from modeling.ops.dispatch import Backend, using
from modeling.ops.gpu import occupancy
from modeling.ops.gpu.occupancy import BlockCost, blocks_on_an_sm, grid_seconds
from scripts.gpu import h100
from scripts.gpu.inspection import inspect_program

AUDEX_EXPERTS = MoEConfig(128, 6, MLPConfig(1856, "relu2", gated=False))
STREAMING = BlockCost(1e6, 1e6, busy_cycles=0, stream_seconds=0, serial_seconds=0)


def compiles(test):
    """Mark a test that compiles for an H100."""
    needs_cuda = pytest.mark.skipif(not installed(PLUGINS), reason="needs the extra `cuda`")
    return pytest.mark.ci_only(needs_new_jax(needs_cuda(test)))


def inspect(call, shapes):
    with using(Backend("gpu", frozenset(KERNELS))):
        return inspect_program(h100.compiled(jax.jit(call), arguments=shapes))


@pytest.fixture
def inspect_trial(monkeypatch):
    """Compiles a trial from its shapes, since the released sizes would take gigabytes."""

    def zeros(_, *shape, scale=1.0, dtype=jnp.float32):
        return jnp.zeros(shape, dtype)

    def run(build_trial):
        call = None

        def build_operands():
            nonlocal call
            trial = build_trial()
            call = trial.call
            return trial.operands

        shapes = jax.eval_shape(build_operands)
        return inspect(call, shapes)

    monkeypatch.setattr(trials.Operands, "normal", zeros)
    return run


def test_shared_memory_and_registers_limit_the_blocks_on_an_sm():
    assert [blocks_on_an_sm(size) for size in (115_712, 115_713, 0)] == [2, 1, 16]
    assert [blocks_on_an_sm(0, registers) for registers in (128, 129, 255)] == [4, 3, 2]


def test_a_last_wave_of_few_blocks_cannot_use_the_memorys_rate():
    floor = 133 * STREAMING.memory_bytes / occupancy.BYTES_A_SECOND
    assert grid_seconds(133, 2, STREAMING) == pytest.approx(floor)
    assert grid_seconds(133, 1, STREAMING) > 1.25 * floor


def test_a_second_block_hides_the_start_of_the_first():
    starting = STREAMING._replace(serial_seconds=5e-6)

    def seconds_lost_to_starts(resident):
        return grid_seconds(1320, resident, starting) - grid_seconds(1320, resident, STREAMING)

    assert seconds_lost_to_starts(resident=1) == pytest.approx(10 * 5e-6)
    assert seconds_lost_to_starts(resident=2) == pytest.approx(5e-6)


@compiles
def test_a_kernel_is_read_from_its_program_and_charged_for_few_bytes_in_flight():
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from modeling.ops.gpu.launching import array_of, launch, pipelined, prefetch
    from modeling.ops.gpu.registers import load, store

    def body(x, out, tiles, barriers):
        block = jax.lax.axis_index("block")

        def fetch(step, slot):
            source = x.at[block, pl.ds(8 * step, 8)]
            plgpu.copy_gmem_to_smem(source, tiles.at[slot], barriers.at[slot])

        def consume(_, slot, total):
            return total + load(tiles.at[slot])

        prefetch(100, barriers, fetch)
        store(out.at[block], pipelined(100, barriers, fetch, consume, load(x.at[block, :8])))

    def kernel_with(stages):
        scratch = {
            "tiles": plgpu.SMEM((stages, 8, 128), jnp.float32),
            "barriers": plgpu.Barrier(num_barriers=stages),
        }
        run = launch(body, "summing", {"block": 132}, array_of(132, 8, 128), scratch)
        (kernel,) = inspect(run, (array_of(132, 800, 128),)).kernels()
        return kernel

    shallow = kernel_with(stages=2)
    deep = kernel_with(stages=12)
    assert (deep["name"], deep["blocks"], deep["step_bytes"]) == ("summing", 132, 4096)
    assert deep["shared_bytes"] - shallow["shared_bytes"] == pytest.approx(10 * 4096, abs=1024)
    assert (deep["blocks_on_an_sm"], deep["waves"]) == (4, 0.25)
    assert 16 <= deep["registers"] <= 64
    floor_us = 1e6 * 132 * 100 * 4096 / occupancy.BYTES_A_SECOND
    assert floor_us < deep["modelled_us"] < 1.3 * floor_us
    assert shallow["modelled_us"] > 4 * floor_us


@compiles
@pytest.mark.parametrize(
    ("build", "slack"),
    [
        (partial(trials.experts, "bfloat16", 192, 2688, AUDEX_EXPERTS), 1.05),
        (partial(trials.experts, "int8", 128, 2688, AUDEX_EXPERTS), 1.2),
        (partial(trials.experts, "fp8", 128, 2688, AUDEX_EXPERTS), 1.2),
        (partial(trials.projection, "bfloat16", 2, 2688, (4096, 256, 256)), 1.6),
        (partial(trials.feed_forward, "bfloat16", 1, 2560, MLPConfig(9728)), 1.2),
        (partial(trials.feed_forward, "bfloat16", 128, 2560, MLPConfig(9728)), 1.5),
        (
            partial(
                trials.decode_attention, "bfloat16", (9,) * 128, 512, AttentionConfig(32, 8, 128)
            ),
            1.1,
        ),
    ],
    ids=["experts", "int8", "fp8", "qkv", "a lone mlp", "a batch's mlp", "attention"],
)
def test_a_tuned_kernel_shares_its_sm_and_stays_near_the_memorys_rate(build, slack, inspect_trial):
    launches = inspect_trial(build).launches
    streaming = [launch for launch in launches if launch.kernel and launch.kernel.step_bytes]
    assert streaming and all(launch.kernel.blocks_on_an_sm >= 2 for launch in streaming)
    floor = sum(launch.read for launch in streaming) / occupancy.BYTES_A_SECOND
    assert floor < sum(launch.seconds for launch in streaming) < slack * floor


@compiles
def test_a_draw_is_charged_for_its_chain_of_reductions_which_is_short(inspect_trial):
    (kernel,) = inspect_trial(partial(trials.top_k, 8, 1026, 1026, True)).kernels()
    assert 6 < kernel["modelled_us"] < 20  # a launch alone is 2, and a search bit by bit 33
