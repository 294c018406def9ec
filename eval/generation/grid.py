"""Which systems and settings an evaluation speaks with."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from audex_jax.common.errors import InputError
from audex_jax.options.schema import SCALARS, Number, Options
from eval.generation.axes import Choice, listed_cells, product_of, values_of
from eval.generation.systems import System

SEED_COUNT = Number(int, 1, 10_000)

GridLike = Mapping[str, Any] | Iterable[Mapping[str, Any]] | None


class GridCell(NamedTuple):
    system: System
    settings: Options  # every numeric option but the seed, as resolved
    variants: dict[str, str]  # from an axis to the name of its value
    arguments: Options  # the options that the user gave it


@dataclass(frozen=True)
class Grid:
    cells: list[GridCell]
    seeds: Sequence[int | None]
    baseline: int = 0


def make_grid(
    system_for: Callable[[Options], System],
    grid: GridLike,
    seeds: int | Iterable[int] | None,
    fixed: Options,
) -> Grid:
    """`system_for` is given the `fixed` options, and a cell's own that are not numeric."""
    if isinstance(grid, Mapping):
        if "seed" in grid and seeds is not None:
            raise InputError("give the seeds once, as seeds or in the grid")
        if both := [name for name in grid if name in fixed]:
            raise InputError(f"{both[0]} is both swept and fixed")
        seeds = values_of("seed", grid["seed"]) if "seed" in grid else seeds
        choices = list(product_of({k: v for k, v in grid.items() if k != "seed"}))
    else:
        choices = [Choice({}, {}, None)] if grid is None else listed_cells(grid)

    systems = [system_for(fixed | choice.options) for choice in choices]
    extra_args = {name for system in systems for name in system.extra_args}
    cells, distances = dict[str, GridCell](), dict[str, tuple[bool, bool, int]]()
    for system, choice in zip(systems, choices, strict=True):
        defaults = system.settings({})
        # A default can depend on another option, and in a grid only what is swept may move.
        held = {k: v for k, v in defaults.items() if k != "min_steps"}  # `max_steps` caps that
        foreign = extra_args - set(system.extra_args)
        for numbers in choice.numbers or _unguided_and_guided(system, "cfg_scale" in fixed):
            if "seed" in numbers:
                raise InputError("cells are paired by their seeds, so give those as seeds")
            swept = {name: value for name, value in numbers.items() if name not in foreign}
            settings = system.settings(held | swept if choice.numbers else swept)
            settings.pop("seed", None)
            key, arguments = repr((choice.variants, settings)), fixed | choice.options | numbers
            cells.setdefault(key, GridCell(system, settings, choice.variants, arguments))
            distances[key] = (
                choice.variants != choices[0].variants,
                settings.get("cfg_scale") != system.unguided,
                sum(value != defaults.get(name) for name, value in settings.items()),
            )
    _check_options_act(list(cells.values()))
    baseline = list(cells).index(min(distances, key=distances.__getitem__))
    first_seed = systems[0].settings({}).get("seed", 0)
    return Grid(list(cells.values()), _seeds(seeds, first_seed), baseline)


def _unguided_and_guided(system: System, is_scale_chosen: bool) -> list[Options]:
    if not (guidance := system.guidance):
        return [{}]
    scale = system.settings({})["cfg_scale"]
    guided = scale if is_scale_chosen or scale != guidance.unguided else guidance.guided
    return [{"cfg_scale": guidance.unguided}, {"cfg_scale": guided}]


def _check_options_act(cells: Sequence[GridCell]) -> None:
    """Refuse an option that acts in none of its cells, since the results would seem to test it."""
    reasons: dict[str, list[str | None]] = {}
    for system, settings, _, arguments in cells:
        for name, value in arguments.items():
            if value is not None and name not in ("model", "seed"):
                reasons.setdefault(name, []).append(system.why_unused(name, settings))
    for name, found in reasons.items():
        if all(found):
            raise InputError(f"{name} would change nothing in any cell: {found[0]}")


def _seeds(seeds: int | Iterable[int] | None, first: int) -> tuple[int, ...]:
    if isinstance(seeds, Iterable):
        checked = (SCALARS["seed"].check("seed", seed) for seed in values_of("seed", seeds))
        return tuple(dict.fromkeys(checked))
    count = 1 if seeds is None else SEED_COUNT.check("seeds", seeds)
    return tuple(range(first, first + count))
