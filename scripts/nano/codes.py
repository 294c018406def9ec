"""The speech codes: a phone, the frames left in it, and whether it ends its text token."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Int

VOICELESS = ("p", "t", "k", "ch", "f", "th", "s", "sh", "hh")
VOICED_OBSTRUENTS = ("b", "d", "g", "jh", "v", "dh", "z", "zh")
SONORANTS = ("m", "n", "ng", "l", "r", "w", "y")
VOWELS = ("aa", "ae", "ah", "ao", "aw", "ay", "eh", "er", "ey", "ih", "iy", "ow", "oy", "uh", "uw")
SYMBOLS = (
    "pau",
    *VOICELESS,
    *VOICED_OBSTRUENTS,
    *SONORANTS,
    "ax",
    *(vowel + stress for vowel in VOWELS for stress in "01"),
)
SYMBOL_IDS = {name: index for index, name in enumerate(SYMBOLS)}
PAUSE, FIRST_VOWEL = SYMBOL_IDS["pau"], SYMBOL_IDS["ax"]

SYMBOL_SLOTS, MAX_FRAMES = 64, 8
CODES = SYMBOL_SLOTS * MAX_FRAMES * 2
OPENING_FRAMES = 2
JITTERED_SHARE = 1 / 7

Phones = tuple[int, ...]
PerPhone = Int[np.ndarray, " phones"]


def symbol(name: str, stressed: bool) -> int:
    return SYMBOL_IDS[name + str(int(stressed)) if name in VOWELS else name]


def usual_durations(symbols: PerPhone, seconds: Sequence[float]) -> Int[np.ndarray, " symbols"]:
    """The teacher's median for each symbol, in frames, kept long enough to be heard."""
    frames = np.asarray(seconds) * 50
    medians = [np.median(frames[symbols == s]) if s in symbols else 5 for s in range(len(SYMBOLS))]
    usual = np.clip(np.round(medians), 3, 7).astype(int)
    easily_lost = [SYMBOL_IDS[name] for name in ("y", "l", "ae0")]
    usual[easily_lost] = np.maximum(usual[easily_lost], 4)
    usual[PAUSE] = MAX_FRAMES
    return usual


def durations(
    symbols: PerPhone, usual: Int[np.ndarray, " symbols"], rng: np.random.Generator
) -> PerPhone:
    """Frames for each phone of an utterance that opens with a pause."""
    pause = symbols == PAUSE
    before_pause = np.zeros_like(pause)
    for distance in (1, 2, 3):
        before_pause[:-distance] |= pause[distance:]
    frames = usual[symbols] + before_pause * np.where(symbols >= FIRST_VOWEL, 2, 1)
    jittered = (rng.random(len(symbols)) < JITTERED_SHARE) & ~pause
    frames = np.minimum(frames + jittered * rng.choice((-1, 1), len(symbols)), MAX_FRAMES)
    frames[0] = OPENING_FRAMES
    return frames


def spell(
    symbols: PerPhone, frames: PerPhone, ends_token: Bool[np.ndarray, " phones"]
) -> Int[np.ndarray, " T"]:
    left = np.repeat(np.cumsum(frames), frames) - np.arange(frames.sum()) - 1
    return np.repeat(symbols + SYMBOL_SLOTS * MAX_FRAMES * ends_token, frames) + SYMBOL_SLOTS * left


def fields(codes: Int[np.ndarray, " T"]) -> tuple[Int[np.ndarray, " T"], ...]:
    """The symbol, the frames left and the end-of-token flag of each code."""
    rest, symbols = np.divmod(codes, SYMBOL_SLOTS)
    return symbols, rest % MAX_FRAMES, rest // MAX_FRAMES
