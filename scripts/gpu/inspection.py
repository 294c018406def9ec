"""The counts and the modelled time of one compiled program."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from more_itertools import map_reduce

from scripts.gpu import hlo, ptxas


class LaunchCost(NamedTuple):
    """What all launches of one thing, with one shape of output, cost in a step."""

    milliseconds: float
    launches: float
    name: str
    output: str


@dataclass(frozen=True)
class InspectedProgram:
    """A compiled program's HLO and memory, from which its launches are counted."""

    text: str
    steps: int  # that one call takes
    temporary_bytes: int
    floor_bytes: float  # that a step cannot avoid reading
    expert_share: float  # of a layer's experts, that a step reads
    peak_bytes: int  # on each card

    @cached_property
    def launches(self) -> list[hlo.Launch]:
        return hlo.launches(self.text, self.expert_share, _registers_of)

    def milliseconds_at(self, overflow_share: float) -> float:
        """A step's modelled time if so many pairs overflow their experts' first tiles."""
        launches = hlo.launches(
            self.text, self.expert_share, _registers_of, overflow_share=overflow_share
        )
        return 1e3 * sum(launch.times * launch.seconds for launch in launches) / self.steps

    def kernels(self) -> list[dict[str, Any]]:
        """How each of our kernels fills the card, at each of its shapes, the costliest first."""
        kernel_launches = [launch for launch in self.launches if launch.kernel]
        by_kernel = map_reduce(kernel_launches, lambda launch: launch.op.kernel_hash)
        rows = [self._describe_kernel(launches) for launches in by_kernel.values()]
        return sorted(rows, key=lambda row: row["launches"] * row["modelled_us"], reverse=True)

    def costliest(self) -> list[LaunchCost]:
        """A step's launches, grouped by what runs and what it makes, the costliest first."""

        def name_and_output(launch: hlo.Launch) -> tuple[str, str]:
            name = launch.op.kernel or launch.op.name.partition(".")[0]
            return name, launch.op.shape_without_layout

        costs = []
        for (name, output), launches in map_reduce(self.launches, name_and_output).items():
            seconds = sum(launch.times * launch.seconds for launch in launches) / self.steps
            costs.append(LaunchCost(1e3 * seconds, self._count(launches), name, output[:60]))
        return sorted(costs, reverse=True)

    def metrics(self) -> dict[str, Any]:
        """The counts and the modelled time of one step, as `summary.json` has them."""

        def per_step(quantity: Callable[[hlo.Launch], float]) -> float:
            return sum(launch.times * quantity(launch) for launch in self.launches) / self.steps

        def expert_bytes(launch: hlo.Launch) -> float:
            return launch.read if launch.op.kernel == "experts" else 0

        collectives = [launch for launch in self.launches if launch.op.collective]
        by_kind = map_reduce(collectives, lambda launch: launch.op.collective)
        return {
            "launches": self._count(self.launches),
            "read_bytes": round(per_step(lambda launch: launch.read)),
            "written_bytes": round(per_step(lambda launch: launch.written)),
            "temporary_bytes": self.temporary_bytes,
            "modelled_ms": round(1e3 * per_step(lambda launch: launch.seconds), 3),
            "arithmetic_ms": round(1e3 * per_step(lambda launch: launch.arithmetic_seconds), 4),
            "floor_bytes": round(self.floor_bytes),
            "peak_bytes": self.peak_bytes,
            "collectives": self._count(collectives),
            "collectives_by_kind": {
                kind: self._describe_collective(launches) for kind, launches in by_kind.items()
            },
            "expert_read_bytes": round(per_step(expert_bytes)),
            "kernels": self.kernels(),
        }

    def _count(self, launches: list[hlo.Launch]) -> float:
        """How many launches these come to in a step."""
        return sum(launch.times for launch in launches) / self.steps

    def _describe_collective(self, launches: list[hlo.Launch]) -> dict[str, float]:
        largest_bytes = max(max(launch.op.sizes) for launch in launches)
        return {"count": self._count(launches), "largest_bytes": round(largest_bytes)}

    def _describe_kernel(self, launches: list[hlo.Launch]) -> dict[str, Any]:
        """The row for all the launches of one kernel at one shape."""
        first = launches[0]
        assert first.kernel
        occupancy = first.kernel._asdict()
        del occupancy["seconds"]
        usage = ptxas.usage_of(first.op)
        return {
            "name": first.op.kernel,
            "output": first.op.shape_without_layout,
            "launches": self._count(launches),
            **occupancy,
            "spilled_bytes": usage.spilled_bytes if usage else None,
            "modelled_us": round(1e6 * first.seconds, 1),
        }


def _registers_of(op: hlo.HloOp) -> int | None:
    usage = ptxas.usage_of(op)
    return usage.registers if usage else None


def inspect_program(
    compiled: Any, *, steps: int = 1, floor_bytes: float = 0, expert_share: float = 1.0
) -> InspectedProgram:
    """Read the HLO and the memory of what `h100.compiled` returned."""
    memory = compiled.memory_analysis()
    argument_and_output_bytes = (
        memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    )
    return InspectedProgram(
        text=compiled.as_text(),
        steps=steps,
        temporary_bytes=memory.temp_size_in_bytes,
        floor_bytes=floor_bytes,
        expert_share=expert_share,
        peak_bytes=argument_and_output_bytes + memory.temp_size_in_bytes,
    )
