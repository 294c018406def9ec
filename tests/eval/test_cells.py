"""A cell is what its label says, and a preset speaks as its cell did."""

import json
import shutil

import jax
import numpy as np
import pytest
import soundfile
from helpers import ROOT, edit_json, run_command, tone
from sweeping import EIGHT_TEXTS, TEXTS, beeper, beeps, run

import audex_jax
from audex_jax import Hooks, InputError
from audex_jax.cli import commands
from modeling.quantized import Quantized

slow = pytest.mark.slow
BRIEF = {"max_steps": 12, "min_steps": 12}


def preferring(results, index):
    """Rank the cells so that this one leads."""
    path = results.folder / results.cells[index].utterances[0].audio
    wanted = soundfile.read(path, dtype="float32")[0]
    metrics = {"wanted": lambda samples, *_: np.array_equal(samples, wanted)}
    return results.rescore(metrics=metrics, rank_by="wanted", progress=False)


def assert_is_first_take_of(cell, folder, audio):
    stored, _ = soundfile.read(folder / cell.utterances[0].audio)
    np.testing.assert_allclose(np.clip(audio, -1, 1), stored, atol=1e-4)


@pytest.fixture(scope="module")
def adapters(nano, tmp_path_factory):
    """The folders of a LoRA and of a full fine-tuning, both of which change the speech."""
    folder, rng = tmp_path_factory.mktemp("adapters"), np.random.default_rng(0)
    factors = nano.lora(rank=1, targets="*/attention/out/*")
    adapted = nano.with_adapter(
        jax.tree.map(lambda x: rng.normal(0, 0.5, x.shape).astype("f4"), factors)
    )
    lora, full = folder / "lora", folder / "full"
    return {"lora": adapted.save_adapter(lora), "full": adapted.save_adapter(full, full=True)}


@pytest.mark.parametrize(
    "grid",
    [
        [{"name": "plain", "cfg_scale": 1}, {"name": "guided", "cfg_scale": 2}],
        {"style": {"plain": {"cfg_scale": 1}, "guided": {"cfg_scale": 2}}},
    ],
)
def test_named_cells_hold_the_temperature_and_face_the_guidance_gate(dense, tmp_path, grid):
    results = run(dense, tmp_path, EIGHT_TEXTS, grid=grid, batch_size=2)
    assert [cell.settings["temperature"] for cell in results.cells] == [0.1, 0.1]
    assert "less unguided" in results.gates[1].reason


def test_the_table_shows_every_setting_that_differs(tmp_path):
    def system(text, hertz=200, accent="plain"):
        return beeper(text, hertz)

    cells = [{"name": "a", "hertz": 100, "accent": "north"}, {"name": "b", "hertz": 300}]
    results = beeps(tmp_path, system=system, grid=cells)
    for table in (str(results), results.to_latex(), (tmp_path / "report.html").read_text()):
        assert "hertz 100, accent north" in table and "hertz 300" in table
    assert results.to_pandas("cells")["hertz"].tolist() == [100, 300]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"grid": {"cfg_rescale": [0, 0.5]}}, "cfg_rescale .* needs a cfg_scale other than 1"),
        ({"grid": {}, "negative_prompt": "Noise."}, "negative_prompt would change nothing"),
        ({"grid": [{"name": "a", "cfg_end": 5}, {"name": "b", "cfg_scale": 2}]}, "cfg_end would"),
        ({"grid": {"top_k": [1, 5]}, "temperature": 0}, "top_k .* needs a temperature"),
        ({"repetition_window": 8}, "needs a repetition_penalty"),
        ({"select": "mos"}, "needs a best_of"),
        ({"grid": {"model": {"a": beeper}, "herz": [1, 2]}, **dict.fromkeys(BRIEF)}, "herz would"),
    ],
)
def test_an_option_that_does_nothing_is_refused(dense, tmp_path, arguments, message):
    with pytest.raises(InputError, match=message):
        run(dense, tmp_path, **arguments)


@slow
def test_an_option_that_acts_in_one_cell_is_taken(dense, tmp_path):
    assert len(run(dense, tmp_path, TEXTS[:1], cfg_end=5, batch_size=2).cells) == 2


@pytest.mark.ci_only
@pytest.mark.parametrize("kind", ["lora", "full"])
def test_none_on_the_adapter_axis_is_no_adapter(nano, adapters, tmp_path, kind):
    loaded = audex_jax.load(dtype="float32", adapter=adapters[kind])
    grid = {"adapter": {"none": None, "lora": adapters["lora"]}}
    results = run(loaded, tmp_path, TEXTS[:1], grid=grid)
    wanted = [nano.fingerprint(), nano.with_adapter(adapters["lora"]).fingerprint()]
    assert [cell.system.fingerprint for cell in results.cells] == wanted

    for index, cell in enumerate(results.cells):
        preferring(results, index)
        for tts in (nano, loaded):
            speech = tts.speak(TEXTS[0], preset=tmp_path, seed=cell.utterances[0].seed)
            assert_is_first_take_of(cell, tmp_path, speech.audio)


@slow
def test_a_full_run_is_quantized_as_the_model_is(adapters, tmp_path):
    quantized = audex_jax.load(quantize="int8")
    wanted = audex_jax.load(quantize="int8", adapter=adapters["full"]).fingerprint()
    for tts in (quantized, audex_jax.load(quantized.convert(tmp_path / "converted"))):
        adapted = tts.with_adapter(adapters["full"])
        leaves = jax.tree.leaves(adapted.params["lm"], lambda leaf: isinstance(leaf, Quantized))
        assert any(isinstance(leaf, Quantized) for leaf in leaves)
        assert adapted.fingerprint() == wanted
        assert adapted.with_adapter(None).fingerprint() == tts.fingerprint()


@pytest.mark.ci_only
def test_a_presets_adapter_reaches_every_way_of_speaking(nano, adapters, tmp_path, capsys):
    out, adapted = tmp_path / "out", nano.with_adapter(adapters["lora"])
    results = run(adapted, out, TEXTS[:1], grid={"top_k": [1, 2]})
    cell = results.verdict.leader
    options = {"preset": out, "seed": cell.utterances[0].seed}
    assert_is_first_take_of(cell, out, nano.speak_many(TEXTS[:1], **options)[0].audio)
    assert_is_first_take_of(cell, out, np.concatenate(list(nano.stream(TEXTS[0], **options))))
    flags = options | {"dtype": "float32", "output": tmp_path / "a.wav"}
    assert run_command(commands, capsys, "speak", TEXTS[0], **flags).status == 0
    assert_is_first_take_of(cell, out, soundfile.read(tmp_path / "a.wav")[0])
    again = run(nano, None, TEXTS[:1], grid={}, preset=out)
    assert again.baseline.system.fingerprint == adapted.fingerprint()

    other = ROOT / "tests/stored/1/run"
    assert run_command(commands, capsys, "speak", TEXTS[0], adapter=other, **flags).status == 2
    with pytest.raises(InputError, match="another adapter"):
        nano.request(TEXTS[0], **options)


@slow
def test_a_preset_knows_its_adapter_wherever_it_is(nano, adapters, tmp_path):
    folder = shutil.copytree(adapters["lora"], tmp_path / "run")
    run(nano.with_adapter(folder), tmp_path / "out", TEXTS[:1], grid={"top_k": [1, 2]})
    moved = nano.with_adapter(folder.rename(tmp_path / "moved"))
    assert moved.for_preset(tmp_path / "out") is moved
    nano.with_adapter(nano.lora(rank=1, targets="*/attention/out/*")).save_adapter(folder)
    with pytest.raises(InputError, match="no longer holds the preset's adapter"):
        nano.speak(TEXTS[0], preset=tmp_path / "out")


@pytest.mark.ci_only
def test_a_preset_holds_the_voice_itself(model, tmp_path):
    tts, out = model("higgs/tiny"), tmp_path / "out"
    for name, hertz in (("low", 200), ("high", 400)):
        soundfile.write(tmp_path / f"{name}.wav", tone(hertz=hertz), 24_000)
    grid = {"voice": {name: tmp_path / f"{name}.wav" for name in ("low", "high")}}
    low, high = preferring(run(tts, out, TEXTS[:1], grid=grid), 1).cells
    (tmp_path / "high.wav").unlink()
    preset = shutil.copy(out / "preset.json", tmp_path)
    options = {"preset": preset, "seed": high.utterances[0].seed}
    assert_is_first_take_of(high, out, tts.speak(TEXTS[0], **options).audio)
    assert_is_first_take_of(
        low, out, tts.speak(TEXTS[0], ref_audio=grid["voice"]["low"], **options).audio
    )


@slow
def test_a_preset_asks_for_what_a_file_cannot_hold(nano, tmp_path):
    first = nano._family.codes.start
    hooks = Hooks(logits=lambda x, step, code: x.at[first + code].set(1e4), extra_args={"code": 0})
    changed = nano.replace({"lm": jax.tree.map(lambda leaf: 1.01 * leaf, nano.params["lm"])})
    cells = [
        {"name": "hooked", "hooks": hooks, "code": 3},
        {"name": "changed", "model": changed},
    ]
    results = preferring(run(nano, tmp_path, TEXTS[:1], grid=cells), 0)
    with pytest.raises(InputError, match="spoke with hooks"):
        nano.speak(TEXTS[0], preset=tmp_path)
    assert nano.settings(preset=tmp_path, hooks=hooks)["code"] == 3
    preferring(results, 1)
    with pytest.raises(InputError, match="other weights"):
        nano.speak(TEXTS[0], preset=tmp_path)
    changed.request(TEXTS[0], preset=tmp_path)


def test_no_preset_is_left_from_an_earlier_run(dense, tmp_path):
    def has_preset(grid, **arguments):
        run(dense, tmp_path, TEXTS[:1], grid=grid, batch_size=2, **arguments)
        return (tmp_path / "preset.json").exists()

    assert has_preset({"temperature": [0, 1]})
    assert not has_preset({"temperature": [1]})
    assert not has_preset([{}, {"model": beeper}], metrics="duration", rank_by="duration")


@pytest.mark.parametrize(
    "options", [{"ref_audio": "a.wav"}, {"speaker": "voices/a.json"}, {"speaker": ["a.json"]}]
)
def test_no_option_of_a_preset_can_name_a_file(dense, tmp_path, options):
    (preset := tmp_path / "preset.json").write_text(json.dumps({"format": 2}))
    edit_json(preset, options=options)
    with pytest.raises(InputError, match="is not a preset"):
        dense.settings(preset=preset)
