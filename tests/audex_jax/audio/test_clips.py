"""Audio as people have it."""

import numpy as np
import pytest
import soundfile
from helpers import REFERENCE, expected, relative_error, tone

from audex_jax import InputError
from audex_jax.audio.clips import read_audio, read_clip
from audex_jax.audio.loudness import faded, levelled
from audex_jax.audio.resampling import resample


def clip(audio):
    return resample(*read_clip(audio, max_seconds=20), 24_000, "sinc")


@pytest.mark.parametrize(
    ("name", "subtype", "rate", "channels"),
    [
        ("a.wav", "PCM_U8", 8_000, 1),
        ("a.wav", "PCM_24", 48_000, 6),
        ("a.WAV", "FLOAT", 22_050, 2),
        ("a.flac", "PCM_16", 44_100, 2),
        ("a.ogg", "VORBIS", 32_000, 2),
        ("声.mp3", "MPEG_LAYER_III", 44_100, 1),
    ],
)
def test_files(tmp_path, name, subtype, rate, channels):
    soundfile.write(tmp_path / name, np.tile(tone(rate=rate)[:, None], channels), rate, subtype)
    samples = clip(tmp_path / name)
    assert len(samples) == 24_000
    assert np.corrcoef(samples, tone())[0, 1] > 0.99


def test_arrays_either_way_round_and_of_any_type():
    mono = tone()
    left_only = np.stack([2 * mono, 0 * mono])
    integers = (mono * 32768).astype("i2")
    for values in (
        left_only,
        left_only.T,
        mono[None, None],
        mono.tolist(),
        integers,
        integers.astype("i4") << 16,
    ):
        np.testing.assert_allclose(clip((values, 24_000)), mono, atol=1e-4)
    assert np.array_equal(clip((24_000, mono)), mono)


@pytest.mark.parametrize(
    ("audio", "message"),
    [
        ((np.zeros(0), 16_000), "is empty"),
        ((np.zeros(999), 16_000), "is silent"),
        ((np.full(9999, 0.4), 16_000), "is silent"),
        ((np.array([0.1, np.nan, 0.3]), 16_000), "not finite"),
        ((tone(21, 8_000), 8_000), "lasts 21.0 s; the limit is 20 s"),
        ((tone(), 0), "sample rate"),
        ((np.ones((99, 99)), 16_000), "samples by channels"),
        (tone(), r"\(array, sample_rate\)"),
        ("no/such.wav", "no audio file"),
        (__file__, "cannot read"),
    ],
)
def test_unusable_clips(audio, message):
    with pytest.raises(InputError, match=message):
        clip(audio)


def test_the_resampler_equals_torchaudios():
    samples, rate = read_audio(REFERENCE / "higgs/tiny/voice.wav")
    got = resample(samples, rate, 16_000, "sinc")
    assert relative_error(got, expected("higgs/tiny")["stage.encode.wav16k"]) < 1e-5


def test_fades_and_loudness_equal_the_authors():
    want = expected("outetts/llama")
    got = levelled(faded(want["decode.audio"], 24_000), 24_000)
    assert relative_error(got, want["stage.decode.finished"]) < 1e-4
    assert not levelled(np.zeros(99, "f4"), 24_000).any()
