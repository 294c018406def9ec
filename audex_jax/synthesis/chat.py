"""Requests for a model's words: a transcript, or a reply that may also be spoken."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from jaxtyping import Int

from audex_jax.common.errors import GenerationError
from audex_jax.engine.jobs import Job, StopReason
from audex_jax.engine.runtime import Runtime
from audex_jax.engine.specs import spec_for
from audex_jax.families.base import AudioEmbeddings, Family, TextPrompt, Turn
from audex_jax.options.schema import SAMPLER_DEFAULTS, Options, checked, completed
from audex_jax.synthesis.requests import SpeechRequest
from audex_jax.synthesis.speech import Speech, Transcript
from audex_jax.text.splitting import has_words

GREEDY: Options = {"temperature": 0.0, "max_steps": 256}
REASONING_TRIES = 3


@dataclass(frozen=True, eq=False)
class Reply:
    """What `TTS.chat` answered. As a string it is its `text`."""

    text: str
    reasoning: str
    transcripts: tuple[str, ...]  # of the messages that held only audio
    prompt_ids: Int[np.ndarray, " P"] = field(repr=False)
    token_ids: Int[np.ndarray, " steps"] = field(repr=False)
    stop_reason: StopReason
    speech: Speech | None = None

    def __str__(self) -> str:
        return self.text


def text_job(runtime: Runtime, asked: TextPrompt, what: str, given: Options, take: int = 0) -> Job:
    """It is greedy, unless the prompt's own defaults or `given` say otherwise."""
    defaults = SAMPLER_DEFAULTS | GREEDY | asked.defaults
    options = completed(checked(given), defaults, what, asked.head.logits_shape)
    config = runtime.decode_config(asked.head, spec_for(asked.head, options))
    return runtime.job(config, asked.prompt, options, take=take)


def tokens_of(job: Job) -> Int[np.ndarray, " steps"]:
    return np.asarray(getattr(job.rows, "token", job.rows))


@dataclass(frozen=True, eq=False, repr=False)
class TranscriptionRequest:
    """A checked request, made by `TTS.transcription_request`."""

    family: Family[Any]
    runtime: Runtime
    heard: AudioEmbeddings
    question: str | None
    options: Options

    def __post_init__(self) -> None:
        self._job()

    def rounds(self) -> Generator[list[Job], None, Transcript]:
        yield [job := self._job()]
        reply = self.family.tokenizer.decode(tokens_of(job).tolist()).strip()
        text = reply if self.question else self.family.words_of(reply)
        return Transcript(text, tokens_of(job), reply, job.stop_reason)

    def _job(self) -> Job:
        asked = self.family.listening(self.heard, self.question)
        return text_job(self.runtime, asked, "transcribe", self.options)


@dataclass(frozen=True, eq=False, repr=False)
class ChatRequest:
    """A checked request, made by `TTS.chat_request`."""

    family: Family[Any]
    runtime: Runtime
    turns: tuple[Turn, ...]
    options: Options
    speak: Callable[[str], SpeechRequest] | None
    streams: bool

    def __post_init__(self) -> None:
        stand_ins = (Turn(own.role, ("Any text.",)) if own.is_spoken else own for own in self.turns)
        text_job(self.runtime, self.family.conversation(tuple(stand_ins)), "chat", self.options)
        if self.speak:
            self.speak("Any text.")

    def rounds(self) -> Generator[list[Job], None, Reply]:
        turns, transcripts = list(self.turns), list[str]()
        for index, turn in enumerate(self.turns):
            if turn.is_spoken:
                transcripts.append((yield from self._transcript(turn)))
                turns[index] = Turn(turn.role, (transcripts[-1],))
        asked = self.family.conversation(tuple(turns))
        for take in range(REASONING_TRIES):
            job = text_job(self.runtime, asked, "chat", self.options, take)
            parted = partial(self._parted, asked.reasoning_end, take + 1 == REASONING_TRIES)
            job.text_of = partial(_settled, parted) if self.streams else None
            yield [job]
            if parts := parted(job):
                break
        assert parts
        reasoning, text = parts
        ids = (asked.prompt.ids, tokens_of(job))
        reply = Reply(text, reasoning, tuple(transcripts), *ids, job.stop_reason)
        if not self.speak:
            return reply
        if not has_words(text):
            raise GenerationError(f"the reply has no words to speak ({job.stop_reason})")
        return replace(reply, speech=(yield from self.speak(" ".join(text.split())).rounds()))

    def _transcript(self, turn: Turn) -> Generator[list[Job], None, str]:
        said, options = [], {"max_steps": 2048}
        for heard in (own for own in turn.parts if not isinstance(own, str)):
            request = TranscriptionRequest(self.family, self.runtime, heard, None, options)
            said.append((yield from request.rounds()).text)
        if not (text := " ".join(said).strip()):
            raise GenerationError("the model heard no words in the audio")
        return text

    def _parted(self, end: int | None, is_last_try: bool, job: Job) -> tuple[str, str] | None:
        """The reasoning and the answer. As upstream, reasoning that never ends is the answer."""
        tokens, decode = tokens_of(job).tolist(), self.family.tokenizer.decode
        is_final = job.is_done and (is_last_try or not job.stop_reason.is_cut_off)
        if end is not None and end not in tokens and not is_final:
            return None
        start = tokens.index(end) if end in tokens else 0
        return decode(tokens[:start]).strip(), decode(tokens[start:]).strip()


def _settled(parted: Callable[[Job], tuple[str, str] | None], job: Job) -> str:
    """A character may take several tokens."""
    _, text = parted(job) or ("", "")
    return text if job.is_done else text.rstrip("\ufffd").rstrip()
