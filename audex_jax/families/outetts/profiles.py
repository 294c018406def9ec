"""A speaker profile from a clip: each word with its codes and three measures of its sound."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from more_itertools import split_into

from audex_jax.audio.frames import Frames
from audex_jax.audio.loudness import levelled
from audex_jax.audio.resampling import Samples
from audex_jax.common.errors import InputError
from audex_jax.common.languages import UNSPACED
from audex_jax.data.voices import Voice, Word
from audex_jax.families.outetts.codec import SAMPLE_RATE
from audex_jax.recognition.whisper import Whisper
from audex_jax.text.splitting import has_words

FRAME_RATE = 75
ENCODER_WINDOW_SAMPLES = 5 * SAMPLE_RATE
MARGIN_FRAMES = 20  # that a profile keeps before its first word and after its last
# Scripts without spaces have a word for each sign, with any punctuation that follows it.
WORD = re.compile(rf"[{UNSPACED}][^\w\s]*|[^\s{UNSPACED}]+")

PITCH_WINDOW = 400
PITCH_HOP = 160
LOWEST_HZ, HIGHEST_HZ = 75, 600
VOICED_THRESHOLD = 0.3  # of the normalised autocorrelation at the pitch period


class TimedWord(NamedTuple):
    """A word, and the seconds at which it starts and ends."""

    word: str
    start: float
    end: float


def parse_word_times(words: Any, text: str, seconds: float) -> tuple[str, list[TimedWord]]:
    """Parse a user's word times for a clip of `seconds`, and return them with the transcript.

    `words` is a list of `{word, start, end}`, or a dict with that list as `words` and a `text`.
    """
    if isinstance(words, Mapping):
        text = text or str(words.get("text", ""))
        words = words.get("words")
    try:
        timed_words = [_parse_word(entry) for entry in words]
    except (TypeError, ValueError, KeyError, AttributeError, OverflowError):
        raise InputError("each word needs a word, a start and an end in seconds") from None
    _validate_times(timed_words, seconds)
    transcript = text or " ".join(timed.word for timed in timed_words)
    return transcript, timed_words


def _parse_word(entry: Any) -> TimedWord:
    """A word from a dict, or from a sequence of the same three values."""
    if isinstance(entry, Mapping):
        entry = (entry["word"], entry["start"], entry["end"])
    word, start, end = entry
    return TimedWord(word.strip(), float(start), float(end))


def _validate_times(timed_words: Sequence[TimedWord], seconds: float) -> None:
    if not timed_words:
        raise InputError("there are no words")
    previous_end = 0.0
    for word, start, end in timed_words:
        is_within_clip = 0 <= start <= end < seconds + 1
        if not is_within_clip or end < previous_end:
            raise InputError(
                f"{word!r:.40}, from {start} to {end} s, is out of order "
                f"or outside the {seconds:.2f} s clip"
            )
        previous_end = end


def aligned_times(whisper: Whisper, samples: Samples, text: str) -> tuple[str, list[TimedWord]]:
    """Align `text` with a clip, and return it with its word times. If empty, it is transcribed."""
    clip = (samples, SAMPLE_RATE)
    language = whisper.detect_language(clip)
    text = text or whisper.transcribe(clip, language)
    if not has_words(text):
        raise InputError("no words could be heard in the clip; give its transcript as ref_text")
    words = WORD.findall(text)
    spans = whisper.word_times(clip, words, language)
    return text, [TimedWord(word, *span) for word, span in zip(words, spans, strict=True)]


def encoded(
    clips: Sequence[Samples], encode_many: Callable[[Sequence[Samples]], list[Frames]]
) -> list[Frames]:
    """Normalise each clip's loudness, and encode it five seconds at a time."""
    windows = []
    for samples in clips:
        normalised = levelled(samples, SAMPLE_RATE)
        starts = range(0, len(normalised), ENCODER_WINDOW_SAMPLES)
        windows.append([normalised[start : start + ENCODER_WINDOW_SAMPLES] for start in starts])
    frames = encode_many(list(chain.from_iterable(windows)))
    return [np.concatenate(parts) for parts in split_into(frames, map(len, windows))]


def make_profile(samples: Samples, text: str, timed: Sequence[TimedWord], frames: Frames) -> Voice:
    """A voice in which each word has its share of `frames`, and its measures from `samples`."""
    # A pause belongs to the word after it.
    times = [timed[0].start] + [word.end for word in timed]
    boundaries = [int(time * FRAME_RATE) for time in times]
    boundaries[0] -= MARGIN_FRAMES
    boundaries[-1] += MARGIN_FRAMES
    boundaries = np.clip(boundaries, 0, len(frames)).tolist()
    if boundaries[0] == boundaries[-1]:
        raise InputError("the words cover none of the clip")

    frame_counts = np.diff(boundaries).tolist()
    words = tuple(
        _measure_word(samples, word, count) for word, count in zip(timed, frame_counts, strict=True)
    )
    return Voice("outetts", frames[boundaries[0] : boundaries[-1]], text, words)


def _measure_word(samples: Samples, timed: TimedWord, frame_count: int) -> Word:
    """The word with its measures in hundredths, which stay 0 if it has no samples."""
    word = Word(timed.word, frames=frame_count, seconds=round(frame_count / FRAME_RATE, 2))
    sound = samples[int(timed.start * SAMPLE_RATE) : int(timed.end * SAMPLE_RATE)].astype(float)
    if len(sound) == 0:
        return word
    return replace(
        word,
        energy=round(100 * _energy(sound)),
        spectral_centroid=round(100 * _spectral_centroid(sound)),
        pitch=round(100 * _pitch(sound)),
    )


def _energy(sound: np.ndarray) -> float:
    """The root mean square."""
    return math.sqrt(np.mean(sound**2))


def _spectral_centroid(sound: np.ndarray) -> float:
    """The mean frequency, as a share of the highest that the sample rate allows."""
    spectrum = np.abs(np.fft.rfft(sound))
    return float(np.linspace(0, 1, len(spectrum)) @ spectrum / (spectrum.sum() + 1e-10))


def _pitch(sound: np.ndarray) -> float:
    """Mean pitch by autocorrelation, from 0 at 75 Hz to 1 at 600. Unvoiced frames count as 0."""
    sound = np.pad(sound, (0, (PITCH_WINDOW - len(sound) % PITCH_HOP) % PITCH_HOP))
    if len(sound) < PITCH_WINDOW:
        return 0.0
    frames = np.lib.stride_tricks.sliding_window_view(sound, PITCH_WINDOW)[::PITCH_HOP]
    spectra = np.fft.rfft(frames * np.hanning(PITCH_WINDOW + 1)[:-1], 2 * PITCH_WINDOW)
    correlation = np.fft.irfft(np.abs(spectra) ** 2)

    min_lag = SAMPLE_RATE // HIGHEST_HZ
    max_lag = SAMPLE_RATE // LOWEST_HZ
    lag = min_lag + correlation[:, min_lag:max_lag].argmax(axis=1)
    # A parabola through the peak and its neighbours gives a period between two samples.
    before, peak, after = np.take_along_axis(correlation, lag[:, None] + (-1, 0, 1), axis=1).T
    period = lag + (before - after) / (2 * (before - 2 * peak + after + 1e-8))

    is_voiced = (peak / (correlation[:, 0] + 1e-8) > VOICED_THRESHOLD) & (period > 0)
    hertz = np.where(is_voiced, SAMPLE_RATE / period.clip(1e-9), 0)
    hertz = np.clip(hertz, LOWEST_HZ, HIGHEST_HZ)
    return float((hertz.mean() - LOWEST_HZ) / (HIGHEST_HZ - LOWEST_HZ))
