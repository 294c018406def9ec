"""Which systems and settings an evaluation speaks with."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from audex_jax.common.errors import InputError
from audex_jax.options.bounds import Number
from audex_jax.options.schema import SCALARS, Options
from eval.generation.axes import VariantChoice, choices_from_axes, choices_from_cells, values_of
from eval.generation.systems import System

SEED_COUNT = Number(int, 1, 10_000)

GridLike = Mapping[str, Any] | Iterable[Mapping[str, Any]] | None


class GridCell(NamedTuple):
    """A system, and one setting of it."""

    system: System
    settings: Options  # every numeric option but the seed, as resolved
    variants: dict[str, str]  # from an axis to the name of its value
    arguments: Options  # the options that the user gave it


@dataclass(frozen=True)
class Grid:
    """The cells, each of which is spoken under every seed."""

    cells: list[GridCell]
    seeds: Sequence[int | None]
    baseline: int = 0


def build_grid(
    system_for: Callable[[Options], System],
    grid: GridLike,
    seeds: int | Iterable[int] | None,
    fixed: Options,
) -> Grid:
    """Build the cells and seeds from the arguments of `eval.run`.

    `system_for` is given the `fixed` options, and those of a cell that are not numeric.
    """
    if isinstance(grid, Mapping) and "seed" in grid:
        if seeds is not None:
            raise InputError("give the seeds once, as seeds or in the grid")
        seeds = values_of("seed", grid["seed"])
    choices = _read_choices(grid, fixed)
    systems = [system_for(fixed | choice.options) for choice in choices]
    extra_args = {name for system in systems for name in system.extra_args}

    distinct_cells: dict[str, GridCell] = {}
    for system, choice in zip(systems, choices, strict=True):
        for cell in _build_cells(system, choice, fixed, extra_args):
            distinct_cells.setdefault(repr((cell.variants, cell.settings)), cell)
    cells = list(distinct_cells.values())
    _check_options_have_effect(cells)

    first_seed = systems[0].settings({}).get("seed", 0)
    return Grid(cells, _resolve_seeds(seeds, first_seed), _default_baseline(cells))


def _read_choices(grid: GridLike, fixed: Options) -> list[VariantChoice]:
    if grid is None:
        return [VariantChoice(variants={}, options={}, numbers=None)]
    if not isinstance(grid, Mapping):
        return choices_from_cells(grid)
    for axis in grid:
        if axis in fixed:
            raise InputError(f"{axis} is both swept and fixed")
    axes = {axis: values for axis, values in grid.items() if axis != "seed"}
    return list(choices_from_axes(axes))


def _build_cells(
    system: System, choice: VariantChoice, fixed: Options, extra_args: Collection[str]
) -> Iterator[GridCell]:
    """Yield the cells of one choice. `extra_args` are those of all the grid's systems."""
    if choice.numbers:
        all_numbers = choice.numbers
        # A default can depend on another option, and in a grid only what is swept may move.
        # `min_steps` is left free, since `max_steps` caps it.
        defaults = system.settings({})
        pinned = {name: value for name, value in defaults.items() if name != "min_steps"}
    else:
        all_numbers = _unguided_and_guided(system, is_scale_fixed="cfg_scale" in fixed)
        pinned = {}

    other_systems_args = set(extra_args) - set(system.extra_args)
    for numbers in all_numbers:
        if "seed" in numbers:
            raise InputError("cells are paired by their seeds, so give those as seeds")
        swept = {name: value for name, value in numbers.items() if name not in other_systems_args}
        settings = system.settings(pinned | swept)
        settings.pop("seed", None)
        arguments = fixed | choice.options | numbers
        yield GridCell(system, settings, choice.variants, arguments)


def _unguided_and_guided(system: System, is_scale_fixed: bool) -> list[Options]:
    """The numeric options of the cells that are compared when there is no grid."""
    guidance = system.guidance
    if not guidance:
        return [{}]
    guided_scale = system.settings({})["cfg_scale"]
    if guided_scale == guidance.unguided and not is_scale_fixed:
        guided_scale = guidance.guided
    return [{"cfg_scale": guidance.unguided}, {"cfg_scale": guided_scale}]


def _default_baseline(cells: Sequence[GridCell]) -> int:
    """The index of the cell that has the first variants, is unguided, and is nearest the defaults.

    Each of those counts for more than the next.
    """
    systems = {cell.system for cell in cells}
    defaults_of = {system: system.settings({}) for system in systems}

    def distance(cell: GridCell) -> tuple[bool, bool, int]:
        defaults = defaults_of[cell.system]
        has_other_variants = cell.variants != cells[0].variants
        is_guided = cell.settings.get("cfg_scale") != cell.system.unguided
        changed = [name for name, value in cell.settings.items() if value != defaults.get(name)]
        return has_other_variants, is_guided, len(changed)

    distances = [distance(cell) for cell in cells]
    return distances.index(min(distances))


def _check_options_have_effect(cells: Sequence[GridCell]) -> None:
    """Refuse an option that acts in none of its cells, since the results would seem to test it."""
    reasons_by_option = defaultdict(list)
    for cell in cells:
        for name, value in cell.arguments.items():
            if value is not None and name not in ("model", "seed"):
                reasons_by_option[name].append(cell.system.why_unused(name, cell.settings))
    for name, reasons in reasons_by_option.items():
        if all(reasons):
            raise InputError(f"{name} would change nothing in any cell: {reasons[0]}")


def _resolve_seeds(seeds: int | Iterable[int] | None, first_seed: int) -> tuple[int, ...]:
    """The distinct seeds, from a list of them or from their number."""
    if isinstance(seeds, Iterable):
        valid_seeds = [SCALARS["seed"].check("seed", seed) for seed in values_of("seed", seeds)]
        return tuple(dict.fromkeys(valid_seeds))
    count = 1 if seeds is None else SEED_COUNT.check("seeds", seeds)
    return tuple(range(first_seed, first_seed + count))
