"""Transcribing and measuring stored clips, while later ones are still being spoken."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from tqdm import tqdm

from audex_jax import metrics
from audex_jax.audio.clips import read_audio
from eval.names import key_of
from eval.records import Utterance
from eval.scoring.judges import Judge
from eval.scoring.metrics import Measure
from eval.storage.reuse import StoredWork


class ScoreQueue:
    """The work of one judge or metric. It scores each distinct input once, in batches."""

    def __init__(
        self,
        store: StoredWork,
        name: str,
        maker: Judge | Measure,
        score: Callable[[list[Utterance]], Sequence[Any]],
        batch_size: int = 1,
        thread: ThreadPoolExecutor | None = None,  # without one it works between the engine's steps
    ) -> None:
        self._store, self._name, self._provenance = store, name, store.begin(maker.provenance)
        self._identity = store.run_id if maker.provenance.unknowns else maker.info.identity
        self._score, self._batch_size, self._thread = score, batch_size, thread
        self._batch: dict[str, Utterance] = {}  # by the key of its score
        self._seen: set[str] = set()
        self._added: list[tuple[Utterance, str, str]] = []  # with that key, and its provenance
        self._running: deque[Future[None]] = deque()

    def add(self, utterance: Utterance, inputs: Any) -> None:
        key = key_of(self._identity, self._name, inputs)
        stored = self._store.usable_score(self._name, key, self._provenance)
        if not stored and key not in self._seen:
            self._seen.add(key)
            self._batch[key] = utterance
        self._added.append((utterance, key, stored or self._provenance))
        if len(self._batch) == self._batch_size:
            self._submit()
        while self._running and self._running[0].done():
            self._running.popleft().result()  # a judge that fails stops the speaking too

    def finish(self, progress: bool) -> None:
        """Wait for all the scores, and give each to its utterance."""
        if self._batch:
            self._submit()
        is_shown = progress and self._running
        for future in tqdm(self._running, "transcribing", unit="batch", disable=not is_shown):
            future.result()
        for utterance, key, provenance in self._added:
            utterance.set_score(self._name, self._store.scores[key][provenance], provenance)

    def _submit(self) -> None:
        batch, self._batch = self._batch, {}
        if self._thread:
            self._running.append(self._thread.submit(self._store_scores, batch))
        else:
            self._store_scores(batch)

    def _store_scores(self, batch: dict[str, Utterance]) -> None:
        for key, value in zip(batch, self._score(list(batch.values())), strict=True):
            self._store.put_score(key, self._provenance, value)


def score(
    utterances: Iterable[Utterance],
    judge: Judge | None,
    measures: Mapping[str, Measure],
    store: StoredWork,
    progress: bool,
) -> None:
    """Give the utterances their transcripts and metrics, as they arrive."""
    thread, queues = ThreadPoolExecutor(1, "audex-judge"), {}
    for name, measure in measures.items():
        queues[name] = ScoreQueue(store, name, measure, partial(_measure, store, measure.metric))
    if judge:
        transcribe = partial(_transcribe, store, judge)
        its_thread = thread if judge.is_thread_safe else None
        queues["transcript"] = ScoreQueue(
            store, "transcript", judge, transcribe, judge.batch_size(), its_thread
        )
    try:
        for utterance in utterances:
            clip = store.clips[utterance.audio]
            if judge and "silent" not in clip.flags:
                queues["transcript"].add(utterance, clip.digest)
            for name, measure in measures.items():
                reference = utterance.reference if measure.metric.needs_reference else None
                inputs = (clip.digest, clip.flags, clip.logprob, utterance.text, reference)
                queues[name].add(utterance, inputs)
        for queue in queues.values():
            queue.finish(progress)
    finally:
        thread.shutdown(cancel_futures=True)


def copy_values(
    store: StoredWork, name: str, sources: Sequence[Utterance], utterances: Sequence[Utterance]
) -> None:
    """Give the utterances the values of a metric that equal ones among the `sources` have."""

    def inputs_of(utterance: Utterance) -> tuple[str | None, ...]:
        clip = store.clips.get(utterance.audio)
        return clip.digest if clip else None, utterance.text, utterance.reference

    measured = {inputs_of(source): source for source in sources if name in source.metrics}
    for utterance in utterances:
        if source := measured.get(inputs_of(utterance)):
            utterance.set_score(name, source.metrics[name], source.provenance.get(name))
            store.reused[name] = ["a function that this run was not given"]


def _transcribe(store: StoredWork, judge: Judge, utterances: list[Utterance]) -> list[str]:
    return judge.transcribe([read_audio(store.folder / take.audio) for take in utterances])


def _measure(store: StoredWork, metric: metrics.Metric, utterances: list[Utterance]) -> list[Any]:
    (utterance,) = utterances
    samples, rate = read_audio(store.folder / utterance.audio)
    clip, voice = store.clips[utterance.audio], None
    if metric.needs_reference and utterance.reference:
        voice = read_audio(store.folder / utterance.reference)
    take = metrics.MeasuredTake(
        samples, rate, utterance.text, tuple(clip.flags), clip.logprob, voice
    )
    return [metric(take)]
