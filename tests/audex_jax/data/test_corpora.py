"""Corpora in every layout give the same texts with the same audio."""

import gzip
import io
import json
import shutil
import tarfile
from functools import partial

import numpy as np
import pyarrow
import pytest
import soundfile
from helpers import INPUTS, read_rows, tone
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


def kaldi_channel(top):
    folder = kaldi(top)
    (folder / "wav.scp").write_text("both stereo.wav\n")
    (folder / "segments").write_text("u0 both 1 2.5 1\nu1 both 2.5 2.75 1\n")
    return folder


def lhotse_supervisions(top):
    source = {"type": "file", "channels": [0, 1], "source": "stereo.wav"}
    (top / "my_recordings_dev.jsonl").write_text(lines([{"id": "r", "sources": [source]}]))
    common = {"recording_id": "r", "channel": [1]}
    said = [
        {"id": f"u{n}", "start": start + 1, "duration": duration, "text": TEXTS[n]} | common
        for n, (start, duration) in enumerate(SPANS)
    ]
    (top / "my_supervisions_dev.jsonl").write_text(lines(said))
    return top / "dev"


def place(top, folder, transcript, clip):
    """Write each text and its clip under names whose `{}` is their number."""
    for n, text in enumerate(TEXTS):
        for name in (transcript, clip):
            (top / folder / name.format(n)).parent.mkdir(parents=True, exist_ok=True)
        (top / folder / transcript.format(n)).write_text(f"{text}\n")
        soundfile.write(top / folder / clip.format(n), CLIPS[n], RATE)
    return top / folder


def libritts(top):
    folder = place(top, "dev", "84/12/84_12_{}.normalized.txt", "84/12/84_12_{}.wav")
    (folder / "84/12/84_12_0.original.txt").write_text("1 is here.")
    (folder / "84/12/84_12.trans.tsv").write_text("84_12_0\t1 is here.\tOne is here.")
    return folder


def vctk(top):
    clip = "wav48_silence_trimmed/p225/p225_00{}_mic1.flac"
    return place(top, "VCTK", "txt/p225/p225_00{}.txt", clip)


def clips(top):
    return place(top, "mine", "ann/take.{}.lab", "ann/take.{}.wav")


def librispeech(top):
    folder = place(top, "dev", "19/198/{}.unused", "19/198/19-198-{}.flac")
    (folder / "19/198/19-198.trans.txt").write_text(f"19-198-0 {TEXTS[0]}\n19-198-1 {TEXTS[1]}")
    return folder


def arctic(top):
    folder = place(top, "slt", "etc/{}.unused", "wav/arctic_a{}.wav")
    rows = [f'( arctic_a{n} "{text}" )\n' for n, text in enumerate(TEXTS)]
    (folder / "etc/txt.done.data").write_text("".join(rows))
    return folder


def webdataset(top, suffix=".tar"):
    for n, text in enumerate(TEXTS):
        members = {f"./a/u{n}.wav": (top / f"{n}.wav").read_bytes(), f"./a/._u{n}.wav": b"\0"}
        if n:
            members[f"./a/u{n}.txt"] = text.encode()
        else:  # with its times in a longer recording
            row = {"text": text, "wav": "gone.mp3", "start": 60, "end": 61.5}
            members[f"./a/u{n}.json"] = json.dumps(row).encode()
        mode = "w" if suffix == ".tar" else "w:gz"
        with tarfile.open(top / f"shard-00{n}{suffix}", mode) as archive:
            for name, content in members.items():
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return top if suffix == ".tar" else top / f"shard-{{000..001}}{suffix}"


def subtitles(top):
    cues = ["1\n00:00:00,000 --> 00:00:01,500", "2\n00:00:01,500 --> 00:00:01,750"]
    content = "".join(f"{cue}\n{text}\n\n" for cue, text in zip(cues, TEXTS, strict=True))
    (file := top / "both.en.srt").write_text(content)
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


@pytest.mark.parametrize(
    "layout",
    [
        *(audio_folder, shards, kaldi, kaldi_channel, lhotse, lhotse_supervisions, nemo),
        *(libritts, vctk, clips, librispeech, arctic, subtitles, datasets_rows),
        *(webdataset, partial(webdataset, suffix=".tar.gz")),
    ],
)
def test_each_layout(layout, top):
    assert_holds_the_clips(layout(top))


def assert_holds_the_clips(source):
    rows = read_rows(source)
    assert [row.text for row in rows] == [row.text for row in read_manifest(source)] == TEXTS
    for row, clip in zip(rows, CLIPS, strict=True):
        assert row.options == {}
        np.testing.assert_allclose(read_audio(row.spoken)[0], clip, atol=1e-4)


def test_a_command_in_wav_scp_is_not_run(top):
    folder = kaldi(top)
    (folder / "wav.scp").write_text("both sox both.wav -t wav - |\n")
    assert len(read_manifest(folder)) == 2
    with pytest.raises(InputError, match=r"line 1: wav\.scp has 'sox"):
        read_rows(folder)


def test_a_split_is_named_by_its_path_or_by_a_pattern(top):
    table = pyarrow.Table.from_pylist([{"text": "Held out."}])
    parquet.write_table(table, shards(top) / "data/test-00000-of-00001.parquet")
    for name in ("train", "data/train", "data/train-*.parquet"):
        assert_holds_the_clips(top / name)
    assert [row.text for row in read_manifest(top / "test")] == ["Held out."]
    for name, message in [
        ("", r"holds several splits; name one of .*data/test, .*data/train$"),
        ("dev", r"has no split dev; name one of .*data/test"),
        ("data/dev-*", "no file matches"),
    ]:
        with pytest.raises(InputError, match=message):
            read_manifest(top / name)


def test_no_split_is_chosen_by_chance(top):
    for name in ("train/metadata.csv", "test.clean/metadata.jsonl", "hard_train/metadata.csv"):
        (top / "set" / name).parent.mkdir(parents=True)
        (top / "set" / name).write_text(lines([{"text": name}]))
    with pytest.raises(InputError, match=r"several splits; name one of .*test\.clean"):
        read_manifest(top / "set")
    shutil.copytree(libritts(top), top / "LibriTTS/dev")
    assert_holds_the_clips(top / "LibriTTS")
    shutil.copytree(top / "dev", top / "LibriTTS/test")
    with pytest.raises(InputError, match=r"several splits; name one of .*dev, .*test$"):
        read_manifest(top / "LibriTTS")
    for split in ("test.clean", "hard_test.clean"):
        table = pyarrow.Table.from_pylist([{"text": split}])
        parquet.write_table(table, top / f"{split}-00000-of-00001.parquet")
    assert [row.text for row in read_manifest(top / "test.clean")] == ["test.clean"]


def test_a_transcript_with_times_is_not_a_text(top):
    (clips(top) / "ann/take.0.lab").write_text("0 46797 She had your dark suit.")
    with pytest.raises(InputError, match=r"take\.0\.lab: .* seems to hold two times"):
        read_manifest(top / "mine")


def test_a_row_is_not_given_another_file_than_it_names(top):
    (top / "a.csv").write_text("id,take,text\n0,1.wav,Hi.")
    with pytest.raises(InputError, match="name its column audio"):
        read_rows(top / "a.csv")
    with pytest.raises(InputError, match=r"no audio file .*both\.part2\.wav"):
        read_rows(subtitles(top).rename(top / "both.part2.srt"))


def test_a_clip_without_its_transcript_is_a_bad_row(top):
    (clips(top) / "ann/take.1.lab").unlink()
    with pytest.raises(InputError, match=r"take\.1\.wav: there is no \.txt or \.lab"):
        read_manifest(top / "mine")


@pytest.mark.parametrize(
    "table",
    [
        "audio,start,end\nboth.wav,0,1.5\nboth.wav,1.5,1.75",
        "id,begin_time,end_time\nboth,0,1.5\nboth,1.5,-1",
        "File Path,Start (ms),Duration (ms)\nboth.wav,0,1500\nboth.wav,1500,250",
        "wav,startTime,stopTime\nboth.wav,0:00,0:01.5\nboth.wav,00:00:01.5,00:00:01.750",
        'wav,segment_start_s,segment_end_s\nboth.wav,0,"1,5"\nboth.wav,1.5s,1.75 s',
        "wav,start,start_seconds,end_seconds\nboth.wav,0,0,1.5\nboth.wav,24000,1.5,1.75",
        "wav,start,end,channel\nstereo.wav,1,2.5,1\nstereo.wav,2.5,2.75,right",
        "wav,duration,channel\n0.wav,long,A Broadcaster\n1.wav,0.25,0",
        "wav,speech_start,speech_end\nboth.wav,0,1.5\nboth.wav,1.5,1.75",
        "wav,stop_reason,timestamp,length\n0.wav,eos,1700000000,3\n1.wav,eos,1700000001,2",
        "wav,starts,ends\n0.wav,1,1\n1.wav,2,2",
    ],
)
def test_times_and_channels_in_their_usual_spellings(top, table):
    rows = zip(table.splitlines(), ["text", *TEXTS], strict=True)
    (top / "a.csv").write_text("".join(f'{row},"{text}"\n' for row, text in rows))
    assert_holds_the_clips(top / "a.csv")


def test_times_in_python_rows_and_in_an_audio_field(top):
    whole = np.concatenate(CLIPS)
    assert_holds_the_clips(
        [
            {"text": TEXTS[0], "audio": (whole, RATE), "end": 1.5},
            {"text": TEXTS[1], "audio": {"path": top / "both.wav", "start": 1.5, "end": 1.75}},
        ]
    )
    row = {"text": "Hi.", "ref_audio": "both.wav", "ref_start": 1.5, "ref_end": 1.75}
    (top / "a.jsonl").write_text(lines([row]))
    (sentence,) = read_manifest(top / "a.jsonl")
    np.testing.assert_allclose(read_audio(sentence.ref_audio)[0], CLIPS[1], atol=1e-4)


@pytest.mark.parametrize(
    ("columns", "values", "message"),
    [
        ("start,end", "2,1", "ends at 1 s, which is not after its start"),
        ("start,end", ",1", "only one of start and end"),
        ("start,end", "1,", "only one of start and end"),
        ("start,end", "soon,1", "the start should be a time"),
        ("start,end", '0,"1,500"', "the end should be a time"),
        ("start_sample,end_sample", "0,8000", "in samples or frames"),
        ("onset,offset", "0.5,1", "both a start and an offset"),
        ("start_pos,end_pos", "1,2", "is '1' the row's start"),
        ("offset,length", "1,2", "is '2' the row's end"),
        ("channel", "ch1", "should be a number from 0"),
    ],
)
def test_times_that_could_mean_two_things_spare_only_the_text(top, columns, values, message):
    (top / "a.csv").write_text(f"audio,text,{columns}\nboth.wav,Hi.,{values}")
    assert len(read_manifest(top / "a.csv")) == 1
    with pytest.raises(InputError, match=f"line 2: .*{message}"):
        read_rows(top / "a.csv")


def test_times_without_a_header_are_not_passed_over(top):
    (top / "a.txt").write_text("both.wav|0.5|1.5|Hi.")
    with pytest.raises(InputError, match="may be times; add a header"):
        read_rows(top / "a.txt", text_column=4)


def test_spans_of_a_talk(tmp_path):
    soundfile.write(tmp_path / "talk.wav", tone(6, RATE), RATE)

    def seconds(name):
        rows = read_rows(shutil.copy(INPUTS / name, tmp_path))
        return [len(read_audio(row.spoken)[0]) / RATE for row in rows]

    assert (seconds("segments.csv"), seconds("nested.jsonl")) == ([1.5, 2], [2])
    with pytest.raises(InputError, match=r"ends at 9\.5 s, but .* lasts 6 s"):
        seconds("past.jsonl")
