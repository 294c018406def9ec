"""What speaking and listening return."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float, Int, Shaped

from audex_jax.audio.resampling import Samples
from audex_jax.audio.writing import encode_audio, write_audio
from audex_jax.common.files import StrPath
from audex_jax.common.timing import Timing
from audex_jax.engine.jobs import StopReason
from audex_jax.synthesis.takes import Take


@dataclass(frozen=True, eq=False, repr=False)
class Speech:
    """Mono float32 audio, and how it came about. It plays inline in a notebook."""

    text: str
    audio: Samples
    sample_rate: int
    frames: Shaped[np.ndarray, "T K"]
    prompt_ids: Int[np.ndarray, " P"]
    rows: Shaped[np.ndarray, "steps ..."]  # all that was sampled, including what gave no frame
    stop_reason: StopReason
    settings: dict[str, Any]
    timing: Timing
    flags: tuple[str, ...] = ()  # what looks wrong with it
    takes: tuple[Take, ...] = ()  # every attempt at every piece, kept or not
    stop_probabilities: Float[np.ndarray, " steps"] | None = None
    logprobs: Float[np.ndarray, " steps"] | None = None  # of each row, if they were asked for
    negative_prompt: str | None = None  # what it was guided against
    is_sound: bool = False  # made by `sound` or `music`
    _pieces: tuple["Speech", ...] = ()

    @property
    def pieces(self) -> list["Speech"]:
        """The parts in which long text was spoken. Short text is its own single piece."""
        return list(self._pieces) or [self]

    @property
    def seconds(self) -> float:
        return len(self.audio) / self.sample_rate

    @property
    def rtf(self) -> float:
        """Generation time over audio time, without compiling. Lower is faster."""
        return (self.timing.total - self.timing.compile) / self.seconds

    def without_audio(self) -> "Speech":
        """Return a copy that keeps what was sampled, and has no samples."""
        pieces = tuple(piece.without_audio() for piece in self._pieces)
        return replace(self, audio=self.audio[:0], _pieces=pieces)

    def save(self, path: StrPath) -> Path:
        """Write a `.wav`, `.flac`, `.ogg` or `.mp3` file, whole or not at all."""
        return write_audio(path, self.audio, self.sample_rate)

    def __repr__(self) -> str:
        outcome = ", ".join((self.stop_reason, *self.flags))
        return f"Speech({self.text!r:.60}, {self.seconds:.2f} s, {outcome})"

    def _repr_html_(self) -> str:
        data = base64.b64encode(encode_audio(self.audio, self.sample_rate)).decode()
        return f'<audio controls src="data:audio/wav;base64,{data}"></audio>'


def join_pieces(text: str, pieces: Sequence[Speech]) -> Speech:
    """Return the speech of a whole `text` from those of its pieces."""
    if len(pieces) == 1:
        return pieces[0]

    def concatenate(name: str) -> Any:
        arrays = [getattr(piece, name) for piece in pieces]
        return None if arrays[0] is None else np.concatenate(arrays)

    cut_offs = [piece.stop_reason for piece in pieces if piece.stop_reason.is_cut_off]
    return replace(
        pieces[0],
        text=text,
        audio=concatenate("audio"),
        frames=concatenate("frames"),
        rows=concatenate("rows"),
        stop_reason=cut_offs[0] if cut_offs else pieces[-1].stop_reason,
        timing=sum((piece.timing for piece in pieces), Timing()),
        flags=tuple(dict.fromkeys(flag for piece in pieces for flag in piece.flags)),
        takes=tuple(take for piece in pieces for take in piece.takes),
        stop_probabilities=concatenate("stop_probabilities"),
        logprobs=concatenate("logprobs"),
        _pieces=tuple(pieces),
    )


@dataclass(frozen=True, eq=False)
class Transcript:
    """What `TTS.transcribe` heard. As a string it is its `text`."""

    text: str
    token_ids: Int[np.ndarray, " steps"]
    reply: str  # the whole reply, where `text` is the quotation inside it
    stop_reason: StopReason

    def __str__(self) -> str:
        return self.text
