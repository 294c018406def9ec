"""Stored work is used only if all that made it is known to be the same, and none is lost."""

import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import soundfile
from helpers import ROOT, run_command, tone
from sweeping import TEXTS, Listener, beeper, beeps, run

import audex_jax
import eval
from audex_jax import Hooks, InputError
from audex_jax.common import provenance
from audex_jax.common.files import new_folder
from audex_jax.synthesis.pipeline import Pipeline
from eval import cer

slow = pytest.mark.slow
ONE_CELL = {"grid": {}, "batch_size": 2}


def wavs_in(folder):
    return {wav: wav.read_bytes() for wav in folder.rglob("*.wav")}


def lines_of(caplog):
    return [record.getMessage() for record in caplog.records if record.name.startswith("eval")]


def with_other_source(tts, monkeypatch):
    monkeypatch.setattr(provenance, "_source_on_disk", lambda: "edited")
    return tts


def with_other_kernels(tts, monkeypatch):
    backend = replace(tts._pipeline.placement.backend, fused_attention="xla")
    placement = replace(tts._pipeline.placement, backend=backend)
    return audex_jax.TTS(Pipeline(tts._family, tts.params, placement))


def on_another_device(tts, monkeypatch):
    card = SimpleNamespace(device_kind="NVIDIA H100")
    monkeypatch.setattr("audex_jax.api.identity.devices_of", lambda _: [card])
    return tts


def with_another_context(tts, monkeypatch):
    return tts.replace(config=replace(tts.config, max_context=999))


def with_another_jax(tts, monkeypatch):
    monkeypatch.setitem(provenance.library_versions(), "jax", "9.0")
    return tts


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (with_other_source, "other source code"),
        pytest.param(with_other_kernels, "kernels", marks=slow),
        (on_another_device, "device cpu (now NVIDIA H100)"),
        pytest.param(with_another_context, "(now 999)", marks=slow),
        (with_another_jax, "(now 9.0)"),
    ],
)
def test_stale_clips_are_spoken_again_unless_reused(
    dense, tmp_path, monkeypatch, spoken, caplog, change, reason
):
    first = run(dense, tmp_path, **ONE_CELL)
    kept = wavs_in(tmp_path)
    with monkeypatch.context() as changed:
        other = change(dense, changed)
        reused = run(other, tmp_path, reuse=True, **ONE_CELL)
        assert (len(spoken), lines_of(caplog)) == (3, [])
        assert reused.record["provenance"] == first.record["provenance"]
        for shown in (str(reused.rescore()), (tmp_path / "report.html").read_text()):
            assert "Reused clips were made with" in shown and reason in shown

        redone = run(other, tmp_path, **ONE_CELL)
        (line,) = lines_of(caplog)
        assert (len(spoken), reason in line, "Reused" in str(redone)) == (6, True, False)
        assert kept.items() < wavs_in(tmp_path).items()
        assert redone.earlier[0].rescore().runs == first.runs
        assert run(other, tmp_path, **ONE_CELL).runs == redone.runs
    assert run(dense, tmp_path, **ONE_CELL).runs == first.runs
    assert len(spoken) == 6


def test_a_folder_that_was_grown_with_reuse_is_not_taken_for_fresh(
    dense, tmp_path, monkeypatch, spoken
):
    run(dense, tmp_path, TEXTS[:1], **ONE_CELL)
    with monkeypatch.context() as changed:
        mixed = run(with_other_source(dense, changed), tmp_path, reuse=True, **ONE_CELL)
    assert len({utterance.provenance["audio"] for utterance in mixed.baseline.utterances}) == 2
    fresh = run(dense, tmp_path, **ONE_CELL)
    assert len({utterance.provenance["audio"] for utterance in fresh.baseline.utterances}) == 1
    assert len(wavs_in(tmp_path)) == len(spoken) == 6


def test_reuse_takes_the_stale_clips_after_their_redoing_was_interrupted(tmp_path, monkeypatch):
    calls = []

    def system(text):
        calls.append(text)
        if len(calls) == 5:
            raise KeyboardInterrupt
        return beeper(text)

    system.revision = "1"
    first = beeps(tmp_path, system=system, grid={})
    with_other_source(None, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        beeps(tmp_path, system=system, grid={})
    assert (beeps(tmp_path, system=system, grid={}, reuse=True).runs, len(calls)) == (first.runs, 5)


def test_a_run_that_dies_before_its_first_clip_can_be_resumed(tmp_path, monkeypatch):
    with monkeypatch.context() as dying, pytest.raises(ZeroDivisionError):
        dying.setattr("eval.storage.folder.folder_name", lambda *_: 1 / 0)
        beeps(tmp_path)
    assert len(beeps(tmp_path).cells) == 3


def test_a_revision_covers_a_partials_arguments_and_a_methods_object(tmp_path):
    class Recogniser:
        revision, calls = "1", 0

        def say(self, samples, rate, words):
            self.calls += 1
            return words

    recogniser = Recogniser()
    for words, calls in (("one", 3), ("one", 3), ("two", 6)):
        results = beeps(tmp_path, grid={}, judge=partial(recogniser.say, words=words))
        assert (results.baseline.utterances[0].transcript, recogniser.calls) == (words, calls)


def test_stale_scores_are_taken_again_unless_reused(tmp_path, monkeypatch, caplog):
    results, judge = beeps(tmp_path, grid={}), Listener()
    with_other_source(None, monkeypatch)
    assert "Reused transcripts" in str(results.rescore(judge=judge, reuse=True))
    assert judge.calls == 0
    assert "Reused" not in str(eval.load_results(tmp_path).rescore(judge=judge))
    assert (judge.calls, len(lines_of(caplog))) == (3, 1)


@slow
def test_the_digest_follows_the_source_that_was_imported(tmp_path):
    for package in provenance.PACKAGES:
        shutil.copytree(
            ROOT / package, tmp_path / package, ignore=shutil.ignore_patterns("bundled")
        )
    show = "print(source_digest())"
    edit = "open('sampling/filters.py', 'a').write('# edited')"

    def digests(*steps):
        program = "; ".join(["from audex_jax.common.provenance import source_digest", *steps])
        return subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path).split()

    before, during = digests(show, edit, show)
    assert before.decode() == provenance.source_digest()
    assert len({before, during, *digests(show)}) == 3


def test_a_function_runs_again_unless_it_has_a_revision(tmp_path, caplog):
    weights = tmp_path / "weights.txt"

    def system(text):
        return tone(int(weights.read_text()), 16_000), 16_000

    def judge(samples, rate):
        return weights.read_text()

    def metric(samples, rate, text):
        return int(weights.read_text())

    def values_with(content):
        weights.write_text(content)
        results = beeps(tmp_path / "out", system=system, grid={}, judge=judge, metrics=metric)
        take = results.baseline.utterances[0]
        return take.metrics["seconds"], int(take.transcript), take.metrics["metric"]

    assert [values_with("1"), values_with("2")] == [(1, 1, 1), (2, 2, 2)]
    assert "Running system again: it has no `revision`" in lines_of(caplog)[0]
    system.revision = "a"
    assert [values_with("3"), values_with("4")] == [(3, 3, 3), (3, 4, 4)]
    judge.revision = metric.revision = "a"
    assert [values_with("5"), values_with("6")] == [(3, 5, 5), (3, 5, 5)]
    system.revision = judge.revision = metric.revision = "b"
    assert values_with("7") == (7, 7, 7)


def test_an_object_among_a_functions_options_is_not_taken_for_unchanged(tmp_path):
    class Config:
        seconds = 1

    def system(text, config):
        return tone(config.seconds, 16_000), 16_000

    system.revision, config = "1", Config()
    for config.seconds in (1, 2):
        results = beeps(tmp_path, system=system, grid={}, config=config)
        assert results.baseline.utterances[0].metrics["seconds"] == config.seconds


def test_two_functions_of_one_name_and_revision_are_two_cells(tmp_path):
    systems = {str(n): lambda text, n=n: (tone(n, 16_000), 16_000) for n in (1, 2)}
    for system in systems.values():
        system.revision = "1"
    results = beeps(tmp_path, system=None, grid={"model": systems})
    assert [cell.utterances[0].metrics["seconds"] for cell in results.cells] == [1, 2]


@slow
def test_a_hooks_callback_is_a_users_function(dense, tmp_path, spoken):
    def on_host(logits):
        return logits

    def hook(logits, step):
        return jax.pure_callback(on_host, logits, logits, vmap_method="sequential")

    for on_host.revision, total in ((None, 1), (None, 2), ("1", 3), ("1", 3), ("2", 4)):
        run(dense, tmp_path, TEXTS[:1], hooks=Hooks(logits=hook), **ONE_CELL)
        assert len(spoken) == total


def test_a_comparison_knows_judges_and_metrics_by_what_they_are():
    def results_by(judge, **metrics):
        return beeps(None, grid={}, judge=judge, metrics=metrics)

    one, other = (lambda *_: "one"), (lambda *_: "other")
    with pytest.raises(InputError, match="not known to be the same"):
        eval.difference_between(results_by(one), results_by(other))
    newer = Listener()
    newer.revision = "2"
    with pytest.raises(InputError, match="judges differ"):
        eval.difference_between(results_by(Listener()), results_by(newer))

    first = results_by(one, custom=lambda *_: 1, length="duration")
    second = results_by(one, custom=lambda *_: 2, duration="duration")
    comparison = eval.difference_between(first, second)
    assert list(comparison[0].changes) == ["cer", "wer", "length"]
    assert "custom is left out" in str(comparison)

    lambdas = {"peak": lambda *_: 1, "rms": lambda *_: 2}
    lambdas["peak"].revision = lambdas["rms"].revision = "1"
    sides = (results_by(Listener(), **{name: metric}) for name, metric in lambdas.items())
    assert list(eval.difference_between(*sides)[0].changes) == ["cer", "wer"]


@slow
def test_two_models_that_judge_themselves_are_two_judges(dense):
    other = dense.replace(jax.tree.map(lambda leaf: 1.01 * leaf, dense.params))
    sides = (run(tts, None, TEXTS[:1], judge="self", **ONE_CELL) for tts in (dense, other))
    with pytest.raises(InputError, match="judges differ"):
        eval.difference_between(*sides)


def test_a_folder_of_other_files_is_refused_before_a_model_is_loaded(tmp_path, capsys):
    (tmp_path / "audio").mkdir()
    soundfile.write(tmp_path / "audio/a.wav", tone(), 24_000)
    (manifest := tmp_path / "sentences.lst").write_text("a|Yes.\n")
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    with pytest.raises(InputError, match="holds other files"):
        beeps(tmp_path, manifest)
    status, _, error = run_command(
        cer.command, capsys, manifest=manifest, out=tmp_path, model="none"
    )
    assert (status, "holds other files" in error) == (2, True)
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before


@pytest.mark.parametrize("name", ["sentences.lst", "utterances.csv"])
def test_the_manifest_that_is_read_is_never_overwritten(tmp_path, name):
    beeps(tmp_path, grid={})
    with pytest.raises(InputError, match="would overwrite"):
        beeps(tmp_path, tmp_path / name, grid={}, limit=1)


def test_a_larger_run_keeps_the_metrics_that_were_added(tmp_path):
    def spectrum(samples, rate):
        return np.abs(np.fft.rfft(samples[:1600]))

    small = beeps(tmp_path, grid={"hertz": [100, 200]})
    small = small.rescore(metrics=["duration", {"peak": lambda samples, *_: samples.max()}])
    small = small.rescore(similarity=spectrum, target_voice=beeper("Anything at all."))
    for _ in range(2):
        grown = beeps(tmp_path)
        assert [cell.metrics for cell in grown.cells[:2]] == [cell.metrics for cell in small.cells]
        assert list(grown.cells[2].metrics) == ["cer", "wer", "duration"]
        assert "3 utterances have no peak" in str(grown)


KILLED_SAVE = """
import os, signal, sys
from audex_jax.common.files import new_folder
with new_folder(sys.argv[1]) as folder:
    (folder / "half").write_text("of the weights")
    os.kill(os.getpid(), signal.SIGKILL)
"""


@slow
def test_what_a_killed_save_leaves_is_not_hidden_and_is_cleared(tmp_path):
    killed = subprocess.run([sys.executable, "-c", KILLED_SAVE, tmp_path / "model"], cwd=ROOT)
    assert (killed.returncode, os.listdir(tmp_path)) == (-signal.SIGKILL, ["model.unfinished-save"])  # noqa: PTH208
    with new_folder(tmp_path / "model") as folder:
        (folder / "whole").touch()
        with pytest.raises(InputError, match="another save"), new_folder(tmp_path / "model"):
            pass
    assert sorted(tmp_path.rglob("*")) == [tmp_path / "model", tmp_path / "model/whole"]


def test_a_resumed_evaluation_clears_what_killed_writes_left(tmp_path):
    beeps(tmp_path, grid={})
    (tmp_path / "audio/.0123456789ab.partial").touch()
    (tmp_path / ".notes.partial").touch()
    beeps(tmp_path, grid={})
    assert [path.name for path in tmp_path.rglob("*.partial")] == [".notes.partial"]


def test_each_clip_and_score_names_its_provenance(dense, tmp_path):
    run(dense, tmp_path, metrics="pace", **ONE_CELL)
    record = json.loads((tmp_path / "results.json").read_text())
    keys = record["runs"][0]["utterances"][0]["provenance"]
    audio, transcript, pace = (
        record["provenance"][keys[n]] for n in ("audio", "transcript", "pace")
    )
    assert (audio["fingerprint"], audio["device"]) == (dense.fingerprint(), "cpu")
    assert transcript["revisions"] == {"listener": "1"}
    assert pace["source"] == provenance.source_digest()
