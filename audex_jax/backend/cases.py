"""One call of an operation, in shapes alone, at which its kernel is checked."""

import hashlib
import inspect
from dataclasses import astuple, dataclass, is_dataclass, replace
from functools import cached_property, partial
from typing import Any

import jax

from modeling.ops.attention import causal_attention
from modeling.ops.delta import gated_delta
from modeling.ops.dispatch import Backend, KernelCall, using
from modeling.ops.mamba import mamba

Operands = dict[str, Any]  # trees of arrays, by the operation's names for them

# The operand whose place an operation's second result takes in the next step.
STATE_OPERANDS: dict[Any, str] = {causal_attention: "cache", mamba: "state", gated_delta: "state"}


@dataclass(frozen=True, eq=False)
class Case:
    """A call at which a kernel is compared with its plain definition, and timed."""

    call: KernelCall
    workloads: tuple[str, ...]  # the programs that make this call, as a verdict names them
    lanes: int | None = None  # how many calls `vmap` makes at once
    library: str | None = None  # the fused attention that runs if the kernel does not

    @cached_property
    def key(self) -> str:
        """A digest of all that a measurement depends on."""
        static = {
            name: astuple(value) if is_dataclass(value) else value  # type: ignore[arg-type]
            for name, value in self.call.static.items()
        }
        description = repr((self.call.operation.__name__, self.shapes, static, self.library))
        return hashlib.sha256(description.encode()).hexdigest()[:16]

    @cached_property
    def shapes(self) -> Operands:
        """The operands, with a leading axis if there are lanes."""
        lane_axis = (self.lanes,) if self.lanes else ()
        signature = inspect.signature(self.call.operation)
        operands = dict(signature.bind_partial(*self.call.operands).arguments)
        return jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(lane_axis + leaf.shape, leaf.dtype), operands
        )

    @property
    def state_name(self) -> str | None:
        """The name of the operand that is the operation's state, if it has one."""
        return STATE_OPERANDS.get(self.call.operation)

    @property
    def can_be_fused(self) -> bool:
        """Whether cuDNN takes such a call."""
        is_attention = self.call.operation is causal_attention
        return is_attention and self.shapes["cache"].keys.dtype == "bfloat16"

    def with_library(self, library: str | None) -> "Case":
        """This case for a model whose attention falls back to `library`."""
        return replace(self, library=library) if self.can_be_fused else self

    def split(self, operands: Operands) -> tuple[Any, Operands]:
        """The state, or None, and the other operands."""
        others = {name: value for name, value in operands.items() if name != self.state_name}
        state = operands[self.state_name] if self.state_name else None
        return state, others

    def run(self, backend: Backend, state: Any, others: Operands) -> tuple[Any, Any]:
        """The call's output, and the state after it."""
        operands = dict(others)
        if self.state_name:
            operands[self.state_name] = state
        parameters = inspect.signature(self.call.operation).parameters
        arguments = [operands[name] for name in parameters if name in operands]
        function = partial(self.call.operation, **self.call.static)
        if self.lanes:
            function = jax.vmap(function)
        with using(backend):
            result = function(*arguments)
        return result if self.state_name else (result, None)
