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
PAUSE = SYMBOL_IDS["pau"]
FIRST_VOWEL = SYMBOL_IDS["ax"]

SYMBOL_SLOTS = 64
MAX_FRAMES = 8  # of one phone
FRAMES_PER_SECOND = 50
CODES = SYMBOL_SLOTS * MAX_FRAMES * 2
OPENING_FRAMES = 2
JITTERED_SHARE = 1 / 7

Phones = tuple[int, ...]
PerPhone = Int[np.ndarray, " phones"]


def symbol(name: str, stressed: bool) -> int:
    """The id of a phone. Only vowels have a stressed and an unstressed form."""
    if name in VOWELS:
        name += "1" if stressed else "0"
    return SYMBOL_IDS[name]


def usual_durations(symbols: PerPhone, seconds: Sequence[float]) -> Int[np.ndarray, " symbols"]:
    """The teacher's median for each symbol, in frames, kept long enough to be heard."""
    frames = np.asarray(seconds) * FRAMES_PER_SECOND
    medians = np.full(len(SYMBOLS), 5.0)  # for a symbol that the teacher never said
    for symbol_id in np.unique(symbols):
        medians[symbol_id] = np.median(frames[symbols == symbol_id])
    usual = np.clip(np.round(medians), 3, 7).astype(int)
    easily_lost = [SYMBOL_IDS[name] for name in ("y", "l", "ae0")]
    usual[easily_lost] = np.maximum(usual[easily_lost], 4)
    usual[PAUSE] = MAX_FRAMES
    return usual


def draw_durations(
    symbols: PerPhone, usual: Int[np.ndarray, " symbols"], rng: np.random.Generator
) -> PerPhone:
    """Draw the number of frames for each phone of an utterance that opens with a pause."""
    is_pause = symbols == PAUSE
    before_pause = np.zeros_like(is_pause)
    for distance in (1, 2, 3):
        before_pause[:-distance] |= is_pause[distance:]
    lengthening = np.where(symbols >= FIRST_VOWEL, 2, 1)
    frames = usual[symbols] + np.where(before_pause, lengthening, 0)
    is_jittered = (rng.random(len(symbols)) < JITTERED_SHARE) & ~is_pause
    jitter = np.where(is_jittered, rng.choice((-1, 1), len(symbols)), 0)
    frames = np.minimum(frames + jitter, MAX_FRAMES)
    frames[0] = OPENING_FRAMES
    return frames


def to_codes(
    symbols: PerPhone, frames: PerPhone, ends_token: Bool[np.ndarray, " phones"]
) -> Int[np.ndarray, " T"]:
    """The code of each frame, for phones that last so many `frames`."""
    frames_left = np.repeat(np.cumsum(frames), frames) - np.arange(frames.sum()) - 1
    last_codes = symbols + np.where(ends_token, SYMBOL_SLOTS * MAX_FRAMES, 0)
    return np.repeat(last_codes, frames) + SYMBOL_SLOTS * frames_left


def fields(codes: Int[np.ndarray, " T"]) -> tuple[Int[np.ndarray, " T"], ...]:
    """The symbol, the frames left and the end-of-token flag of each code."""
    rest, symbols = np.divmod(codes, SYMBOL_SLOTS)
    return symbols, rest % MAX_FRAMES, rest // MAX_FRAMES
