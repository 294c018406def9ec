"""The counts and the modelled time of one compiled program."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
from more_itertools import map_reduce

from scripts.gpu import hlo


@dataclass(frozen=True)
class Inspected:
    text: str
    steps: int
    temporary_bytes: int
    floor_bytes: float
    expert_share: float
    peak_bytes: int  # on each card

    @property
    def launches(self) -> list[hlo.Launch]:
        return hlo.launches(self.text, self.expert_share)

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
        }


def inspected(compiled: Any, steps: int, floor: float, share: float) -> Inspected:
    memory = compiled.memory_analysis()
    kept = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    temporaries = memory.temp_size_in_bytes
    return Inspected(compiled.as_text(), steps, temporaries, floor, share, kept + temporaries)
