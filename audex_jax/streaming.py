"""Audio in chunks, each as soon as its frames are settled."""

import math
from collections.abc import Generator, Iterator
from typing import Self

import numpy as np

from audex_jax.audio.clips import Samples
from audex_jax.engine.decoding import Decoding
from audex_jax.engine.jobs import Job
from audex_jax.engine.scheduler import Scheduler
from audex_jax.engine.timing import timed
from audex_jax.generation import Utterance
from audex_jax.speech import Speech


class Chunks:
    """The audio of one piece, while its job runs."""

    def __init__(self, utterance: Utterance, job: Job, first: int, later: int) -> None:
        self._utterance, self._job, self._later = utterance, job, later
        self._decoding, self._taken = Decoding(*utterance.codec, streams=True), list[Samples]()
        self._known = 0
        self._wanted = utterance.codec[0].config.lookahead + (later if utterance.spoken else first)

    @property
    def steps_wanted(self) -> int:
        """The fewest that could complete the next chunk."""
        return math.ceil((self._wanted - self._known) / self._utterance.family.frames_per_step)

    def take(self) -> Samples:
        """The next chunk, which is empty if it is not due. The last one completes the piece."""
        job, frames = self._job, self._utterance.family.frames(self._job.rows)
        self._known = len(frames)
        if self._known < self._wanted and not job.is_done:
            return np.zeros(0, np.float32)
        new_frames = frames[self._decoding.frames_taken :]
        with timed("codec", job.timing):
            self._taken.append(self._decoding.push(new_frames, job.is_done))
        self._wanted = self._known + self._later
        if job.is_done:
            self._utterance.complete(job, lambda _: np.concatenate(self._taken))
        return self._taken[-1].copy()


class SpeechStream(Iterator[Samples]):
    """Float32 chunks that add up to the whole audio. `speech` is set once they have all come."""

    def __init__(self, utterance: Utterance, first_chunk_frames: int, chunk_frames: int) -> None:
        self.sample_rate = utterance.codec[0].config.sample_rate
        self._utterance = utterance
        self._chunks = _stream(utterance, first_chunk_frames, chunk_frames)

    @property
    def speech(self) -> Speech | None:
        return self._utterance.speech if self._utterance.is_done else None

    def __next__(self) -> Samples:
        return next(self._chunks)

    def close(self) -> None:
        """Stop generating and free the request's state."""
        self._chunks.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _stream(utterance: Utterance, first: int, later: int) -> Generator[Samples, None, None]:
    scheduler = Scheduler(utterance.runtime)
    while not utterance.is_done:
        (job,) = utterance.next_jobs()
        scheduler.submit(job)
        chunks = Chunks(utterance, job, first, later)
        while not job.is_done:
            scheduler.advance(chunks.steps_wanted)
            if len(chunk := chunks.take()):
                yield chunk
