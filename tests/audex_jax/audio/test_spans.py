"""A clip that is a part of a recording."""

from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
from helpers import tone

from audex_jax import InputError
from audex_jax.audio.clips import read_audio
from audex_jax.audio.writing import write_audio
from eval.storage.journal import as_wav

RATE = 8_000
RECORDING = np.random.default_rng(0).uniform(-0.5, 0.5, (6 * RATE, 3)).astype("f4")


class Decoder:
    """What `datasets` gives for a clip."""

    def get_all_samples(self):
        return SimpleNamespace(data=RECORDING.T, sample_rate=RATE)


@pytest.fixture(params=["path", "bytes", "array", "decoder"])
def recording(request, tmp_path):
    """An audio dict of each kind."""
    file = tmp_path / "talk.wav"
    soundfile.write(file, RECORDING, RATE, "FLOAT")
    return {
        "path": {"path": file},
        "bytes": {"bytes": file.read_bytes()},
        "array": {"array": RECORDING, "sampling_rate": RATE},
        "decoder": {"array": Decoder()},
    }[request.param]


@pytest.mark.parametrize(
    ("span", "wanted"),
    [
        ({"offset": np.float32(2.5), "duration": np.int64(1)}, RECORDING[20_000:28_000]),
        ({"offset": 5, "duration": None, "channel": np.int64(2)}, RECORDING[40_000:, [2]]),
        ({"duration": 0.5, "channel": [0, 2]}, RECORDING[:4_000, [0, 2]]),
        ({"channel": np.array([1.0])}, RECORDING[:, [1]]),
        ({"offset": 5, "duration": 1.1}, RECORDING[40_000:]),  # as a manifest's rounding gives
    ],
)
def test_a_span_and_its_channels_are_read_and_stored(recording, span, wanted):
    np.testing.assert_allclose(read_audio(recording | span)[0], wanted.mean(axis=1), atol=1e-7)
    stored, _ = read_audio({"bytes": as_wav(recording | span)})
    np.testing.assert_allclose(stored, wanted.mean(axis=1), atol=1e-4)


@pytest.mark.parametrize(
    ("span", "message"),
    [
        ({"offset": 5.5, "duration": 4}, r"ends at 9\.5 s, but .* lasts 6 s"),
        ({"duration": 6.2}, r"ends at 6\.2 s, but .* lasts 6 s"),
        ({"offset": 6, "duration": 0.1}, "starts at 6 s, but .* lasts 6 s"),
        ({"offset": 60}, "starts at 60 s, but .* lasts 6 s"),
        ({"offset": 1, "duration": 0}, "the span at 1 s is empty"),
        ({"offset": 1, "duration": 1e-9}, "no audio can be read"),
        ({"offset": -1}, "offset should be seconds"),
        ({"duration": np.nan}, "duration should be seconds"),
        ({"channel": [0, 3]}, "no channel 3: it has 3, numbered from 0"),
        *(({"channel": bad}, "channel should be an index") for bad in (-1, "A", 0.5, True, [])),
    ],
)
def test_a_span_that_the_recording_lacks_is_refused(recording, span, message):
    with pytest.raises(InputError, match=message):
        read_audio(recording | span)


@pytest.mark.parametrize("suffix", ["flac", "mp3", "ogg"])
def test_a_compressed_file_has_its_end_where_it_was_written(suffix, tmp_path):
    file = write_audio(tmp_path / f"a.{suffix}", tone(6), 24_000)
    last_second, _ = read_audio({"path": file, "offset": 5, "duration": 1.04})
    assert len(last_second) == pytest.approx(24_000, rel=0.05)
    for offset, fault in ((5.5, r"ends at 9\.5"), (60, "starts at 60")):
        with pytest.raises(InputError, match=f"{fault} s, but .* lasts 6"):
            read_audio({"path": file, "offset": offset, "duration": 4})
