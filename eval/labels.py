"""Naming each cell after what sets it apart from the others."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from audex_jax.options.schema import Options


def varying_options(cells: Sequence[Mapping[str, Any]]) -> list[str]:
    """The names of the options that differ between cells, guidance first."""
    names = dict.fromkeys(name for cell in cells for name in cell)
    differing = []
    for name in names:
        values = {cell.get(name) for cell in cells}
        if len(values) > 1:
            differing.append(name)
    return sorted(differing, key=lambda name: name != "cfg_scale")


def coordinates_of(cells: Sequence[tuple[dict[str, str], Options]]) -> list[dict[str, Any]]:
    """Each cell's value on each axis, given its variants and its settings.

    The axes are the named ones, and the options that vary under one choice of those.
    """
    settings_by_variants = defaultdict(list)
    for variants, settings in cells:
        settings_by_variants[repr(variants)].append(settings)

    first_variants, _ = cells[0]
    axes = list(first_variants)
    for group in settings_by_variants.values():
        axes += varying_options(group)

    coordinates = []
    for variants, settings in cells:
        values = settings | variants
        coordinates.append({axis: values[axis] for axis in axes if axis in values})
    return coordinates


def label_of(coordinates: Mapping[str, Any]) -> str:
    """A cell's label, such as `cfg 1.5, temperature 0.1`."""
    parts = [_format_coordinate(axis, value) for axis, value in coordinates.items()]
    return ", ".join(parts) or "as given"


def _format_coordinate(axis: str, value: Any) -> str:
    if not isinstance(value, str):
        name = "cfg" if axis == "cfg_scale" else axis
        return f"{name} {value!r}".removesuffix(".0")
    if axis in ("cell", "model") and not value.isdecimal():
        return value
    return f"{axis} {value}"
