"""Decoding an audio file of any common format, with FFmpeg's libraries."""

import io
import math
from collections.abc import Iterator
from itertools import groupby
from typing import IO, Any, NamedTuple

import numpy as np

from audex_jax.audio.resampling import Samples, resample
from audex_jax.common.errors import InputError

# No playlist or script is among them: those would open other files, or URLs.
CONTAINERS = "wav,w64,flac,ogg,mp3,mov,aac,matroska,aiff,au,caf,nistsphere,ircam,voc,amr,asf,wv"
LOSSY, MAX_PADDING = ("mp3float", "vorbis", "opus"), 2304


class Span(NamedTuple):
    """A part of a recording, in seconds."""

    offset: float = 0.0
    duration: float = math.inf
    channel: int | None = None  # all are averaged otherwise


class Limit(NamedTuple):
    seconds: float = math.inf
    samples: float = math.inf  # of all channels; a few bytes can unpack to gigabytes


def as_floats(samples: np.ndarray) -> np.ndarray:
    if samples.dtype.kind in "iu":
        limits = np.iinfo(np.int16 if samples.dtype == np.int64 else samples.dtype)
        half = (limits.max - limits.min + 1) / 2
        samples = (samples - (limits.min + half)) / half
    return samples.astype(np.float32)


def too_long(name: str, seconds: float, limit: Limit) -> InputError:
    return InputError(f"{name} lasts {seconds:.1f} s; the limit is {limit.seconds:g} s")


def decode(file: IO[bytes], name: str, span: Span, limit: Limit) -> tuple[Samples, int]:
    """Mono samples and their rate. No length in a header is trusted."""
    import av  # slow to import

    _refuse_joined_wavs(file, name)
    # Before version 19, a tag that is not UTF-8 would be an error.
    tags: dict[str, Any] = (
        {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    )
    try:
        with av.open(file, "r", options={"format_whitelist": CONTAINERS}, **tags) as container:
            if not container.streams.audio or not container.streams.audio[0].codec_context:
                raise InputError(f"{name} holds no audio that can be decoded")
            stream = container.streams.audio[0]
            codec, stated_rate = stream.codec_context.name, stream.codec_context.sample_rate
            runs = [
                (np.concatenate([samples for _, samples in parts]), rate)
                for rate, parts in groupby(_parts(container, name, span, limit), lambda own: own[0])
            ]
    except (av.FFmpegError, ValueError, OSError) as error:
        if isinstance(error, InputError):
            raise
        reason = getattr(error, "strerror", error)
        raise InputError(
            f"cannot read {name} as WAV, FLAC, OGG, MP3, M4A or WebM: {reason}"
        ) from None
    if not runs:
        return np.zeros(0, np.float32), stated_rate
    rate = runs[0][1]  # files that were joined may differ in it
    samples = np.concatenate([resample(*run, rate) for run in runs])
    return (
        _as_stored_work_has_it(file, samples, rate)
        if codec in LOSSY and span == Span()
        else (samples, rate)
    )


def _parts(container: Any, name: str, span: Span, limit: Limit) -> Iterator[tuple[int, Samples]]:
    stream, seconds, count = container.streams.audio[0], 0.0, 0
    origin, at = float((stream.start_time or 0) * stream.time_base), None
    if span.offset > 1:  # a lossy decoder needs a run-up
        container.seek(int((origin + span.offset - 1) / stream.time_base), stream=stream)
    for frame in _frames(container, stream):
        rate, values = frame.sample_rate, frame.to_ndarray()
        values = values.T if frame.format.is_planar else values.reshape(frame.samples, -1)
        if at is None:
            at = round(((frame.time or 0) - origin) * rate) if span.offset > 1 else 0
        first, at = round(span.offset * rate) - at, at + len(values)
        if (last := first + span.duration * rate) <= 0:
            return
        values = values[max(first, 0) : round(min(last, len(values)))]
        seconds, count = seconds + len(values) / rate, count + values.size
        if seconds > limit.seconds + 1e-6:
            stated = min((container.duration or 0) / 1e6, span.duration)
            raise (
                too_long(name, stated, limit)
                if stated > seconds
                else InputError(f"{name} lasts longer than the limit of {limit.seconds:g} s")
            )
        if count > limit.samples:
            raise InputError(f"{name} has more than the limit of {limit.samples:,} samples")
        if span.channel is not None:
            if not 0 <= span.channel < values.shape[1]:
                raise InputError(f"{name} has no channel {span.channel}")
            values = values[:, [span.channel]]
        yield rate, as_floats(values).mean(axis=1, dtype=np.float32)


def _frames(container: Any, stream: Any) -> Iterator[Any]:
    import av

    for packet in container.demux(stream):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            if container.format.name not in ("mp3", "aac"):  # where joined files have their tags
                raise


def _refuse_joined_wavs(file: IO[bytes], name: str) -> None:
    """Every reader stops after the first."""
    if (header := file.read(8)).startswith(b"RIFF"):
        file.seek(8 + int.from_bytes(header[4:], "little"))
        if file.read(4) == b"RIFF":
            raise InputError(
                f"{name} is several WAV files end to end; join them with sox or ffmpeg"
            )
    file.seek(0)


def _as_stored_work_has_it(file: IO[bytes], samples: Samples, rate: int) -> tuple[Samples, int]:
    """Stored runs know a clip by a digest of libsndfile's samples, which round differently.

    So those are used wherever libsndfile reads the whole clip.
    """
    import soundfile

    file.seek(0)
    try:
        with soundfile.SoundFile(io.BytesIO(file.read())) as own:
            if abs(own.frames * rate / own.samplerate - len(samples)) <= MAX_PADDING:
                values = own.read(dtype="float32", always_2d=True)
                return values.mean(axis=1, dtype=np.float32), own.samplerate
    except soundfile.SoundFileError:
        pass
    return samples, rate
