"""Speaking a request: its pieces one after another, alone or in a batch."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from audex_jax.audio.clips import Samples
from audex_jax.engine.caching import BoundedCache, content_digest
from audex_jax.engine.decoding import Decoding, Frames
from audex_jax.engine.jobs import Job
from audex_jax.engine.options import SCALARS
from audex_jax.engine.runtime import Runtime
from audex_jax.engine.scheduler import Scheduler
from audex_jax.engine.timing import Timing, timed
from audex_jax.errors import AudexError, GenerationError, InputError
from audex_jax.families.base import Conditions, Family
from audex_jax.speech import Speech, joined
from audex_jax.state import State
from audex_jax.takes import Listen, Take, flags_of, judged_cer
from audex_jax.text.splitting import spoken_size
from audex_jax.voice import Voice
from modeling.codecs import Codec
from modeling.weights import Params
from sampling.step import Program

# With `max_steps_per_char`, even one word gets this many steps for its pauses and its ending.
STEP_ALLOWANCE = 48
KEPT_AUDIO_BYTES = 2**25


@dataclass(eq=False)
class Utterance:
    """A checked request, and the pieces of it that have been spoken."""

    text: str
    family: Family[Any]
    runtime: Runtime
    codec: tuple[Codec, Params]
    program: Program
    given: Conditions
    state: State | None = None
    judge: Listen | None = None
    unbilled: Timing = field(default_factory=Timing)  # time that the next piece will report
    spoken: list[Speech] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.options = self.given.options
        self.settings = {name: value for name, value in self.options.items() if name in SCALARS}
        self.texts = self.family.split(self.text) if self.options["split"] else [self.text]
        self._round: dict[Job, Speech | None] = {}
        self._attempts: list[tuple[Speech, Take]] = []
        for piece in range(len(self.texts)):
            self._job(piece, take=0)  # a piece that cannot be spoken fails before any is

    @property
    def is_done(self) -> bool:
        return len(self.spoken) == len(self.texts)

    @property
    def is_waiting(self) -> bool:
        return None in self._round.values()

    @property
    def speech(self) -> Speech:
        return joined(self.text, self.spoken, self.settings)

    def check_streams(self) -> None:
        for name, off in (("normalize_loudness", False), ("retries", 0), ("best_of", 1)):
            if self.options.get(name, off) != off:
                raise InputError(f"{name} needs the whole audio, so it cannot be streamed")

    def next_jobs(self) -> list[Job]:
        """The next round of takes of the next piece."""
        takes = range(first := len(self._attempts), first + self.options.get("best_of", 1))
        self._round = dict.fromkeys(self._job(len(self.spoken), take) for take in takes)
        return list(self._round)

    def complete(self, job: Job, decode: Callable[[Frames], Samples]) -> None:
        """Record a finished job."""
        text, frames = self.texts[len(self.spoken)], self.family.frames(job.rows)
        audio = np.zeros(0, np.float32)
        if len(frames):
            with timed("codec", job.timing):
                audio = self.family.finish(decode(frames), self.options)
        rate, is_speech = self.codec[0].config.sample_rate, "best_of" in self.options
        flags = flags_of(audio, rate, text if is_speech else None, job.stop_reason)
        logprobs = np.array(job.log_probabilities, np.float32)
        self.unbilled += job.timing
        self._round[job] = Speech(
            text=text,
            audio=audio,
            sample_rate=rate,
            frames=frames,
            prompt_ids=job.prompt.ids,
            stop_reason=job.stop_reason,
            settings=self.settings,
            timing=job.timing,
            flags=flags,
            logprobs=logprobs if job.program.plan.records else None,
            **self.family.reported(job.rows),
        )
        if not self.is_waiting:
            self._end_round([speech for speech in self._round.values() if speech])

    def _end_round(self, speeches: list[Speech]) -> None:
        """Keep the best take, unless it is flagged and there are retries left."""
        piece, judge = len(self.spoken), self.judge if len(speeches) > 1 else None
        for speech in speeches:
            take = Take(
                piece, len(self._attempts), speech.seconds, speech.stop_reason, speech.flags
            )
            if judge:
                cer = judged_cer(judge, speech.text, speech.audio, speech.sample_rate)
                take = replace(take, cer=cer)
            self._attempts.append((speech, take))
        best, kept = min(self._attempts, key=lambda attempt: attempt[1].demerit)
        if kept.flags and len(self._attempts) <= self.options["retries"] * len(speeches):
            return
        if not len(best.audio):
            raise GenerationError(
                f"the model gave no audio for {best.text!r:.60} in {len(self._attempts)} take(s): "
                f"it stopped after {len(best.rows)} steps ({best.stop_reason})"
            )
        takes = tuple(replace(take, is_kept=take is kept) for _, take in self._attempts)
        self.spoken.append(replace(best, takes=takes, timing=self.unbilled))
        self._attempts, self.unbilled = [], Timing()

    def _job(self, piece: int, take: int) -> Job:
        text, options = self.texts[piece], self.options
        if per_char := options["max_steps_per_char"]:
            by_length = STEP_ALLOWANCE + math.ceil(per_char * spoken_size(text))
            options = options | {"max_steps": min(options["max_steps"], by_length)}
        earlier = tuple(Voice(self.family.name, own.frames, own.text) for own in self.spoken)
        prompt = self.family.prompt(text, replace(self.given, earlier=earlier))
        job = self.runtime.job(self.program, prompt, options, piece, take)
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
    # The utterances share a codec, and the cells of a sweep often draw the very same frames.
    decoded: BoundedCache[Samples] = BoundedCache(KEPT_AUDIO_BYTES)

    def decode(codec: tuple[Codec, Params], frames: Frames) -> Samples:
        whole = partial(Decoding(*codec).push, frames, final=True)
        return decoded.get(content_digest(frames), whole).copy()

    def submit(key: int, urgent: bool) -> None:
        for job in unspoken[key].next_jobs():
            owners[job] = key
            scheduler.submit(job, urgent=urgent)

    def outcome_of(key: int, job: Job) -> Speech | AudexError | None:
        utterance = unspoken[key]
        try:
            utterance.complete(job, partial(decode, utterance.codec))
            if not utterance.is_done and not utterance.is_waiting:
                submit(key, urgent=True)
        except AudexError as error:
            return error
        return utterance.speech if utterance.is_done else None

    for key in unspoken:
        submit(key, urgent=False)
    while scheduler.is_busy:
        for job in scheduler.advance():
            if (key := owners.pop(job)) in unspoken and (outcome := outcome_of(key, job)):
                del unspoken[key]
                yield key, outcome
