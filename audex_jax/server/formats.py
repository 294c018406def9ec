"""Audio as a response's bytes, whole or in chunks."""

import struct
from functools import lru_cache

import numpy as np
import soundfile
import soxr

from audex_jax.audio.clips import Samples
from audex_jax.audio.resampling import resample
from audex_jax.audio.writing import encode_audio
from audex_jax.server.refusals import RefusalError

PCM_RATE, UNKNOWN_SIZE = 24_000, 0xFFFFFFFF
OPUS_RATES = (8_000, 12_000, 16_000, 24_000, 48_000)

MEDIA_TYPES = {
    "wav": "audio/wav",
    "pcm": "audio/pcm",
    "flac": "audio/flac",
    "mp3": "audio/mpeg",
    "opus": "audio/ogg",
}


class Encoder:
    """WAV and PCM leave as they come. The others are sized in their header, so they leave whole."""

    def __init__(self, name: str, own_rate: int, rate: int | None) -> None:
        if name not in MEDIA_TYPES:
            raise RefusalError(
                f"response_format should be one of {', '.join(MEDIA_TYPES)}, not {name!r:.40}",
                "response_format",
            )
        usual = {"pcm": PCM_RATE, "opus": own_rate if own_rate in OPUS_RATES else OPUS_RATES[-1]}
        self.rate, self.media_type = rate or usual.get(name, own_rate), MEDIA_TYPES[name]
        if not _can_write(name, self.rate):
            raise RefusalError(f"{name} cannot be written at {self.rate} Hz", "sample_rate")
        self._name, self._own_rate = name, own_rate
        is_resampled = self.rate != own_rate
        self._resampler = soxr.ResampleStream(own_rate, self.rate, 1) if is_resampled else None
        self._header = _open_wav_header(self.rate) if name == "wav" else b""
        self._held: list[Samples] = []

    def whole(self, samples: Samples) -> bytes:
        return encode_audio(resample(samples, self._own_rate, self.rate), self.rate, self._name)

    def chunk(self, samples: Samples, is_last: bool = False) -> bytes:
        if self._name not in ("wav", "pcm"):
            self._held.append(samples)
            return self.whole(np.concatenate(self._held)) if is_last else b""
        if self._resampler:
            samples = self._resampler.resample_chunk(samples, last=is_last)
        header, self._header = self._header, b""
        return header + encode_audio(samples, self.rate, "pcm")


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
