"""The work of an evaluation: speaking and measuring whatever a folder lacks."""

import platform
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from itertools import chain, product
from pathlib import PurePosixPath
from typing import Any

import jax
from more_itertools import map_reduce, unique_everseen
from tqdm import tqdm

import audex_jax
from audex_jax.audio.clips import Audio
from audex_jax.common.errors import InputError
from audex_jax.common.files import read_bytes
from eval.grid import Grid
from eval.journal import Function, Journal
from eval.layout import Layout
from eval.measures import Measures
from eval.sets import SentenceSet
from eval.summary import labels_of
from eval.systems import AudioFolder, Item, System

Runs = Sequence[Sequence[Item]]  # a list of items for each cell and seed


@dataclass(frozen=True)
class Evaluation:
    set: SentenceSet
    grid: Grid
    measures: Measures
    target_voice: Audio | None
    progress: bool

    @property
    def systems(self) -> list[System]:
        return list(dict.fromkeys(cell.system for cell in self.grid.cells))

    @property
    def functions(self) -> list[Function]:
        own = (function for system in self.systems for function in system.functions)
        return list(unique_everseen(chain(self.measures.functions, own), id))

    def prepare(self) -> None:
        pairs = product(self.systems, self.set.sentences)
        has_reference = (self.target_voice or own.reference(row) for own, row in pairs)
        if self.measures.needs_reference and not any(has_reference):
            raise InputError(
                "similarity needs reference clips: in the manifest, as ref_audio or as target_voice"
            )
        for system in self.systems:
            system.prepare(self.set.sentences)
        self.measures.prepare()

    def laid_out(self, layout: Layout, journal: Journal, base: dict[str, Any]) -> Runs:
        """`base` describes the folder's own model."""
        cells, paths = self.grid.cells, []
        stems = list(map(layout.stem_of, self.set.rows))
        labels = labels_of([(cell.variants, cell.settings) for cell in cells])
        for (system, settings, _), label in zip(cells, labels, strict=True):
            other = [] if system.description == base else [system.description]
            name = layout.folder_of(label, settings, *other, *system.depends_on(settings, journal))
            for seed in self.grid.seeds:
                folder = "audio" if seed is None else f"audio/{name}/seed-{seed}"
                paths.append([f"{folder}/{stem}.wav" for stem in stems])
        runs = self.runs_at(paths)
        if isinstance(system, AudioFolder):
            system.check_unchanged(runs[0], journal)
        layout.save()
        self._copy_renamed(journal, runs, layout.aliases())
        return runs

    def runs_at(self, paths: Sequence[Sequence[str]]) -> Runs:
        runs = []
        for (cell, seed), own in zip(product(self.grid.cells, self.grid.seeds), paths, strict=True):
            settings = cell.settings if seed is None else cell.settings | {"seed": seed}
            pairs = zip(self.set.sentences, own, strict=True)
            runs.append([Item(cell.system, sentence, settings, path) for sentence, path in pairs])
        return runs

    def missing(self, journal: Journal, runs: Runs) -> list[Item]:
        distinct = unique_everseen(chain(*runs), lambda item: item.path)
        return [item for item in distinct if not journal.has_audio(item.path)]

    def work_on(self, journal: Journal, runs: Runs) -> list[list[dict[str, Any]]]:
        """Each run's utterances, with their transcripts and metrics."""
        missing, utterances = self.missing(journal, runs), dict[int, dict[str, Any]]()
        waiting = map_reduce(chain(*runs), lambda item: item.path)
        references, total = self._references(journal, runs), sum(map(len, runs))
        done, is_quiet = len(waiting) - len(missing), not self.progress
        with (
            tqdm(
                desc="speaking", total=len(waiting), initial=done, unit="clip", disable=is_quiet
            ) as bar,
            self.measures.started(journal, total, self.progress) as measuring,
        ):

            def measure(path: str) -> None:
                for item in waiting[path]:
                    utterances[id(item)] = own = _utterance(item, journal.get("audio", path))
                    if reference := references[item.system, item.sentence.id]:
                        own["reference"] = reference
                    measuring.add(own)

            lacking = {item.path for item in missing}
            for path in (own for own in waiting if own not in lacking):
                measure(path)
            for system, items in map_reduce(missing, lambda item: item.system).items():
                for item, wav, facts in system.record(items):
                    journal.put_audio(item.path, wav, facts)
                    bar.update()
                    measure(item.path)
        measuring.set_transcripts(utterances.values())
        return [[utterances[id(item)] for item in run] for run in runs]

    def complete(self, journal: Journal, runs: Runs) -> dict[str, Any]:
        """Do whatever the journal lacks, and return that part of the record."""
        cells, listed = self.grid.cells, []
        for number, utterances in enumerate(self.work_on(journal, runs)):
            cell, settings = number // len(self.grid.seeds), runs[number][0].settings
            run = {name: settings.get(name) for name in ("cfg_scale", "temperature", "seed")}
            named = {"variants": cells[cell].variants} if cells[cell].variants else {}
            listed.append(
                {"cell": cell, **run, "settings": settings, **named, "utterances": utterances}
            )
        return {
            **({"systems": [own.system.description for own in cells]} if named else {}),
            "versions": _versions(),
            "device": f"{jax.device_count()} x {jax.devices()[0].device_kind}",
            **_speed([journal.get("audio", item.path) for item in chain(*runs)]),
            "baseline": self.grid.baseline,
            "unguided": [own.system.guidance and own.system.guidance.unguided for own in cells],
            "runs": listed,
        }

    def _references(self, journal: Journal, runs: Runs) -> dict[tuple[System, str], str | None]:
        kept, found = dict[int, str](), dict[tuple[System, str], str | None]()
        for item in chain(*runs):
            clip = self.target_voice or item.system.reference(item.sentence)
            if clip and id(clip) not in kept:
                kept[id(clip)] = journal.put_reference(clip)
            found[item.system, item.sentence.id] = kept.get(id(clip))
        return found

    def _copy_renamed(self, journal: Journal, runs: Runs, aliases: dict[str, list[str]]) -> None:
        """A line that is put into a list moves the ids of those after it."""
        for item in chain(*runs):
            path = PurePosixPath(item.path)
            if item.system.speaks and not journal.get("audio", item.path):
                others = (str(path.with_name(f"{stem}.wav")) for stem in aliases[path.stem][:8])
                if twin := next(filter(journal.has_audio, others), None):
                    wav = read_bytes(journal.folder / twin)
                    journal.put_audio(item.path, wav, journal.get("audio", twin))


def _utterance(item: Item, facts: dict[str, Any]) -> dict[str, Any]:
    return {
        "id": item.sentence.id,
        "text": item.sentence.text,
        "transcript": "",
        "stop_reason": facts.get("stop_reason"),
        "flags": facts["flags"],
        "takes": facts.get("takes", []),
        "error": facts.get("error"),
        "metrics": {"seconds": facts["seconds"]},
        "audio": item.path,
    }


def _versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("jax", "jaxlib", "flax", "jiwer", "tokenizers")}
    return {"audex-jax": audex_jax.__version__, "python": platform.python_version(), **libraries}


def _speed(clips: Sequence[dict[str, Any]]) -> dict[str, float | None]:
    if not (timed := [facts for facts in clips if "timing" in facts]):
        return {"rtf": None, "compile_seconds": None}
    timing = sum((audex_jax.Timing(**facts["timing"]) for facts in timed), audex_jax.Timing())
    seconds = sum(facts["seconds"] for facts in timed)
    return {"rtf": (timing.total - timing.compile) / seconds, "compile_seconds": timing.compile}
