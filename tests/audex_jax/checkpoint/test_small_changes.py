"""A small change survives exporting, converting and loading, or is refused."""

import json

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from helpers import random_lora

import audex_jax
from audex_jax import InputError
from audex_jax.checkpoint.loading.fine_tuned import form_that_keeps_changes
from audex_jax.checkpoint.loading.weight_form import WeightForm
from modeling.adapters import Adapted
from modeling.quantized import Quantized, as_floats

pytestmark = pytest.mark.slow
UP = "backbone/layer_0/mlp/up/weight"
DOWN = "backbone/layer_0/mlp/down/weight"
EXPERTS = "backbone/layer_0/moe/up/weight"


def held(tts, path):
    return flatten_dict(tts.params["lm"], sep="/")[path]


def floats(matrix):
    return np.asarray(jax.jit(Adapted.merged if isinstance(matrix, Adapted) else as_floats)(matrix))


def lost_share(before, wanted, got):
    """The squared error of `got`, as a share of the squared change."""
    before, wanted, got = map(floats, (before, wanted, got))
    return np.square(got - wanted).sum() / np.square(wanted - before).sum()


@pytest.fixture(scope="module")
def source(checkpoint):
    return checkpoint("audex/dense") / "model"


@pytest.mark.parametrize(("size", "dtype"), [(1e-4, "float32"), (0.1, "bfloat16")])
def test_an_export_widens_only_what_bfloat16_would_lose(size, dtype, source, tmp_path):
    tts = audex_jax.load(source)
    adapted = tts.with_adapter(random_lora(tts, size, UP))
    exported = audex_jax.load(adapted.export(tmp_path / "out"))
    assert lost_share(held(tts, UP), held(adapted, UP), held(exported, UP)) < 0.01
    assert (held(exported, UP).dtype, held(exported, DOWN).dtype) == (dtype, "bfloat16")
    for folder in ("checkpoint_folder_audiogen", "checkpoint_folder_full"):
        config = json.loads((tmp_path / "out" / folder / "config.json").read_text())
        assert config.get("dtype", config.get("torch_dtype")) == dtype


def test_an_export_keeps_a_small_change_to_a_gain(dense, tmp_path):
    lm = jax.tree.map(lambda leaf: leaf, dense.params["lm"])
    lm["backbone"]["norm"]["gain"] += 1e-4
    exported = audex_jax.load(dense.replace({"lm": lm}).export(tmp_path / "out"))
    assert np.array_equal(held(exported, "backbone/norm/gain"), lm["backbone"]["norm"]["gain"])


@pytest.mark.ci_only
def test_transformers_reads_a_widened_export_whole(model, tmp_path):
    import transformers

    tts = model("outetts/qwen3")
    adapted = tts.with_adapter(random_lora(tts, 1e-4, UP))
    peer = transformers.AutoModelForCausalLM.from_pretrained(adapted.export(tmp_path / "out"))
    got = peer.model.layers[0].mlp.up_proj.weight.detach().float().numpy()
    assert lost_share(held(tts, UP), held(adapted, UP), got) < 0.01


def test_an_export_leaves_out_the_rounding_of_quantize(source, dense, tmp_path):
    lora = random_lora(dense, 0.05, UP)
    quantized = audex_jax.load(source, quantize="int4").with_adapter(lora)
    wanted = dense.with_adapter(lora)
    full = wanted.save_adapter(tmp_path / "full", full=True)
    for index, tts in enumerate((quantized, quantized.with_adapter(full))):
        exported = audex_jax.load(tts.export(tmp_path / str(index)))
        assert np.array_equal(held(exported, DOWN), held(dense, DOWN))
        assert lost_share(*(held(each, UP) for each in (dense, wanted, exported))) < 0.01


@pytest.mark.parametrize(
    ("case", "codes"),
    [
        pytest.param("drama/small", "FP8", marks=pytest.mark.ci_only),
        pytest.param("drama/q4", "int4", marks=pytest.mark.exhaustive),
    ],
)
def test_codes_that_would_lose_a_change_refuse_it(case, codes, model, tmp_path):
    tts, out = model(case), tmp_path / "out"
    small = tts.with_adapter(random_lora(tts, 0.01, EXPERTS))
    for attempt in (small.check_export, small.export):
        with pytest.raises(InputError, match=rf"in {codes}, which would keep \d+% of its change"):
            attempt(out)
    for run in ({"full": True}, {"targets": EXPERTS}):
        with pytest.raises(InputError, match="would round away what the run learns"):
            tts.check_export(out, **run)
    tts.check_export(out, targets=())
    assert not list(tmp_path.iterdir())

    large = tts.with_adapter(random_lora(tts, 1.0, EXPERTS))
    exported = audex_jax.load(large.export(out))
    assert lost_share(*(held(each, EXPERTS) for each in (tts, large, exported))) < 0.1


@pytest.mark.parametrize(
    ("quantize", "size", "kind"),
    [
        (None, 1e-4, "float32"),
        ("int8", 0.01, "bfloat16"),
        ("int4", 0.05, "int8"),
        ("int4", 1, "uint8"),
    ],
)
def test_merging_widens_a_matrix_as_far_as_it_must(quantize, size, kind, source, tmp_path):
    tts = audex_jax.load(source, quantize=quantize)
    adapted = tts.with_adapter(random_lora(tts, size, UP))
    converted = audex_jax.load(adapted.convert(tmp_path / "converted"))
    full = audex_jax.load(source, adapter=adapted.save_adapter(tmp_path / "full", full=True))
    for merged in (held(converted, UP), held(full, UP)):
        assert jax.tree.leaves(merged)[0].dtype == kind
        assert lost_share(held(tts, UP), held(adapted, UP), merged) < 0.1


@pytest.mark.parametrize(("quantize", "size"), [(None, 1e-4), ("int8", 1e-3), ("int4", 0.01)])
def test_a_full_fine_tuning_is_not_rounded_back_to_its_start(quantize, size, source, tmp_path):
    tts = audex_jax.load(source, quantize=quantize)
    start = floats(held(tts, UP))
    change = np.random.default_rng(0).normal(0, size * start.std(), start.shape).astype("f4")
    trained = jax.tree.map(lambda leaf: leaf, tts.params["lm"])
    trained["backbone"]["layer_0"]["mlp"]["up"]["weight"] = start + change
    folder = tts.replace({"lm": trained}).save_adapter(tmp_path / "full", full=True)
    asked = {"dtype": "bfloat16", "quantize": quantize}
    for loaded in (tts.with_adapter(folder), audex_jax.load(source, adapter=folder, **asked)):
        along_change = np.vdot(floats(held(loaded, UP)) - start, change) / np.vdot(change, change)
        assert along_change == pytest.approx(1, abs=0.1)
        assert isinstance(held(loaded, DOWN), Quantized) == bool(quantize)


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_weights_that_did_not_start_on_the_codes_are_held_as_asked(quantize):
    weights = np.random.default_rng(0).standard_t(4, (4096, 64)).astype("f4") * 0.02
    form = WeightForm("bfloat16", quantize)
    assert form_that_keeps_changes(UP, weights, form) == form
