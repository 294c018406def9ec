"""Drama's int4 release, made from the reference case by the format's own formula."""

import json
import re

import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from helpers import edit_json, random_lora
from safetensors.numpy import save_file

import audex_jax
from audex_jax.checkpoint.hub.repository import open_repository
from audex_jax.checkpoint.tensors import SafeTensors
from modeling.quantized import Quantized, as_floats

TARGETS = [f"self_attn.{name}_proj" for name in "qkvo"]
TARGETS += [f"linear_attn.{name}" for name in ("in_proj_qkv", "in_proj_z", "out_proj")]
INT4 = {"quant_method": "drama3-int4", "bits": 4, "group_size": 128, "sym": True}
INT4 |= {"experts": {"quant_method": "gptq"}}
INT4 |= {"dense": {"quant_method": "gptq_marlin", "targets": TARGETS}}


def rewrite(folder, tensors, quantization):
    for file in folder.glob("model*.safetensors*"):
        file.unlink()
    save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config=quantization)


@pytest.mark.ci_only
def test_it_loads_as_the_floats_it_stands_for_and_is_written_back(copy_of, tmp_path):
    folder, rng = copy_of("drama/small"), np.random.default_rng(0)
    stored, packed, plain = SafeTensors(open_repository(folder)), {}, {}
    for name in (name for name in stored.names if not name.endswith("_scale_inv")):
        if not re.search(rf"(experts\.\d+\.\w+|{'|'.join(TARGETS)})\.weight", name):
            packed[name] = plain[name] = stored.read(name)
            continue
        (outputs, inputs), stem = stored.shape(name), name.removesuffix("weight")
        codes = rng.integers(16, size=(inputs, outputs), dtype=np.uint32)
        scales = rng.uniform(0.005, 0.02, (-(-inputs // 128), outputs)).astype(np.float16)
        words = sum(codes[place::8] << (4 * place) for place in range(8))
        packed |= {f"{stem}qweight": words.view(np.int32), f"{stem}scales": scales}
        packed[f"{stem}g_idx"] = np.arange(inputs, dtype=np.int32) // 128
        plain[name] = ((codes.astype("f4") - 8) * scales[np.arange(inputs) // 128]).T.copy()
    rewrite(folder, plain, None)
    want = flatten_dict(audex_jax.load(folder, dtype="float32").params["lm"])
    rewrite(folder, packed, INT4)
    tts = audex_jax.load(folder, dtype="float32")
    got = flatten_dict(tts.params["lm"])
    assert sum(isinstance(leaf, Quantized) for leaf in got.values()) > 10
    assert all(np.array_equal(as_floats(got[path]), want[path]) for path in want)
    assert len(tts.speak("Hello.", max_steps=3, min_steps=3).frames) == 3
    written = SafeTensors(open_repository(tts.export(tmp_path / "again")))
    assert all(np.array_equal(written.read(n), packed[n]) for n in packed if "qweight" in n)
    adapted = tts.with_adapter(random_lora(tts, 0.01, "backbone/*/delta/out/*"))
    with pytest.raises(audex_jax.InputError, match="in int4, which would keep 0% of its change"):
        adapted.export(tmp_path / "rounded")
    peft_folder = adapted.save_adapter(tmp_path / "peft", format="peft")
    assert tts.with_adapter(peft_folder).fingerprint() == adapted.fingerprint()


@pytest.mark.parametrize("change", [{"desc_act": True}, {"sym": False}, {"bits": 8}])
def test_other_kinds_of_gptq_are_refused(copy_of, change):
    file = copy_of("drama/small") / "config.json"
    file.write_text(
        json.dumps(json.loads(file.read_text()) | {"quantization_config": INT4 | change})
    )
    with pytest.raises(audex_jax.CheckpointError, match="only symmetric GPTQ"):
        audex_jax.load(file.parent)
