"""Naming each cell after what sets it apart from the others."""

from collections.abc import Mapping, Sequence
from typing import Any

from more_itertools import map_reduce

from audex_jax.options.schema import Options


def varying(cells: Sequence[Mapping[str, Any]]) -> list[str]:
    """The options that differ between cells, guidance first."""
    names = dict.fromkeys(name for cell in cells for name in cell)
    differing = (name for name in names if len({cell.get(name) for cell in cells}) > 1)
    return sorted(differing, key=lambda name: name != "cfg_scale")


def coordinates_of(cells: Sequence[tuple[dict[str, str], Options]]) -> list[dict[str, Any]]:
    """From each cell's variants and settings to its value on each axis.

    The axes are the named ones, and the options that vary under one choice of those.
    """
    by_variants = map_reduce(cells, lambda cell: repr(cell[0]), lambda cell: cell[1])
    numeric_axes = [name for group in by_variants.values() for name in varying(group)]
    axes = dict.fromkeys([*cells[0][0], *numeric_axes])
    values = (settings | variants for variants, settings in cells)
    return [{axis: cell[axis] for axis in axes if axis in cell} for cell in values]


def label_of(coordinates: Mapping[str, Any]) -> str:
    return ", ".join(_in_words(axis, value) for axis, value in coordinates.items()) or "as given"


def _in_words(axis: str, value: Any) -> str:
    if not isinstance(value, str):
        return f"{'cfg' if axis == 'cfg_scale' else axis} {value!r}".removesuffix(".0")
    if axis in ("cell", "model") and not value.isdecimal():
        return value
    return f"{axis} {value}"
