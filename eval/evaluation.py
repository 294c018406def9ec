"""The work of an evaluation: speaking, listening and scoring whatever a journal lacks."""

import json
import platform
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, cast

import jax
from tqdm import tqdm

import audex_jax
from audex_jax.audio.clips import Audio, read_audio
from audex_jax.common.caching import content_digest
from audex_jax.common.errors import InputError
from audex_jax.common.files import read_bytes
from eval.grid import Grid
from eval.journal import Journal, digest, file_stems
from eval.judges import Judge, Similarity
from eval.listening import Listening
from eval.protocols import Protocol
from eval.results import FORMAT
from eval.sets import SentenceSet
from eval.statistics import Tally
from eval.summary import label_of, varying
from eval.systems import Item, System


@dataclass(frozen=True)
class Evaluation:
    system: System
    set: SentenceSet
    grid: Grid
    judge: Judge
    protocol: Protocol
    similarity: Similarity | None
    progress: bool

    def identity(self) -> dict[str, Any]:
        """All that decides the results. Work is resumed only under the same."""
        file_digest = cache(lambda path: digest(read_bytes(path)))

        def clip_digest(clip: Audio | None) -> str | None:
            if isinstance(clip, Path):
                return file_digest(clip)
            return content_digest(read_audio(clip)) if clip else None

        rows = [(s.id, clip_digest(s.ref_audio), s.ref_text) for s in self.set.sentences]
        return {
            "model": self.system.description(),
            "set": {
                "name": self.set.name,
                "language": self.set.language,
                "sentences": len(rows),
                "hash": self.set.digest,
                "ids_and_clips": digest(json.dumps(rows).encode()),
            },
            "judge": {"name": self.judge.name, "revision": self.judge.revision},
            "protocol": self.protocol.name,
            "similarity": self.similarity and self.similarity.name,
            "settings": self.grid.cells,
            "seeds": self.grid.seeds,
        }

    def prepare(self) -> None:
        if self.similarity:
            clips = [clip for s in self.set.sentences if (clip := self.system.reference(s))]
            if not clips:
                raise InputError(
                    "similarity needs reference clips, in the manifest or as ref_audio"
                )
            self.similarity.direction(clips[0])
        self.system.prepare()
        self.judge.prepare()

    @property
    def items(self) -> list[Item]:
        return [item for cell, seed in self._plan for item in self._items(cell, seed)]

    def work_on(self, journal: Journal, items: Sequence[Item]) -> None:
        self._speak_and_listen(journal, items)
        self._compare_voices(journal, items)

    def complete(self, journal: Journal, identity: dict[str, Any]) -> dict[str, Any]:
        """Do whatever the journal lacks, and return the record of the results."""
        self.work_on(journal, items := self.items)
        runs = [self._run(journal, cell, self._items(cell, seed)) for cell, seed in self._plan]
        return {
            "format": FORMAT,
            **{name: value for name, value in identity.items() if name != "settings"},
            "normaliser": self.protocol.name,
            "averaging": self.protocol.averaging,
            "versions": _versions(),
            "device": f"{jax.device_count()} x {jax.devices()[0].device_kind}",
            **_speed(journal, items),
            "baseline": self.grid.baseline,
            "runs": runs,
        }

    @property
    def _plan(self) -> list[tuple[int, int | None]]:
        return [(cell, seed) for cell in range(len(self.grid.cells)) for seed in self.grid.seeds]

    def _items(self, cell: int, seed: int | None) -> list[Item]:
        settings, folder = self.grid.cells[cell], "audio"
        if seed is not None:
            label = label_of(settings, varying(self.grid.cells))
            (name,) = file_stems([label.replace(", ", "_").replace(" ", "-")])
            settings, folder = settings | {"seed": seed}, f"audio/{name}/seed-{seed}"
        sentences = self.set.sentences
        stems = file_stems([sentence.id for sentence in sentences])
        return [
            Item(s, settings, f"{folder}/{stem}.wav")
            for s, stem in zip(sentences, stems, strict=True)
        ]

    def _speak_and_listen(self, journal: Journal, items: Sequence[Item]) -> None:
        missing = {item.path for item in items if not journal.has_audio(item.path)}
        bar = partial(tqdm, total=len(items), unit="clip", disable=not self.progress)
        with (
            bar(desc="speaking", initial=len(items) - len(missing)) as speaking,
            bar(desc="listening") as heard,
            Listening(self.judge, journal, heard.update) as listening,
        ):
            for item in items:
                if item.path not in missing:
                    listening.add(item.path)
            for item, wav, facts in self.system.record(items, missing):
                journal.put_audio(item.path, wav, facts)
                speaking.update()
                listening.add(item.path)

    def _compare_voices(self, journal: Journal, items: Sequence[Item]) -> None:
        if not self.similarity:
            return
        direction = self.similarity.direction
        reference = cache(lambda sentence: direction(cast(Audio, self.system.reference(sentence))))
        for item in items:
            facts = journal.get("audio", item.path)
            if "similarity" not in facts and self.system.reference(item.sentence):
                cosine = 0.0  # silence has no voice, and counts so rather than leaving the mean
                if "silent" not in facts["flags"]:
                    cosine = float(direction(journal.folder / item.path) @ reference(item.sentence))
                journal.put("audio", item.path, facts | {"similarity": cosine})

    def _run(self, journal: Journal, cell: int, items: Sequence[Item]) -> dict[str, Any]:
        settings = items[0].settings
        scored = [{"utterances": [self._utterance(journal, item) for item in items]}]
        return {
            "cell": cell,
            **{name: settings.get(name) for name in ("cfg_scale", "temperature", "seed")},
            "settings": settings,
            "cer": Tally.of(scored, "cer", self.protocol.averaging).rate,
            "wer": Tally.of(scored, "wer", self.protocol.averaging).rate,
            **scored[0],
        }

    def _utterance(self, journal: Journal, item: Item) -> dict[str, Any]:
        facts, sentence = journal.get("audio", item.path), item.sentence
        transcript = journal.get("transcript", facts["digest"]) or ""
        metrics = self.protocol.metrics(sentence.text, transcript, self.set.language)
        metrics |= {name: facts[name] for name in ("seconds", "similarity") if name in facts}
        return {
            "id": sentence.id,
            "text": sentence.text,
            "transcript": transcript,
            "stop_reason": facts.get("stop_reason"),
            "flags": facts["flags"] + ["no_reference"] * (not metrics["chars"]),
            "takes": facts.get("takes", []),
            "error": facts.get("error"),
            "metrics": metrics,
            "audio": item.path,
        }


def _versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("jax", "jaxlib", "flax", "jiwer", "tokenizers")}
    return {"audex-jax": audex_jax.__version__, "python": platform.python_version(), **libraries}


def _speed(journal: Journal, items: Sequence[Item]) -> dict[str, float | None]:
    timed = [facts for item in items if "timing" in (facts := journal.get("audio", item.path))]
    if not timed:
        return {"rtf": None, "compile_seconds": None}
    timing = sum((audex_jax.Timing(**facts["timing"]) for facts in timed), audex_jax.Timing())
    seconds = sum(facts["seconds"] for facts in timed)
    return {"rtf": (timing.total - timing.compile) / seconds, "compile_seconds": timing.compile}
