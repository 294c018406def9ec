"""Finding the rows that cannot be learnt, before anything is encoded."""

from dataclasses import replace
from typing import Any, NamedTuple

from audex_jax.api.tts import TTS
from audex_jax.audio.clips import MAX_ENCODED_SECONDS, is_audio, read_clip
from audex_jax.audio.frames import checked_frames
from audex_jax.common.caching import content_digest
from audex_jax.common.errors import InputError
from audex_jax.data.voices import Voice
from audex_jax.synthesis.speech import Speech
from audex_jax.synthesis.takes import longest_seconds, shortest_seconds
from audex_jax.training.rows import TrainingRow, join_takes

SPARE_SECONDS = 0.25  # by which a clip may fall short of its text
ROUNDING_SECONDS = 1  # by which a row's duration may fall short of its clip
MIN_CLIP_SECONDS = 0.05  # no word is as short, however little text there is


class CheckedRow(NamedTuple):
    """A row whose clips have been read into memory."""

    row: TrainingRow
    seconds: float = 0.0
    clip_digests: tuple[str, ...] = ()


class _Take(NamedTuple):
    spoken: Any  # samples with their rate, frames, a `Voice` or a `Speech`
    seconds: float
    digest: str


def check_row(tts: TTS, row: TrainingRow) -> CheckedRow:
    """Read a row's clips, and raise an `InputError` if it could not teach the model its text."""
    tts.check_text(row.text)
    if is_audio(row.options.get("ref_audio")):
        read_clip(row.options["ref_audio"], MAX_ENCODED_SECONDS)
    if row.spoken is None:
        return CheckedRow(row)
    takes = [_read_take(tts, take) for take in row.takes]
    _check_stated_duration(row, takes[0])
    _check_duration(row, takes[0])  # a pair's second take may be rejected for its length
    spoken = join_takes([take.spoken for take in takes])
    digests = tuple(take.digest for take in takes)
    return CheckedRow(replace(row, spoken=spoken), takes[0].seconds, digests)


def _read_take(tts: TTS, spoken: Any) -> _Take:
    if is_audio(spoken):
        samples, rate = read_clip(spoken, MAX_ENCODED_SECONDS)
        return _Take((samples, rate), len(samples) / rate, content_digest(samples))
    codec = tts.config.codec
    if isinstance(spoken, Speech | Voice):
        frames = checked_frames(spoken.frames, codec)
    else:
        spoken = frames = checked_frames(spoken, codec)
    return _Take(spoken, len(frames) * codec.hop / codec.sample_rate, content_digest(frames))


def _check_stated_duration(row: TrainingRow, take: _Take) -> None:
    """Refuse a `duration` without a start that is well short of its file: it may mean a part."""
    if row.stated_seconds and take.seconds > row.stated_seconds + ROUNDING_SECONDS:
        raise InputError(
            f"its duration is {row.stated_seconds:g} s, but its audio lasts {take.seconds:.2f} s; "
            "give it an offset of 0 to use only the start, or mend the duration"
        )


def _check_duration(row: TrainingRow, take: _Take) -> None:
    """Refuse speech that cannot be of the row's text, such as a clip with another's transcript."""
    if isinstance(take.spoken, Speech):
        is_whole = not take.spoken.stop_reason.is_cut_off
    else:
        is_whole = row.options.get("ends") is None or bool(row.options["ends"])
    least_seconds = shortest_seconds(row.text) - SPARE_SECONDS
    if is_audio(take.spoken):
        least_seconds = max(least_seconds, MIN_CLIP_SECONDS)
    if is_whole and take.seconds < least_seconds:
        fault = "short"
    elif take.seconds > longest_seconds(row.text):
        fault = "long"
    else:
        return
    raise InputError(
        f"{take.seconds:.2f} s of speech is far too {fault} for a text of "
        f"{len(row.text)} characters"
    )
