"""Who listens: a Whisper, the speaking model itself, or the user's own function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from audex_jax import TTS, Whisper, load_whisper
from audex_jax.audio.clips import Clip, Samples
from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath
from audex_jax.common.functions import name_of
from audex_jax.recognition.batching import CPU_BATCH
from audex_jax.synthesis.scorers import Listen
from eval.journal import Journal

SELF = "self"
# A reply's step limit must follow the clip, or a long one would lose its end.
STEPS_PER_SECOND = 10


@dataclass(frozen=True)
class Judge:
    name: str
    transcribe: Callable[[Sequence[Clip]], list[str]]
    prepare: Callable[[], object] = lambda: None  # fails early if the judge cannot work
    revision: str | None = None
    is_thread_safe: bool = False  # a user's function may not be
    # A transcript is reused only under the same user's function, or else the same version.
    function: Listen | None = None
    version: Callable[[], str] = lambda: ""
    batch_size: Callable[[], int] = lambda: CPU_BATCH  # the clips that it is given at once

    def version_in(self, journal: Journal) -> str:
        return journal.versions[id(self.function)] if self.function else self.version()

    def hear_one(self, samples: Samples, rate: int) -> str:
        return self.transcribe([(samples, rate)])[0]


def judge_for(judge: StrPath | Whisper | Listen, language: str, tts: object) -> Judge:
    if callable(judge):
        listen = judge
        return Judge(
            name_of(listen), lambda clips: [str(listen(*clip)) for clip in clips], function=listen
        )
    if judge == SELF:
        if not isinstance(tts, TTS):
            raise InputError("the judge `self` needs a model, and there is none here")
        return _self_judge(tts)
    whisper = judge if isinstance(judge, Whisper) else load_whisper(judge, dtype="auto")
    return Judge(
        whisper.name,
        lambda clips: whisper.transcribe_many(clips, language),
        lambda: whisper.prepare(language),
        whisper.revision,
        is_thread_safe=True,
        version=lambda: f"{whisper.fingerprint} {whisper.dtype} {language}",
        batch_size=lambda: whisper.batch_size,
    )


def _self_judge(tts: TTS) -> Judge:
    def listen(clip: Clip) -> str:
        return tts.transcribe(clip, max(256, STEPS_PER_SECOND * len(clip[0]) // clip[1])).text

    silence = (np.zeros(tts.sample_rate, np.float32), tts.sample_rate)
    return Judge(
        SELF,
        lambda clips: list(map(listen, clips)),
        lambda: tts.transcribe(silence, 1),
        version=tts.fingerprint,
    )
