"""Who listens: a Whisper, the speaking model itself, or the user's own function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from audex_jax import TTS, Whisper, load_whisper
from audex_jax.audio import speaker_embedding
from audex_jax.audio.clips import Audio, Samples, read_audio
from audex_jax.audio.resampling import resample
from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath
from audex_jax.synthesis.takes import Listen

Clip = tuple[Samples, int]
Embed = Callable[[Samples, int], Any]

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

    def hear_one(self, samples: Samples, rate: int) -> str:
        return self.transcribe([(samples, rate)])[0]


def judge_for(judge: StrPath | Whisper | Listen, language: str, tts: TTS | None) -> Judge:
    if callable(judge):
        listen = judge
        return Judge(_name_of(listen), lambda clips: [str(listen(*clip)) for clip in clips])
    if judge == SELF:
        if tts is None:
            raise InputError("the judge `self` needs a model, and stored audio has none")
        return _self_judge(tts)
    whisper = judge if isinstance(judge, Whisper) else load_whisper(judge)
    return Judge(
        whisper.name,
        lambda clips: whisper.transcribe_many(clips, language),
        lambda: whisper.prepare(language),
        whisper.revision,
        is_thread_safe=True,
    )


def _self_judge(tts: TTS) -> Judge:
    def listen(clip: Clip) -> str:
        return tts.transcribe(clip, max(256, STEPS_PER_SECOND * len(clip[0]) // clip[1])).text

    silence = (np.zeros(tts.sample_rate, np.float32), tts.sample_rate)
    return Judge(SELF, lambda clips: list(map(listen, clips)), lambda: tts.transcribe(silence, 1))


class Similarity:
    """The cosine between the speaker embeddings of a clip and of its reference, both at 16 kHz."""

    def __init__(self, embedder: StrPath | Embed) -> None:
        self._embed = embedder if callable(embedder) else speaker_embedding.OnnxEmbedder(embedder)
        self.name = _name_of(self._embed)

    def direction(self, audio: Audio) -> np.ndarray:
        rate = speaker_embedding.SAMPLE_RATE
        vector = np.ravel(np.asarray(self._embed(resample(*read_audio(audio), rate), rate), float))
        if not np.isfinite(vector).all():
            raise InputError(f"the embedder {self.name} gave values that are not finite")
        return vector / max(np.linalg.norm(vector), 1e-30)


def _name_of(function: Any) -> str:
    names = (getattr(function, attribute, None) for attribute in ("name", "__name__"))
    return next((name for name in names if isinstance(name, str)), type(function).__name__)
