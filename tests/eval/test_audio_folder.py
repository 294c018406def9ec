"""Each text meets the audio that its row names."""

import numpy as np
import pytest
import soundfile
from helpers import tone

from audex_jax import InputError
from eval import run
from eval.generation.audio_folder import pair_with_audio
from eval.sets import select

RATE = 16_000


def paired(tmp_path, manifest, files):
    """The path and any span that each row of a CSV file gets, in a folder with these `files`."""
    for name in files.split():
        (tmp_path / "dir" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "dir" / name).touch()
    (tmp_path / "a.csv").write_text(manifest)
    clips = pair_with_audio(select(tmp_path / "a.csv").sentences, tmp_path / "dir").values()
    spans = [dict(clip) if isinstance(clip, dict) else {"path": clip} for clip in clips]
    names = [span.pop("path").relative_to(tmp_path / "dir").as_posix() for span in spans]
    return [(name, span) if span else name for name, span in zip(names, spans, strict=True)]


@pytest.mark.parametrize(
    ("manifest", "files", "expected"),
    [
        ("audio_file|text\n002.wav|A.\n001.wav|B.", "001.wav 002.wav", ["002.wav", "001.wav"]),
        ("002.wav|One.\n001.wav|Two.", "001.wav 002.wav", ["002.wav", "001.wav"]),
        ("name,text\n002.wav,A.\n001.wav,B.", "001.wav 002.wav", ["002.wav", "001.wav"]),
        ("path,text\n/real/b.mp3,A.\nx\\a.mp3,B.", "a.wav b.wav", ["b.wav", "a.wav"]),
        ("path,text\nw/p/1.wav,A.\nw/q/1.wav,B.", "p/1.wav q/1.wav", ["p/1.wav", "q/1.wav"]),
        ("id,path,text\n7,b.wav,A.\n7,a.wav,A.", "a.wav b.wav", ["b.wav", "a.wav"]),
        ("id,path,text\nu1,real.wav,A.", "u1.flac", ["u1.flac"]),
        ("text\nA.\nB.", "001.wav 002.wav", ["001.wav", "002.wav"]),
        ("path,start,end,text\nt.wav,1,3,A.", "t.wav", [("t.wav", {"offset": 1, "duration": 2})]),
        ("id,path,start,end,text\nu1,t.wav,1,3,A.", "u1.wav", ["u1.wav"]),
    ],
)
def test_a_row_meets_its_file(tmp_path, manifest, files, expected):
    assert paired(tmp_path, manifest, files) == expected


def test_a_recordings_length_does_not_cut_another_systems_file(tmp_path):
    (tmp_path / "t.wav").touch()
    assert paired(tmp_path, "path,offset,duration,text\nt.wav,0,3,A.", "t.wav") == ["t.wav"]


@pytest.mark.parametrize(
    ("manifest", "files", "message"),
    [
        ("path,text\n003.wav,A.", "001.wav", r"line 2: there is no 003\.wav in"),
        ("path,text\np/1.wav,A.\nq/1.wav,B.", "1.wav", r"line 3: .* could be q/1\.wav or p/1\.wav"),
        ("id,path,text\n001,002.wav,A.", "001.wav 002.wav", "which it names, or .* by its id"),
        ("id,take,text\n1,2.wav,A.", "1.wav 2.wav", "name its column audio"),
        ("take,text\n002.wav,A.", "001.wav 002.wav", "name its column audio"),
    ],
)
def test_no_row_is_paired_by_chance(tmp_path, manifest, files, message):
    with pytest.raises(InputError, match=message):
        paired(tmp_path, manifest, files)


def test_the_judge_hears_each_rows_span(tmp_path):
    soundfile.write(tmp_path / "talk.wav", tone(6, RATE), RATE)
    (tmp_path / "a.csv").write_text("audio,start,end,text\ntalk.wav,.5,2,short\ntalk.wav,3,5,long")

    def judge(samples, sample_rate):
        return {1.5: "short", 2.0: "long"}[np.round(len(samples) / sample_rate, 2)]

    results = run(None, tmp_path / "a.csv", audio_dir=tmp_path, judge=judge, progress=False)
    assert results.runs[0]["cer"] == 0
