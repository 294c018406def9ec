"""Full-size steps from shapes alone: lowered for CUDA, and compiled for a mesh."""

import math
import re
from dataclasses import replace

import jax
import numpy as np
import pytest
from flax.traverse_util import unflatten_dict
from helpers import FEW_CANDIDATES, TEXT, relative_error

import audex_jax
from audex_jax.backend import attention
from audex_jax.backend.devices import make_mesh
from audex_jax.backend.placement import Placement
from audex_jax.checkpoint.loading.footprints import footprint
from audex_jax.checkpoint.loading.weight_form import WeightForm
from audex_jax.common.caching import size_in_bytes
from audex_jax.engine import programs, runtime
from audex_jax.engine.runtime import ACCELERATOR_BURST, Runtime
from audex_jax.engine.specs import spec_for
from audex_jax.families.inputs import Conditions
from audex_jax.synthesis.arguments import resolve_arguments
from modeling.config import AttentionConfig
from modeling.ops.dispatch import Backend
from modeling.quantized import Quantized
from modeling.weights import ROUTED_EXPERTS
from sampling import step
from scripts.benchmarks.published import published_family, with_num_layers

ci_only, exhaustive = pytest.mark.ci_only, pytest.mark.exhaustive


def traced_step(family, storage, platform="gpu"):
    """The decode block as an accelerator would run it, with its weights' forms and its state."""
    network = family.network("lm")
    options = resolve_arguments(family, {})
    forms = network.forms(storage)

    def placed(path):
        def place(leaf):
            sharding = storage.mesh and network.sharding(path, leaf.shape, storage)
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        return jax.tree.map(place, forms[path])

    params = unflatten_dict({path: placed(path) for path in forms}, sep="/")
    spec = spec_for(family.head, options)
    program = step.DecodeConfig(
        family.head, spec, "bfloat16", storage.mesh, Backend(platform), ACCELERATOR_BURST
    )
    prompt = family.prompt(TEXT, Conditions(options=options))
    sampling = Runtime({}, Placement(), 4096).job(program, prompt, options).sampling
    state = (step.empty_cache.eval_shape(program, 1, 512), sampling)
    arguments = (program, params, state, np.int32(64), np.zeros(1, np.int32))
    return programs.decode_block.on(platform).trace(*arguments), forms, state


def shape_text(shape):
    return "x".join(map(str, shape))


@ci_only
@pytest.mark.parametrize(
    ("alias", "layers"),
    [
        *[("audex-30b", 6), ("outetts-1b", 2), ("higgs-4b", 2), ("ming-16.8b", 2), ("drama-3", 4)],
        *(
            pytest.param(alias, 99, marks=exhaustive)
            for alias in ("audex-30b", "outetts-1b", "higgs-4b", "ming-16.8b", "drama-3")
        ),
    ],
)
def test_the_step_lowered_for_cuda(alias, layers, tmp_path):
    family = with_num_layers(published_family(alias, tmp_path), layers)
    traced, forms, state = traced_step(family, WeightForm("bfloat16"))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert set(re.findall(r"custom_call @([\w.]+)", text)) <= {"mhlo.topk", "cu_threefry2x32_ffi"}
    assert not re.search("callback|infeed|outfeed|stablehlo.send|stablehlo.recv", text)
    assert text.count("tf.aliasing_output") + text.count("jax.buffer_donor") >= len(
        jax.tree.leaves(state[0])
    )
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    matrices = {path: form for path, form in forms.items() if path.endswith("weight")}
    precise = {form.shape for path, form in forms.items() if path not in matrices}
    for path, form in matrices.items():
        if ROUTED_EXPERTS.fullmatch(path):
            assert not any(f"<{shape_text(form.shape)}x" in line for line in products), path
            if isinstance(form, Quantized):  # codes are expanded inside a sum, not for a product
                assert f"<{shape_text(form.shape)}xbf16>" not in text, path
            else:
                one_expert = f"x{shape_text(form.shape[1:])}xbf16>"
                assert any(one_expert in line for line in products), path
        if math.prod(form.shape) >= 2**20 and form.shape not in precise:
            assert f"<{shape_text(form.shape)}xf32>" not in text, path


@ci_only
@pytest.mark.parametrize("layers", [6, pytest.param(52, marks=exhaustive)])
def test_audex_30b_on_two_devices_moves_no_weight(layers, tmp_path):
    family = published_family("audex-30b", tmp_path)
    storage = WeightForm("bfloat16", mesh=make_mesh({"model": 2}))
    family = with_num_layers(family, layers)
    traced, forms, _ = traced_step(family, storage, "cpu")
    assert footprint(family.network("lm"), storage).device <= 0.55 * size_in_bytes(forms)
    compiled = traced.lower().compile()
    assert compiled.memory_analysis().argument_size_in_bytes <= 0.55 * size_in_bytes(forms)
    exchanges = re.findall(
        r"= (.*?) (?:all-gather|all-reduce|all-to-all|collective-permute)\S*\(", compiled.as_text()
    )
    shapes = re.findall(r"\[([\d,]+)\]", " ".join(exchanges))
    # The largest thing to cross is a row of logits; the smallest matrix has 688,128 weights.
    assert (
        max(math.prod(map(int, shape.split(","))) for shape in shapes)
        <= family.config.lm.vocab_size
    )


@ci_only
def test_a_mesh_spreads_a_batch_and_keeps_its_frames(model, caplog):
    options = {
        "cfg_scale": 1.5,
        "temperature": 0.9,
        "max_steps": 12,
        "min_steps": 12,
        "seed": [1, 2, 3],
    }
    texts, plain = [TEXT, "Two.", "Three."], model("audex/hybrid")
    sharded = model("audex/hybrid", mesh=make_mesh({"data": 2, "model": 2}), codec_device="cpu:3")
    for got, want in zip(
        sharded.speak_many(texts, batch_size=3, **options),
        plain.speak_many(texts, **options),
        strict=True,
    ):
        assert np.array_equal(got.frames, want.frames)
        assert relative_error(got.audio, want.audio) < 1e-4
    assert {leaf.device for leaf in jax.tree.leaves(sharded.params["codec"])} == {jax.devices()[3]}
    assert "replicated" not in caplog.text
    model("audex/hybrid", mesh=make_mesh({"model": 3}))
    assert re.search("model=3 does not divide .* replicated: .*experts", caplog.text)


@ci_only
def test_bursts_and_fused_attention_draw_what_single_steps_do(dense, monkeypatch):
    steps = [7, 230, 13]
    options = {"max_steps": steps, "min_steps": steps, "seed": [1, 2, 3]} | FEW_CANDIDATES
    plain = dense.speak_many([TEXT] * 3, batch_size=2, **options)
    usual = Runtime.decode_config
    monkeypatch.setattr(
        runtime.Runtime,
        "decode_config",
        lambda *given: replace(
            usual(*given), burst=4, backend=Backend("cpu", fused_attention="xla")
        ),
    )
    for got, want in zip(dense.speak_many([TEXT] * 3, batch_size=2, **options), plain, strict=True):
        assert np.array_equal(got.rows, want.rows)


def test_cudnn_is_refused_by_name_where_it_cannot_run():
    assert (
        attention.disagreement(AttentionConfig(4, 2, 16, window=9), "xla") < attention.TOLERANCE / 4
    )
    with pytest.raises(audex_jax.InputError, match=r"cuDNN.*no GPU"):
        audex_jax.load(attention="cudnn")
