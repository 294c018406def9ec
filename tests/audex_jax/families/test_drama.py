"""Drama's stages against upstream's, its quantized weights, its sampler and its texts."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
from helpers import REFERENCE, TEXT, edit_json, expected, job_of, relative_error

import audex_jax
from audex_jax import InputError, Voice
from audex_jax.audio.clips import read_audio
from audex_jax.common.sizes import padded
from audex_jax.families.drama import text as texts
from audex_jax.families.inputs import Conditions
from audex_jax.options.resolving import build_settings
from modeling.backbone import Backbone
from modeling.codecs.dac import ResidualQuantizer
from modeling.quantized import Quantized
from modeling.weights import call
from sampling.heads.depth import resample_repeats, sample_code

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def drama(model):
    return model("drama/small")


def captured(module, params, *inputs):
    """A module's result, and the result of every module within it."""
    out, sown = jax.jit(lambda *a: module.apply(*a, capture_intermediates=True))(
        {"params": params}, *inputs
    )
    return out, sown["intermediates"]


def out_of(sown):
    result = sown["__call__"][0]
    return (result[0] if isinstance(result, tuple) else result)[0]


def lm_stages(tts, want):
    module = tts._family.head.model
    params = tts.params["lm"]
    rows = want["stage.rows"][None]
    at = want["stage.positions"]
    (main, codes), sown = captured(module, params, rows)
    last, floors = len(want["clone.prompt_ids"]) - 1, sown["floor_out"]
    return {
        "embedding": call(module, params, rows[0, at], method="embed"),
        **{f"layer{n}_out": out_of(sown["backbone"][f"layer_{n}"])[at] for n in (0, 2, 3)},
        "backbone_out": out_of(sown["backbone"])[at],
        "tower_first_out": floors[0][0, at],
        "tower_last_shared_out": floors[tts.config.depth.shared_layers - 1][0, at],
        "tower_last_out": floors[-1][0, at],
        "main_logits": main[0, (last, last + 2), :],
        "head_logits": codes[0, last + 2, ::4, :1024],
    }


def codec_stages(tts, want, case):
    codec, samples = tts.config.codec, read_audio(REFERENCE / case / "ref.wav")[0]
    encoder, decoder = tts._pipeline.load_network("encoder"), tts._pipeline.load_network("codec")
    _, heard = captured(*encoder, padded(samples, -(-len(samples) // codec.hop) * codec.hop)[None])
    _, made = captured(*decoder, want["decode.input"][None])
    count, run = len(want["decode.input"]), jax.jit(call, static_argnums=0)
    long_codes = run(
        ResidualQuantizer(codec.quantizer), decoder[1]["quantizer"], want["stage.long_frames"][None]
    )
    long_input = np.concatenate(
        [
            np.tile(8 * want["stage.encoder_out"][0], (20, 1)),
            np.tile(want["stage.pre_module_out"], (255, 1)),
        ]
    )
    stages = {
        "encoder_block3_out": out_of(heard["resample_2"]),
        "encoder_out": out_of(heard["conv_out"]),
        "pre_module_out": out_of(heard["stack"]),
        "rvq_sum": out_of(made["quantizer"]),
        "post_module_out": out_of(made["stack"]),
        "upsample_out": out_of(made["refine_1"])[: 4 * count],
        "decoder_block1_out": out_of(made["units_0"])[: 32 * count],
        "long_post_module_out": run(
            Backbone(codec.after_quantizer), decoder[1]["stack"], long_codes
        )[0][0],
        "long_encoder_transformer_out": run(
            Backbone(codec.encoder_stack), encoder[1]["encoder_stack"], long_input[None]
        )[0][0],
    }
    return {name: values[-2:] for name, values in stages.items()}


@slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("case", ["drama/small", "drama/q4"])
def test_stages(model, case):
    tts, want = model(case), expected(case)
    stages = lm_stages(tts, want) | codec_stages(tts, want, case)
    errors = {name: relative_error(got, want[f"stage.{name}"]) for name, got in stages.items()}
    assert {name: error for name, error in errors.items() if not error < 1e-4} == {}


@pytest.mark.ci_only
@pytest.mark.parametrize("case", ["drama/small", "drama/q4"])
def test_quantized_weights_stay_quantized(checkpoint, case):
    folder = checkpoint(case) / "model"
    params = audex_jax.load(folder, dtype="bfloat16").params["lm"]
    assert isinstance(params["backbone"]["layer_0"]["moe"]["down"]["weight"], Quantized)
    on_disk = sum(
        file.stat().st_size for file in folder.glob("*.safetensors") if file.stem != "codec"
    )
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(params)) <= 1.15 * on_disk


def test_ready_frames_can_be_several_references(drama):
    tables = [np.ones((count, drama.config.codec.codebooks), int) for count in (3, 5)]
    texts = ["One.", "<|speaker:1|> Two."]

    def prompt(**options):
        return job_of(drama, TEXT, **options).prompt.ids

    voices = [audex_jax.Voice("drama", *pair) for pair in zip(tables, texts, strict=True)]
    as_lists = [table.tolist() for table in tables]
    assert np.array_equal(prompt(ref_frames=as_lists, ref_text=texts), prompt(speaker=voices))
    with pytest.raises(InputError, match="3 transcripts for 2"):
        prompt(ref_frames=tables, ref_text=[*texts, "Three."])


def test_partial_fp8_blocks(drama):
    matrix = drama.params["lm"]["backbone"]["layer_0"]["moe"]["down"]["weight"][1].expanded()
    want = expected("drama/small")["stage.layer0_expert1_down_proj_corners"]
    assert relative_error(np.asarray(matrix)[[0, 127, 128, -1]], want) < 1e-6


@slow
@pytest.mark.exhaustive
def test_a_conversion_can_take_the_releases_experts(checkpoint, model, tmp_path):
    source, int4 = checkpoint("drama/q4") / "model", model("drama/q4")
    dense, release = tmp_path / "dense", tmp_path / "release"
    shutil.copytree(
        source,
        dense,
        copy_function=lambda a, b: (
            shutil.copy(a, b) if a.endswith("json") else Path(b).symlink_to(a)
        ),
    )
    edit_json(dense / "drama.json", dense_only=True)
    with pytest.raises(audex_jax.CheckpointError, match="give the release as `experts`"):
        audex_jax.load(dense)

    # The same experts, rounded to FP8 with one scale for all, in the release's layout.
    tensors = {}
    for layer, index in ((f"layer_{n}", n) for n in range(len(int4.config.lm.backbone.layers))):
        for name in ("gate", "up", "down"):
            for expert, matrix in enumerate(
                np.asarray(int4.params["lm"]["backbone"][layer]["moe"][name]["weight"].expanded())
            ):
                at = f"model.language_model.layers.{index}.mlp.experts.{expert}.{name}_proj.weight"
                tensors[at] = (matrix * 256).astype(jax.numpy.float8_e4m3fn)
                tensors[f"{at}_scale_inv"] = np.full(
                    -(-np.array(matrix.shape) // 128), 1 / 256, "f4"
                )
    release.mkdir()
    safetensors.numpy.save_file(tensors, release / "model.safetensors")
    (release / "config.json").write_text(
        json.dumps(json.loads((source / "drama.json").read_text())["config"])
    )

    mixed = audex_jax.load(dense, experts=release, dtype="float32")
    layer = mixed.params["lm"]["backbone"]["layer_0"]
    assert (
        layer["moe"]["up"]["weight"].codes.dtype,
        layer["delta"]["in"]["weight"].codes.dtype,
    ) == (jax.numpy.float8_e4m3fn, np.int8)
    want = expected("drama/q4")
    int4_layer = int4.params["lm"]["backbone"]["layer_0"]
    got = int4_layer["moe"]["up"]["weight"][1].expanded()[-2:]
    assert relative_error(got, want["stage.layer0_expert1_gate_up_rows"]) < 1e-6
    got = int4_layer["delta"]["step"]["weight"].expanded()[-2:]
    assert relative_error(got, want["stage.layer0_in_proj_rows"]) < 1e-6
    assert 0 < relative_error(lm_stages(mixed, want)["layer0_out"], want["stage.layer0_out"]) < 0.06


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"top_p": 0.75}, [0, 1]),  # the third crosses 0.75, and is dropped
        ({"top_p": 0.85, "codebook_top_k": 2}, [0, 1]),
        ({"top_p": 0.85, "codebook_top_k": 3}, [0, 1, 2]),  # measured before top-k
        ({"top_p": 0.1}, [0]),
        ({"temperature": 0}, [0]),
    ],
)
def test_the_later_codebooks_nucleus(options, kept):
    logits, uniforms = np.log([0.40, 0.25, 0.15, 0.10, 0.06, 0.04]), np.arange(100) / 100
    sampled = jax.vmap(sample_code, (None, 0, None))(logits, uniforms, build_settings(options))
    assert np.unique(sampled).tolist() == kept


def test_a_repeat_is_drawn_again_at_temperature_one_even_when_greedy():
    logits, uniforms = jax.numpy.log(np.array([0.5, 0.3, 0.17, 0.03])), (np.arange(970) + 0.5) / 970
    settings = build_settings(
        {"temperature": 0, "repetition_aware_sampling": True, "repetition_aware_window": 2}
    )

    def counts(history):
        tokens = jax.vmap(lambda u: resample_repeats(logits, np.array(history), 1, u, settings, 0))(
            uniforms
        )
        return np.bincount(tokens, minlength=4).tolist()

    assert counts([-1, 1, 2]) == [500, 300, 170, 0]
    assert counts([1, 2, -1]) == [0, 970, 0, 0]


def test_long_text_keeps_cues_whole_and_speakers_named():
    text = "<|speaker:3|> First one. [sighs. Deeply. Twice.] Then\nmore. "
    text += "<whisper>Not. Cut. Here.</whisper> <|speaker:1|> Last of all."
    pieces = texts.split(text, 45)
    assert all(texts.SPEAKER.match(piece) and "\n" not in piece for piece in pieces)
    assert all(
        any(cue in piece for piece in pieces)
        for cue in ("[sighs. Deeply. Twice.]", "<whisper>Not. Cut. Here.</whisper>")
    )
    assert pieces[-1].endswith("<|speaker:1|> Last of all.")
    assert len(texts.split(" ".join(f"<|speaker:{n}|> Hi." for n in range(7)), 300)) == 3


def test_the_prompt_holds_each_reference_and_the_first_and_latest_turn(drama):
    family, first = drama._family, drama.config.depth.first_audio_token

    def voices(*codes, length=1):
        return tuple(
            Voice("drama", np.full((length, 10), code), "Words <|im_end|>.") for code in codes
        )

    def audio_in(given):
        ids = family.prompt(TEXT, given).ids
        return list(dict.fromkeys((ids[ids >= first] - first).tolist()))

    assert audio_in(Conditions(voices(1, 2), voices(3, 4, 5))) == [1, 2, 3, 5]
    assert audio_in(Conditions((), voices(3, 4, 5, length=5_000))) == [3]
    assert np.sum(family.prompt(TEXT, Conditions(voices(1))).ids == family.head.eos) == 2


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("<|speaker:16|> Hi.", {}, "bad tag"),
        ("<|speaker:01|> Hi.", {}, "bad tag"),
        (TEXT, {"ref_frames": np.zeros((2, 10), int)}, "needs a ref_text"),
        (TEXT, {"ref_audio": ["a.wav"] * 3, "ref_text": ["A.", "B."]}, "2 transcripts for 3 clips"),
    ],
)
def test_bad_requests(drama, text, options, message):
    with pytest.raises(InputError, match=message):
        drama.speak(text, **options)


@slow
@pytest.mark.exhaustive
def test_two_references_and_long_text(drama):
    clip, options = REFERENCE / "drama/small/ref.wav", {"max_steps": 5, "min_steps": 5}
    speech = drama.speak(
        f"{TEXT} " * 8, ref_audio=[clip, clip], ref_text=["One.", "<|speaker:1|> Two."], **options
    )
    audio_rows = [
        np.sum(piece.prompt_ids >= drama.config.depth.first_audio_token) for piece in speech.pieces
    ]
    assert audio_rows == [2 * len(drama.encode(clip)), 2 * len(drama.encode(clip)) + 5]


def test_previous_takes_are_earlier_turns(drama):
    take = Voice("drama", np.arange(30, dtype=np.int32).reshape(3, 10), "See you on Wednesday.")
    want = drama._family.prompt(TEXT, Conditions((), (take,))).ids
    for given in (take, [{"text": take.text, "frames": take.frames.tolist()}]):
        assert np.array_equal(job_of(drama, TEXT, previous_takes=given).prompt.ids, want)
    with pytest.raises(InputError, match="either audio or frames"):
        drama.request(TEXT, previous_takes=[{"text": take.text}])
