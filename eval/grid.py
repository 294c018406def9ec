"""Which settings an evaluation speaks with."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from audex_jax import TTS
from audex_jax.common.errors import InputError
from audex_jax.options.schema import SCALARS, Number, Options

SEED_COUNT = Number(int, 1, 10_000)


@dataclass(frozen=True)
class Grid:
    cells: tuple[Options, ...]  # every numeric option but the seed, as resolved
    seeds: tuple[int | None, ...]
    baseline: int = 0
    unguided: float | None = None


def make_grid(
    tts: TTS, axes: Mapping[str, Any] | None, seeds: int | Iterable[int] | None, fixed: Options
) -> Grid:
    """The product of `axes`. With none: unguided and guided, each with the model's defaults."""
    base, guidance = tts.settings(**fixed), tts.guidance
    axes = None if axes is None else {name: _values(name, values) for name, values in axes.items()}
    if axes and (both := [name for name in axes if fixed.get(name) is not None]):
        raise InputError(f"{both[0]} is both swept and fixed")
    if axes and "seed" in axes:
        if seeds is not None:
            raise InputError("give the seeds once, as seeds or in the grid")
        seeds = axes.pop("seed")

    if axes is not None:
        # A default can depend on another option. Here nothing may move but what is swept.
        combinations = (dict(zip(axes, v, strict=True)) for v in itertools.product(*axes.values()))
        held = {name: value for name, value in base.items() if name != "min_steps"}  # it has a cap
        cells = [tts.settings(**fixed | held | combination) for combination in combinations]
    elif guidance:
        is_chosen = fixed.get("cfg_scale") is not None or base["cfg_scale"] != guidance.unguided
        scales = (guidance.unguided, base["cfg_scale"] if is_chosen else guidance.guided)
        cells = [tts.settings(**fixed | {"cfg_scale": scale}) for scale in dict.fromkeys(scales)]
    else:
        cells = [base]
    cells = [{name: value for name, value in cell.items() if name != "seed"} for cell in cells]

    unguided = guidance.unguided if guidance else None

    def distance_from_defaults(index: int) -> tuple[bool, int]:
        changed = sum(value != base[name] for name, value in cells[index].items())
        return cells[index].get("cfg_scale") != unguided, changed

    baseline = min(range(len(cells)), key=distance_from_defaults)
    return Grid(tuple(cells), _seeds(seeds, base["seed"]), baseline, unguided)


def _values(name: str, values: Any) -> list[Any]:
    if name not in SCALARS:
        raise InputError(f"{name} cannot be swept; choose from {', '.join(SCALARS)}")
    is_several = isinstance(values, Iterable) and not isinstance(values, str)
    listed = list(values) if is_several else [values]
    if not listed:
        raise InputError(f"{name} has no values")
    return list(dict.fromkeys(SCALARS[name].check(name, value) for value in listed))


def _seeds(seeds: int | Iterable[int] | None, first: int) -> tuple[int, ...]:
    if isinstance(seeds, Iterable):
        return tuple(_values("seed", seeds))
    count = 1 if seeds is None else SEED_COUNT.check("seeds", seeds)
    return tuple(range(first, first + count))
