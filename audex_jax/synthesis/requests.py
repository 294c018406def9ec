"""A request for speech: its pieces one after another, and the takes of each."""

import math
from collections.abc import Generator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np

from audex_jax.common.errors import GenerationError, InputError
from audex_jax.common.timing import Timing, timed
from audex_jax.data.voices import Voice
from audex_jax.engine.codec import CodecRunner
from audex_jax.engine.jobs import AudioOutput, Job, Prompt
from audex_jax.engine.runtime import Runtime
from audex_jax.families.base import Conditions, Family
from audex_jax.options.schema import Options, numeric
from audex_jax.synthesis.scorers import Scorer
from audex_jax.synthesis.speech import Speech, joined
from audex_jax.synthesis.state import State
from audex_jax.synthesis.takes import Take, flags_of
from audex_jax.text.splitting import spoken_size
from sampling.step import DecodeConfig

# With `max_steps_per_char`, even one word gets this many steps for its pauses and its ending.
STEP_ALLOWANCE = 48
NEEDS_WHOLE_AUDIO = {"normalize_loudness": False, "retries": 0, "best_of": 1}  # and when it is off


@dataclass(frozen=True, eq=False, repr=False)
class SpeechRequest:
    """A checked request, made by `TTS.request`. An engine may run it any number of times."""

    text: str
    family: Family[Any]
    runtime: Runtime
    decoder: CodecRunner
    config: DecodeConfig
    given: Conditions
    chunk_frames: tuple[int, int] | None = None  # of the first and of later chunks, if it streams
    state: State | None = None
    selector: Scorer | None = None  # of the best take
    setup: Timing = field(default_factory=Timing)  # the first piece reports it

    def __post_init__(self) -> None:
        for name, off in NEEDS_WHOLE_AUDIO.items():
            if self.chunk_frames and self.options.get(name, off) != off:
                raise InputError(f"{name} needs the whole audio, so it cannot be streamed")
        self.runtime.notice_changes()
        for text in self.texts:  # a piece that cannot be spoken fails before any is
            prompt = self._prompt(text, [])
            self.runtime.room_after(prompt)
            if self.state:
                self.state.head_start(self.config, prompt)

    @property
    def options(self) -> Options:
        return self.given.options

    @cached_property
    def settings(self) -> Options:
        return numeric(self.options)

    @cached_property
    def texts(self) -> list[str]:
        language = self.options.get("language")
        return self.family.split(self.text, language) if self.options["split"] else [self.text]

    def rounds(self) -> Generator[list[Job], None, Speech]:
        spoken: list[Speech] = []
        for text in self.texts:
            spoken.append((yield from self._best_take(text, spoken)))
        return joined(self.text, spoken, self.settings)

    def _best_take(self, text: str, spoken: list[Speech]) -> Generator[list[Job], None, Speech]:
        """Keep the best take, unless it is flagged and there are retries left."""
        attempts: dict[Take, Speech] = {}
        for retries in count():
            takes = range(len(attempts), len(attempts) + self.options.get("best_of", 1))
            yield (jobs := [self._job(text, spoken, take) for take in takes])
            for take, job in zip(takes, jobs, strict=True):
                own = self._speech(text, job)
                attempts[self._described(own, len(spoken), take)] = own
            kept = min(attempts, key=lambda take: take.demerit)
            if not kept.flags or retries == self.options["retries"]:
                break
        if not len((best := attempts[kept]).audio):
            error = GenerationError(
                f"the model gave no audio for {text!r:.60} in {len(attempts)} take(s): "
                f"it stopped after {len(best.rows)} steps ({best.stop_reason})"
            )
            error.speech = best
            raise error
        timing = sum((own.timing for own in attempts.values()), Timing() if spoken else self.setup)
        listed = tuple(replace(take, is_kept=take is kept) for take in attempts)
        return replace(best, takes=listed, timing=timing)

    def _described(self, speech: Speech, piece: int, index: int) -> Take:
        take = Take(piece, index, speech.seconds, speech.stop_reason, speech.flags)
        if not self.selector or (score := self.selector.score(speech)) is None:
            return take
        return replace(take, score=score, cer=-score if self.selector.name == "cer" else None)

    @cached_property
    def first_prompt(self) -> Prompt:
        return self.family.guided_prompt(self.texts[0], self.given)

    def _prompt(self, text: str, spoken: list[Speech]) -> Prompt:
        if not spoken and text == self.texts[0]:
            return self.first_prompt
        earlier = tuple(Voice(self.family.name, piece.frames, piece.text) for piece in spoken)
        return self.family.guided_prompt(text, replace(self.given, earlier=earlier))

    def _job(self, text: str, spoken: list[Speech], take: int) -> Job:
        family, options = self.family, self.options
        if per_char := options["max_steps_per_char"]:
            by_length = STEP_ALLOWANCE + math.ceil(per_char * spoken_size(text))
            options = options | {"max_steps": min(options["max_steps"], by_length)}
        prompt = self._prompt(text, spoken)
        job = self.runtime.job(self.config, prompt, options, len(spoken), take)
        chunks = self.chunk_frames
        if chunks and spoken:  # only the very first chunk is hurried
            chunks = (chunks[1], chunks[1])
        job.output = AudioOutput(self.decoder, family.frames, family.frames_per_step, chunks)
        job.head_start = self.state.head_start(self.config, prompt) if self.state else None
        job.earlier_pieces = family.earlier_pieces
        return job

    def _speech(self, text: str, job: Job) -> Speech:
        audio, rate, rows = job.audio, self.decoder.config.sample_rate, job.rows
        if len(audio):
            with timed("codec", job.timing):
                audio = self.family.finish(audio, self.options)
        is_speech = "best_of" in self.options
        return Speech(
            text=text,
            audio=audio,
            sample_rate=rate,
            frames=self.family.frames(rows),
            prompt_ids=job.prompt.ids,
            stop_reason=job.stop_reason,
            settings=self.settings,
            timing=job.timing,
            flags=flags_of(audio, rate, text if is_speech else None, job.stop_reason),
            logprobs=np.array(job.log_probabilities, "f4") if job.config.spec.records else None,
            **self.family.reported(rows),
        )
