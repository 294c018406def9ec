"""Measuring stored audio. A value is kept with what made it, and reused only under the same."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from tqdm import tqdm

from audex_jax.audio.clips import Audio, read_audio
from audex_jax.audio.speaker_embedding import OnnxEmbedder
from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath
from audex_jax.common.functions import name_of
from audex_jax.metrics import (
    ERROR_RATES,
    Metric,
    Utterance,
    metric_named,
    similarity_by,
    users_metric,
)
from audex_jax.metrics.similarity import Embed
from audex_jax.options.schema import SCALARS
from eval.journal import Function, Journal, key_of
from eval.judges import Judge
from eval.listening import Listening

MetricsLike = str | Function | Iterable[str | Function] | Mapping[str, str | Function] | None
# The other columns of the tables.
TAKEN = {
    *("cer", "wer", "char_edits", "chars", "word_edits", "words", "seconds", "label", "utterances"),
    *("id", "text", "transcript", "stop_reason", "flags", "takes", "audio", *SCALARS),
}


@dataclass(frozen=True)
class Measures:
    judge: Judge | None
    metrics: dict[str, Metric]

    @classmethod
    def of(
        cls, judge: Judge | None, metrics: MetricsLike, similarity: StrPath | Embed | None
    ) -> Self:
        found: dict[str, Metric] = {}
        for name, own in _entries(metrics):
            if not (isinstance(own, str) or callable(own)):
                raise InputError(f"a metric should be a name or a function, not {own!r:.40}")
            metric = users_metric(own, name) if callable(own) else metric_named(own)
            name = metric.name if name is None else name
            is_clear = isinstance(name, str) and name.strip() and name[0] not in "+-<"
            if not is_clear or name in TAKEN or (name in found and callable(own)):
                raise InputError(f"a metric cannot be called {name!r}; give {{name: function}}")
            found[name] = metric
        if callable(embed := similarity):
            found["similarity"] = replace(similarity_by(lambda: embed), function=embed)
        elif similarity is not None:
            found["similarity"] = similarity_by(lambda: OnnxEmbedder(str(similarity)))
        return cls(judge, found)

    @property
    def functions(self) -> list[Function]:
        owners: list[Any] = [self.judge, *self.metrics.values()]
        return [owner.function for owner in owners if owner and owner.function]

    @property
    def needs_reference(self) -> bool:
        return any(metric.needs_reference for metric in self.metrics.values())

    @cached_property
    def makers(self) -> dict[str, str]:
        """What measures each metric, in words. Asking loads it."""
        return {
            name: own.prepare() or (name_of(own.function) if own.function else "built in")
            for name, own in self.metrics.items()
        }

    def prepare(self) -> None:
        _ = self.makers
        if self.judge:
            self.judge.prepare()

    def described(self, earlier: dict[str, Any]) -> dict[str, Any]:
        """The part of a record that says what measured it."""
        makers = {"similarity": earlier["similarity"]} if earlier.get("similarity") else {}
        makers = earlier.get("metrics", makers) | self.makers
        judge = self.judge and {"name": self.judge.name, "revision": self.judge.revision}
        return {
            "judge": judge or earlier["judge"],
            "similarity": makers.get("similarity"),
            "metrics": makers,
        }

    def measure_again(
        self,
        journal: Journal,
        utterances: list[dict[str, Any]],
        target: Audio | None,
        progress: bool,
    ) -> None:
        if lost := next((own for own in utterances if not journal.has_audio(own["audio"])), None):
            raise InputError(
                f"{journal.folder / lost['audio']} is missing or was changed; "
                "run the evaluation again to speak it"
            )
        reference = {} if target is None else {"reference": journal.put_reference(target)}
        if self.needs_reference and not (reference or any("reference" in o for o in utterances)):
            raise InputError("these results hold no reference clips; give one as target_voice")
        self.prepare()
        with (
            journal.following(self.functions),
            self.started(journal, len(utterances), progress) as measuring,
        ):
            for utterance in utterances:
                utterance |= reference
                measuring.add(utterance)
        measuring.set_transcripts(utterances)

    @contextmanager
    def started(self, journal: Journal, total: int, progress: bool) -> Iterator["Measuring"]:
        with ExitStack() as stack:
            bar = stack.enter_context(
                tqdm(desc="measuring", total=total, unit="clip", disable=not progress)
            )
            listening = None
            if self.judge:
                listening = stack.enter_context(Listening(self.judge, journal, bar.update))
            yield Measuring(self, journal, listening, bar)


def _entries(metrics: MetricsLike) -> Iterator[tuple[Any, Any]]:
    if isinstance(metrics, Mapping):
        yield from metrics.items()
    elif isinstance(metrics, Iterable) and not isinstance(metrics, str):
        yield from (entry for own in metrics for entry in _entries(own))
    elif metrics is not None and metrics not in ERROR_RATES:  # those are always measured
        yield None, metrics


@dataclass(frozen=True)
class Measuring:
    """Takes utterances as `results.json` lists them."""

    measures: Measures
    journal: Journal
    listening: Listening | None
    bar: tqdm

    def add(self, utterance: dict[str, Any]) -> None:
        """Its metrics are set now. Its transcript is known once the measuring has ended."""
        if self.listening:
            self.listening.add(utterance["audio"])
        else:
            self.bar.update()
        facts, heard = self.journal.get("audio", utterance["audio"]), None
        for name, metric in self.measures.metrics.items():
            reference = utterance.get("reference") if metric.needs_reference else None
            version = self.journal.versions[id(metric.function)] if metric.function else None
            given = (
                utterance["text"],
                tuple(facts["flags"]),
                facts.get("logprob"),
            )
            made = (metric.name, self.measures.makers[name], version)
            key = key_of(made, facts["digest"], given, reference)
            if self.journal.get("metric", key) is None:
                heard = heard or read_audio(self.journal.folder / utterance["audio"])
                clip = read_audio(self.journal.folder / reference) if reference else None
                self.journal.put(
                    "metric", key, [metric(Utterance(heard[0], heard[1], *given, clip))]
                )
            (utterance["metrics"][name],) = self.journal.get("metric", key)

    def set_transcripts(self, utterances: Iterable[dict[str, Any]]) -> None:
        if self.listening:
            for own in utterances:
                own["transcript"] = self.listening.transcript(own["audio"])
