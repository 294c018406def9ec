"""The modelled time of one launch of one of our kernels, from how its blocks fill an H100."""

import math
from typing import NamedTuple

from modeling.ops.gpu import occupancy
from modeling.ops.gpu.occupancy import CYCLE_SECONDS, LOAD_SECONDS, MULTIPROCESSORS
from scripts.gpu.mosaic import GLOBAL_CYCLES, KernelCode

START_SECONDS = 0.3e-6  # assumed, for a block to be placed and to fetch its arguments


class KernelTime(NamedTuple):
    """How one launch fills the card, and its time. The fields are keys of `summary.json`."""

    blocks: int
    working_blocks: int  # the others find that their expert has no token, and end
    shared_bytes: int
    registers: int | None  # of each thread
    blocks_on_an_sm: int
    waves: float  # of the working blocks
    step_bytes: int  # that one step of its pipeline loads, if it has one
    step_instructions: int
    seconds: float  # without the launch itself


def kernel_time(
    code: KernelCode, traffic_bytes: float, working_share: float, registers: int | None
) -> KernelTime:
    """Model one launch of a kernel.

    `traffic_bytes` is all that it exchanges with the card's memory, and `working_share` is the
    share of its blocks that have work to do.
    """
    blocks = math.prod(code.grid)
    working = max(round(blocks * working_share), 1)
    resident = occupancy.blocks_on_an_sm(code.shared_bytes, registers)
    step = code.step
    rest = code.rest
    memory_bytes = traffic_bytes / working
    # Attention takes as many steps as the cache has tiles, and the cache is counted as full.
    steps = max(memory_bytes / step.moved_bytes, 1) if code.steps is None else code.steps

    # One stage is in use, so a step waits for a load's delay divided among the other stages.
    load_wait_seconds = LOAD_SECONDS / max(code.stages - 1, 1)
    step_seconds = max(max(step.cycles, step.tensor_cycles) * CYCLE_SECONDS, load_wait_seconds)
    first_tile_seconds = LOAD_SECONDS if code.stages else 0
    instructions = rest.instructions + steps * step.instructions
    tensor_cycles = rest.tensor_cycles + steps * step.tensor_cycles
    cost = occupancy.BlockCost(
        memory_bytes=memory_bytes,
        moved_bytes=rest.moved_bytes + steps * step.moved_bytes,
        busy_cycles=max(instructions * occupancy.SHARED_ISSUE_CYCLES, tensor_cycles),
        stream_seconds=steps * step_seconds,
        serial_seconds=START_SECONDS + first_tile_seconds + rest.cycles * CYCLE_SECONDS,
    )
    concurrent_blocks = MULTIPROCESSORS * resident
    idle_waves = (blocks - working) / concurrent_blocks
    idle_seconds = idle_waves * (START_SECONDS + GLOBAL_CYCLES * CYCLE_SECONDS)
    return KernelTime(
        blocks=blocks,
        working_blocks=working,
        shared_bytes=code.shared_bytes,
        registers=registers,
        blocks_on_an_sm=resident,
        waves=round(working / concurrent_blocks, 2),
        step_bytes=round(step.moved_bytes),
        step_instructions=round(step.instructions),
        seconds=occupancy.grid_seconds(working, resident, cost) + idle_seconds,
    )
