"""Each file is read by its layout, or else stops. Nothing but speech is ever taken for a text."""

import pytest
from helpers import INPUTS

from audex_jax import InputError
from audex_jax.data.layouts import FORMATS
from audex_jax.data.manifests import read_manifest
from audex_jax.data.records import ManifestOptions
from audex_jax.data.source import HEAD_SIZE
from audex_jax.data.texts import read_as_text

FERRY, COAT, GATE = (
    "The ferry leaves at noon.",
    "Bring a coat, it may rain.",
    "Who left the gate open?",
)
VTT = f"""WEBVTT - a talk
Kind: captions

NOTE not spoken

opening
00:00.500 --> 00:02.000 align:start
<v Guide>{FERRY}

00:02.100 --> 00:02.400
♪

00:02.500 --> 00:04.000
<i>Bring</i> a&#32;coat,
it may <00:03.500>rain.
"""


def read(tmp_path, name, content, **how):
    (tmp_path / name).write_text(content)
    return read_manifest(tmp_path / name, ManifestOptions(**how))


def both(template):
    """Two lines of one form, whose `{n}` counts from 1."""
    return "".join(f"{template.format(n=n, text=t)}\n" for n, t in enumerate((FERRY, COAT), 1))


@pytest.mark.parametrize(
    ("name", "layout", "ids", "texts"),
    [
        ("filelist.txt", "filelist", "intro a2 a3", [FERRY, COAT, GATE]),
        ("voice.list", "gpt-sovits", "morning evening", [FERRY, COAT]),
        ("txt.done.data", "arctic", "take_a0001 take_a0002", [FERRY, COAT]),
        ("ids_vctk.txt", "id-text", "p225_001 p225_002 s5_001", [FERRY, COAT, GATE]),
        ("talk.srt", "srt", "001 002", [FERRY, COAT]),
        ("pinyin.txt", "aishell3", "SPK00010001.wav SPK00010002.wav", ["明天有雨", "请带伞"]),
    ],
)
def test_the_fields_common_files(name, layout, ids, texts):
    for format in (None, layout):
        rows = read_manifest(INPUTS / name, ManifestOptions(format))
        assert [(row.id, row.text) for row in rows] == list(zip(ids.split(), texts, strict=True))
        assert rows[0].record.layout == layout


@pytest.mark.parametrize(
    ("layout", "content"),
    [
        ("filelist", both("C:\\my clips\\{n}.WAV|{text}")),
        ("filelist", both("take{n}.flac\t{text}")),
        ("vits", both("wavs/{n}.wav|7{n}|{text}")),
        ("styletts", both("wavs/{n}.wav|{text}|0")),
        ("gpt-sovits", both("/data/{n}.wav|派蒙|en|{text}")),
        ("fleurs", both("1660\t{n}.wav\t{text}\tthe ferry\tt h e | f e r r y |\t96000\tMALE")),
        ("path-text", both("wavs/{n}.wav  {text}")),
        ("id-text", both("LJ001-000{n} {text}")),
        ("id-text", both("BASIC5000_000{n}:{text}")),
        ("arctic", both('(arctic_a000{n} "{text}")')),
        ("json", f'[\n {{"text": "{FERRY}"}},\n "{COAT}"\n]'),
        ("vtt", VTT),
        ("srt", "\n" + both("{n}\n00:00:0{n},000 --> 00:00:05,000\n{{\\an8}}<b>{text}</b>\n")),
    ],
)
@pytest.mark.parametrize("name", ["a.txt", "list"])
def test_a_layout_is_known_by_its_lines(tmp_path, name, layout, content):
    rows = read(tmp_path, name, content)
    assert [(row.text, row.record.layout) for row in rows] == [(FERRY, layout), (COAT, layout)]


STRUCTURED = [
    *map(
        both,
        [
            "{n} {text}",
            "{n}. {text}",
            "{n}){text}",
            "[{n}] {text}",
            "utt{n} {text}",
            "utt{n}: {text}",
            "u{n},{text}",
            '"u{n}";"{text}"',
            "19-198-000{n} {text}",
            "clip_{n}{n}{n}a p225 {text}",
            "wavs/take{n} {text}",
            "wavs/{n}.wav,{text}",
            "{text} (utt_00{n})",
            "{text} wavs/{n}.wav",
            "{text}|u{n}",
            "{text}|{n}.wav",
            "{n}.wav|alice|{text}",
            "{n}.wav|{text}|alice|en",
            "talk.wav|{n}.5|6.0|{text}",
            "talk 1 spk {n}.50 6.00 {text}",
            "{n}.000000\t6.000000\t{text}",
            "[00:0{n}.50]{text}",
            "[00:00:0{n}.000 --> 00:00:09.000]  {text}",
            "0:0{n}\n{text}",
            "0:00:0{n}.500,0:00:09.000\n{text}\n",
            "- text: {text}",
            "[{n}.00s -> 6.00s] {text}",
            "[{n}.0 - 6.5] {text}",
            "Ann [00:00:0{n}]: {text}",
            "Speaker {n}  0:0{n}\n{text}",
            "S{n} {text}",
            "{n}.0 - 6.5: {text}",
            "wavs/{n}.wav|ann",
            "u{n}|{text}|ðə fɛɹi liːvz æt nuːn.",
            "S1-0{n} {text}",
            "<s> {text} </s> (arctic_a000{n})",
            "{text} (sx{n})",
            "u{n}|wavs/{n}.wav",
            "wavs/{n}.wav|0",
            "u{n}|明 ming2 天 tian1 has {text}",
        ],
    ),
    f"intro {FERRY}\noutro {COAT}",
    "19-198-7 ONE IS HERE\n26-495-2 TWO",
    "utt17 the ferry leaves\nutt42 bring a coat",
    "3f9a2c the ferry leaves\n7b1e44 bring a coat",
    "Intro\n0:00\nthe ferry leaves\n0:03\nbring a coat",
    "100001 明天有雨。\n100007 请带伞。",
    "".join(f"{1000 + 37 * n} the ferry leaves\n" for n in range(6)),
    f"wav_id\tground_truth_text\nu1\t{FERRY}\nu2\t{COAT}",
    "Ann:\tReady?\nBob:\tYes.",
    "1、明天有雨。\n2、请带伞。",
    "000001\t明天#2有雨#4。\n\tming2 tian1 you3 yu3\n000002\t请带伞#4。\n\tqing3 dai4 san3",
    "明天有雨。|u1\n请带伞。|u2",
    f"p225_001 {FERRY}",
    "Yes | No",
    f"LJ001-0001 {FERRY}",
    "ANN\tReady?\nBOB\tYes.",
    f"My list\n\ntext\n{FERRY}\n{COAT}",
    f"text,speaker\n{FERRY},Ann",
    f"clip|caption\na.wav|{FERRY}\nb.wav|{COAT}",
    f"p225_001 {FERRY}\np225_002 {COAT}\n{GATE}",
    f"{FERRY}\n{COAT}\n{GATE}\nwavs/a.wav|{FERRY}",
    f"{FERRY}\n" * HEAD_SIZE + f"u1\t{COAT}",
]


@pytest.mark.parametrize("content", STRUCTURED, ids=lambda content: content[:30])
def test_any_other_structure_stops_with_a_line_and_the_flag(tmp_path, content):
    with pytest.raises(InputError, match=r"a\.txt, line \d+: .*'.*--format"):
        read(tmp_path, "a.txt", content)
    lines = [line.strip() for line in content.splitlines() if line.strip()]
    assert [row.text for row in read(tmp_path, "a.txt", content, format="lines")] == lines


SENTENCES = [
    "3 ferries leave at noon.\n10 people came.\n1984 was a long time ago.",
    "1,000 people came.\n2,500 stayed at home.",
    "1.5 litres will do.\n2.5 is too much.",
    "10:30 is too early.\n11:45 works for me.",
    "5 PM is late.\n9 AM is early.",
    "2024-01-05 was a Friday.\n2023-12-31 was a Sunday.",
    "24/7 service is ours.\n3/4 of them left.\nand/or some stayed.",
    "12/05/2024 was the day.\n01/02/2020 was not.",
    "COVID-19 changed things.\nMP3 files are small.\nB12 is a vitamin.",
    "1st place goes to her.\n2nd place goes to him.",
    "Note: bring a coat.\nWarning: It may rain.",
    "Ann: Ready?\nBob: Yes.",
    "speaker_1:Ready?\nspeaker_2:Yes.",
    "[S1] Ready?\n[S2] Yes.",
    "<|speaker:0|>Ready?\n<|speaker:1|>Yes.",
    "[laughs] That was close.\n(whispering) It was.",
    "Open intro.wav first.\nThen play outro.wav.",
    "intro.wav is the file that you want.",
    "A380 flights are full.",
    "Audio, text, and video are all welcome.\nSend them in.",
    "the ferry leaves at noon\nbring a coat",
    "2024年是闰年。\n3个苹果够了。",
    '"Wait," she said.\n"Why?"',
    "Hello\nWorld",
    "Person1: Ready?\nPerson2: Yes.",
    "ann: ready\nbob: yes",
    "3 March 2020 was a Tuesday.\n14 July 1789 was too.",
    "Call 555-1234\nMy code is AB-123",
    "U.S. Marines landed.\nU.K. Voters agreed.",
    "The score went 3:10 -> 4:10 after that.",
    "so I left.\nbut I stayed.",
    "It costs 1.50 - 2.50 a pound.",
]


@pytest.mark.parametrize("content", SENTENCES, ids=lambda content: content[:30])
def test_sentences_with_numbers_colons_and_slashes_are_lines(tmp_path, content):
    assert [row.text for row in read(tmp_path, "a.txt", content)] == content.splitlines()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (both("{n}\n00:00:0{n},000 --> 00:00:05,000\n{text}\n").replace("2,000", "2"), "line 7"),
        (VTT.replace("02.500 -->", "02.500 ->"), "line 13: .* is in no well-formed cue"),
        (VTT.replace("♪", f" \n{FERRY}\nAnd more."), "cue 2: .*rolling captions"),
        (VTT.replace("♪", f"{FERRY}\nAnd more."), "cue 2: .*rolling captions"),
    ],
)
def test_no_cue_is_lost_or_spoken_twice(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, "a.txt", content)


def test_a_bracket_in_a_cue_is_text(tmp_path):
    text = "If a<b and c>d, stop. I <3 you, 5 > 4."
    (row,) = read(tmp_path, "a.srt", f"1\n00:00:01,000 --> 00:00:02,000\n{text}")
    assert row.text == text


def test_a_flag_does_not_let_the_rest_of_a_structure_be_spoken(tmp_path):
    for content, how in [
        (f"[00:00.000 --> 00:01.000]  {FERRY}", {"format": "id-text"}),
        ("000001\t明天#2有雨#4。\n\tming2 tian1 you3 yu3", {"text_column": 2}),
    ]:
        with pytest.raises(InputError, match=r"line 1: .* seems to hold"):
            read(tmp_path, "a.txt", content, **how)


def test_a_text_to_speak_is_its_rows_or_else_its_prose(tmp_path):
    def spoken(file):
        return read_as_text(file.read_bytes(), file, ManifestOptions()).text

    assert spoken(INPUTS / "talk.srt") == f"{FERRY} {COAT}"
    assert spoken(INPUTS / "voice.list") == f"{FERRY}\n{COAT}"
    prose = f"Chapter 1\n\n\t{FERRY}\n{COAT}\n\n* * *\n\n{GATE}\n"
    (tmp_path / "a.txt").write_text(prose)
    assert spoken(tmp_path / "a.txt") == prose


def test_the_manual_names_every_layout():
    page = (INPUTS.parents[1] / "docs/manifests.md").read_text()
    assert [name for name in FORMATS if f"`{name}`" not in page] == []
