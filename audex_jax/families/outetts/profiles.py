"""A speaker profile from a clip: each word with its codes and three measures of its sound."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from audex_jax.audio.clips import Samples
from audex_jax.audio.frames import Frames
from audex_jax.audio.loudness import levelled
from audex_jax.common.errors import InputError
from audex_jax.data.voices import Voice, Word
from audex_jax.families.outetts.codec import SAMPLE_RATE
from audex_jax.recognition.whisper import Whisper
from audex_jax.text.error_rates import UNSPACED
from audex_jax.text.splitting import has_words

FRAME_RATE, WINDOW_SAMPLES, EDGE_FRAMES = 75, 5 * SAMPLE_RATE, 20
PITCH_WINDOW, PITCH_HOP, LOWEST_HZ, HIGHEST_HZ, VOICED = 400, 160, 75, 600, 0.3


class Timed(NamedTuple):
    word: str
    start: float
    end: float


def given_times(words: Any, text: str, seconds: float) -> tuple[str, list[Timed]]:
    """The transcript and times, from a list of `{word, start, end}` or from `{text, words}`."""
    if isinstance(words, Mapping):
        text, words = text or str(words.get("text", "")), words.get("words")
    try:
        triples = [
            [w[key] for key in Timed._fields] if isinstance(w, Mapping) else w for w in words
        ]
        timed = [Timed(word.strip(), float(start), float(end)) for word, start, end in triples]
    except (TypeError, ValueError, KeyError, AttributeError, OverflowError):
        raise InputError("each word needs a word, a start and an end in seconds") from None
    if not timed:
        raise InputError("there are no words")
    for (word, start, end), earlier_end in zip(timed, [0.0, *(w.end for w in timed)], strict=False):
        if not (0 <= start <= end < seconds + 1 and end >= earlier_end):
            raise InputError(
                f"{word!r:.40}, from {start} to {end} s, is out of order "
                f"or outside the {seconds:.2f} s clip"
            )
    return text or " ".join(w.word for w in timed), timed


def aligned_times(whisper: Whisper, samples: Samples, text: str) -> tuple[str, list[Timed]]:
    """The times of the words of `text`, or of the words that Whisper hears if there is none."""
    clip = (samples, SAMPLE_RATE)
    language = whisper.detect_language(clip)
    text = text or whisper.transcribe(clip, language)
    if not has_words(text):
        raise InputError("no words could be heard in the clip; give its transcript as ref_text")
    words = re.findall(rf"[{UNSPACED}][^\w\s]*|[^\s{UNSPACED}]+", text)
    times = whisper.word_times(clip, words, language)
    return text, [Timed(word, *span) for word, span in zip(words, times, strict=True)]


def encoded(samples: Samples, encode: Callable[[Samples], Frames]) -> Frames:
    level = levelled(samples, SAMPLE_RATE)
    starts = range(0, len(level), WINDOW_SAMPLES)
    return np.concatenate([encode(level[at : at + WINDOW_SAMPLES]) for at in starts])


def make_profile(samples: Samples, text: str, timed: Sequence[Timed], frames: Frames) -> Voice:
    # A pause belongs to the word after it.
    edges = [int(time * FRAME_RATE) for time in (timed[0].start, *(word.end for word in timed))]
    edges[0] -= EDGE_FRAMES
    edges[-1] += EDGE_FRAMES
    edges = np.clip(edges, 0, len(frames)).tolist()
    if edges[0] == edges[-1]:
        raise InputError("the words cover none of the clip")

    def described(word: Timed, count: int) -> Word:
        sound = samples[int(word.start * SAMPLE_RATE) : int(word.end * SAMPLE_RATE)].astype(float)
        measures = (_energy, _centroid, _pitch) if len(sound) else ()
        features = (round(100 * measure(sound)) for measure in measures)
        return Word(word.word, count, round(count / FRAME_RATE, 2), *features)

    words = map(described, timed, np.diff(edges).tolist())
    return Voice("outetts", frames[edges[0] : edges[-1]], text, tuple(words))


def _energy(sound: np.ndarray) -> float:
    return math.sqrt(np.mean(sound**2))


def _centroid(sound: np.ndarray) -> float:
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
    shortest, longest = SAMPLE_RATE // HIGHEST_HZ, SAMPLE_RATE // LOWEST_HZ
    lag = shortest + correlation[:, shortest:longest].argmax(axis=1)
    before, peak, after = np.take_along_axis(correlation, lag[:, None] + (-1, 0, 1), axis=1).T
    period = lag + (before - after) / (2 * (before - 2 * peak + after + 1e-8))
    is_voiced = (peak / (correlation[:, 0] + 1e-8) > VOICED) & (period > 0)
    hertz = np.clip(np.where(is_voiced, SAMPLE_RATE / period.clip(1e-9), 0), LOWEST_HZ, HIGHEST_HZ)
    return float((hertz.mean() - LOWEST_HZ) / (HIGHEST_HZ - LOWEST_HZ))
