"""How a metric's figures are written: as percentages, or to three significant digits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from audex_jax.common.errors import InputError
from eval.analysis.cells import Cell
from eval.analysis.statistics import Estimate
from eval.analysis.summary import PERCENTAGES, symbol_of


@dataclass(frozen=True)
class Scale:
    name: str
    factor: int
    decimals: int

    @classmethod
    def of(cls, name: str, cells: Sequence[Cell]) -> Self:
        if name in PERCENTAGES:
            return cls(name, 100, 2)
        sizes = (abs(cell.metrics[name].value) for cell in cells if name in cell.metrics)
        return cls(name, 1, min(max(2 - math.floor(math.log10(max(sizes, default=0) or 1)), 0), 12))

    @classmethod
    def measured(cls, name: str, cells: Sequence[Cell]) -> Self:
        if name not in (known := [own.name for own in scales_of(cells)]):
            raise InputError(f"these results have no {name}, only {', '.join(known)}; rescore them")
        return cls.of(name, cells)

    @property
    def symbol(self) -> str:
        return symbol_of(self.name)

    @property
    def title(self) -> str:
        return self.symbol + " %" * (self.factor == 100)

    def number(self, value: float | None, sign: str = "") -> str:
        return "n/a" if value is None else f"{self.factor * value:{sign}.{self.decimals}f}"

    def text(self, estimate: Estimate | None, sign: str = "") -> str:
        if estimate is None:
            return self.number(None)
        return "{} [{}, {}]".format(*(self.number(own, sign) for own in estimate))


def p_text(p_value: float | None) -> str:
    return "" if p_value is None else "<0.001" if p_value < 0.001 else f"{p_value:.3f}"


def scales_of(cells: Sequence[Cell]) -> list[Scale]:
    names = dict.fromkeys(name for cell in cells for name in cell.metrics)
    return [Scale.of(name, cells) for name in names]
