"""The counts and the modelled time of one compiled program."""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from more_itertools import map_reduce

from scripts.gpu import hlo, ptxas


@dataclass(frozen=True)
class Inspected:
    text: str
    steps: int
    temporary_bytes: int
    floor_bytes: float
    expert_share: float
    peak_bytes: int  # on each card

    @cached_property
    def launches(self) -> list[hlo.Launch]:
        def registers_of(op: hlo.HloOp) -> int | None:
            usage = ptxas.usage_of(op)
            return usage.registers if usage else None

        return hlo.launches(self.text, self.expert_share, registers_of)

    def kernels(self) -> list[dict[str, Any]]:
        """How each of our kernels fills the card, at each of its shapes, the costliest first."""
        ours = [launch for launch in self.launches if launch.kernel]
        rows = []
        for same in map_reduce(ours, lambda launch: launch.op.kernel_hash).values():
            first, usage = same[0], ptxas.usage_of(same[0].op)
            assert first.kernel
            occupancy = first.kernel._asdict()
            del occupancy["seconds"]
            row = {
                "name": first.op.kernel,
                "output": re.sub("{.*?}", "", first.op.shape),
                "launches": sum(launch.times for launch in same) / self.steps,
                **occupancy,
                "spilled_bytes": usage.spilled_bytes if usage else None,
                "modelled_us": round(1e6 * first.seconds, 1),
            }
            rows.append(row)
        return sorted(rows, key=lambda row: row["launches"] * row["modelled_us"], reverse=True)

    def costliest(self) -> list[tuple[float, float, str, str]]:
        """The modelled milliseconds and launches in a step, by what runs and what it makes."""
        totals: dict[tuple[str, str], Any] = defaultdict(lambda: np.zeros(2))
        for own in self.launches:
            key = own.op.kernel or own.op.name.partition(".")[0], re.sub("{.*?}", "", own.op.shape)
            totals[key] += np.array([1e3 * own.seconds, 1]) * own.times / self.steps
        rows = [(ms, count, name, shape[:60]) for (name, shape), (ms, count) in totals.items()]
        return sorted(rows, reverse=True)

    def figures(self) -> dict[str, Any]:
        """For one step."""
        launches = self.launches

        def total(figure: Any) -> float:
            return sum(own.times * figure(own) for own in launches) / self.steps

        return {
            "launches": total(lambda _: 1),
            "read_bytes": round(total(lambda own: own.read)),
            "written_bytes": round(total(lambda own: own.written)),
            "temporary_bytes": self.temporary_bytes,
            "modelled_ms": round(1e3 * total(lambda own: own.seconds), 3),
            "arithmetic_ms": round(1e3 * total(lambda own: own.arithmetic), 4),
            "floor_bytes": round(self.floor_bytes),
            "peak_bytes": self.peak_bytes,
            "collectives": total(lambda own: bool(own.op.collective)),
            "collectives_by_kind": {
                kind: {
                    "count": sum(own.times for own in group) / self.steps,
                    "largest_bytes": round(max(max(own.op.sizes) for own in group)),
                }
                for kind, group in map_reduce(launches, lambda own: own.op.collective).items()
                if kind
            },
            "expert_read_bytes": round(total(lambda own: own.read * (own.op.kernel == "experts"))),
            "kernels": self.kernels(),
        }


def inspected(compiled: Any, steps: int, floor: float, share: float) -> Inspected:
    memory = compiled.memory_analysis()
    kept = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    temporaries = memory.temp_size_in_bytes
    return Inspected(compiled.as_text(), steps, temporaries, floor, share, kept + temporaries)
