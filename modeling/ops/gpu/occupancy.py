"""How an H100 shares itself among a kernel's blocks, and the time that this is modelled to take.

The kernels choose their tiles by it, and `scripts.compile_gpu` reports by it. The limits are the
card's own. The rates and delays are assumptions, none of them measured by us.
"""

import math
from typing import NamedTuple

THREADS = 128  # in each of our blocks
MULTIPROCESSORS = 132
SM_SHARED_BYTES = 228 * 1024
SM_REGISTERS = 65_536
SM_THREADS = 2048
RESERVED_SHARED_BYTES = 1024  # the driver takes so much for each block
REGISTER_STEP = 8  # a thread's registers are allotted in eights

CYCLE_SECONDS = 1 / 1.755e9  # the clock under load, below the boost clock of 1.98 GHz
LAUNCH_SECONDS = 2e-6  # a launch in a CUDA graph is said to take 1.3 µs, and the card then drains
BYTES_A_SECOND = 3.0e12  # of the memory, which is 90% of the data sheet's rate
L2_BYTES_A_SECOND = 5.5e12  # the L2 cache is taken to serve a little under twice the memory's rate
SM_BYTES_A_SECOND = 0.6 * 64 / CYCLE_SECONDS  # an SM is taken to fill 60% of its 64-byte port
LOAD_SECONDS = 0.85e-6  # while the memory is busy. Its full rate then needs 19 KB in flight an SM
# Integer and conversion units are half a warp wide, so their instructions take two cycles and
# float32's take one. A warp that is alone on its scheduler also waits for its own results.
SHARED_ISSUE_CYCLES = 1.5
LONE_ISSUE_CYCLES = 2.0


class BlockCost(NamedTuple):
    """What one block of a launch needs."""

    memory_bytes: float  # its share of the launch's traffic with the card's memory
    moved_bytes: float  # all that it loads and stores, though other blocks load the same
    busy_cycles: float  # for which it takes its SM's schedulers or tensor cores
    stream_seconds: float  # of its pipeline, if nothing else ran
    serial_seconds: float  # before and after its pipeline, with no tile in flight


def blocks_on_an_sm(shared_bytes: int, registers: int | None = None) -> int:
    """How many blocks fit a multiprocessor at once. `registers` are each thread's."""
    limits = [SM_THREADS // THREADS, SM_SHARED_BYTES // (shared_bytes + RESERVED_SHARED_BYTES)]
    if registers:
        allotted = REGISTER_STEP * math.ceil(registers / REGISTER_STEP)
        limits.append(SM_REGISTERS // (THREADS * allotted))
    return min(limits)


def product_cycles(outputs: int) -> float:
    """The time of one `wgmma` of 64 rows by 16 columns.

    An SM does 4,096 operations a cycle, but reads the operands at only 128 bytes a cycle.
    """
    return max(2 * 64 * 16 * outputs / 4096, 2 * 16 * (64 + outputs) / 128)


def grid_seconds(blocks: int, resident: int, cost: BlockCost) -> float:
    """The modelled time of `blocks` that run in waves, `resident` of them on each SM."""

    def wave_seconds(count: int, is_first: bool) -> float:
        blocks_per_sm = math.ceil(count / MULTIPROCESSORS)
        busy = max(
            count * cost.memory_bytes / BYTES_A_SECOND,
            count * cost.moved_bytes / L2_BYTES_A_SECOND,
            blocks_per_sm * cost.moved_bytes / SM_BYTES_A_SECOND,
            blocks_per_sm * cost.busy_cycles * CYCLE_SECONDS,
        )
        if is_first or resident == 1:  # no other block is streaming while these start
            return cost.serial_seconds + max(busy, cost.stream_seconds)
        return max(busy, cost.serial_seconds + cost.stream_seconds)

    wave_size = MULTIPROCESSORS * resident
    first_wave = min(blocks, wave_size)
    full_waves, last_wave = divmod(blocks - first_wave, wave_size)
    seconds = wave_seconds(first_wave, is_first=True)
    seconds += full_waves * wave_seconds(wave_size, is_first=False)
    if last_wave:
        seconds += wave_seconds(last_wave, is_first=False)
    return seconds
