"""Speaking a request: its pieces one after another, alone, in a batch or as a stream."""

import math
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from audex_jax.audio.clips import Samples
from audex_jax.engine.decoding import STREAM_BLOCK, WHOLE_BLOCK, Decoding
from audex_jax.engine.jobs import Job
from audex_jax.engine.options import Options
from audex_jax.engine.runtime import Runtime
from audex_jax.engine.scheduler import Scheduler
from audex_jax.engine.timing import Timing, timed
from audex_jax.errors import AudexError, GenerationError
from audex_jax.families.base import Family
from audex_jax.speech import Speech, joined
from audex_jax.state import State
from audex_jax.text.splitting import spoken_size
from audex_jax.voice import Voice
from modeling.codecs import Codec
from modeling.weights import Params
from sampling.step import Program

# With `max_steps_per_char`, even one word gets this many steps for its pauses and its ending.
STEP_ALLOWANCE = 48


@dataclass(eq=False)
class Utterance:
    """A checked request, and the pieces of it that have been spoken."""

    text: str
    options: Options
    family: Family[Any]
    runtime: Runtime
    codec: tuple[Codec, Params]
    program: Program
    voice: Voice | None = None
    state: State | None = None
    setup: Timing = field(default_factory=Timing)
    spoken: list[Speech] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.texts = self.family.split(self.text) if self.options["split"] else [self.text]
        for index in range(len(self.texts)):
            self._job(index)  # a piece that cannot be spoken fails before any is

    @property
    def is_done(self) -> bool:
        return len(self.spoken) == len(self.texts)

    @property
    def speech(self) -> Speech:
        return joined(self.text, self.spoken, self.options)

    def next_job(self) -> Job:
        return self._job(len(self.spoken))

    def decoding(self, block: int = WHOLE_BLOCK) -> Decoding:
        return Decoding(*self.codec, block)

    def frames_of(self, job: Job) -> np.ndarray:
        frames = self.family.frames(job.rows)
        if job.is_done and not len(frames):
            raise GenerationError(
                f"the model gave no audio for {self.texts[len(self.spoken)]!r:.60}: "
                f"it stopped after {job.steps} steps ({job.stop_reason})"
            )
        return frames

    def complete(self, job: Job, audio: Samples | None = None) -> None:
        """Record a finished job as the next piece, decoding it unless it was streamed."""
        text, frames = self.texts[len(self.spoken)], self.frames_of(job)
        if audio is None:
            with timed("codec", job.timing):
                audio = self.family.finish(self.decoding().push(frames, final=True), self.options)
        timing = job.timing if self.spoken else job.timing + self.setup
        rate = self.codec[0].config.sample_rate
        self.spoken.append(
            Speech(
                text,
                audio,
                rate,
                frames,
                job.prompt.ids,
                job.rows,
                job.stop_reason,
                self.options,
                timing,
            )
        )
        if self.voice is None and len(self.spoken) == 1 and not self.is_done:
            self.voice = self.family.voice_of_first_piece(text, frames)

    def _job(self, index: int) -> Job:
        text, options = self.texts[index], self.options
        if per_char := options["max_steps_per_char"]:
            by_length = STEP_ALLOWANCE + math.ceil(per_char * spoken_size(text))
            options = options | {"max_steps": min(options["max_steps"], by_length)}
        prompt = self.family.prompt(text, self.voice, self.program.plan.lanes)
        job = self.runtime.job(self.program, prompt, options, piece=index)
        if self.state:
            job.head_start = self.state.head_start(self.program, prompt)
        return job


def speak_all(
    scheduler: Scheduler, unspoken: dict[int, Utterance]
) -> Iterator[tuple[int, Speech | AudexError]]:
    """Each utterance's key and outcome, as they finish. One failure does not stop the others.

    Finished utterances leave `unspoken`, so their audio is the caller's to keep or drop.
    """
    owners: dict[Job, int] = {}

    def submit(key: int, urgent: bool) -> None:
        job = unspoken[key].next_job()
        owners[job] = key
        scheduler.submit(job, urgent=urgent)

    for key in unspoken:
        submit(key, urgent=False)
    while scheduler.is_busy:
        for job in scheduler.advance():
            key = owners.pop(job)
            outcome: Speech | AudexError
            try:
                unspoken[key].complete(job)
                if not unspoken[key].is_done:
                    submit(key, urgent=True)
                    continue
                outcome = unspoken[key].speech
            except AudexError as error:
                outcome = error
            del unspoken[key]
            yield key, outcome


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
    scheduler, lookahead = Scheduler(utterance.runtime), utterance.codec[0].config.lookahead
    size = first
    while not utterance.is_done:
        job, decoding, chunks = utterance.next_job(), utterance.decoding(STREAM_BLOCK), []
        scheduler.submit(job)
        wanted, known = lookahead + size, 0
        while not job.is_done:
            scheduler.advance(wanted - known)  # a step gives one frame at most
            frames = utterance.frames_of(job)
            known = len(frames)
            if known < wanted and not job.is_done:
                continue
            with timed("codec", job.timing):
                chunks.append(decoding.push(frames[decoding.frames_taken :], job.is_done))
            if job.is_done:
                utterance.complete(job, np.concatenate(chunks))
            if len(chunks[-1]):
                yield chunks[-1].copy()
            size = later
            wanted += size
