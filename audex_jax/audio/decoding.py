"""Decoding an audio file of any common format, with FFmpeg's libraries."""

import io
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from itertools import groupby
from typing import IO, Any, NamedTuple

import numpy as np

from audex_jax.audio.levels import Levels, as_floats
from audex_jax.audio.resampling import Samples, resample
from audex_jax.audio.spans import MAX_OVERSHOOT_SECONDS, Span
from audex_jax.common.errors import InputError

# No playlist or script is among them: those would open other files, or URLs.
CONTAINERS = "wav,w64,flac,ogg,mp3,mov,aac,matroska,aiff,au,caf,nistsphere,ircam,voc,amr,asf,wv"
LOSSY_CODECS = ("mp3float", "vorbis", "opus")
MAX_PADDING = 2304  # the samples by which two decoders of one lossy file may differ
EXACT_FORMATS = ("aiff", "au", "nistsphere")  # whose headers count their samples
PLACEHOLDER_BYTES = 2**30  # a WAV file from a pipe states at least this size, or none
MAX_MISSING_BYTES = 1024  # writers miscount their own headers
RUN_UP_SECONDS = 1  # what a lossy decoder needs before the first sample that counts


class Limit(NamedTuple):
    """The most audio that may be decoded."""

    seconds: float = math.inf
    samples: float = math.inf  # of all channels; a few bytes can unpack to gigabytes


class _Segment(NamedTuple):
    samples: Samples
    rate: int


def too_long_error(name: str, seconds: float, limit: Limit) -> InputError:
    return InputError(f"{name} lasts {seconds:.1f} s; the limit is {limit.seconds:g} s")


def decode(file: IO[bytes], name: str, span: Span, limit: Limit) -> tuple[Samples, int]:
    """Return the span's mono samples and their rate. A header's length never cuts them short."""
    levels = Levels(name, is_file=True)
    with _open_container(file, name) as container:
        context = container.streams.audio[0].codec_context
        is_lossy = context.name in LOSSY_CODECS
        stated_rate = context.sample_rate
        stated_seconds = (container.duration or 0) / 1e6
        format_name = container.format.name
        runs = _join_by_rate(_decode_span(container, name, span, limit, levels))

    seconds = sum(len(run.samples) / run.rate for run in runs)
    if not span.is_filled_by(seconds):
        raise span.unfilled_error(name, _measure_seconds(file, name))
    is_whole = span.offset == 0 and math.isinf(span.duration)
    is_short = is_whole and seconds < stated_seconds - MAX_OVERSHOOT_SECONDS
    if is_short and _states_exact_length(file, format_name):
        raise _cut_off_error(name, f"{seconds:.2f} s", f"{stated_seconds:.2f} s")
    levels.check()
    if not runs:
        if not stated_rate:
            raise _no_audio_error(name)
        return np.zeros(0, np.float32), stated_rate
    rate = runs[0].rate  # files that were joined may differ in it
    samples = np.concatenate([resample(run.samples, run.rate, rate) for run in runs])
    if is_lossy and span == Span():
        return _prefer_libsndfile(file, samples, rate)
    return samples, rate


@contextmanager
def _open_container(file: IO[bytes], name: str) -> Iterator[Any]:
    """Open a file that has an audio stream. FFmpeg's errors in the block become `InputError`s."""
    import av  # slow to import

    size = file.seek(0, io.SEEK_END)
    if not size:  # FFmpeg would seek to before its start, and PyAV would print a traceback
        raise InputError(f"{name} is empty")
    file.seek(0)
    _check_wav_size(file, name, size)
    options: dict[str, Any] = {"options": {"format_whitelist": CONTAINERS}}
    if int(av.__version__.split(".")[0]) < 19:  # where a tag that is not UTF-8 would be an error
        options["metadata_errors"] = "ignore"
    try:
        with av.open(file, "r", **options) as container:
            if not container.streams.audio or not container.streams.audio[0].codec_context:
                raise _no_audio_error(name)
            yield container
    except InputError:
        raise
    except (av.FFmpegError, ValueError, OSError) as error:
        reason = getattr(error, "strerror", error)
        raise InputError(
            f"cannot read {name} as WAV, FLAC, OGG, MP3, M4A or WebM: {reason}; "
            f"it has {size:,} bytes, and is cut off, damaged or of another kind"
        ) from None


def _no_audio_error(name: str) -> InputError:
    return InputError(f"{name} holds no audio that can be decoded")


def _measure_seconds(file: IO[bytes], name: str) -> float:
    """Return the length of the whole recording, without keeping any of it."""
    with _open_container(file, name) as container:
        frames = _decode_frames(container, container.streams.audio[0])
        return float(sum(Fraction(frame.samples, frame.sample_rate) for frame in frames))


def _join_by_rate(segments: Iterable[_Segment]) -> list[_Segment]:
    """Join each run of segments that have the same rate."""
    runs = []
    for rate, run in groupby(segments, key=lambda segment: segment.rate):
        runs.append(_Segment(np.concatenate([segment.samples for segment in run]), rate))
    return runs


def _decode_span(
    container: Any, name: str, span: Span, limit: Limit, levels: Levels
) -> Iterator[_Segment]:
    """Yield the part of each of FFmpeg's frames that lies in `span`, until `limit` is passed.

    Each is added to `levels` before its channels are averaged.
    """
    import av

    stream = container.streams.audio[0]
    start_time = float((stream.start_time or 0) * stream.time_base)
    seeks = span.offset > RUN_UP_SECONDS
    if seeks:
        seek_time = start_time + span.offset - RUN_UP_SECONDS
        with suppress(av.FFmpegError):  # some formats refuse a time past their end
            container.seek(int(seek_time / stream.time_base), stream=stream)

    position = None  # of the frame's first sample in the recording
    total_seconds = 0.0
    total_samples = 0
    for frame in _decode_frames(container, stream):
        rate = frame.sample_rate
        if frame.format.name == "s64":  # as SciPy writes a list of integers, at whatever scale
            raise InputError(f"{name} has 64-bit integer samples; write it as int16 or float32")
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

        values = span.select_channels(values, name)
        levels.add(values)
        yield _Segment(as_floats(values).mean(axis=1, dtype=np.float32), rate)


def _decode_frames(container: Any, stream: Any) -> Iterator[Any]:
    import av

    for packet in container.demux(stream):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            if container.format.name not in ("mp3", "aac"):  # where joined files have their tags
                raise


def _check_wav_size(file: IO[bytes], name: str, size: int) -> None:
    """Refuse a WAV file that was cut off, or several end to end. Readers would give only part."""
    header = file.read(8)
    if header.startswith(b"RIFF"):
        stated_size = 8 + int.from_bytes(header[4:], "little")
        if size + MAX_MISSING_BYTES < stated_size < PLACEHOLDER_BYTES:
            raise _cut_off_error(name, f"{size:,} bytes", f"{stated_size:,}")
        file.seek(stated_size)
        if file.read(4) == b"RIFF":
            raise InputError(
                f"{name} is several WAV files end to end; join them with sox or ffmpeg"
            )
    file.seek(0)


def _states_exact_length(file: IO[bytes], format_name: str) -> bool:
    """Whether the duration that FFmpeg gives is from a header, and not an estimate."""
    file.seek(0)
    if format_name == "mp3":
        return re.search(rb"\0{9}(Xing|Info)", file.read(2**20)) is not None
    return format_name in EXACT_FORMATS


def _cut_off_error(name: str, actual: str, stated: str) -> InputError:
    return InputError(
        f"{name} is cut off: it has {actual}, and its header states {stated}; "
        "copy it again, or rewrite it with ffmpeg to use what is there"
    )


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
