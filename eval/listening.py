"""Transcribing clips while later ones are still being spoken."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

from audex_jax.audio.clips import read_audio
from eval.journal import Journal, key_of
from eval.judges import Judge


class Listening:
    """The judge hears the stored files in batches, and each distinct one once.

    A judge that cannot have a thread works between the engine's steps, with a block in flight.
    """

    def __init__(self, judge: Judge, journal: Journal, report: Callable[[int], object]) -> None:
        self._judge, self._journal, self._report = judge, journal, report
        self._version = judge.version_in(journal)
        self._batch_size = judge.batch_size()
        self._thread, self._queued = ThreadPoolExecutor(1, "audex-judge"), deque[Future[None]]()
        self._seen: set[str] = set()
        self._batch: dict[str, str] = {}  # paths by key

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        try:
            if not error:
                self._submit()
                while self._queued:
                    self._queued.popleft().result()
        finally:
            self._thread.shutdown(cancel_futures=True)

    def add(self, path: str) -> None:
        facts = self._journal.get("audio", path)
        is_new = (key := self._key(path)) not in self._seen and "silent" not in facts["flags"]
        if is_new and self._journal.get("transcript", key) is None:
            self._seen.add(key)
            self._batch[key] = path
        else:
            self._report(1)
        if len(self._batch) == self._batch_size:
            self._submit()
        while self._queued and self._queued[0].done():
            self._queued.popleft().result()  # a judge that fails stops the speaking too

    def transcript(self, path: str) -> str:
        return self._journal.get("transcript", self._key(path)) or ""

    def _key(self, path: str) -> str:
        return key_of(self._version, self._journal.get("audio", path)["digest"])

    def _submit(self) -> None:
        batch, self._batch = self._batch, {}
        if batch and self._judge.is_thread_safe:
            self._queued.append(self._thread.submit(self._hear, batch))
        elif batch:
            self._hear(batch)

    def _hear(self, batch: dict[str, str]) -> None:
        clips = [read_audio(self._journal.folder / path) for path in batch.values()]
        for key, text in zip(batch, self._judge.transcribe(clips), strict=True):
            self._journal.put("transcript", key, text)
        self._report(len(batch))
