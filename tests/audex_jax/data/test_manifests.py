"""Manifests as people save them."""

import contextlib

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from audex_jax import InputError
from audex_jax.data.manifests import read_manifest
from eval.sets import select

FIRST, SECOND = 'Café, she said, "is shut".', '"Why?" he asked.'
QUOTED = '"Café, she said, ""is shut""."', '"""Why?"" he asked."'
FORMS = {
    "a.lst": f"a1|{FIRST}\nb2|{SECOND}\n",
    "raw.tsv": f"a1\t{FIRST}\nb2\t{SECOND}",
    "excel.txt": f"a1\t{QUOTED[0]}\t\nb2\t{QUOTED[1]}\t\n",
    "header.tsv": f"Text\tNotes\t ID \n{FIRST}\tx\ta1\n\n{SECOND}\t\tb2\n",
    "misnamed.tsv": f"a1;{QUOTED[0]}\nb2;{QUOTED[1]}\n",
    "pasted.csv": f"```csv\nid,text\na1,{QUOTED[0].replace(' ', chr(160))}\nb2,{QUOTED[1]}\n```\n",
    "headless.csv": f"a1,{QUOTED[0]}\nb2,{QUOTED[1]}\n",
    "titled.csv": f"My sentences,\n,\nid,sentence\na1, {QUOTED[0]} \n,\nb2,{QUOTED[1]}\n",
    "european.csv": f"sep=;\nid;text;\na1;{QUOTED[0]};\nb2;{QUOTED[1]};\n",
    "a.jsonl": '{"id": "a1", "text": "Café, she said, \\"is shut\\"."}\n\n'
    '{"Text": "\\"Why?\\" he asked.", "utt_id": "b2", "ref_audio": null}\n',
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("cp1252", "\r")],
)
def test_every_form_reads_alike(tmp_path, name, encoding, newline):
    (tmp_path / name).write_text(FORMS[name], encoding, newline=newline)
    assert [(row.id, row.text) for row in read_manifest(tmp_path / name)] == [
        ("a1", FIRST),
        ("b2", SECOND),
    ]


def test_plain_lines_are_taken_as_they_are(tmp_path):
    (tmp_path / "a.txt").write_text(f"text\n\n {FIRST} \n#1 | and more\n")
    assert [row.text for row in read_manifest(tmp_path / "a.txt")] == [
        "text",
        FIRST,
        "#1 | and more",
    ]


def test_a_seed_tts_eval_list(tmp_path):
    (tmp_path / "wavs").mkdir()
    (clip := tmp_path / "wavs" / "p.wav").touch()
    rows = [
        "a|Said.|wavs/p.wav|New.",
        "b|Said.|wavs\\p.wav|New.|true.wav",
        "c|<|sfx:sigh|>Uh.|wavs/p.wav",
        "d|Last.",
    ]
    (file := tmp_path / "meta.lst").write_text("\n".join(rows))
    assert [(row.text, row.ref_audio, row.ref_text) for row in read_manifest(file)] == [
        ("New.", clip, "Said."),
        ("New.", clip, "Said."),
        ("<|sfx:sigh|>Uh.", clip, None),
        ("Last.", None, None),
    ]
    clip.unlink()
    chosen = select(file, distinct=True, limit=2, references=False).sentences
    assert [(row.id, row.ref_audio) for row in chosen] == [("a", None), ("c", None)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.lst",
            "a|One.\n\nb|Said.|gone.wav|Two.",
            "line 3: there is no reference clip .*gone.wav",
        ),
        ("a.lst", "a|One.\nNo id here.", "line 2"),
        ("a.tsv", "a\tOne.\na\tTwo.", "line 2: the id 'a' is also at .*line 1"),
        ("a.csv", "id,text\na,One.\nb,Two, three.", "line 3: more fields"),
        ("a.csv", "id,text\na,One.\nb,", "line 3: the text is blank"),
        ("a.csv", 'id,text\na,"One.\nb,Two.', "line 2: bad quoting"),
        ("a.csv", "Well, hello.\nYes, please.", "line 1: is 'Well' an id or text"),
        ("a.jsonl", '{"text": "One."}\n{"text": 2}', "line 2: text should be text"),
        ("a.jsonl", '{"text": "One."}\n{"text": ', "line 2: not a JSON object"),
        ("a.jsonl", '{"words": "One."}', "line 1: there is no text"),
        ("a.tsv", "The text first.\tu1", "line 1: is 'The text first.' an id or text"),
        ("a.json", '[{"text": "One."}]', "one object on each line"),
        ("a.txt", "\n \n", "no sentences"),
        ("a.txt", "One.\n今天天气很好".encode("gbk"), "line 2: not UTF-8"),
    ],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(InputError, match=message):
        read_manifest(tmp_path / name)


PIECES = [
    "text",
    "id",
    "ref_audio",
    ",",
    ";",
    "\t",
    "|",
    '"',
    "\n",
    "{",
    "}",
    ":",
    " ",
    "a1",
    "~",
    "\0",
    "é",
]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=500)
@given(
    st.lists(st.sampled_from(PIECES)).map("".join),
    st.sampled_from([".csv", ".tsv", ".lst", ".jsonl", ".txt"]),
)
def test_any_file_gives_sentences_or_an_error_of_ours(tmp_path, content, suffix):
    (file := tmp_path / f"any{suffix}").write_text(content)
    with contextlib.suppress(InputError):
        assert all(row.text.strip() for row in read_manifest(file))


def test_the_built_in_sets():
    sets = [select(name) for name in ("en-24", "en-hard", "zh-24")]
    assert [(len({row.text for row in s.sentences}), s.language) for s in sets] == [
        (24, "en"),
        (24, "en"),
        (24, "zh"),
    ]
