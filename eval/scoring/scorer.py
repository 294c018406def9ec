"""Transcribing and measuring stored clips, while later ones are still being spoken."""

from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Self

from tqdm import tqdm

from audex_jax import metrics
from audex_jax.audio.clips import read_audio
from audex_jax.common.provenance import Provenance
from eval.names import key_of
from eval.records import MetricInfo, Utterance
from eval.scoring.judges import Judge
from eval.scoring.metrics import Measure
from eval.storage.journal import Journal, StoredClip
from eval.storage.reuse import ReusePolicy


class StoredScores:
    """The values in a journal that one judge or metric gave."""

    def __init__(
        self, journal: Journal, policy: ReusePolicy, identity: str, provenance: Provenance
    ) -> None:
        self._journal, self._policy = journal, policy
        self.provenance = policy.register(provenance)
        self.journal_key = journal.run_id if provenance.unknowns else identity

    def usable(self, key: str) -> str | None:
        """The provenance of a stored value that may be used, if there is one."""
        stored = list(self._journal.scores.get(key, ()))
        if self.provenance in stored:
            return self.provenance
        if stored and self._policy.accepts("scores", stored[-1:], self.provenance):
            self._policy.note_use("scores", stored[-1], self.provenance)
            return stored[-1]
        return None


def _metric_key(
    journal_key: str, name: str, clip: StoredClip, text: str, reference: str | None
) -> str:
    return key_of(journal_key, name, clip.digest, clip.flags, clip.logprob, text, reference)


def copy_stored_values(
    journal: Journal, name: str, metric: MetricInfo, utterances: list[Utterance]
) -> None:
    """Give the utterances the values that are stored of a metric which is not at hand."""
    for utterance in utterances:
        clip = journal.clips[utterance.audio]
        for reference in (None, utterance.reference):  # only some metrics are of the reference
            key = _metric_key(metric.journal_key, name, clip, utterance.text, reference)
            for provenance, value in journal.scores.get(key, {}).items():
                utterance.metrics[name], utterance.provenance[name] = value, provenance


class Scorer:
    """Fills in the utterances that are added inside its `with` block, by the block's end.

    The judge hears the clips in batches, and each distinct one once. If it cannot have a thread,
    it works between the engine's steps.
    """

    def __init__(
        self,
        judge: Judge | None,
        measures: Mapping[str, Measure],
        journal: Journal,
        policy: ReusePolicy,
        total: int,
        progress: bool,
    ) -> None:
        self._judge, self._measures, self._journal = judge, measures, journal
        self._stores = {
            name: StoredScores(journal, policy, measure.identity, measure.provenance)
            for name, measure in measures.items()
        }
        if judge:
            self._transcripts = StoredScores(journal, policy, judge.info.identity, judge.provenance)
        self._thread, self._queued = ThreadPoolExecutor(1, "audex-judge"), deque[Future[None]]()
        self._bar = tqdm(desc="measuring", total=total, unit="clip", disable=not progress)
        self._batch: dict[str, str] = {}  # paths by key
        self._awaiting: dict[str, list[Utterance]] = {}  # their transcripts, by key

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        try:
            if not error:
                self._finish()
        finally:
            self._thread.shutdown(cancel_futures=True)
            self._bar.close()

    @property
    def metric_infos(self) -> dict[str, MetricInfo]:
        return {
            name: MetricInfo(
                measure.description,
                measure.identity,
                self._stores[name].journal_key,
                measure.built_in,
            )
            for name, measure in self._measures.items()
        }

    def add(self, utterance: Utterance) -> None:
        clip = self._journal.clips[utterance.audio]
        if self._judge and "silent" not in clip.flags:
            self._transcribe_later(self._judge, utterance, clip)
        else:
            self._bar.update()
        self._measure(utterance, clip)

    def _measure(self, utterance: Utterance, clip: StoredClip) -> None:
        journal = self._journal
        read = cache(lambda path: read_audio(journal.folder / path))
        for name, measure in self._measures.items():
            store = self._stores[name]
            reference = utterance.reference if measure.metric.needs_reference else None
            key = _metric_key(store.journal_key, name, clip, utterance.text, reference)
            provenance = store.usable(key)
            if provenance is None:
                samples, rate = read(utterance.audio)
                voice = read(reference) if reference else None
                take = metrics.Utterance(
                    samples, rate, utterance.text, tuple(clip.flags), clip.logprob, voice
                )
                provenance = store.provenance
                journal.put_score(key, provenance, measure.metric(take))
            utterance.metrics[name] = journal.scores[key][provenance]
            utterance.provenance[name] = provenance

    def _transcribe_later(self, judge: Judge, utterance: Utterance, clip: StoredClip) -> None:
        key = key_of(self._transcripts.journal_key, clip.digest)
        stored = self._transcripts.usable(key)
        utterance.provenance["transcript"] = stored or self._transcripts.provenance
        if stored or key in self._awaiting:
            self._bar.update()
        else:
            self._batch[key] = utterance.audio
        self._awaiting.setdefault(key, []).append(utterance)
        if len(self._batch) == judge.batch_size():
            self._submit(judge)
        while self._queued and self._queued[0].done():
            self._queued.popleft().result()  # a judge that fails stops the speaking too

    def _submit(self, judge: Judge) -> None:
        batch, self._batch = self._batch, {}

        def transcribe() -> None:
            clips = [read_audio(self._journal.folder / path) for path in batch.values()]
            for key, text in zip(batch, judge.transcribe(clips), strict=True):
                self._journal.put_score(key, self._transcripts.provenance, text)
            self._bar.update(len(batch))

        if judge.is_thread_safe:
            self._queued.append(self._thread.submit(transcribe))
        else:
            transcribe()

    def _finish(self) -> None:
        if self._judge and self._batch:
            self._submit(self._judge)
        while self._queued:
            self._queued.popleft().result()
        for key, utterances in self._awaiting.items():
            for utterance in utterances:
                provenance = str(utterance.provenance["transcript"])
                utterance.transcript = self._journal.scores[key][provenance]
