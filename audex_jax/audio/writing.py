"""Audio as the bytes of a file."""

import io
from pathlib import Path

import numpy as np

from audex_jax.audio.resampling import Samples
from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath, write_whole

SUFFIXES = (".wav", ".flac", ".ogg", ".mp3")
ENCODINGS = {  # libsndfile's subtype, byte order and format
    "wav": ("PCM_16", None, "WAV"),
    "pcm": ("PCM_16", "LITTLE", "RAW"),
    "flac": ("PCM_16", None, "FLAC"),
    "mp3": ("MPEG_LAYER_III", None, "MP3"),
    "ogg": ("VORBIS", None, "OGG"),
    "opus": ("OPUS", None, "OGG"),
}


def encode_audio(samples: Samples, rate: int, kind: str = "wav") -> bytes:
    """Return the bytes of a file of this `kind`. Peaks past full scale are clipped."""
    import soundfile

    buffer = io.BytesIO()
    with soundfile.SoundFile(buffer, "w", rate, 1, *ENCODINGS[kind]) as file:
        for start in range(0, len(samples), rate):  # its Ogg writer puts a whole call on the stack
            file.write(np.clip(samples[start : start + rate], -1, 1))
    return buffer.getvalue()


def format_of(path: StrPath) -> str:
    """Return the kind of file that the path's suffix asks for."""
    suffix = Path(path).suffix.lower() or ".wav"
    if suffix not in SUFFIXES:
        raise InputError(f"cannot write {path}: the name should end in {', '.join(SUFFIXES)}")
    return suffix[1:]


def write_audio(path: StrPath, samples: Samples, rate: int) -> Path:
    """Write the clip in the format that the path's suffix asks for."""
    return write_whole(path, encode_audio(samples, rate, format_of(path)))
