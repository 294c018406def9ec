"""Audio as a response's bytes, whole or in chunks."""

import io
import struct
from functools import lru_cache
from typing import Any

import numpy as np
import soundfile
import soxr

from audex_jax.audio.clips import Samples
from audex_jax.audio.resampling import resample
from audex_jax.audio.tempo import Tempo
from audex_jax.audio.writing import ENCODINGS, encode_audio
from audex_jax.server.refusals import RefusalError

PCM_RATE, UNKNOWN_SIZE = 24_000, 0xFFFFFFFF
OPUS_RATES = (8_000, 12_000, 16_000, 24_000, 48_000)
NO_SAMPLES = np.zeros(0, np.float32)

MEDIA_TYPES = {
    "wav": "audio/wav",
    "pcm": "audio/pcm",
    "flac": "audio/flac",
    "mp3": "audio/mpeg",
    "opus": "audio/ogg",
}
# A streamed MP3 cannot state its length, so readers find that from a constant bit rate.
COMPRESSED: dict[str, dict[str, Any]] = {
    "mp3": {"bitrate_mode": "CONSTANT", "compression_level": 0.5},
    "opus": {},
}


class AudioFileEncoder:
    """For one clip. FLAC is sized in its header, so it leaves whole; the others leave in chunks."""

    def __init__(self, name: str, own_rate: int, rate: int | None = None, speed: float = 1) -> None:
        if name not in MEDIA_TYPES:
            raise RefusalError(
                f"response_format should be one of {', '.join(MEDIA_TYPES)}, not {name!r:.40}",
                "response_format",
            )
        usual = {"pcm": PCM_RATE, "opus": own_rate if own_rate in OPUS_RATES else OPUS_RATES[-1]}
        self.rate, self.media_type = rate or usual.get(name, own_rate), MEDIA_TYPES[name]
        if not _can_write(name, self.rate):
            raise RefusalError(f"{name} cannot be written at {self.rate} Hz", "sample_rate")
        self.name, self._own_rate, self._tempo = name, own_rate, Tempo(speed, own_rate)
        is_resampled = self.rate != own_rate
        self._resampler = soxr.ResampleStream(own_rate, self.rate, 1) if is_resampled else None
        self._header = _open_wav_header(self.rate) if name == "wav" else b""
        self._held: list[Samples] = []
        self._buffer, self._sent = io.BytesIO(), 0
        self._file: soundfile.SoundFile | None = None

    def whole(self, samples: Samples) -> bytes:
        samples = resample(self._tempo.chunk(samples, is_last=True), self._own_rate, self.rate)
        return encode_audio(samples, self.rate, self.name)

    def chunk(self, samples: Samples = NO_SAMPLES, is_last: bool = False) -> bytes:
        if self.name == "flac":
            self._held.append(samples)
            return self.whole(np.concatenate(self._held)) if is_last else b""
        samples = self._tempo.chunk(samples, is_last)
        if self._resampler:
            samples = self._resampler.resample_chunk(samples, last=is_last)
        if self.name in COMPRESSED:
            return self._compressed(samples, is_last)
        header, self._header = self._header, b""
        return header + encode_audio(samples, self.rate, "pcm")

    def _compressed(self, samples: Samples, is_last: bool) -> bytes:
        if self._file is None:
            layout = (self.rate, 1, *ENCODINGS[self.name])
            self._file = soundfile.SoundFile(self._buffer, "w", *layout, **COMPRESSED[self.name])
        self._file.write(np.clip(samples, -1, 1))
        if is_last:
            self._file.close()
        self._buffer.seek(self._sent)
        self._sent += len(new := self._buffer.read())
        return new


@lru_cache(64)
def _can_write(name: str, rate: int) -> bool:
    try:
        return bool(encode_audio(np.zeros(64, np.float32), rate, name))
    except (soundfile.SoundFileError, ValueError):
        return False


def _open_wav_header(rate: int) -> bytes:
    layout = struct.pack("<IHHIIHH", 16, 1, 1, rate, 2 * rate, 2, 16)
    size = struct.pack("<I", UNKNOWN_SIZE)
    return b"RIFF" + size + b"WAVEfmt " + layout + b"data" + size
