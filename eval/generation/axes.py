"""Reading the argument `grid`: its axes, or its list of cells."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from audex_jax.audio.clips import SUFFIXES
from audex_jax.common.errors import InputError
from audex_jax.options.schema import KNOWN, NOT_SETTINGS, SCALARS, Options, suggestion

NAMED_AXES = (
    "model",
    "adapter",
    "voice",
    *(name for name in (*KNOWN, *NOT_SETTINGS) if name not in SCALARS),
)
TAKE_A_DICT = ("instruction", "ref_audio", "select")


class Choice(NamedTuple):
    """A value of each named axis, with the numbers to try under it."""

    variants: dict[str, str]
    options: Options  # those that are not numeric
    numbers: list[Options] | None  # None for unguided and guided, each with its own defaults


def _choice(variants: dict[str, str], options: Options, numbers: list[Options]) -> Choice:
    """A number under a name counts as swept too, so that it moves no other option's default."""
    named_numbers = {name: value for name, value in options.items() if name in SCALARS}
    others = {name: value for name, value in options.items() if name not in SCALARS}
    return Choice(variants, others, [named_numbers | swept for swept in numbers])


def product_of(axes: dict[str, Any]) -> Iterator[Choice]:
    named = {
        axis: _variants(axis, values)
        for axis, values in axes.items()
        if axis in NAMED_AXES or isinstance(values, Mapping)
    }
    numeric = {axis: values_of(axis, values) for axis, values in axes.items() if axis not in named}
    numbers = [dict(zip(numeric, row, strict=True)) for row in itertools.product(*numeric.values())]
    for names in itertools.product(*named.values()):
        variants, options = dict(zip(named, names, strict=True)), Options()
        for axis, name in variants.items():
            added = named[axis][name]
            if both := [option for option in added if option in options or option in numeric]:
                raise InputError(f"{both[0]} is set by {axis} and by another axis")
            options |= added
        yield _choice(variants, options, numbers)


def listed_cells(grid: Any) -> list[Choice]:
    cells = list(grid) if isinstance(grid, Iterable) else []
    if not cells or not all(isinstance(cell, Mapping) for cell in cells):
        raise InputError("grid should be a dict from options to their values, or a list of dicts")
    if not any(name in (*NAMED_AXES, "name") for cell in cells for name in cell):
        return [Choice({}, {}, list(map(dict, cells)))]
    choices = {}
    for number, cell in enumerate(cells, 1):
        options = _spelt_out(cell)
        name = str(options.pop("name", number))
        if name in choices:
            raise InputError("two cells have the same name")
        choices[name] = _choice({"cell": name}, options, [{}])
    return list(choices.values())


def _variants(axis: str, values: Any) -> dict[str, Options]:
    """From each name to the options that it stands for."""
    if not isinstance(values, Mapping):
        listed = values_of(axis, values)
        if not all(isinstance(value, str | os.PathLike | None) for value in listed):
            raise InputError(f"name each value of {axis}, as in {{'first': ..., 'second': ...}}")
        values = {"none" if value is None else os.fspath(value): value for value in listed}
    if not values:
        raise InputError(f"{axis} has no values")

    def options(value: Any) -> Options:
        if isinstance(value, Mapping) and axis not in TAKE_A_DICT:
            return _spelt_out(value)
        if axis not in NAMED_AXES and axis not in SCALARS and value is not None:
            hint = suggestion(axis, NAMED_AXES) or ", so each value should be a dict of options"
            raise InputError(f"{axis} is not an option{hint}")
        return _spelt_out({axis: value}) if axis in (*NAMED_AXES, *SCALARS) else {}

    return {str(name): options(value) for name, value in values.items()}


def _spelt_out(given: Mapping[str, Any]) -> Options:
    """`voice` is a clip or a speaker."""
    options = dict(given)
    if "voice" in options:
        voice = options.pop("voice")
        is_clip = isinstance(voice, tuple) or str(voice).lower().endswith(SUFFIXES)
        options["ref_audio" if is_clip else "speaker"] = voice
    return options


def values_of(name: str, values: Any) -> list[Any]:
    is_several = isinstance(values, Iterable) and not isinstance(values, str)
    if not (listed := list(values) if is_several else [values]):
        raise InputError(f"{name} has no values")
    return listed
