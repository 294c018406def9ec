"""Audio as people have it."""

import io

import av
import numpy as np
import pytest
import soundfile
from helpers import INPUTS, REFERENCE, expected, relative_error, tone

from audex_jax import InputError
from audex_jax.audio.clips import SUFFIXES, read_audio, read_clip
from audex_jax.audio.loudness import faded, levelled
from audex_jax.audio.resampling import resample
from audex_jax.audio.writing import encode_audio, write_audio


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


class Pipe(io.BytesIO):
    """A writer cannot go back to put the length in the header."""

    def seekable(self):
        return False


def piped(samples, container, codec, rate=48_000, **options):
    with av.open(pipe := Pipe(), "w", container, options) as file:
        stream = file.add_stream(codec, rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
        frame.sample_rate = rate
        file.mux([*stream.encode(frame), *stream.encode(None)])
    return pipe.getvalue()


@pytest.mark.parametrize(
    ("container", "codec"),
    [("flac", "flac"), ("wav", "pcm_s16le"), ("mp3", "mp3"), ("webm", "libopus"), ("adts", "aac")],
)
def test_a_file_from_a_pipe_is_read_whole_and_its_limit_holds(container, codec):
    data = piped(tone(3, 48_000), container, codec)
    samples, rate = read_audio({"bytes": data})
    assert len(samples) / rate == pytest.approx(3, abs=0.06)
    assert samples.std() == pytest.approx(tone().std(), rel=0.1)
    with pytest.raises(InputError, match=r"lasts .* limit"):
        read_audio({"bytes": data}, max_seconds=2)


def test_a_variable_rate_mp3_without_its_header_is_read_whole():
    noise = np.random.default_rng(0).normal(0, 0.2, 16_000).astype("f4")
    data = encode_audio(np.concatenate([noise, tone(4, 16_000) / 100]), 16_000, "mp3")
    assert b"Xing" in data
    samples, rate = read_audio({"bytes": data.replace(b"Xing", bytes(4))})
    assert len(samples) / rate == pytest.approx(5, abs=0.2)


def test_recordings_from_phones_and_files_that_were_joined(tmp_path):
    for name, seconds in (("a.m4a", 0.9), ("joined.mp3", 1.8)):
        samples, rate = read_audio(INPUTS / name)
        assert len(samples) / rate == pytest.approx(seconds, abs=0.1)
    chained = b"".join(encode_audio(tone(), 24_000, "ogg") for _ in range(2))
    assert len(read_audio({"bytes": chained})[0]) == pytest.approx(48_000, rel=0.05)
    with pytest.raises(InputError, match="several WAV files"):
        read_audio({"bytes": encode_audio(tone(), 24_000) * 2})


def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch):
    write_audio(tmp_path / "a.wav", tone(), 24_000)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="cannot read"):
        read_audio({"bytes": b"ffconcat version 1.0\nfile a.wav\n"})


@pytest.mark.parametrize("suffix", ["wav", "flac", "ogg", "mp3"])
@pytest.mark.parametrize("seconds", [140, pytest.param(3600, marks=pytest.mark.exhaustive)])
@pytest.mark.slow
def test_long_audio_is_written_whole(suffix, seconds, tmp_path):
    file = write_audio(tmp_path / f"a.{suffix}", np.tile(tone(1, 16_000), seconds), 16_000)
    assert len(read_audio(file)[0]) == seconds * 16_000


def test_hugging_faces_dicts(tmp_path):
    file = write_audio(tmp_path / "a.wav", tone(), 24_000)
    for audio in (
        {"array": tone().astype(float), "sampling_rate": 24_000, "path": "elsewhere.wav"},
        {"bytes": file.read_bytes(), "path": None},
        {"bytes": None, "path": str(file)},
    ):
        np.testing.assert_allclose(clip(audio), tone(), atol=1e-4)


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


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_file_of_no_bytes_is_empty(suffix, tmp_path, capfd):
    (tmp_path / f"a{suffix}").touch()
    for audio in (tmp_path / f"a{suffix}", {"bytes": b""}):
        with pytest.raises(InputError, match=r"is empty$"):
            read_audio(audio)
    assert capfd.readouterr().err == ""  # where PyAV prints its own tracebacks


@pytest.mark.parametrize("kind", ["wav", "flac", "mp3", "ogg"])
def test_a_file_that_was_cut_off_in_its_header_is_refused(kind, tmp_path, capfd):
    file = tmp_path / f"a.{kind}"
    for size in (1, 3, 4, 12, 30):
        file.write_bytes(encode_audio(tone(0.1), 24_000, kind)[:size])
        with pytest.raises(InputError, match=f"it has {size} bytes, and |holds no audio"):
            read_audio(file)
    assert capfd.readouterr().err == ""


def test_the_resampler_equals_torchaudios():
    samples, rate = read_audio(REFERENCE / "higgs/tiny/voice.wav")
    got = resample(samples, rate, 16_000, "sinc")
    assert relative_error(got, expected("higgs/tiny")["stage.encode.wav16k"]) < 1e-5


def test_fades_and_loudness_equal_the_authors():
    want = expected("outetts/llama")
    got = levelled(faded(want["decode.audio"], 24_000), 24_000)
    assert relative_error(got, want["stage.decode.finished"]) < 1e-4
    assert not levelled(np.zeros(99, "f4"), 24_000).any()
