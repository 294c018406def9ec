"""Which systems and settings an evaluation speaks with."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from audex_jax.audio.clips import SUFFIXES
from audex_jax.common.errors import InputError
from audex_jax.options.schema import KNOWN, NOT_SETTINGS, SCALARS, Number, Options, suggestion
from eval.systems import System

SEED_COUNT = Number(int, 1, 10_000)
NAMED_AXES = (
    "model",
    "adapter",
    "voice",
    *(n for n in (*KNOWN, *NOT_SETTINGS) if n not in SCALARS),
)
TAKE_A_DICT = ("instruction", "ref_audio", "select")

GridLike = Mapping[str, Any] | Iterable[Mapping[str, Any]] | None


class Setting(NamedTuple):
    """One cell, before it is spoken."""

    system: System
    settings: Options  # every numeric option but the seed, as resolved
    variants: dict[str, str]  # from an axis to the name of its value


@dataclass(frozen=True)
class Grid:
    cells: tuple[Setting, ...]
    seeds: tuple[int | None, ...]
    baseline: int = 0


class Choice(NamedTuple):
    """A value of each named axis, with the numbers to try under it."""

    variants: dict[str, str]
    options: Options
    numbers: list[Options] | None  # None for unguided and guided, each with its own defaults


def make_grid(
    system_for: Callable[[Options], System],
    grid: GridLike,
    seeds: int | Iterable[int] | None,
    fixed: Options,
) -> Grid:
    fixed = {name: value for name, value in fixed.items() if value is not None}
    if isinstance(grid, Mapping):
        if "seed" in grid and seeds is not None:
            raise InputError("give the seeds once, as seeds or in the grid")
        if both := [name for name in grid if name in fixed]:
            raise InputError(f"{both[0]} is both swept and fixed")
        seeds = _values("seed", grid["seed"]) if "seed" in grid else seeds
        choices = list(_product({k: v for k, v in grid.items() if k != "seed"}))
    else:
        choices = [Choice({}, {}, None)] if grid is None else _listed(grid)

    systems = [system_for(fixed | choice.options) for choice in choices]
    own_names = {name for system in systems for name in system.extra_args}
    cells, distances = dict[str, Setting](), dict[str, tuple[bool, bool, int]]()
    for system, choice in zip(systems, choices, strict=True):
        base = system.settings({})
        for settings in _resolved(system, choice.numbers, own_names - set(system.extra_args)):
            settings.pop("seed", None)
            cells.setdefault(
                key := repr((choice.variants, settings)), Setting(system, settings, choice.variants)
            )
            is_guided = settings.get("cfg_scale") != (system.guidance and system.guidance.unguided)
            changed = sum(value != base.get(name) for name, value in settings.items())
            distances[key] = (choice.variants != choices[0].variants, is_guided, changed)
    baseline = list(cells).index(min(distances, key=distances.__getitem__))
    first_seed = systems[0].settings({}).get("seed", 0)
    return Grid(tuple(cells.values()), _seeds(seeds, first_seed), baseline)


def _resolved(system: System, numbers: list[Options] | None, foreign: set[str]) -> list[Options]:
    """`foreign` are the extra args of other cells' hooks."""
    base = system.settings({})
    if numbers is not None:
        # A default can depend on another option. Here nothing may move but what is swept.
        held = {name: value for name, value in base.items() if name != "min_steps"}  # it has a cap
        own = ({k: v for k, v in each.items() if k not in foreign} for each in numbers)
        return [system.settings(held | each) for each in own]
    if not (guidance := system.guidance):
        return [base]
    is_chosen = "cfg_scale" in system.options or base["cfg_scale"] != guidance.unguided
    scales = (guidance.unguided, base["cfg_scale"] if is_chosen else guidance.guided)
    return [system.settings({"cfg_scale": scale}) for scale in scales]


def _product(axes: dict[str, Any]) -> Iterator[Choice]:
    named = {
        axis: _variants(axis, values)
        for axis, values in axes.items()
        if axis in NAMED_AXES or isinstance(values, Mapping)
    }
    numeric = {axis: _values(axis, values) for axis, values in axes.items() if axis not in named}
    numbers = [dict(zip(numeric, own, strict=True)) for own in itertools.product(*numeric.values())]
    for names in itertools.product(*named.values()):
        variants, options = dict(zip(named, names, strict=True)), Options()
        for axis, name in variants.items():
            own = named[axis][name]
            if both := [option for option in own if option in options or option in numeric]:
                raise InputError(f"{both[0]} is set by {axis} and by another axis")
            options |= own
        yield Choice(variants, options, numbers)


def _listed(cells: Any) -> list[Choice]:
    listed = list(cells) if isinstance(cells, Iterable) else []
    if not listed or not all(isinstance(cell, Mapping) for cell in listed):
        raise InputError("grid should be a dict from options to their values, or a list of dicts")
    if any("seed" in cell for cell in listed):
        raise InputError("cells are paired by their seeds, so give those as seeds")
    if not any(name in (*NAMED_AXES, "name") for cell in listed for name in cell):
        return [Choice({}, {}, list(map(dict, listed)))]
    names = [str(cell.get("name", number)) for number, cell in enumerate(listed, 1)]
    if len(set(names)) < len(names):
        raise InputError("two cells have the same name")
    return [
        Choice({"cell": name}, _spelt_out({k: v for k, v in cell.items() if k != "name"}), [{}])
        for name, cell in zip(names, listed, strict=True)
    ]


def _variants(axis: str, values: Any) -> dict[str, Options]:
    """From each name to the options that it stands for."""
    if not isinstance(values, Mapping):
        listed = _values(axis, values)
        if not all(isinstance(own, str | os.PathLike | None) for own in listed):
            raise InputError(f"name each value of {axis}, as in {{'first': ..., 'second': ...}}")
        values = {"none" if own is None else os.fspath(own): own for own in listed}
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


def _values(name: str, values: Any) -> list[Any]:
    is_several = isinstance(values, Iterable) and not isinstance(values, str)
    if not (listed := list(values) if is_several else [values]):
        raise InputError(f"{name} has no values")
    return listed


def _seeds(seeds: int | Iterable[int] | None, first: int) -> tuple[int, ...]:
    if isinstance(seeds, Iterable):
        checked = (SCALARS["seed"].check("seed", own) for own in _values("seed", seeds))
        return tuple(dict.fromkeys(checked))
    count = 1 if seeds is None else SEED_COUNT.check("seeds", seeds)
    return tuple(range(first, first + count))
