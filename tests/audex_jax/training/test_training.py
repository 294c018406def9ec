"""Gradients, fine-tuning, adapters and export."""

import json
import os
import shutil
import threading
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import soundfile
from flax.traverse_util import flatten_dict
from helpers import (
    flattened,
    is_drawn_in_a_notebook,
    read_rows,
    relative_error,
    run_command,
    tone,
)
from safetensors import safe_open

import audex_jax
from audex_jax import InputError, TrainingError
from audex_jax.cli import commands
from audex_jax.scoring.examples import collated
from audex_jax.training import trainable
from audex_jax.training.plots import plot_curves
from audex_jax.training.recipe import Recipe
from audex_jax.training.splits import split_by_share
from audex_jax.training.supervised import SupervisedObjective

slow, ci_only, exhaustive = pytest.mark.slow, pytest.mark.ci_only, pytest.mark.exhaustive
CASES = ["audex/hybrid", "outetts/qwen3", "higgs/tiny", "ming/dense", "drama/small"]
TEXTS = ["Red kites.", "A blue door."]
PAIRS = [(text, np.arange(6)[:, None] * (3 + 2 * n) + n) for n, text in enumerate(TEXTS)]
QUICK = {"learning_rate": 1e-2, "null_dropout": 0, "progress": False}


def rows_for(tts, folder):
    """Two short clips, or for Audex their frames, as a manifest."""
    lines = []
    for number, (text, frames) in enumerate(PAIRS):
        row = {"text": text, "frames": frames.tolist()}
        if tts.family != "audex":
            seconds = {"outetts": 0.12, "ming": 0.6}.get(tts.family, 0.25)
            clip = tone(seconds, tts.sample_rate, 200 + 170 * number) * np.linspace(
                0.2, 1, int(seconds * tts.sample_rate)
            )
            soundfile.write(folder / f"{number}.wav", clip, tts.sample_rate)
            row = {"text": text, "audio": f"{number}.wav"}
        if tts.family == "outetts":
            row["words"] = [{"word": text, "start": 0, "end": seconds}]
        lines.append(json.dumps(row))
    (folder / "train.jsonl").write_text("\n".join(lines))
    return folder / "train.jsonl"


def batch_of(tts, rows):
    return tts.batch(
        [{"text": row.text, "ends": True, **row.options} for row in rows],
        [row.spoken for row in rows],
    )


def layout_of(folder):
    def header(file):
        with safe_open(file, "numpy") as opened:
            slices = {name: opened.get_slice(name) for name in list(opened.keys())}
            return {
                name: (tensor.get_dtype(), tensor.get_shape()) for name, tensor in slices.items()
            }

    files = (file for file in folder.rglob("*") if file.is_file())
    return {
        f.relative_to(folder): header(f) if f.suffix == ".safetensors" else f.read_bytes()
        for f in files
    }


@slow
@pytest.mark.parametrize(
    "case", [CASES[0], *(pytest.param(case, marks=ci_only) for case in [*CASES[1:], "ming/moe"])]
)
def test_gradients_agree_with_finite_differences_and_overfit_two_clips(case, model, tmp_path):
    tts = model(case)
    batch = batch_of(tts, read_rows(rows_for(tts, tmp_path)))
    params, factors = trainable.init_params(tts, Recipe(full=True)), tts.lora(rank=8)

    @jax.jit
    @partial(jax.value_and_grad, argnums=(0, 1))
    def loss_and_grads(params, factors):  # one program for both ways to train
        return tts.loss(audex_jax.apply_lora(params, factors), batch)

    _, (grads, _) = loss_and_grads(params, factors)

    def moved(kind, change):
        """The loss after a step along one kind of layer's gradient that should add `change`."""
        direction = jax.tree.map_with_path(
            lambda path, g: np.asarray(g) * (kind in str(path)), grads
        )
        size = change / sum(np.sum(g.astype(float) ** 2) for g in jax.tree.leaves(direction))
        stepped = jax.tree.map(lambda p, g: np.asarray(p) + np.float32(size) * g, params, direction)
        return float(loss_and_grads(stepped, factors)[0])

    for kind in ("mamba", "delta", "moe", "attention", "floor", "dit", "embedding"):
        if any(kind in path for path in flatten_dict(params, sep="/")):
            change = (moved(kind, 0.002) - moved(kind, -0.002)) / 2
            assert change == pytest.approx(0.002, rel=0.02), kind

    def in_full(params):
        loss, (grads, _) = loss_and_grads(params, factors)
        return loss, grads

    def with_lora(factors):
        loss, (_, grads) = loss_and_grads(params, factors)
        return loss, grads

    assert_overfits(in_full, params, learning_rate=3e-3)
    assert_overfits(with_lora, factors, learning_rate=1e-2)


def assert_overfits(loss_and_grads, weights, learning_rate):
    """Within 40 steps of Adam, the loss falls to a fifth."""
    leaves, structure = jax.tree.flatten(weights)
    ends = np.cumsum([leaf.size for leaf in leaves])[:-1]
    flat = flattened(weights)  # one vector, which is quick to compile Adam for
    adam = optax.adam(learning_rate, b2=0.98)
    state = adam.init(flat)
    losses = []
    while len(losses) < 40 and not (losses and losses[-1] < 0.2 * losses[0]):
        parts = map(np.reshape, np.split(flat, ends), map(np.shape, leaves))
        loss, grads = loss_and_grads(jax.tree.unflatten(structure, parts))
        change, state = adam.update(flattened(grads), state)
        flat = flat + np.asarray(change)
        losses.append(loss)
    assert losses[-1] < 0.2 * losses[0]


@ci_only
@pytest.mark.parametrize(
    ("case", "full"),
    [
        ("outetts/qwen3", False),
        ("outetts/qwen3", True),
        *(
            pytest.param(case, full, marks=exhaustive)
            for case in CASES
            for full in (False, True)
            if case != "outetts/qwen3"
        ),
        pytest.param("drama/q4", False, marks=exhaustive),
    ],
)
def test_it_overfits_and_the_export_speaks_the_same(case, full, model, checkpoint, tmp_path):
    tts, root = model(case), checkpoint(case)
    manifest, before = rows_for(tts, tmp_path), tts.fingerprint()
    rate = 3e-3 if full else 1e-2
    result = audex_jax.finetune(
        tts, manifest, tmp_path / "run", **QUICK | {"learning_rate": rate}, full=full, steps=100
    )
    assert tts.fingerprint() == before
    where = {"codec": root / "codec" if (root / "codec").exists() else None, "dtype": "float32"}
    adapted = audex_jax.load(root / "model", adapter=tmp_path / "run", **where)
    assert adapted.fingerprint() == result.tts.fingerprint()
    exported = audex_jax.load(result.tts.export(tmp_path / "export"), **where)
    assert layout_of(tmp_path / "export") == layout_of(root / "model")
    rows = read_rows(manifest)
    if tts.family == "ming":
        first, trained, reloaded = (
            np.mean(speaker.score(TEXTS, [row.spoken for row in rows]))
            for speaker in (tts, result.tts, exported)
        )
        assert trained < 0.7 * first
        assert reloaded == pytest.approx(trained, rel=0.05)
        return
    assert result.losses[100] < 0.02 * result.losses[1]
    batch = batch_of(tts, rows)
    for slot, text in enumerate(TEXTS):
        sampled = jax.tree.map(lambda a: np.asarray(a)[slot, batch.loss_mask[slot]], batch.rows)  # noqa: B023
        plain = {
            "temperature": 0,
            "repetition_penalty": 1,
            "repetition_aware_sampling": False,
            "max_steps": 60,
        }
        for speaker in (result.tts, exported):
            speech = speaker.speak(text, **plain)
            assert np.array_equal(speech.frames, tts._family.frames(sampled))
            assert not speech.stop_reason.is_cut_off


@slow
@pytest.mark.parametrize("case", [*CASES, "ming/moe", pytest.param("drama/q4", marks=exhaustive)])
def test_an_export_keeps_the_layout_and_the_changed_weights(case, model, checkpoint, tmp_path):
    tts, root = model(case), checkpoint(case)
    halved = jax.tree.map(
        lambda leaf: np.asarray(leaf) / 2 if leaf.ndim > 1 and leaf.dtype == "f4" else leaf,
        tts.params["lm"],
    )
    folder = tts.replace(params={"lm": halved}).export(tmp_path / "out")
    assert layout_of(folder) == layout_of(root / "model")
    again = audex_jax.load(
        folder, codec=root / "codec" if (root / "codec").exists() else None, dtype="float32"
    )
    for got, want in zip(jax.tree.leaves(again.params["lm"]), jax.tree.leaves(halved), strict=True):
        assert np.array_equal(got, want)
    with pytest.raises(InputError, match="own folder"):
        tts.export(root / "model" / "tuned")


@slow
def test_a_run_resumes_to_the_same_result_and_the_command_uses_it(
    checkpoint, tmp_path, capsys, monkeypatch
):
    source = checkpoint("audex/dense") / "model"
    manifest = rows_for(audex_jax.load(source), tmp_path)
    flags = {"model": source, "quantize": "int8", "dtype": "float32", "validation": manifest}
    flags |= {"steps": 9, "save_every": 3, "learning_rate": 0.01, "batch_size": 1, "accumulate": 2}
    flags |= {"validation_samples": 0}
    flags |= {"remat": True, "null_dropout": 0.5, "target": "*mlp*", "out": tmp_path / "run"}
    finetune = partial(run_command, commands, capsys, "finetune", manifest, **flags)
    assert finetune(out=tmp_path / "whole", export=tmp_path / "export").status == 0

    usual = SupervisedObjective.build_batch

    def killed(self, step, context):
        if step == 8:
            raise KeyboardInterrupt
        return usual(self, step, context)

    with monkeypatch.context() as patch:
        patch.setattr(SupervisedObjective, "build_batch", killed)
        assert finetune().status == 130
    with pytest.raises(audex_jax.CheckpointError, match="has its run finished"):
        audex_jax.load(source, adapter=tmp_path / "run")
    assert "different steps" in finetune(steps=10).error
    assert finetune().status == 0
    whole, resumed = (
        json.loads((tmp_path / name / "training.json").read_text()) for name in ("whole", "run")
    )
    assert whole == resumed
    assert list(whole["validation_losses"]) == ["0", "3", "6", "9"]
    assert whole["validation_losses"]["9"] < whole["validation_losses"]["0"]
    assert (tmp_path / "run" / "loss.png").stat().st_size > 1000
    whole, resumed = (audex_jax.load(source, adapter=tmp_path / name) for name in ("whole", "run"))
    assert whole.fingerprint() == resumed.fingerprint()
    with pytest.raises(audex_jax.CheckpointError, match="does not fit"):
        audex_jax.load(adapter=tmp_path / "run")


@pytest.mark.exhaustive
@pytest.mark.parametrize("full", [False, True])
def test_accumulating_remat_and_a_mesh_change_no_loss(full, model, checkpoint, tmp_path):
    plain, pairs = model("audex/hybrid"), [*PAIRS, ("No.", PAIRS[0][1][:3])]
    sharded = audex_jax.load(
        checkpoint("audex/hybrid") / "model", dtype="float32", mesh={"data": 2, "model": 2}
    )
    settings = QUICK | {"steps": 3, "full": full, "learning_rate": 1e-3, "null_dropout": 0.5}
    want = audex_jax.finetune(plain, pairs, tmp_path / "a", **settings).losses
    for _ in range(2):  # the second run restores the first's checkpoint onto the mesh
        got = audex_jax.finetune(
            sharded, pairs, tmp_path / "b", **settings, batch_size=2, accumulate=2, remat=True
        ).losses
        assert relative_error(list(got.values()), np.array(list(want.values()))) < 1e-3
        shutil.rmtree(tmp_path / "b" / "adapter")


def test_a_notebook_draws_the_losses_without_pyplot():
    assert is_drawn_in_a_notebook(plot_curves("loss", {1: 2.0, 2: 1.0}, {0: 2.5}))


@slow
def test_a_loss_that_is_not_finite_keeps_the_last_good_checkpoint(tmp_path):
    from audex_jax.training.loop import Step, fit

    def loss(params, batch):
        return jnp.log(params["x"]), {}

    params = {"x": jnp.float32(2.5)}
    with pytest.raises(TrainingError, match=r"nan at step 4.*keeps step 2"):
        fit(
            Step(loss, optax.adam(1.0), params),
            params,
            lambda step, params: 0,
            steps=9,
            folder=tmp_path,
            save_every=1,
        )


@slow
def test_steps_go_on_while_a_checkpoint_is_written(tmp_path, monkeypatch):
    from audex_jax.training.loop import Step, fit

    later_step, waits, usual = threading.Event(), [], os.rename

    def rename_later(source, target, **keywords):
        if Path(target).name == "2":  # the last act of saving step 2
            waits.append(later_step.wait(timeout=20))
        usual(source, target, **keywords)

    def report(step, metrics):
        if step == 4:
            later_step.set()

    monkeypatch.setattr(os, "rename", rename_later)
    params = {"x": jnp.float32(1)}
    step = Step(lambda params, _: (params["x"], {}), optax.sgd(1.0), params)
    fit(step, params, lambda *_: 0, steps=4, folder=tmp_path, save_every=2, report=report)
    assert waits == [True]


def test_null_dropout_swaps_in_the_null_prompt(dense, tmp_path):
    splits = split_by_share(audex_jax.prepare(dense, PAIRS * 20, tmp_path), 0, seed=0)
    recipe = Recipe(batch_size=40, null_dropout=0.25)
    objective = SupervisedObjective(
        dense, recipe, splits, default_voice={}, custom_loss=None, judge=None
    )
    examples = objective.examples_at(0)
    batch = collated(examples)
    prompts = np.asarray(batch.rows)[:, 1 : len(examples[0].prompt)]
    has_unknown = (prompts == dense._family.tokenizer.id("<unk>")).any(axis=1)
    assert np.array_equal(has_unknown, batch.is_null)
    assert 3 < has_unknown.sum() < 20


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.lst", "one|Hello.|one.wav"),
        ("a.lst", "one|Said.|wavs/two.wav|Hello.|one.wav"),
        ("a.lst", "one.wav|Hello."),
        ("a.csv", "\ufefffile_name;Text\r\none.wav;Hello.\r\n"),
        ("a.tsv", "one\tHello."),
        ("a.jsonl", '{"audio_filepath": "one.wav", "text": "Hello.", "duration": 1}'),
    ],
)
def test_manifests_as_people_write_them(name, content, tmp_path):
    (tmp_path / "wavs").mkdir()
    for clip in ("one.wav", "wavs/two.wav"):
        soundfile.write(tmp_path / clip, tone(0.1), 24_000)
    (tmp_path / name).write_text(content)
    (row,) = read_rows(tmp_path / name)
    assert (row.text, row.spoken, bool(row.options)) == (
        "Hello.",
        tmp_path / "one.wav",
        "Said" in content,
    )


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"audio": "gone.wav"}, "no audio file"),
        ({"audio": "train.jsonl"}, "cannot read"),
        ({"audio": "clip.wav"}, "NVIDIA does not bundle.*frames"),
        ({"audio": "long.wav", "duration": 1}, "duration is 1 s, but its audio lasts 3.00 s"),
        ({"frames": [[10**6]]}, "whole numbers"),
        ({"frames": [[1]] * 10**5}, "far too long"),
        ({"frames": [1], "text": "A sentence that takes some seconds to say."}, "far too short"),
        ({"audio": "blip.wav", "text": "Hello there."}, r"0\.01 s .* far too short"),
        ({"audio": "clip.wav", "offset": 0.05, "duration": 9.45}, r"ends at 9\.5 s.* lasts 0\.1 s"),
        ({"frames": [1], "text": "..."}, "blank"),
        ({"frames": [1.0, 2.5]}, "whole numbers"),
        ({"frames": [1], "text": "Padded.\0"}, "should be text"),
        ({}, "no audio or frames"),
    ],
)
def test_a_bad_row_is_named_before_training(row, message, model, tmp_path, compiles):
    soundfile.write(tmp_path / "clip.wav", tone(0.1), 24_000)
    soundfile.write(tmp_path / "blip.wav", tone(0.01), 24_000)
    soundfile.write(tmp_path / "long.wav", tone(3), 24_000)
    lines = [{"text": "Good.", "frames": [1.0, 2.0]}, {"text": "Bad."} | row]
    (tmp_path / "train.jsonl").write_text("\n".join(map(json.dumps, lines)))
    with pytest.raises(InputError, match=f"line 2: .*{message}"):
        audex_jax.finetune(
            model("audex/dense", max_context=999), tmp_path / "train.jsonl", tmp_path / "run"
        )
    assert (compiles, (tmp_path / "run").exists()) == ([], False)
