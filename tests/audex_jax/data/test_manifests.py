"""Manifests as people save them."""

import contextlib
import gzip
import json
import tracemalloc

import pytest
from helpers import INPUTS
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from audex_jax import InputError
from audex_jax.data.manifests import read_manifest
from audex_jax.data.records import ManifestOptions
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
    "ljspeech.csv": f"a1|{FIRST.upper()}|{FIRST}\nb2|{SECOND}|{SECOND}\n",
    "quoted.lst": f'"a1"|{QUOTED[0]}\nb2|{QUOTED[1]}\n',
    "coloured.jsonl": json.dumps({"id": "a1", "text": f"\x1b[32m{FIRST}\x1b[0m"})
    + f"\n{json.dumps({'id': 'b2', 'text': SECOND})}",
    "pipes.txt": f"a1|{FIRST}\nb2|{SECOND}\n",
    "joined.csv": f"id,text\na1,{QUOTED[0]}\nText,ID\n{QUOTED[1]},b2\n",
    "named.csv": f"name,transcription,gender\na1,{QUOTED[0]},f\nb2,{QUOTED[1]},m\n",
    "a.jsonl": '{"id": "a1", "text": "Café, she said, \\"is shut\\"."}\n\n'
    '{"Text": "\\"Why?\\" he asked.", "utt_id": "b2", "ref_audio": null}\n',
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-32", "\r")],
)
def test_every_form_reads_alike(tmp_path, name, encoding, newline):
    (tmp_path / name).write_text(FORMS[name], encoding, newline=newline)
    assert [(row.id, row.text) for row in read_manifest(tmp_path / name)] == [
        ("a1", FIRST),
        ("b2", SECOND),
    ]


def texts_of(source, **how):
    return {row.id: row.text for row in read_manifest(source, ManifestOptions(**how))}


TWO, PRINTING = ["Hello there.", "The train leaves."], "Printing, in the only sense"


@pytest.mark.parametrize(
    ("name", "ids", "texts"),
    [
        ("ljspeech-2col.csv", "LJ001-0001 LJ001-0002", [PRINTING, "However, it is modern."]),
        (
            "ljspeech-metadata.csv",
            "LJ001-0001 LJ001-0002",
            [PRINTING, "in being comparatively modern."],
        ),
        ("hf-transcription.csv", "001 002", TWO),
        ("joined-bom.csv", "u1 u2", TWO),
        ("name-col.csv", "001 002", TWO),
        ("csv-as.txt", "u1 u2", TWO),
        ("book.xlsx", "u1", TWO[:1]),
    ],
)
def test_files_from_other_tools(name, ids, texts):
    assert texts_of(INPUTS / name) == dict(zip(ids.split(), texts, strict=True))


def test_a_flag_settles_what_could_mean_two_things(tmp_path):
    with pytest.raises(InputError, match="line 2: one quotation joins 3 lines"):
        texts_of(INPUTS / "one-col-quotes.tsv")
    assert len(texts_of(INPUTS / "one-col-quotes.tsv", format="csv")) == 1
    with pytest.raises(InputError, match=r"line 2: one quotation joins 3 lines"):
        texts_of(INPUTS / "stray-quotes.csv")
    with pytest.raises(InputError, match="holds markup"):
        texts_of(INPUTS / "textedit.rtf")
    for content, how in [
        ("utt;Satz\nu1;One is here.", {"text_column": "satz"}),
        ("id,text,english\nu1,Eins.,One is here.", {"text_column": 3}),
        ("u1|Ann|One is here.", {"text_column": "3"}),
        ("u1|1|One is here.", {"format": "ljspeech"}),
        ("u1 One is here.", {"format": "kaldi"}),
    ]:
        (tmp_path / "a.txt").write_text(content)
        assert texts_of(tmp_path / "a.txt", **how) == {"u1": "One is here."}


@pytest.mark.parametrize(
    ("name", "line", "encoding", "text"),
    [
        ("mixed-utf8-cp1252.txt", 3, "cp1252", "Don’t go."),
        ("polish-cp1250.txt", 1, "cp1250", "Dziękuję bardzo, proszę pana."),
        ("chinese-gbk.txt", 1, "gbk", "今天天气很好。"),
    ],
)
def test_a_file_that_is_not_unicode_needs_its_encoding(name, line, encoding, text):
    with pytest.raises(InputError, match=f"line {line} is not UTF-8 text.*--encoding"):
        texts_of(INPUTS / name)
    assert texts_of(INPUTS / name, encoding=encoding)[f"{line:03d}"] == text
    with pytest.raises(InputError, match=r"cannot read .* as no-such-codec"):
        texts_of(INPUTS / name, encoding="no-such-codec")


def test_repeated_ids_are_numbered(tmp_path):
    (tmp_path / "a.tsv").write_text("a\tOne.\na\tTwo.\na~2\tThree.\na\tOne.")
    expected = {"a": "One.", "a~3": "Two.", "a~2": "Three.", "a~4": "One."}
    assert texts_of(tmp_path / "a.tsv") == expected


def test_the_rows_may_state_their_language():
    def language(*labels, **how):
        return select([{"text": "Guten Tag.", "lang": label} for label in labels], **how).language

    assert [language("de-AT", "DE"), language("English"), language(3)] == ["de", "en", "en"]
    assert language("de", "fr", language="nl") == "nl"
    with pytest.raises(InputError, match=r"in de and fr.*--language"):
        language("de", "fr")
    with pytest.raises(InputError, match=r"text 1: its language is 'German'.*--language"):
        language("German")


def test_a_limit_reads_only_the_start_of_a_large_file(tmp_path):
    rows = "".join(f"u{n},Sentence {n} is here.\n" for n in range(200_000))
    (file := tmp_path / "a.csv.gz").write_bytes(gzip.compress(f"id,text\n{rows}".encode(), 1))
    tracemalloc.start()
    chosen = select(file, limit=2).sentences
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert [row.id for row in chosen] == ["u0", "u1"] and peak < len(rows) / 4


def test_rows_in_python_may_have_any_other_columns():
    rows = [{"sentence": "One.", "id": 7, "age": 3}, " Two. "]
    assert texts_of(rows) == {"7": "One.", "002": " Two. "}


def test_plain_lines_are_taken_as_they_are(tmp_path):
    (tmp_path / "a.txt").write_text(f"Title\n\n {FIRST} \n#1 | and more\n")
    assert [row.text for row in read_manifest(tmp_path / "a.txt")] == [
        "Title",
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
        ("a.csv", 'id,text\na,"One.\nb,Two."\nc,Three.', "line 2: one quotation joins 2"),
        ("a.csv", "id,text\na,One.\nb,Two, three.", "line 3: more fields"),
        ("a.csv", "id,text\na,One.\nb,", "line 3: the text is blank"),
        ("a.csv", 'id,text\na,"One.\nb,Two.', "line 2: bad quoting"),
        ("a.csv", "Well, hello.\nYes, please.", "line 1: cannot tell .*'Well'.*--format"),
        ("a.jsonl", '{"text": "One."}\n{"text": 2}', "line 2: text should be text"),
        ("a.jsonl", '{"text": "One."}\n{"text": ', "line 2: not a JSON object"),
        ("a.jsonl", '{"words": "One."}', "line 1: there is no text"),
        ("a.tsv", "The text first.\tu1", "line 1: cannot tell .*--text-column"),
        ("a.json", '[{"text": "One."}, 2]', "item 2: each item should be one JSON object"),
        ("a.txt", "\n \n", "no sentences"),
        ("a.csv", "utt,phrase\nu1,One is here.", "is 'utt, phrase' a header or a sentence"),
        ("a.tsv", "Satz\nEins ist hier.\nZwei auch.", "is 'Satz' a header or a sentence"),
        ("a.csv", "u1|Ann|One is here.\nu2|Bob|Two.", "cannot tell what the fields"),
        ("a.txt", "<!DOCTYPE html><p>One.", "holds markup"),
        ("a.csv.gz", gzip.compress(b"text\nOne.", mtime=0)[:-9], "cannot read"),
        ("a.xlsx", "One.", "as a spreadsheet"),
        ("a.parquet", "One.", "as Parquet"),
        ("a.txt", "Привет".encode("utf-16-le"), "line 1 is not UTF-8 text.*--encoding"),
        ("a.csv", "1,000 people came.\n2,500 left.", "line 1: .* seems to hold"),
        ("a.tar", "One.", "as a tar file"),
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
    "a.wav",
    "[",
    "WEBVTT\n\n",
    "1\n00:00:01,000 --> 00:00:02,000\n",
    "~",
    "\0",
    "é",
]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=500)
@given(
    st.lists(st.sampled_from(PIECES)).map("".join),
    st.sampled_from([".csv", ".tsv", ".lst", ".jsonl", ".txt", ".srt"]),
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
