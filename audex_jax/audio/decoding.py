"""Decoding an audio file of any common format, with FFmpeg's libraries."""

import io
import math
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import IO, Any, NamedTuple

import numpy as np

from audex_jax.audio.resampling import Samples, resample
from audex_jax.common.errors import InputError

# No playlist or script is among them: those would open other files, or URLs.
CONTAINERS = "wav,w64,flac,ogg,mp3,mov,aac,matroska,aiff,au,caf,nistsphere,ircam,voc,amr,asf,wv"
LOSSY_CODECS = ("mp3float", "vorbis", "opus")
MAX_PADDING = 2304  # the samples by which two decoders of one lossy file may differ
RUN_UP_SECONDS = 1  # what a lossy decoder needs before the first sample that counts


class Span(NamedTuple):
    """A part of a recording, in seconds."""

    offset: float = 0.0
    duration: float = math.inf
    channel: int | None = None  # all are averaged otherwise


class Limit(NamedTuple):
    """The most audio that may be decoded."""

    seconds: float = math.inf
    samples: float = math.inf  # of all channels; a few bytes can unpack to gigabytes


class _Segment(NamedTuple):
    samples: Samples
    rate: int


def as_floats(samples: np.ndarray) -> np.ndarray:
    """Return float32 samples, with the range of an integer type scaled to -1 to 1."""
    if samples.dtype.kind in "iu":
        limits = np.iinfo(np.int16 if samples.dtype == np.int64 else samples.dtype)
        half = (limits.max - limits.min + 1) / 2
        samples = (samples - (limits.min + half)) / half
    return samples.astype(np.float32)


def too_long_error(name: str, seconds: float, limit: Limit) -> InputError:
    return InputError(f"{name} lasts {seconds:.1f} s; the limit is {limit.seconds:g} s")


def decode(file: IO[bytes], name: str, span: Span, limit: Limit) -> tuple[Samples, int]:
    """Return the span's mono samples and their rate. No length in a header is trusted."""
    import av  # slow to import

    _refuse_joined_wavs(file, name)
    options: dict[str, Any] = {"options": {"format_whitelist": CONTAINERS}}
    if int(av.__version__.split(".")[0]) < 19:  # where a tag that is not UTF-8 would be an error
        options["metadata_errors"] = "ignore"
    try:
        with av.open(file, "r", **options) as container:
            if not container.streams.audio or not container.streams.audio[0].codec_context:
                raise InputError(f"{name} holds no audio that can be decoded")
            context = container.streams.audio[0].codec_context
            is_lossy = context.name in LOSSY_CODECS
            stated_rate = context.sample_rate
            runs = _join_by_rate(_decode_span(container, name, span, limit))
    except InputError:
        raise
    except (av.FFmpegError, ValueError, OSError) as error:
        reason = getattr(error, "strerror", error)
        raise InputError(
            f"cannot read {name} as WAV, FLAC, OGG, MP3, M4A or WebM: {reason}"
        ) from None

    if not runs:
        return np.zeros(0, np.float32), stated_rate
    rate = runs[0].rate  # files that were joined may differ in it
    samples = np.concatenate([resample(run.samples, run.rate, rate) for run in runs])
    if is_lossy and span == Span():
        return _prefer_libsndfile(file, samples, rate)
    return samples, rate


def _join_by_rate(segments: Iterable[_Segment]) -> list[_Segment]:
    """Join each run of segments that have the same rate."""
    runs = []
    for rate, run in groupby(segments, key=lambda segment: segment.rate):
        runs.append(_Segment(np.concatenate([segment.samples for segment in run]), rate))
    return runs


def _decode_span(container: Any, name: str, span: Span, limit: Limit) -> Iterator[_Segment]:
    """Yield the part of each of FFmpeg's frames that lies in `span`, until `limit` is passed."""
    stream = container.streams.audio[0]
    start_time = float((stream.start_time or 0) * stream.time_base)
    seeks = span.offset > RUN_UP_SECONDS
    if seeks:
        seek_time = start_time + span.offset - RUN_UP_SECONDS
        container.seek(int(seek_time / stream.time_base), stream=stream)

    position = None  # of the frame's first sample in the recording
    total_seconds = 0.0
    total_samples = 0
    for frame in _decode_frames(container, stream):
        rate = frame.sample_rate
        values = frame.to_ndarray()
        values = values.T if frame.format.is_planar else values.reshape(frame.samples, -1)
        if position is None:
            position = round(((frame.time or 0) - start_time) * rate) if seeks else 0

        # Where the span starts and ends, counted from this frame's first sample.
        start = round(span.offset * rate) - position
        end = start + span.duration * rate
        if end <= 0:
            return
        position += len(values)
        values = values[max(start, 0) : round(min(end, len(values)))]

        total_seconds += len(values) / rate
        total_samples += values.size
        if total_seconds > limit.seconds + 1e-6:
            stated_seconds = min((container.duration or 0) / 1e6, span.duration)
            if stated_seconds > total_seconds:
                raise too_long_error(name, stated_seconds, limit)
            raise InputError(f"{name} lasts longer than the limit of {limit.seconds:g} s")
        if total_samples > limit.samples:
            raise InputError(f"{name} has more than the limit of {limit.samples:,} samples")

        if span.channel is not None:
            if not 0 <= span.channel < values.shape[1]:
                raise InputError(f"{name} has no channel {span.channel}")
            values = values[:, [span.channel]]
        yield _Segment(as_floats(values).mean(axis=1, dtype=np.float32), rate)


def _decode_frames(container: Any, stream: Any) -> Iterator[Any]:
    import av

    for packet in container.demux(stream):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            if container.format.name not in ("mp3", "aac"):  # where joined files have their tags
                raise


def _refuse_joined_wavs(file: IO[bytes], name: str) -> None:
    """Raise if the file is several WAV files end to end, since readers stop after the first."""
    header = file.read(8)
    if header.startswith(b"RIFF"):
        file.seek(8 + int.from_bytes(header[4:], "little"))
        if file.read(4) == b"RIFF":
            raise InputError(
                f"{name} is several WAV files end to end; join them with sox or ffmpeg"
            )
    file.seek(0)


def _prefer_libsndfile(file: IO[bytes], samples: Samples, rate: int) -> tuple[Samples, int]:
    """Return libsndfile's samples in place of FFmpeg's, if it reads the whole clip.

    The two round differently, and stored runs know a clip by a digest of libsndfile's.
    """
    import soundfile

    file.seek(0)
    try:
        with soundfile.SoundFile(io.BytesIO(file.read())) as sound:
            if abs(sound.frames * rate / sound.samplerate - len(samples)) <= MAX_PADDING:
                values = sound.read(dtype="float32", always_2d=True)
                return values.mean(axis=1, dtype=np.float32), sound.samplerate
    except soundfile.SoundFileError:
        pass
    return samples, rate
