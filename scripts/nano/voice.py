"""The decoder's targets: the teacher's envelopes over a source that is locked to the frames.

The pitch is exactly 100 Hz and the noise is one frozen loop, so the waveform is nearly a function
of the codes and plain regression can learn it.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from scripts.nano import codes, corpus
from scripts.nano.teacher import SECONDS_PER_CEPSTRUM, Teacher, TeacherReading

SAMPLE_RATE, HOP, PERIOD, NOISE_LOOP = 16_000, 320, 160, 1_280
BAND_HZ = np.arange(1, 160) * 50.0  # every second one is a harmonic
WARP, SHARPENING, LOUDNESS = 0.42, 1.25, 0.1
RARE_UNSTRESSED = ("aa", "ae", "ah", "ao", "aw", "ay", "eh", "ey", "ow", "oy", "uh", "uw")


@dataclass(frozen=True)
class Recording:
    """Many utterances end to end."""

    codes: Int[np.ndarray, " T"]
    samples: Float[np.ndarray, "T hop"]
    utterance: Int[np.ndarray, " T"]


def _warped_angles() -> Float[np.ndarray, "25 bands"]:
    angle = 2 * np.pi * BAND_HZ / SAMPLE_RATE
    warped = angle + 2 * np.arctan2(WARP * np.sin(angle), 1 - WARP * np.cos(angle))
    return np.arange(25)[:, None] * warped


def _crossover_hz() -> Float[np.ndarray, " symbols"]:
    """Below it a symbol is harmonics, above it noise."""
    hertz = {"pau": 0} | dict.fromkeys(codes.VOICELESS, 400)
    hertz |= dict.fromkeys(codes.VOICED_OBSTRUENTS, 2_200)
    return np.array([hertz.get(name, 5_500) for name in codes.SYMBOLS], float)


class Vocoder:
    def __init__(self, vowel: Float[np.ndarray, " 25"], rng: np.random.Generator) -> None:
        self._cosines = np.cos(_warped_angles())
        harmonics = np.arange(1, 80)
        # A vowel's minimum phase sounds natural, and the chirp keeps the pulses from peaking.
        phase = -(vowel @ np.sin(_warped_angles()))[1::2] - np.pi * harmonics**2 / 400
        turns = 2 * np.pi * harmonics[:, None] * np.arange(PERIOD) / PERIOD
        self._harmonics = 2 * np.cos(turns + phase[:, None])

        bin_hz = np.fft.rfftfreq(NOISE_LOOP, 1 / SAMPLE_RATE)
        in_band = np.floor(bin_hz / 50 + 0.5) * 50 == BAND_HZ[:, None]
        bands = np.fft.irfft(in_band * np.exp(2j * np.pi * rng.random(len(bin_hz))))
        self._noise = (bands / bands.std(axis=1, keepdims=True)).reshape(len(BAND_HZ), -1, PERIOD)

    def render(
        self, reading: TeacherReading, frames: codes.PerPhone, spelled: Int[np.ndarray, " T"]
    ) -> Float[np.ndarray, "T hop"]:
        edges = np.append(0, 2 * np.cumsum(frames))  # in periods
        periods = np.arange(edges[-1] + 1)
        seconds = np.interp(periods, edges, np.append(0, reading.end_seconds))
        steps = np.minimum(np.round(seconds / SECONDS_PER_CEPSTRUM), len(reading.cepstra) - 1)
        envelope = self._envelope(reading.cepstra[steps.astype(int)])

        symbols, left, _ = codes.fields(spelled)
        crossover = _crossover_hz()[np.append(np.repeat(symbols, 2), codes.PAUSE)]
        voiced = np.clip((crossover[:, None] - BAND_HZ) / 300, 0, 1)
        harmonic, noisy = (envelope * voiced)[:, 1::2], envelope * np.sqrt(1 - voiced**2)

        ramp = np.arange(PERIOD) / PERIOD

        def glide(start: np.ndarray, end: np.ndarray, basis: np.ndarray) -> np.ndarray:
            return (start @ basis) * (1 - ramp) + (end @ basis) * ramp

        samples = glide(harmonic[:-1], harmonic[1:], self._harmonics)
        eighth = (2 * (-left % 4)[:, None] + np.arange(2)).reshape(-1)
        for part in range(NOISE_LOOP // PERIOD):
            at = np.flatnonzero(eighth == part)
            samples[at] += glide(noisy[at], noisy[at + 1], self._noise[:, part])
        return samples.reshape(-1, HOP)

    def _envelope(self, cepstra: Float[np.ndarray, "steps 25"]) -> Float[np.ndarray, "steps bands"]:
        plain = np.exp(cepstra @ self._cosines)
        sharp = np.exp((cepstra * np.where(np.arange(25) < 2, 1, SHARPENING)) @ self._cosines)
        return sharp * np.sqrt((plain**2).sum(1, keepdims=True) / (sharp**2).sum(1, keepdims=True))


def read_aloud(count: int, rng: np.random.Generator) -> list[TeacherReading]:
    """The teacher's readings of WordNet examples and of random words, half and half."""
    examples, words = corpus.sentences()[0], corpus.ranked_words()[:30_000]

    def text(index: int) -> str:
        if index % 2:
            return examples[rng.integers(len(examples))]
        picked = [words[i] for i in rng.integers(len(words), size=rng.integers(2, 8))]
        return " ".join(word + "," * (rng.random() < 0.1) for word in picked)

    teacher = Teacher()
    return [teacher.read(text(index)) for index in range(count)]


def usual_durations(readings: list[TeacherReading]) -> Int[np.ndarray, " symbols"]:
    symbols = np.concatenate([reading.symbols for reading in readings])
    seconds = np.concatenate([np.diff(reading.end_seconds, prepend=0) for reading in readings])
    return codes.usual_durations(symbols, seconds.tolist())


def record(
    readings: list[TeacherReading], usual: Int[np.ndarray, " symbols"], rng: np.random.Generator
) -> Recording:
    vocoder = Vocoder(_mean_schwa(readings), rng)
    relabelled = [codes.SYMBOL_IDS[vowel + "1"] for vowel in RARE_UNSTRESSED]
    all_codes, all_samples = [], []
    for reading in readings:
        unstress = np.isin(reading.symbols, relabelled) & (rng.random(len(reading.symbols)) < 0.1)
        symbols = reading.symbols - unstress
        frames = codes.durations(symbols, usual, rng)
        all_codes.append(codes.spell(symbols, frames, reading.ends_word))
        all_samples.append(vocoder.render(reading, frames, all_codes[-1]).astype(np.float32))
    samples = np.concatenate(all_samples)
    samples = np.clip(samples * (LOUDNESS / samples[::7].std()), -0.95, 0.95).astype(np.float16)
    utterance = np.repeat(np.arange(len(readings)), [len(spelled) for spelled in all_codes])
    return Recording(np.concatenate(all_codes), samples, utterance)


def _mean_schwa(readings: list[TeacherReading]) -> Float[np.ndarray, " 25"]:
    middles = [
        reading.cepstra[int((end - 0.02) / SECONDS_PER_CEPSTRUM)]
        for reading in readings[:100]
        for end in reading.end_seconds[reading.symbols == codes.SYMBOL_IDS["ax"]]
    ]
    return np.mean(middles, axis=0)
