"""Corpora in the layouts of Hugging Face, Kaldi, Lhotse and NeMo give the same rows."""

import gzip
import json

import numpy as np
import pyarrow
import pytest
import soundfile
from helpers import read_rows, tone
from pyarrow import parquet

from audex_jax import InputError
from audex_jax.audio.clips import read_audio
from audex_jax.audio.writing import encode_audio
from audex_jax.data.manifests import read_manifest

RATE, TEXTS = 16_000, ["One is here.", "Two, too."]
CLIPS = [tone(1.5, RATE, 200), tone(0.25, RATE, 330)]
SPANS = [(0, 1.5), (1.5, 0.25)]


def lines(rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows)


def audio_folder(top):
    (top / "train").mkdir()
    rows = [{"file_name": f"../{n}.wav", "transcription": text} for n, text in enumerate(TEXTS)]
    (top / "train/metadata.jsonl").write_text(lines(rows))
    return top


def shards(top):
    (top / "data").mkdir()
    for n, (text, clip) in enumerate(zip(TEXTS, CLIPS, strict=True)):
        row = {"audio": {"bytes": encode_audio(clip, RATE), "path": "gone.wav"}, "sentence": text}
        table = pyarrow.Table.from_pylist([row | {"speaker_id": 3}])
        parquet.write_table(table, top / f"data/train-0000{n}-of-00002.parquet")
    return top


def kaldi(top):
    (folder := top / "data/train").mkdir(parents=True)
    (folder / "text").write_text(f"u0 {TEXTS[0]}\nu1\t{TEXTS[1]}\n")
    (folder / "wav.scp").write_text("both both.wav\n")
    (folder / "segments").write_text("u0 both 0 1.5\nu1 both 1.5 -1\n")
    return folder


def lhotse(top):
    recording = {"sources": [{"type": "file", "channels": [0, 1], "source": "stereo.wav"}]}
    said = [
        {"id": f"u{n}", "start": start, "duration": duration, "text": TEXTS[n], "channel": 1}
        for n, (start, duration) in enumerate(SPANS)
    ]
    cut = {"id": "c", "start": 1.0, "supervisions": said, "recording": recording, "type": "MonoCut"}
    (file := top / "cuts.jsonl.gz").write_bytes(gzip.compress(lines([cut]).encode()))
    return file


def nemo(top):
    rows = [
        {"audio_filepath": "both.wav", "offset": start, "duration": duration, "text": text}
        for text, (start, duration) in zip(TEXTS, SPANS, strict=True)
    ]
    (file := top / "manifest.json").write_text(lines(rows))
    return file


def datasets_rows(top):
    return [
        {"audio": {"array": clip, "sampling_rate": RATE}, "text": text, "speaker": 3, "age": "old"}
        for text, clip in zip(TEXTS, CLIPS, strict=True)
    ]


@pytest.fixture
def top(tmp_path):
    late = np.concatenate([np.zeros(RATE), *CLIPS])
    files = {"0": CLIPS[0], "1": CLIPS[1], "both": np.concatenate(CLIPS)}
    for name, samples in (files | {"stereo": np.stack([-late, late], axis=1)}).items():
        soundfile.write(tmp_path / f"{name}.wav", samples, RATE)
    return tmp_path


@pytest.mark.parametrize("layout", [audio_folder, shards, kaldi, lhotse, nemo, datasets_rows])
def test_each_layout(layout, top):
    rows = read_rows(source := layout(top))
    assert [row.text for row in rows] == [row.text for row in read_manifest(source)] == TEXTS
    for row, clip in zip(rows, CLIPS, strict=True):
        assert row.options == {}
        np.testing.assert_allclose(read_audio(row.spoken)[0], clip, atol=1e-4)


def test_a_command_in_wav_scp_is_not_run_and_splits_are_not_mixed(top):
    folder = kaldi(top)
    (folder / "wav.scp").write_text("both sox both.wav -t wav - |\n")
    assert len(read_manifest(folder)) == 2
    with pytest.raises(InputError, match=r"line 1: wav\.scp has 'sox"):
        read_rows(folder)
    for split in ("train", "test"):
        (top / f"{split}-00000-of-00001.parquet").touch()
    with pytest.raises(InputError, match=r"holds both .*test and .*train"):
        read_manifest(top)
