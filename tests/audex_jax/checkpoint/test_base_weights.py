"""A LoRA opens on its base however that is held, and on no other weights."""

import json
import shutil

import jax
import numpy as np
import pytest
from helpers import ROOT, edit_json, flattened, random_lora

import audex_jax
from audex_jax import CheckpointError, InputError
from audex_jax.checkpoint.saving.adapters import lora_in

pytestmark = pytest.mark.slow
REFUSAL = "trained on other weights"


@pytest.fixture(scope="module")
def source(checkpoint):
    return checkpoint("audex/dense") / "model"


@pytest.fixture(scope="module")
def lora(source, tmp_path_factory):
    """The folder of a small LoRA that was made on the bfloat16 model."""
    tts = audex_jax.load(source)
    adapted = tts.with_adapter(random_lora(tts, 1e-3, "*layer_0/attention/value/*"))
    return adapted.save_adapter(tmp_path_factory.mktemp("base") / "lora")


def halved(tts):
    return tts.replace({"lm": jax.tree.map(lambda leaf: np.asarray(leaf) / 2, tts.params["lm"])})


def test_it_opens_on_its_base_in_every_form(source, dense, lora, tmp_path):
    quantized = audex_jax.load(source, quantize="int4", mesh={"model": 2}, adapter=lora)
    sources = [
        shutil.copytree(source, tmp_path / "copy"),
        quantized.with_adapter(None).convert(tmp_path / "converted"),
        dense.export(tmp_path / "wide", "float32"),
    ]
    models = [audex_jax.load(folder, adapter=lora) for folder in sources]
    for tts in (dense, quantized.with_adapter(None)):
        models.append(tts.replace(jax.device_get(tts.params)).with_adapter(lora))
    recorded = json.loads((lora / "adapter.json").read_text())["base_fingerprint"]
    assert {tts.base_fingerprint() for tts in (quantized, *models)} == {recorded}


def test_it_refuses_weights_that_have_it_merged(dense, lora, tmp_path):
    adapted = dense.with_adapter(lora)
    for folder in (adapted.export(tmp_path / "export"), adapted.convert(tmp_path / "converted")):
        with pytest.raises(CheckpointError, match=REFUSAL):
            audex_jax.load(folder, adapter=lora)
        with pytest.raises(CheckpointError, match=REFUSAL):
            audex_jax.load(folder).with_adapter(lora)


def test_one_changed_token_makes_another_base(tmp_path):
    tts = audex_jax.load()
    factors = jax.tree.map(np.array, tts.lora(rank=1, targets="embedding/*"))
    factors["embedding"]["weight"]["up"][1001] = 1
    exported = audex_jax.load(tts.with_adapter(factors).export(tmp_path / "export"))
    assert exported.base_fingerprint() != tts.base_fingerprint()


def test_it_moves_to_other_weights_only_on_purpose(dense, lora, tmp_path):
    changed = halved(dense)
    full = changed.save_adapter(tmp_path / "full", full=True)
    for index, other in enumerate((changed, dense.with_adapter(full))):
        with pytest.raises(CheckpointError, match="read_lora"):
            other.with_adapter(lora)
        moved = other.with_adapter(other.read_lora(lora)).save_adapter(tmp_path / str(index))
        factors = lora_in(other.with_adapter(moved).params["lm"])
        assert np.array_equal(flattened(factors), flattened(dense.read_lora(lora)))
    with pytest.raises(CheckpointError, match=REFUSAL):
        dense.with_adapter(tmp_path / "0")
    with pytest.raises(InputError, match="no LoRA"):
        dense.read_lora(full)

    shutil.rmtree(full)  # and another full fine-tuning takes its place
    halved(changed).save_adapter(full, full=True)
    with pytest.raises(CheckpointError, match=REFUSAL):
        dense.with_adapter(tmp_path / "1")


@pytest.mark.ci_only
def test_a_runs_checkpoints_know_their_base(dense, tmp_path):
    settings = {"steps": 1, "targets": "head/*", "progress": False}
    audex_jax.finetune(dense, [("Hi.", [[1], [2]])], tmp_path, **settings)
    dense.with_adapter(tmp_path / "checkpoints" / "1")
    with pytest.raises(CheckpointError, match=REFUSAL):
        halved(dense).with_adapter(tmp_path / "checkpoints" / "1")


def test_what_recorded_no_fingerprint_opens(dense, nano, lora, tmp_path):
    assert lora_in(halved(nano).with_adapter(ROOT / "tests/stored/1/run").params["lm"])
    converted = dense.convert(tmp_path / "converted")
    edit_json(converted / "converted.json", fingerprint=None)
    assert audex_jax.load(converted, adapter=lora).base_fingerprint() is None


def test_the_fingerprint_that_adapters_have_stored(nano):
    assert nano.base_fingerprint() == "f0931dc01010977f"
