"""Preparing a corpus, and reading it for training."""

import json
import os
import shutil
import sys
from collections import Counter

import jax
import numpy as np
import pytest
import soundfile
from helpers import edit_json, read_rows, run_command, tone
from tqdm import tqdm

import audex_jax
from audex_jax import TTS, Corpus, InputError, prepare
from audex_jax.cli import commands
from audex_jax.families import batching
from audex_jax.scoring.passes import padded_length
from audex_jax.training.batches import LengthGroupedSampler
from audex_jax.training.corpus import preparation
from audex_jax.training.index import IndexEntry, RowIndex
from audex_jax.training.preprocessing import build_examples
from audex_jax.training.recipe import Recipe
from audex_jax.training.splits import split_by_share
from audex_jax.training.trainer import Trainer

slow, ci_only = pytest.mark.slow, pytest.mark.ci_only
SETTINGS = {"steps": 4, "save_every": 2, "rank": 1, "targets": "*/layer_0/*", "progress": False}


def rows_of(count):
    return [(f"Row {number}.", np.arange(number, number + 9)[:, None]) for number in range(count)]


def write_manifest(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(preparation, "SHARD_ROWS", 3)


@pytest.fixture
def encoded(monkeypatch):
    """The texts of the rows that are encoded during a test."""
    texts, usual = [], TTS.encode_recordings

    def note(tts, rows):
        texts.extend(text for text, *_ in rows)
        return usual(tts, rows)

    monkeypatch.setattr(TTS, "encode_recordings", note)
    return texts


@slow
@pytest.mark.parametrize(
    "case",
    ["higgs/tiny", "ming/dense", "outetts/qwen3", pytest.param("drama/small", marks=ci_only)],
)
def test_clips_are_encoded_in_one_pass_to_what_each_gives_alone(case, model, tmp_path, monkeypatch):
    tts, rows = model(case), []
    for number, seconds in enumerate((0.3, 0.25, 0.28)):
        clip = tone(seconds, tts.sample_rate, 200 + 170 * number)
        row = {"text": "Red.", "audio": (clip * np.linspace(0.2, 1, len(clip)), tts.sample_rate)}
        if tts.family == "outetts":
            row["words"] = [{"word": "Red.", "start": 0, "end": seconds}]
        rows.append(row)
    rows[2] |= {
        "ref_audio": rows[0]["audio"],
        "ref_text": "Red.",
        "ref_words": rows[0].get("words"),
    }
    if tts.family == "ming":  # which takes a name beside a clip
        rows[2] |= {"speaker": "p225", "speaker_embedding": np.ones(tts.config.flow.speaker_width)}

    sizes, usual = [], batching.apply_module
    monkeypatch.setattr(
        batching, "apply_module", lambda *inputs: sizes.append(len(inputs[2])) or usual(*inputs)
    )
    corpus = prepare(tts, rows, tmp_path)
    assert sizes == [4, 1]  # the three clips with one of padding, and the reference
    for row, stored in zip(read_rows(rows), corpus, strict=True):
        ((want,), (got,)) = build_examples(tts, row, {}), build_examples(tts, stored, {})
        for got_rows, want_rows in zip(*map(jax.tree.leaves, (got.rows, want.rows)), strict=True):
            np.testing.assert_allclose(got_rows, want_rows, rtol=0, atol=1e-4)


@slow
def test_a_speech_keeps_its_pieces_and_what_was_sampled(nano, tmp_path):
    speech = nano.speak("It is a fine day, and we walk by the river. " * 4, max_steps=12)
    (stored,) = prepare(nano, [speech], tmp_path)
    got, want = nano.examples(speech.text, stored.spoken), nano.examples(speech.text, speech)
    assert (len(want) > 1, len(stored.spoken.audio)) == (True, 0)
    assert [(e.rows.tolist(), e.ends, e.settings) for e in got] == [
        (e.rows.tolist(), e.ends, e.settings) for e in want
    ]


@ci_only
def test_a_run_on_a_corpus_equals_one_on_its_manifest_and_resumes_without_encoding(
    model, checkpoint, tmp_path, encoded, small_shards, capsys
):
    tts, clips = model("higgs/tiny"), tmp_path / "clips"
    clips.mkdir()
    for number in range(5):
        soundfile.write(clips / f"{number}.wav", tone(0.25, 24_000, 150 + 90 * number), 24_000)
    rows = [{"text": f"Row {number}.", "audio": f"{number}.wav"} for number in range(5)]
    manifest = write_manifest(clips / "train.jsonl", rows)
    settings = SETTINGS | {"validation": 0.2, "validation_samples": 0, "batch_size": 2}

    def kill(step, metrics):
        if step == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        audex_jax.finetune(tts, manifest, tmp_path / "a", callback=kill, **settings)
    assert len(encoded) == 5
    moved = shutil.copytree(clips, tmp_path / "moved", copy_function=shutil.copy)
    logged = []
    settings["callback"] = lambda step, metrics: logged.append(metrics)
    on_manifest = audex_jax.finetune(tts, moved / manifest.name, tmp_path / "a", **settings)
    assert len(encoded) == 5
    assert [metrics["tokens_per_second"] > 0 for metrics in logged if "loss" in metrics] == [
        True
    ] * 2

    source = checkpoint("higgs/tiny") / "model"
    flags = {"model": source, "dtype": "float32", "out": tmp_path / "corpus"}
    assert "5 rows" in run_command(commands, capsys, "prepare", manifest, **flags).out
    shutil.rmtree(clips)
    on_corpus = audex_jax.finetune(tts, tmp_path / "corpus", tmp_path / "b", **settings)
    assert len(encoded) == 10
    assert on_corpus.losses == on_manifest.losses
    assert on_corpus.validation_losses == on_manifest.validation_losses != {}
    assert on_corpus.tts.fingerprint() == on_manifest.tts.fingerprint()

    soundfile.write(moved / "4.wav", tone(0.25, 24_000, 999), 24_000)  # of the same size
    with pytest.raises(InputError, match="different data"):
        audex_jax.finetune(tts, moved / manifest.name, tmp_path / "a", **settings)


def test_a_killed_preparation_encodes_only_what_it_lacks(
    dense, tmp_path, encoded, small_shards, monkeypatch
):
    rows, usual = rows_of(8), preparation.write_shard

    def die_at_the_second(folder, number, *arguments, **keywords):
        if number == 1:
            raise KeyboardInterrupt
        usual(folder, number, *arguments, **keywords)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(preparation, "write_shard", die_at_the_second)
        prepare(dense, rows, tmp_path / "killed")
    with pytest.raises(InputError, match="not a finished corpus"):
        audex_jax.finetune(dense, tmp_path / "killed", tmp_path / "run")
    encoded.clear()
    resumed = prepare(dense, tqdm(iter(rows), disable=True), tmp_path / "killed")
    assert encoded == [text for text, _ in rows[3:]]
    assert [(row.text, row.spoken.frames.tolist()) for row in resumed] == [
        (text, frames.tolist()) for text, frames in rows
    ]
    assert resumed.digest == prepare(dense, rows, tmp_path / "whole").digest

    for other_rows in (rows[:6], rows[:7], rows_of(10), rows[::-1]):
        with pytest.raises(InputError, match="different data"):
            prepare(dense, other_rows, tmp_path / "whole")
    assert Corpus(tmp_path / "whole").digest == resumed.digest


def test_all_bad_rows_are_in_one_report_and_can_be_skipped(dense, tmp_path, encoded, caplog):
    sentence = "A sentence that takes some seconds to say."
    bad_rows = [
        {"text": " ", "frames": [1, 2]},
        {"text": "Empty.", "frames": []},
        {"text": sentence, "frames": [1]},
        {"text": "Hi.", "frames": [1] * 2000},
    ]
    rows = [
        {"text": "Good.", "frames": [1] * 9},
        *bad_rows * 3,
        {"text": "Good.", "frames": [2] * 9},
    ]
    manifest, out = write_manifest(tmp_path / "train.jsonl", rows), tmp_path / "corpus"
    with pytest.raises(InputError, match=r"12 of 14 rows .*--skip-bad.*bad_rows\.txt"):
        prepare(dense, manifest, out)
    report = (out / "bad_rows.txt").read_text().splitlines()
    assert (encoded, len(report)) == ([], 12)
    for number, fault in enumerate(("blank", "shape", "far too short", "far too long"), 2):
        assert any(f"line {number}: " in line and fault in line for line in report)

    assert len(prepare(dense, manifest, out, skip_bad=True)) == 2
    assert "12 of 14 rows cannot be learnt, and are left out" in caplog.text
    with pytest.raises(InputError, match="12 of 14 rows"):
        prepare(dense, manifest, out)
    with pytest.raises(InputError, match="4 of 4 rows"):
        prepare(dense, bad_rows, tmp_path / "none", skip_bad=True)


def test_a_row_beyond_the_context_is_bad_only_under_that_limit(model, tmp_path):
    rows = [*rows_of(1), ("A rather long text. " * 9, np.ones((900, 1), int))]
    with pytest.raises(InputError, match=r"row 1: .*max_context is 500"):
        prepare(model("audex/dense", max_context=500), rows, tmp_path / "corpus")
    corpus = prepare(model("audex/dense"), rows, tmp_path / "corpus")
    assert (len(corpus), (tmp_path / "corpus" / "bad_rows.txt").exists()) == (2, False)
    with pytest.raises(InputError, match=r"row 1 \('A rather long.*max_context is 500"):
        audex_jax.finetune(model("audex/dense", max_context=500), corpus, tmp_path / "run")


def test_a_corpus_that_does_not_suit_is_refused(dense, nano, tmp_path):
    corpus = prepare(dense, rows_of(2), tmp_path / "corpus")
    with pytest.raises(InputError, match="has another codec"):
        audex_jax.finetune(nano, corpus, tmp_path / "run")
    prompts = prepare(dense, ["Yes."], tmp_path / "prompts", prompts=True)
    with pytest.raises(InputError, match="prompts, which are for posttrain"):
        audex_jax.finetune(dense, prompts, tmp_path / "run")
    with pytest.raises(InputError, match="holds other files"):
        prepare(dense, rows_of(2), tmp_path)

    (shard,) = (corpus.folder / "shards").glob("*.array_record")
    os.truncate(shard, 200)
    with pytest.raises(InputError, match="is damaged"):
        Corpus(corpus)[1]
    shard.unlink()
    with pytest.raises(InputError, match="is missing"):
        Corpus(corpus)
    assert prepare(dense, rows_of(2), corpus.folder)[1].text == "Row 1."
    edit_json(corpus.folder / "corpus.json", format=99)
    with pytest.raises(InputError, match="upgrade audex-jax"):
        Corpus(corpus)


@pytest.mark.parametrize("seed", range(3))
def test_equal_texts_and_clips_stay_on_one_side_of_the_split(dense, tmp_path, seed):
    rows = []
    for number, (text, frames) in enumerate(rows_of(20)):  # a chain of three rows for each
        rows += [(text, frames), (text.upper().strip("."), frames + 100), (f"No {number}.", frames)]
    train, validation = split_by_share(prepare(dense, rows, tmp_path), 0.25, seed)
    train_groups, validation_groups = (
        Counter(int(row.spoken.frames[0, 0]) % 100 for row in subset)
        for subset in (train, validation)
    )
    assert (len(train_groups), len(validation_groups)) == (15, 5)
    assert set((train_groups + validation_groups).values()) == {3}


def test_pairs_that_share_a_take_and_texts_that_differ_in_spaces_are_one_group(dense, tmp_path):
    x, y, z, u, v = (frames for _, frames in rows_of(5))
    pairs = [("A.", x, y), ("B.", z, x), ("Ice cream.", u, u), ("Icecream.", v, v)]
    assert np.diff(prepare(dense, pairs, tmp_path).index.group_starts).tolist() == [2, 2]


def test_a_run_replaces_no_corpus_but_its_own_unused_one(dense, tmp_path, monkeypatch):
    monkeypatch.setattr(Trainer, "train", lambda *_: sys.exit())  # before the run has begun
    theirs = prepare(dense, rows_of(2), tmp_path / "a" / "corpus")
    with pytest.raises(InputError, match="different data"):
        audex_jax.finetune(dense, rows_of(3), tmp_path / "a")
    assert Corpus(theirs).digest == theirs.digest

    for count in (2, 3):
        with pytest.raises(SystemExit):
            audex_jax.finetune(dense, rows_of(count), tmp_path / "b")
    with pytest.raises(InputError, match="different data"):
        audex_jax.finetune(dense, rows_of(4), tmp_path / "b", validation=tmp_path / "b" / "corpus")
    assert len(Corpus(tmp_path / "b" / "corpus")) == 3


def test_a_corpus_refuses_another_aligner(model, tmp_path):
    prepare(model("outetts/qwen3"), ["Yes."], tmp_path, prompts=True)
    with pytest.raises(InputError, match="another aligner"):
        prepare(model("outetts/qwen3", aligner="whisper-tiny"), ["Yes."], tmp_path, prompts=True)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{"text": "Yes."}\n{"txet": "No."}\n{"text": "N\n{"text": "So."}'),
        ("a.csv", "id,text\n1,Yes.\n2,No, no.\n3,你好\n4,So."),
    ],
)
def test_malformed_lines_and_unspeakable_prompts_are_bad_rows(nano, tmp_path, name, content):
    (tmp_path / name).write_text(content)
    corpus = prepare(nano, tmp_path / name, tmp_path / "corpus", prompts=True, skip_bad=True)
    assert [row.text for row in corpus] == ["Yes.", "So."]
    assert len((corpus.folder / "bad_rows.txt").read_text().splitlines()) == 2


def test_mings_named_rows_keep_the_runs_voice(model, tmp_path):
    tts = model("ming/dense")
    frames = np.ones((2 * tts.config.flow.patch, tts.config.flow.latent_width))
    voice = {"ref_frames": frames, "ref_text": "Said."}
    (stored,) = prepare(tts, [{"text": "Yes.", "frames": frames, "speaker": "p225"}], tmp_path)
    (got,) = build_examples(tts, stored, tts.encode_voice_options(**voice))
    (want,) = tts.examples("Yes.", frames, speaker="p225", **voice)
    assert got.prompt.ids.tolist() == want.prompt.ids.tolist()


class Lengths:
    """Rows of which only the index is read."""

    def __init__(self, lengths):
        entries = [IndexEntry(length, key, key, key, False) for key, length in enumerate(lengths)]
        self.index = RowIndex.of(entries)

    def __len__(self):
        return len(self.index.entries)


def test_the_default_validation_set_stops_growing():
    sizes = [len(split_by_share(Lengths([1] * n), None, 0).validation) for n in (19, 100, 30_000)]
    assert sizes == [0, 5, 500]


def test_an_epoch_has_every_row_once_and_pads_little():
    lengths = np.random.default_rng(0).integers(150, 1200, 1001)
    train, _ = split_by_share(Lengths(lengths.tolist()), 0, 0)
    sampler = LengthGroupedSampler(train, Recipe(batch_size=4))
    first, second = ([sampler.positions_at(251 * n + step) for step in range(251)] for n in (0, 1))
    assert sorted(np.concatenate(first)) == sorted(np.concatenate(second)) == list(range(1001))
    assert first != second
    padded = sum(len(rows) * padded_length(max(map(train.length_at, rows))) for rows in first)
    assert padded < 1.12 * lengths.sum()  # powers of two would give 1.37


def test_a_small_set_has_other_batches_in_each_epoch():
    train, _ = split_by_share(Lengths(range(100, 140)), 0, 0)
    sampler = LengthGroupedSampler(train, Recipe(batch_size=4))
    assert len({frozenset(sampler.positions_at(step)) for step in range(20)}) > 15
