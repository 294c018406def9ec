"""The decoder's targets: the teacher's envelopes over a source that is locked to the frames.

The pitch is exactly 100 Hz and the noise is one frozen loop, so the waveform is nearly a function
of the codes and plain regression can learn it.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from scripts.nano import codes, corpus
from scripts.nano.teacher import SECONDS_PER_CEPSTRUM, Teacher, TeacherReading

SAMPLE_RATE = 16_000
HOP = 320
PERIOD = 160  # samples in one period of the pitch
NOISE_LOOP = 1_280  # samples
BAND_HZ = np.arange(1, 160) * 50.0  # every second one is a harmonic
WARP = 0.42  # the all-pass constant of the teacher's mel cepstra
SHARPENING = 1.25  # of the formants
LOUDNESS = 0.1  # the recording's standard deviation
RARE_UNSTRESSED = ("aa", "ae", "ah", "ao", "aw", "ay", "eh", "ey", "ow", "oy", "uh", "uw")


@dataclass(frozen=True)
class Recording:
    """Many utterances end to end."""

    codes: Int[np.ndarray, " T"]
    samples: Float[np.ndarray, "T hop"]
    utterance: Int[np.ndarray, " T"]


def _warped_angles() -> Float[np.ndarray, "25 bands"]:
    """The angle of each cepstral coefficient's cosine at each band, on the mel scale."""
    angle = 2 * np.pi * BAND_HZ / SAMPLE_RATE
    warped = angle + 2 * np.arctan2(WARP * np.sin(angle), 1 - WARP * np.cos(angle))
    return np.arange(25)[:, None] * warped


def _crossover_hz() -> Float[np.ndarray, " symbols"]:
    """For each symbol, the frequency below which it is harmonics and above which it is noise."""
    hertz = {"pau": 0} | dict.fromkeys(codes.VOICELESS, 400)
    hertz |= dict.fromkeys(codes.VOICED_OBSTRUENTS, 2_200)
    return np.array([hertz.get(name, 5_500) for name in codes.SYMBOLS], float)


class Vocoder:
    """Turns spectral envelopes into samples, from fixed harmonics and a fixed loop of noise."""

    def __init__(self, vowel: Float[np.ndarray, " 25"], rng: np.random.Generator) -> None:
        self._cosines = np.cos(_warped_angles())
        harmonics = np.arange(1, 80)
        # A vowel's minimum phase sounds natural, and the chirp keeps the pulses from peaking.
        phase = -(vowel @ np.sin(_warped_angles()))[1::2] - np.pi * harmonics**2 / 400
        angles = 2 * np.pi * harmonics[:, None] * np.arange(PERIOD) / PERIOD
        self._harmonics = 2 * np.cos(angles + phase[:, None])

        bin_hz = np.fft.rfftfreq(NOISE_LOOP, 1 / SAMPLE_RATE)
        in_band = np.floor(bin_hz / 50 + 0.5) * 50 == BAND_HZ[:, None]
        bands = np.fft.irfft(in_band * np.exp(2j * np.pi * rng.random(len(bin_hz))))
        self._noise = (bands / bands.std(axis=1, keepdims=True)).reshape(len(BAND_HZ), -1, PERIOD)

    def render(
        self, reading: TeacherReading, frames: codes.PerPhone, frame_codes: Int[np.ndarray, " T"]
    ) -> Float[np.ndarray, "T hop"]:
        """The samples of a reading, with each phone stretched to its number of `frames`."""
        edges = np.append(0, 2 * np.cumsum(frames))  # in periods
        periods = np.arange(edges[-1] + 1)
        seconds = np.interp(periods, edges, np.append(0, reading.end_seconds))
        steps = np.minimum(np.round(seconds / SECONDS_PER_CEPSTRUM), len(reading.cepstra) - 1)
        envelope = self._envelope(reading.cepstra[steps.astype(int)])

        symbols, frames_left, _ = codes.fields(frame_codes)
        crossover = _crossover_hz()[np.append(np.repeat(symbols, 2), codes.PAUSE)]
        voiced = np.clip((crossover[:, None] - BAND_HZ) / 300, 0, 1)
        harmonic = (envelope * voiced)[:, 1::2]
        noisy = envelope * np.sqrt(1 - voiced**2)

        ramp = np.arange(PERIOD) / PERIOD

        def crossfade(start: np.ndarray, end: np.ndarray, basis: np.ndarray) -> np.ndarray:
            return (start @ basis) * (1 - ramp) + (end @ basis) * ramp

        samples = crossfade(harmonic[:-1], harmonic[1:], self._harmonics)
        # The frames that are left in a phone decide which period of the noise loop is heard.
        noise_periods = (2 * (-frames_left % 4)[:, None] + np.arange(2)).reshape(-1)
        for part in range(NOISE_LOOP // PERIOD):
            rows = np.flatnonzero(noise_periods == part)
            samples[rows] += crossfade(noisy[rows], noisy[rows + 1], self._noise[:, part])
        return samples.reshape(-1, HOP)

    def _envelope(self, cepstra: Float[np.ndarray, "steps 25"]) -> Float[np.ndarray, "steps bands"]:
        """The amplitude of each band, with sharper formants and the same power."""
        plain = np.exp(cepstra @ self._cosines)
        gains = np.where(np.arange(25) < 2, 1, SHARPENING)
        sharp = np.exp((cepstra * gains) @ self._cosines)
        power_ratio = (plain**2).sum(1, keepdims=True) / (sharp**2).sum(1, keepdims=True)
        return sharp * np.sqrt(power_ratio)


def read_aloud(count: int, rng: np.random.Generator) -> list[TeacherReading]:
    """The teacher's readings of WordNet examples and of random words, half and half."""
    examples, _ = corpus.sentences()
    words = corpus.ranked_words()[:30_000]

    def draw_text(index: int) -> str:
        if index % 2:
            return examples[rng.integers(len(examples))]
        picked = [words[i] for i in rng.integers(len(words), size=rng.integers(2, 8))]
        return " ".join(word + "," if rng.random() < 0.1 else word for word in picked)

    teacher = Teacher()
    return [teacher.read(draw_text(index)) for index in range(count)]


def usual_durations(readings: list[TeacherReading]) -> Int[np.ndarray, " symbols"]:
    """The usual number of frames for each symbol, in these readings."""
    symbols = np.concatenate([reading.symbols for reading in readings])
    seconds = np.concatenate([np.diff(reading.end_seconds, prepend=0) for reading in readings])
    return codes.usual_durations(symbols, seconds.tolist())


def record(
    readings: list[TeacherReading], usual: Int[np.ndarray, " symbols"], rng: np.random.Generator
) -> Recording:
    """Render the readings as one recording, with durations drawn around the `usual` ones."""
    vocoder = Vocoder(_mean_schwa(readings), rng)
    stressed_ids = [codes.SYMBOL_IDS[vowel + "1"] for vowel in RARE_UNSTRESSED]
    all_codes, all_samples = [], []
    for reading in readings:
        may_lose_stress = np.isin(reading.symbols, stressed_ids)
        loses_stress = may_lose_stress & (rng.random(len(reading.symbols)) < 0.1)
        # A vowel's unstressed id is one below its stressed one.
        symbols = np.where(loses_stress, reading.symbols - 1, reading.symbols)
        frames = codes.draw_durations(symbols, usual, rng)
        frame_codes = codes.to_codes(symbols, frames, reading.ends_word)
        all_codes.append(frame_codes)
        all_samples.append(vocoder.render(reading, frames, frame_codes).astype(np.float32))
    samples = np.concatenate(all_samples)
    samples = np.clip(samples * (LOUDNESS / samples[::7].std()), -0.95, 0.95).astype(np.float16)
    utterance = np.repeat(np.arange(len(readings)), [len(frame_codes) for frame_codes in all_codes])
    return Recording(np.concatenate(all_codes), samples, utterance)


def _mean_schwa(readings: list[TeacherReading]) -> Float[np.ndarray, " 25"]:
    """The mean cepstrum of the vowel `ax` in the first readings."""
    middles = [
        reading.cepstra[int((end - 0.02) / SECONDS_PER_CEPSTRUM)]
        for reading in readings[:100]
        for end in reading.end_seconds[reading.symbols == codes.SYMBOL_IDS["ax"]]
    ]
    return np.mean(middles, axis=0)
