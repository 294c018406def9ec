"""Audio as a response's bytes, whole or in chunks."""

import io
import struct
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import soundfile
import soxr

from audex_jax.audio.clips import Samples
from audex_jax.server.refusals import RefusalError

PCM_RATE, UNKNOWN_SIZE = 24_000, 0xFFFFFFFF
OPUS_RATES = (8_000, 12_000, 16_000, 24_000, 48_000)


@dataclass(frozen=True)
class Format:
    media_type: str
    container: str
    encoding: str


FORMATS = {
    "wav": Format("audio/wav", "WAV", "PCM_16"),
    "pcm": Format("audio/pcm", "RAW", "PCM_16"),
    "flac": Format("audio/flac", "FLAC", "PCM_16"),
    "mp3": Format("audio/mpeg", "MP3", "MPEG_LAYER_III"),
    "opus": Format("audio/ogg", "OGG", "OPUS"),
}


class Encoder:
    """WAV and PCM leave as they come. The others are sized in their header, so they leave whole."""

    def __init__(self, name: str, own_rate: int, rate: int | None) -> None:
        if name not in FORMATS:
            raise RefusalError(
                f"response_format should be one of {', '.join(FORMATS)}, not {name!r:.40}",
                "response_format",
            )
        usual = {"pcm": PCM_RATE, "opus": own_rate if own_rate in OPUS_RATES else OPUS_RATES[-1]}
        self.rate, self.media_type = rate or usual.get(name, own_rate), FORMATS[name].media_type
        if not _can_write(name, self.rate):
            raise RefusalError(f"{name} cannot be written at {self.rate} Hz", "sample_rate")
        self._name, self._own_rate = name, own_rate
        is_resampled = self.rate != own_rate
        self._resampler = soxr.ResampleStream(own_rate, self.rate, 1) if is_resampled else None
        self._header = _open_wav_header(self.rate) if name == "wav" else b""
        self._held: list[Samples] = []

    def whole(self, samples: Samples) -> bytes:
        if self.rate != self._own_rate:
            samples = soxr.resample(samples, self._own_rate, self.rate)
        return _written(samples, self._name, self.rate)

    def chunk(self, samples: Samples, is_last: bool = False) -> bytes:
        if self._name not in ("wav", "pcm"):
            self._held.append(samples)
            return self.whole(np.concatenate(self._held)) if is_last else b""
        if self._resampler:
            samples = self._resampler.resample_chunk(samples, last=is_last)
        header, self._header = self._header, b""
        return header + _written(samples, "pcm", self.rate)


def _written(samples: Samples, name: str, rate: int) -> bytes:
    buffer, own = io.BytesIO(), FORMATS[name]
    order = "LITTLE" if name == "pcm" else None
    with soundfile.SoundFile(buffer, "w", rate, 1, own.encoding, order, own.container) as file:
        for start in range(0, len(samples), rate):  # its Ogg writer puts a whole call on the stack
            file.write(np.clip(samples[start : start + rate], -1, 1))
    return buffer.getvalue()


@lru_cache(64)
def _can_write(name: str, rate: int) -> bool:
    try:
        return bool(_written(np.zeros(64, np.float32), name, rate))
    except (soundfile.SoundFileError, ValueError):
        return False


def _open_wav_header(rate: int) -> bytes:
    layout = struct.pack("<IHHIIHH", 16, 1, 1, rate, 2 * rate, 2, 16)
    size = struct.pack("<I", UNKNOWN_SIZE)
    return b"RIFF" + size + b"WAVEfmt " + layout + b"data" + size
