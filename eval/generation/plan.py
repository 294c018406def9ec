"""What an evaluation will speak, and where in its folder each clip belongs."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import product
from typing import Any

import audex_jax
from audex_jax import TTS
from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath
from audex_jax.common.functions import name_of
from audex_jax.options.schema import SCALARS, Options, optional_count
from eval.generation.grid import Grid, GridCell, GridLike, make_grid
from eval.generation.model import EngineSystem
from eval.generation.systems import AudioFolder, FunctionSystem, Item, System
from eval.labels import coordinates_of, varying
from eval.names import key_of
from eval.records import CellInfo, SystemInfo
from eval.scoring.judges import Judge
from eval.sets import SentenceSet
from eval.storage.folder import RunFile
from eval.storage.reuse import StoredWork

Runs = list[list[Item]]  # the items of each cell and seed


@dataclass(frozen=True)
class Plan:
    sentences: SentenceSet
    grid: Grid
    base: System | None  # the system that was given, with the fixed options

    @property
    def systems(self) -> list[System]:
        return list(dict.fromkeys(cell.system for cell in self.grid.cells))

    @property
    def model(self) -> SystemInfo:
        return self.base.info if self.base else SystemInfo("several systems")

    @cached_property
    def cells(self) -> list[CellInfo]:
        """The record of each cell. The systems must have been prepared."""
        cells, presets = self.grid.cells, {system: system.preset() for system in self.systems}
        coordinates = coordinates_of([(cell.variants, cell.settings) for cell in cells])
        return [
            CellInfo(
                coordinates=place,
                variants=cell.variants,
                settings=cell.settings,
                conditions=conditions,
                system=cell.system.info,
                unguided=cell.system.unguided,
                preset=presets[cell.system],
            )
            for cell, place, conditions in zip(cells, coordinates, _conditions(cells), strict=True)
        ]

    def laid_out(self, store: StoredWork) -> Runs:
        """Give each clip its path, and store the names."""
        if isinstance(self.base, AudioFolder):  # it may grow, so its files are compared one by one
            layout = RunFile(store, {"name": self.model.name}, [], self.sentences)
            runs = self.runs_in(["audio"], layout.stems)
            self.base.check_unchanged(runs[0], store)
            layout.save()
        else:
            fingerprints = self.base.fingerprints if isinstance(self.base, EngineSystem) else []
            layout = RunFile(store, vars(self.model), fingerprints, self.sentences)
            runs = self.runs_in(self._folders(layout), layout.stems)
            layout.save()
            layout.copy_renamed(item.path for run in runs for item in run)
        layout.write_sentence_list(self.sentences)
        return runs

    def _folders(self, layout: RunFile) -> list[str]:
        folders = []
        for cell, info in zip(self.grid.cells, self.cells, strict=True):
            provenance = cell.system.provenance(cell.settings)
            inputs: list[Any] = [] if info.system == self.model else [vars(info.system)]
            inputs += cell.system.other_inputs(cell.settings)
            if provenance.revisions:  # two functions of one grid may well share a name
                inputs += [provenance.revisions, cell.variants]
            name = layout.folder_for(key_of(cell.settings, *inputs), info.label, provenance)
            folders += [f"audio/{name}/seed-{seed}" for seed in self.grid.seeds]
        return folders

    def runs_in(self, folders: Sequence[str], stems: Sequence[str]) -> Runs:
        """The items, given the folder of each run and the name of each sentence's file."""
        sentences = list(zip(self.sentences.sentences, self.sentences.rows, stems, strict=True))
        runs, cells_and_seeds = [], product(self.grid.cells, self.grid.seeds)
        for folder, (cell, seed) in zip(folders, cells_and_seeds, strict=True):
            items, provenance = [], cell.system.provenance(cell.settings)
            for sentence, row, stem in sentences:
                settings = cell.settings | ({} if seed is None else {"seed": row.seed_in(seed)})
                items.append(
                    Item(cell.system, sentence, settings, provenance, f"{folder}/{stem}.wav")
                )
            runs.append(items)
        return runs


def make_plan(
    tts: Any,
    sentences: SentenceSet,
    grid: GridLike,
    seeds: int | Iterable[int] | None,
    options: Options,
    *,
    judge: Judge,
    batch_size: int | None,
    audio_dir: StrPath | None,
) -> Plan:
    """From the arguments of `eval.run`."""
    if audio_dir is None:
        batch_size = optional_count("batch_size", batch_size)
        system_for = _system_maker(tts, sentences.language, batch_size, judge)
        fixed = {name: value for name, value in options.items() if value is not None}
        cells = make_grid(system_for, grid, seeds, fixed)
        plan = Plan(sentences, cells, None if tts is None else system_for(fixed))
        _check_voices_are_used(plan)
        return plan
    if tts is not None:
        raise InputError("give either a model from audex_jax.load, or None and audio_dir")
    if grid or seeds or any(value is not None for value in options.values()):
        raise InputError("stored audio has no settings or seeds to choose")
    folder = AudioFolder(audio_dir, sentences.sentences)
    return Plan(sentences, Grid([GridCell(folder, {}, {}, {})], [None]), folder)


def _system_maker(
    tts: Any, language: str, batch_size: int | None, judge: Judge
) -> Callable[[Options], System]:
    load, with_adapter = cache(audex_jax.load), cache(TTS.with_adapter)
    made: dict[frozenset[tuple[str, int]], tuple[System, Options]] = {}

    def make(arguments: Options) -> System:
        swept = [name for name in ("model", "adapter") if name in arguments]
        options = {name: value for name, value in arguments.items() if name not in swept}
        model = arguments.get("model") or tts
        if "model" in swept and isinstance(model, str | os.PathLike):
            model = load(os.fspath(model))
        if not isinstance(model, TTS):
            if not callable(model):
                raise InputError(
                    "give either a model from audex_jax.load, a function, or None and audio_dir"
                )
            return FunctionSystem(model, options)
        if "adapter" in swept:
            adapter = arguments["adapter"]
            if isinstance(adapter, dict):  # the factors of a LoRA
                model = model.with_adapter(adapter)
            else:
                model = with_adapter(with_adapter(model, None), adapter)
        elif not swept:
            model = model.for_preset(options.get("preset"))
        return EngineSystem(model, options, language, batch_size, judge, swept)

    def system_for(arguments: Options) -> System:
        """Cells that differ only in numbers share a system, and so a batch."""
        key = frozenset((name, id(value)) for name, value in arguments.items())
        if key not in made:
            made[key] = (make(arguments), arguments)  # kept, so that their ids stay theirs
        return made[key][0]

    return system_for


def _check_voices_are_used(plan: Plan) -> None:
    def voice_of(system: System) -> list[int]:
        return [id(system.options.get(name)) for name in ("speaker", "ref_audio")]

    models = [system for system in plan.systems if isinstance(system, EngineSystem)]
    is_swept = any(voice_of(model) != voice_of(plan.base or models[0]) for model in models)
    if is_swept and any(sentence.ref_audio for sentence in plan.sentences.sentences):
        raise InputError("the manifest's clips would replace the voices; --no-refs leaves them out")


def _conditions(cells: Sequence[GridCell]) -> list[dict[str, str]]:
    """For each cell, the options that differ and that no setting or axis shows, in words."""
    numbers: dict[int, int] = {}  # tell apart objects of one name

    def in_words(value: Any) -> str:
        if isinstance(value, str | os.PathLike | None):
            return str(value or "none")
        return f"{name_of(value)} #{numbers.setdefault(id(value), len(numbers) + 1)}"

    described = []
    for _, settings, variants, arguments in cells:
        shown = {*SCALARS, *settings, *variants}
        if "voice" in variants:
            shown |= {"speaker", "ref_audio"}
        others = {
            k: v for k, v in arguments.items() if k not in shown and not isinstance(v, int | float)
        }
        described.append({name: in_words(value) for name, value in others.items()})
    differing = varying(described)
    return [{name: cell[name] for name in differing if name in cell} for cell in described]
