"""Reading one of our kernels out of a compiled program: its grid, and what a block does.

XLA keeps each kernel as an MLIR module, which has an operation for every load, shuffle and barrier
of a thread. Their instructions are counted, and the longest chain of delays among them is followed.
"""

import math
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, reduce
from typing import Any

import numpy as np

from modeling.ops.gpu import occupancy
from modeling.ops.gpu.occupancy import THREADS
from scripts.gpu.mlir import MlirOp, parse

# Delays in cycles, assumed from the latencies commonly measured on recent NVIDIA cards. A load
# from global memory takes about 260 from the L2 cache and about 800 from the memory, and a block
# reads both. A load in a pipeline is of scales, whose neighbours the last step brought to L1.
ARITHMETIC_CYCLES = 4
SHUFFLE_CYCLES = 25
SHARED_CYCLES = 30
BARRIER_CYCLES = 30
GLOBAL_CYCLES = 500
# The instructions that `ptxas` makes of an operation, for each value. These are fitted to the
# disassembled loops.
INSTRUCTIONS = {
    "arith.divf": 9, "math.exp": 8, "math.rsqrt": 4, "math.log": 20, "math.tanh": 15,
    "math.erf": 20, "math.sin": 25, "math.cos": 25, "arith.truncf": 0.5,
    "arith.constant": 0, "arith.bitcast": 0,
}  # fmt: skip
# The same for whole operations, with the arithmetic on their addresses.
SHARED_ACCESS_INSTRUCTIONS = 1.5
GLOBAL_ACCESS_INSTRUCTIONS = 3
PRODUCT_INSTRUCTIONS = 6
FETCH_INSTRUCTIONS = 30
WAIT_INSTRUCTIONS = 20
# The turns of a loop whose count is data. A block of experts writes one or two strips in a decode
# step, and the six searches of a draw take 12 or 13 rounds between them on normally distributed
# logits.
UNKNOWN_TURNS = {"scf.for": 2, "scf.while": 2.5}
ADDRESS_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "arith.addi": operator.add, "arith.muli": operator.mul, "arith.subi": operator.sub,
    "arith.divui": operator.floordiv, "arith.remui": operator.mod, "arith.xori": operator.xor,
    "arith.andi": operator.and_, "arith.shrui": operator.rshift, "arith.minsi": np.minimum,
}  # fmt: skip
BRANCHES = ("scf.if", "scf.index_switch")
CASTS = ("arith.index_cast", "arith.index_castui", "arith.extui", "arith.trunci")


@dataclass
class Work:
    """What a stretch of a kernel takes of one block."""

    instructions: float = 0  # of each warp
    cycles: float = 0  # if the block were alone, and its tiles had always landed
    tensor_cycles: float = 0
    moved_bytes: float = 0

    def add(self, other: "Work", times: float = 1) -> None:
        """Add all of `other` but its cycles, which depend on what overlaps."""
        self.instructions += times * other.instructions
        self.tensor_cycles += times * other.tensor_cycles
        self.moved_bytes += times * other.moved_bytes


@dataclass
class KernelCode:
    """A kernel's grid, and the work of one block in a step of its pipeline and outside it."""

    grid: tuple[int, ...] = ()  # the fastest axis first
    shared_bytes: int = 0
    stages: int = 0  # of its pipeline, if it has one
    steps: int | None = 0  # None if their count is data, and 0 if there is no loop of them
    step: Work = field(default_factory=Work)
    rest: Work = field(default_factory=Work)  # all that is outside the pipeline


@cache
def read_kernel(quoted_bytecode: str) -> KernelCode:
    """Count a kernel's work, from its bytecode as the text of a program quotes it."""
    return _KernelReader().read(parse(quoted_bytecode))


def _values_and_bits(mlir_type: str) -> tuple[int, int]:
    """How many values a type has, and how wide each is."""
    found = re.fullmatch(r"(?:vector<(\d+)x)?[a-z]+(\d+).*", mlir_type)
    if not found:
        return 1, 32
    return int(found[1] or 1), int(found[2])


@dataclass
class _Timeline:
    """When a stretch's values are ready, if each waited only for its operands and for barriers."""

    ready: dict[str, float] = field(default_factory=dict)
    last_barrier: float = 0  # when it was passed
    last_access: float = 0  # when it was issued to memory
    end: float = 0

    def place(self, op: MlirOp, delay: float, is_access: bool = False) -> None:
        """Start `op` as early as it can, and have its result ready after `delay`."""
        start = max((self.ready.get(value, 0) for value in op.operands), default=0)
        if is_access:
            start = max(start, self.last_barrier)
            self.last_access = max(self.last_access, start)
        if op.result:
            self.ready[op.result] = start + delay
        self.end = max(self.end, start + delay)

    def wait(self, op: MlirOp, delay: float) -> None:
        """Place `op` as a barrier.

        Nothing after it touches memory until what came before has, and `delay` has passed.
        """
        self.place(op, 0, is_access=True)
        self.last_barrier = self.last_access + delay
        self.place(op, 0, is_access=True)


class _KernelReader:
    """Walks one kernel's operations, and counts their work into `code`."""

    def __init__(self) -> None:
        self.code = KernelCode()
        self._constants: dict[str, int] = {}
        self._by_thread: dict[str, Any] = {}  # the part of an address that the thread decides
        self._is_in_step = False  # of the pipeline
        self._has_waited = False  # for a tile to land

    def read(self, module: MlirOp) -> KernelCode:
        for function in module.children:
            for op in function.children:
                self._evaluate(op)
                if op.name == "gpu.launch":
                    sizes = [self._constants[value] for value in op.operands[1:]]
                    self.code.grid = tuple(sizes[:3])
                    self.code.shared_bytes = sizes[-1]
                    self._count(op, self.code.rest)
        return self.code

    def _count(self, parent: MlirOp, work: Work) -> Work:
        """Add one pass through `parent`'s operations to `work`."""
        timeline = _Timeline()
        awaited_tensor_cycles = 0.0
        inner_instructions = 0.0
        for op in parent.children:
            self._evaluate(op)
            if op.children:
                inner, turns = self._count_nested(op)
                work.add(inner, turns)
                inner_instructions += turns * inner.instructions
                timeline.wait(op, turns * inner.cycles)
            elif "wgmma.wait_group.sync.aligned 0" in op.name:
                timeline.wait(op, work.tensor_cycles - awaited_tensor_cycles + BARRIER_CYCLES)
                awaited_tensor_cycles = work.tensor_cycles
            else:
                self._count_one(op, work, timeline)
        # The chain leaves out the issuing of all that is not on it, which takes a cycle each.
        chain = timeline.end + work.instructions - inner_instructions
        work.cycles += max(chain, occupancy.LONE_ISSUE_CYCLES * work.instructions)
        return work

    def _count_nested(self, op: MlirOp) -> tuple[Work, float]:
        """One pass through a loop or a branch, and how many passes to charge where it stands."""
        waits_for_tile = any("try_wait" in child.name for child in op.children)
        if op.name == "scf.for" and waits_for_tile:  # the pipeline, which is charged apart
            self.code.steps = self._turns(op)
            self._is_in_step = True
            self._count(op, self.code.step)
            self._is_in_step = False
            return Work(), 0
        if op.contains("try_wait"):
            # A block takes only one of the branches that hold a pipeline, and one tile of rows.
            if self._has_waited:
                return Work(), 0
            return self._count(op, Work()), 1
        inner = self._count(op, Work())
        fetches = op.contains("cp.async.bulk")
        if fetches and not self._is_in_step:
            inner.moved_bytes = 0  # every step is charged for one tile already
            return inner, self.code.stages  # this loop starts the first loads
        if op.name in BRANCHES and self._is_in_step and not fetches:  # only one step takes it
            self.code.rest.add(inner)
            self.code.rest.cycles += inner.cycles
            return Work(), 0
        turns = self._turns(op) if op.name == "scf.for" else None
        if turns is None:
            return inner, UNKNOWN_TURNS.get(op.name, 1)
        return inner, turns

    def _turns(self, loop: MlirOp) -> int | None:
        """A loop's count of turns, or None if that is data."""
        bounds = loop.operands[:3]
        if any(bound not in self._constants for bound in bounds):
            return None
        start, stop, step = (self._constants[bound] for bound in bounds)
        return len(range(start, stop, step))

    def _count_one(self, op: MlirOp, work: Work, timeline: _Timeline) -> None:
        """Add an operation that has none inside it."""
        is_phase = "memref<i32>" in op.details  # of the barriers, which stays in a register
        if op.name.endswith(("load", "store", "ldmatrix", "stmatrix")) and not is_phase:
            self._count_access(op, work, timeline)
        elif op.name.startswith("bar.sync") or op.name == "gpu.barrier":
            work.instructions += 1
            timeline.wait(op, BARRIER_CYCLES)
        elif "try_wait" in op.name:
            self._has_waited = True
            work.instructions += WAIT_INSTRUCTIONS
            timeline.wait(op, BARRIER_CYCLES)
        elif op.name == "nvvm.mbarrier.init":
            self.code.stages += 1
        elif "expect_tx" in op.name:  # each thread announces its share of a tile
            work.instructions += FETCH_INSTRUCTIONS
            work.moved_bytes += THREADS * self._constants[op.operands[1]]
        elif shape := re.search(r"wgmma\.mma_async.*?m64n(\d+)k16", op.name):
            work.instructions += PRODUCT_INSTRUCTIONS
            work.tensor_cycles += occupancy.product_cycles(int(shape[1]))
        elif op.name in ("nvvm.shfl.sync", "nvvm.redux.sync"):
            work.instructions += 1
            timeline.place(op, SHUFFLE_CYCLES)
        else:
            instructions, chained = _arithmetic_instructions(op)
            work.instructions += instructions
            timeline.place(op, ARITHMETIC_CYCLES * chained)

    def _count_access(self, op: MlirOp, work: Work, timeline: _Timeline) -> None:
        is_load = op.result is not None
        address = op.operands if is_load else op.operands[1:]  # a store's first is its value
        is_shared = re.search("ptr<3>|workgroup", op.operand_types) is not None
        values, bits = _values_and_bits(op.result_type if is_load else op.operand_types)
        size = values * bits / 8
        accesses = math.ceil(size / 16)
        if is_shared:
            work.instructions += accesses * SHARED_ACCESS_INSTRUCTIONS
        else:
            work.instructions += accesses * GLOBAL_ACCESS_INSTRUCTIONS
            offsets = sum(self._by_thread.get(value, 0) for value in address)
            work.moved_bytes += size * len(np.unique(offsets))
        delay = SHARED_CYCLES if is_shared or self._is_in_step else GLOBAL_CYCLES
        timeline.place(op, delay if is_load else 0, is_access=True)

    def _evaluate(self, op: MlirOp) -> None:
        """Follow whole numbers, for the bounds of loops and for which threads share an address."""
        if op.result is None:
            return
        self._by_thread.pop(op.result, None)  # neighbouring regions use the same names
        self._constants.pop(op.result, None)
        inputs = [self._by_thread.get(value, 0) for value in op.operands]
        is_constant = all(value in self._constants for value in op.operands)
        number: Any
        if op.name == "arith.constant":
            integer = re.search(r"= (-?\d+) : i", op.details)
            if not integer:
                return
            number = int(integer[1])
        elif op.name == "gpu.thread_id":  # a block's threads all lie along x
            number = np.arange(THREADS) if "<x>" in op.details else 0
            is_constant = False
        elif op.name == "gpu.block_dim":
            number = THREADS if "<x>" in op.details else 1
            is_constant = False
        elif op.name in ADDRESS_ARITHMETIC:
            with np.errstate(divide="ignore"):
                number = ADDRESS_ARITHMETIC[op.name](*(np.int64(value) for value in inputs))
        elif op.name in CASTS or op.name == "llvm.getelementptr":
            number = reduce(operator.add, inputs)
        elif op.name == "nvvm.shfl.sync":  # Mosaic passes a warp's number through one
            number = inputs[1]
            is_constant = False
        else:
            return
        self._by_thread[op.result] = number
        if is_constant:
            self._constants[op.result] = int(number)


def _arithmetic_instructions(op: MlirOp) -> tuple[float, float]:
    """An operation's instructions, and how many of them follow one another.

    Arithmetic on single whole numbers is on addresses, which is folded or charged with the access.
    """
    if ";" in op.name:  # inline assembly
        statements = re.findall(r"(?:^|[;{])\s*(?!mov)[a-z]", op.name)
        return len(statements), len(statements)
    if not op.name.startswith(("arith.", "math.")):
        return 0, 0
    if re.fullmatch(r"index|i\d+", op.result_type):
        return 0, 0
    values, bits = _values_and_bits(op.result_type)
    per_value = INSTRUCTIONS.get(op.name, 0.5 if bits == 16 else 1)  # 16-bit values go in pairs
    return values * per_value, per_value
