"""A request for speech: its pieces one after another, and the takes of each."""

import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from audex_jax.common.errors import GenerationError
from audex_jax.common.timing import Timing, timed
from audex_jax.data.voices import Voice
from audex_jax.engine.codec import CodecRunner
from audex_jax.engine.jobs import AudioOutput, Job, Prompt
from audex_jax.engine.runtime import Runtime
from audex_jax.families.abilities import SupportsPostprocessing, unpack_rows
from audex_jax.families.base import Family, build_prompt
from audex_jax.families.inputs import Conditions
from audex_jax.options.speech import SpeechOptions
from audex_jax.synthesis.scorers import Scorer
from audex_jax.synthesis.speech import Speech, join_pieces
from audex_jax.synthesis.takes import Take, flags_of
from audex_jax.text.splitting import check_text, spoken_size
from sampling.step import DecodeConfig

# With `max_steps_per_char`, even one word gets this many steps for its pauses and its ending.
STEP_ALLOWANCE = 48


class ChunkFrames(NamedTuple):
    """How many frames the chunks of a stream hold."""

    first: int
    later: int


@dataclass(frozen=True, eq=False, repr=False)
class SpeechSetup:
    """All that a request needs besides its text."""

    family: Family[Any]
    runtime: Runtime
    decoder: CodecRunner
    config: DecodeConfig
    conditions: Conditions
    chunk_frames: ChunkFrames | None  # None unless it streams
    selector: Scorer | None  # of the best take
    is_sound: bool
    timing: Timing  # of encoding the voices, which the first piece reports

    @property
    def options(self) -> SpeechOptions:
        return self.conditions.options

    def validate(self) -> None:
        """Raise an `InputError` if no text could be spoken with this setup."""
        self.family.validate(self.conditions)
        if self.options.state:
            self.options.state.validate(self.config)
        if self.conditions.voices or self.options.previous_takes:  # which may fill the context
            self.runtime.room_after(self.prompt(text=""))

    def prompt(self, text: str, earlier: Sequence[Speech] = ()) -> Prompt:
        """Return the prompt for one piece, which may quote the `earlier` ones."""
        quoted = tuple(Voice(self.family.name, piece.frames, piece.text) for piece in earlier)
        return build_prompt(self.family, text, replace(self.conditions, earlier=quoted))

    def job(self, text: str, prompt: Prompt, piece: int = 0, take: int = 0) -> Job:
        """Return the job for one take of one piece."""
        options = self.options
        if options.max_steps_per_char:
            by_length = STEP_ALLOWANCE + math.ceil(options.max_steps_per_char * spoken_size(text))
            options = replace(options, max_steps=min(options.max_steps, by_length))
        chunk_frames = self.chunk_frames
        if chunk_frames and piece > 0:  # only the very first chunk is hurried
            chunk_frames = ChunkFrames(chunk_frames.later, chunk_frames.later)
        family = self.family
        job = self.runtime.job(self.config, prompt, options, piece, take)
        job.output = AudioOutput(self.decoder, family.frames, family.frames_per_step, chunk_frames)
        job.earlier_pieces = family.earlier_pieces
        if options.state:
            job.head_start = options.state.head_start(self.config, prompt)
        return job


class SpeechRequest:
    """A checked request, made by `TTS.request`. An engine may run it any number of times."""

    def __init__(self, text: str, setup: SpeechSetup) -> None:
        self.text = check_text(text)
        self.setup = setup
        self.texts = [self.text]  # of the pieces
        if setup.options.split:
            self.texts = setup.family.split(self.text, setup.options.language)
        self.first_prompt = setup.prompt(self.texts[0])

        # Weights that hold NaN, or a piece that cannot be spoken, fail before any piece is spoken.
        setup.runtime.notice_changes()
        self._validate(self.first_prompt)
        for piece_text in self.texts[1:]:
            self._validate(setup.prompt(piece_text))

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The numeric options, as `Speech.settings` shows them."""
        return dict(self.setup.options.scalars)

    def first_job(self) -> Job:
        """Return the job for the first take of the first piece."""
        return self.setup.job(self.texts[0], self.first_prompt)

    def rounds(self) -> Generator[list[Job], None, Speech]:
        """Speak the pieces in turn, and return their joined speech.

        The engine runs each list of jobs that this yields, and resumes it when they have finished.
        """
        pieces: list[Speech] = []
        for text in self.texts:
            piece = yield from self._speak_piece(text, pieces)
            pieces.append(piece)
        return join_pieces(self.text, pieces)

    def _validate(self, prompt: Prompt) -> None:
        """Raise if `prompt` fills the context, or does not start with the rows of the `state`."""
        self.setup.runtime.room_after(prompt)
        if state := self.setup.options.state:
            state.head_start(self.setup.config, prompt)

    def _speak_piece(self, text: str, earlier: list[Speech]) -> Generator[list[Job], None, Speech]:
        """Speak a piece until its best take has no flag or the retries are used up."""
        prompt = self.setup.prompt(text, earlier) if earlier else self.first_prompt
        piece = len(earlier)
        speeches: dict[Take, Speech] = {}
        for _ in range(1 + self.setup.options.retries):
            indices = range(len(speeches), len(speeches) + self.setup.options.best_of)
            jobs = [self.setup.job(text, prompt, piece, index) for index in indices]
            yield jobs
            for index, job in zip(indices, jobs, strict=True):
                speech = self._speech_of(job, text)
                take = self._take_of(speech, piece, index)
                speeches[take] = speech
            best_take = min(speeches, key=lambda take: take.penalty)
            if not best_take.flags:
                break

        best = speeches[best_take]
        if not len(best.audio):
            error = GenerationError(
                f"the model gave no audio for {text!r:.60} in {len(speeches)} take(s): "
                f"it stopped after {len(best.rows)} steps ({best.stop_reason})"
            )
            error.speech = best
            raise error
        setup_timing = Timing() if earlier else self.setup.timing
        timing = sum((speech.timing for speech in speeches.values()), setup_timing)
        takes = tuple(replace(take, is_kept=take is best_take) for take in speeches)
        return replace(best, takes=takes, timing=timing)

    def _take_of(self, speech: Speech, piece: int, index: int) -> Take:
        """Return the record of one take, with its score if takes are compared."""
        take = Take(piece, index, speech.seconds, speech.stop_reason, speech.flags)
        selector = self.setup.selector
        score = selector.score(speech) if selector else None
        if selector is None or score is None:
            return take
        return replace(take, score=score, cer=-score if selector.name == "cer" else None)

    def _speech_of(self, job: Job, text: str) -> Speech:
        """Return the speech of a finished job, whose audio the engine has decoded."""
        setup = self.setup
        family = setup.family
        audio = job.audio
        if len(audio) and isinstance(family, SupportsPostprocessing):
            with timed("codec", job.timing):
                audio = family.postprocess(audio, setup.options)
        sample_rate = setup.decoder.config.sample_rate
        rows = job.rows
        unpacked = unpack_rows(family, rows)
        return Speech(
            text=text,
            audio=audio,
            sample_rate=sample_rate,
            frames=family.frames(rows),
            prompt_ids=job.prompt.ids,
            rows=unpacked.rows,
            stop_reason=job.stop_reason,
            settings=self.settings,
            timing=job.timing,
            flags=flags_of(audio, sample_rate, None if setup.is_sound else text, job.stop_reason),
            stop_probabilities=unpacked.stop_probabilities,
            logprobs=np.array(job.log_probabilities, "f4") if job.config.spec.records else None,
            negative_prompt=setup.options.negative_prompt,
            is_sound=setup.is_sound,
        )
