"""Reading the argument `grid`: its axes, or its list of cells."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from audex_jax.audio.clips import SUFFIXES
from audex_jax.common.errors import InputError
from audex_jax.common.suggestions import suggestion
from audex_jax.options.schema import OPTIONS, SCALARS, Options

# The axes whose values are not numbers, and so have names.
NAMED_AXES = (
    "model",
    "adapter",
    "voice",
    *(name for name in OPTIONS if name not in SCALARS),
)
# On these axes a dict is one value of the option, rather than several options.
DICT_VALUED_AXES = ("instruction", "ref_audio", "select")


class VariantChoice(NamedTuple):
    """One value of each named axis, with the numbers to try under it."""

    variants: dict[str, str]  # from an axis to the name of its value
    options: Options  # those that are not numeric
    # The numeric options of each cell. None is unguided and guided, each with its defaults.
    numbers: list[Options] | None


def choices_from_axes(axes: Mapping[str, Any]) -> Iterator[VariantChoice]:
    """Yield each combination of the named axes, with every combination of the numeric ones."""
    named_axes = {}
    numeric_axes = {}
    for axis, values in axes.items():
        if axis in NAMED_AXES or isinstance(values, Mapping):
            named_axes[axis] = _read_named_axis(axis, values)
        else:
            numeric_axes[axis] = values_of(axis, values)

    numbers = list(_combinations(numeric_axes))
    for variants in _combinations(named_axes):
        options: Options = {}
        for axis, name in variants.items():
            for option, value in named_axes[axis][name].items():
                if option in options or option in numeric_axes:
                    raise InputError(f"{option} is set by {axis} and by another axis")
                options[option] = value
        yield _build_choice(variants, options, numbers)


def choices_from_cells(grid: Any) -> list[VariantChoice]:
    """Read a list of cells. They are named if any has a name or an option that is not numeric."""
    cells = list(grid) if isinstance(grid, Iterable) else []
    if not cells or not all(isinstance(cell, Mapping) for cell in cells):
        raise InputError("grid should be a dict from options to their values, or a list of dicts")
    keys = {key for cell in cells for key in cell}
    if keys.isdisjoint((*NAMED_AXES, "name")):
        return [VariantChoice(variants={}, options={}, numbers=[dict(cell) for cell in cells])]

    choices = {}
    for number, cell in enumerate(cells, 1):
        options = _resolve_voice(cell)
        name = str(options.pop("name", number))
        if name in choices:
            raise InputError("two cells have the same name")
        choices[name] = _build_choice({"cell": name}, options, numbers=[{}])
    return list(choices.values())


def values_of(axis: str, values: Any) -> list[Any]:
    """The values of an axis as a list, whether it was given one or several."""
    if isinstance(values, str) or not isinstance(values, Iterable):
        return [values]
    values = list(values)
    if not values:
        raise InputError(f"{axis} has no values")
    return values


def _combinations(axes: Mapping[str, Iterable[Any]]) -> Iterator[dict[str, Any]]:
    for values in itertools.product(*axes.values()):
        yield dict(zip(axes, values, strict=True))


def _build_choice(
    variants: dict[str, str], options: Options, numbers: list[Options]
) -> VariantChoice:
    # A number under a name counts as swept too, so that it moves no other option's default.
    named_numbers = {name: value for name, value in options.items() if name in SCALARS}
    others = {name: value for name, value in options.items() if name not in SCALARS}
    return VariantChoice(variants, others, [named_numbers | swept for swept in numbers])


def _read_named_axis(axis: str, values: Any) -> dict[str, Options]:
    """From each name on an axis to the options that it stands for."""
    if not isinstance(values, Mapping):
        values = _name_values(axis, values_of(axis, values))
    if not values:
        raise InputError(f"{axis} has no values")
    return {str(name): _options_for(axis, value) for name, value in values.items()}


def _name_values(axis: str, values: list[Any]) -> dict[str, Any]:
    """Name each value after itself, which suits only texts, paths and None."""
    named = {}
    for value in values:
        if not isinstance(value, str | os.PathLike | None):
            raise InputError(f"name each value of {axis}, as in {{'first': ..., 'second': ...}}")
        name = "none" if value is None else os.fspath(value)
        named[name] = value
    return named


def _options_for(axis: str, value: Any) -> Options:
    """The options that one value of a named axis stands for."""
    if isinstance(value, Mapping) and axis not in DICT_VALUED_AXES:
        return _resolve_voice(value)
    if axis in NAMED_AXES or axis in SCALARS:
        return _resolve_voice({axis: value})
    if value is None:
        return {}
    hint = suggestion(axis, NAMED_AXES) or ", so each value should be a dict of options"
    raise InputError(f"{axis} is not an option{hint}")


def _resolve_voice(options: Mapping[str, Any]) -> Options:
    """A copy of the options, in which `voice` has become `ref_audio` or `speaker`."""
    resolved = dict(options)
    if "voice" in resolved:
        voice = resolved.pop("voice")
        is_clip = isinstance(voice, tuple) or str(voice).lower().endswith(SUFFIXES)
        resolved["ref_audio" if is_clip else "speaker"] = voice
    return resolved
