"""Ming's stages against upstream's, and its modes."""

import json
from dataclasses import replace

import jax
import numpy as np
import pytest
from helpers import (
    REFERENCE,
    TEXT,
    edit_json,
    expected,
    job_of,
    relative_error,
    request_args,
    write_embedder,
)
from numpy.lib.stride_tricks import sliding_window_view
from tokenizers import Tokenizer

import audex_jax
from audex_jax import CheckpointError, InputError
from audex_jax.audio.clips import read_audio
from audex_jax.audio.speaker_embedding import filter_banks
from audex_jax.common.sizes import padded
from audex_jax.engine.codec import Decoding, launch
from audex_jax.engine.loop import TextRequest
from audex_jax.families import find_model, open_family
from audex_jax.families.inputs import Conditions
from audex_jax.families.ming.caption import caption
from audex_jax.options.speech import SpeechOptions
from audex_jax.synthesis.chat import text_job
from modeling.backbone import Backbone, LanguageModel
from modeling.models.flow_lm import FlowLM
from sampling.heads import flow
from sampling.settings import Settings

slow = pytest.mark.slow
CLIP = REFERENCE / "ming/dense/ref.wav"
BRIEF = {"max_steps": 2}


@pytest.fixture(scope="module")
def ming(model):
    return model("ming/dense")


def recorded(module, params, *inputs, method=None):
    """A module's result, and what it and its parts sowed."""
    out, sown = jax.jit(lambda *a: module.apply(*a, method=method, mutable="intermediates"))(
        {"params": params}, *inputs
    )
    return out, sown.get("intermediates")


def flow_stages(tts, want):
    module, params = FlowLM(tts.config.lm, tts.config.flow), tts.params["lm"]
    start, hidden, history = (
        want[f"stage.flow.{name}"][None] for name in ("y0", "cond", "history")
    )
    leads, _ = recorded(
        module, params, np.r_[0.375, flow.time_grid(10)[:-1]], hidden, method="leads"
    )
    velocity, sown = recorded(module, params, start, leads[0], history, method="velocity")

    @jax.jit
    def solve(kicks, settings):
        def field(patch, lead):
            return module.apply({"params": params}, patch, lead, history, method="velocity")

        return flow.solve(field, start, leads[1:], kicks[:, None], settings)[:, 0]

    kicks = want["stage.flow.sde_noise"]
    return {
        "flow.times": flow.time_grid(10),
        "flow.time_embedding": recorded(module, params, 0.375, method="embed_time")[0][0],
        "flow.block0": sown["dit"]["residual"][0],
        "flow.velocity": velocity[:, 0],
        "flow.trajectory": np.concatenate([start, solve(kicks, Settings(2.0, 0.0, sigma=0.25))]),
        "flow.sde_patch": solve(kicks, Settings(4.5, 2.5, sigma=0.3))[-1],
    }


def backbone_stages(tts, want, case):
    module = FlowLM(tts.config.lm, tts.config.flow)
    params = tts.params["lm"]
    stack = Backbone(tts.config.lm.backbone)
    args = request_args(case, "clone")
    options = {"ref_audio": REFERENCE / case / "ref.wav", "ref_text": args["ref_text"]}
    options["speaker_embedding"] = want["clone.speaker_embedding"]
    prompt, head = job_of(tts, args["text"], **options).prompt, tts._family.head
    embedded, _ = recorded(module, params, prompt.rows, method="embed")
    whole = jax.tree.map(lambda rows: rows[None], prompt.rows)
    history = jax.jit(head.prefill)(
        None, head.init_carry(1, 0, None), None, whole, np.array([len(prompt)])
    )
    (hidden, _), sown = recorded(stack, params["backbone"], embedded)

    patches = want["plain.frames"].reshape(-1, 4, tts.config.flow.latent_width)
    folded, _ = recorded(module, params, patches, method="aggregate")
    inputs = np.concatenate([params["embedding"]["weight"][want["plain.prompt_ids"]], folded[:-1]])
    steps = recorded(stack, params["backbone"], inputs[None])[0][0][0, -len(patches) :]
    return {
        "clone.prompt_latents": tts.voices(**options)[0].frames,
        "clone.prompt_embeds": embedded[0],
        "clone.history": sliding_window_view(
            np.vstack([history[0], want["clone.frames"][:-4]]), history.shape[1], axis=0
        )[::4].swapaxes(1, 2),
        "clone.layer0": sown["layer_0"]["residual"][0][0],
        "clone.hidden": hidden[0],
        "plain.aggregator": folded,
        "plain.hidden": steps,
        "plain.stop_logits": recorded(module, params, steps, method="stop_logits")[0],
    }


def vae_stages(tts, want, case):
    _, sown = recorded(*tts._pipeline.load_network("codec"), want["decode.input"][None])
    count = 4 * len(want["decode.input"])
    samples, vae = read_audio(REFERENCE / case / "ref.wav")[0], tts.config.codec
    positions = -(-len(samples) // vae.stride)
    audio = padded(samples, -(-len(samples) // vae.hop) * vae.hop)
    (mean, deviation), heard = recorded(
        *tts._pipeline.load_network("encoder"), audio[None], np.array([positions])
    )
    return {
        "vae_decode.upsampled": sown["upsampled"][0][0, :count],
        "vae_decode.layer0": sown["backbone"]["layer_0"]["residual"][0][0, :count],
        "vae_decode.hidden": sown["hidden"][0][0, :count],
        "vae_decode.head": sown["spectra"][0][0, :2],
        "vae_encode.input": heard["input"][0][0, :positions],
        "vae_encode.hidden": heard["hidden"][0][0, :positions],
        "vae_encode.pooled": heard["pooled"][0][0],
        "vae_encode.moments": np.hstack(
            [mean[0], np.log(np.expm1(np.float64(deviation[0]) - 1e-4))]
        ),
    }


@slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("case", ["ming/dense", "ming/moe"])
def test_stages(model, case):
    tts, want = model(case), expected(case)
    stages = flow_stages(tts, want) | backbone_stages(tts, want, case) | vae_stages(tts, want, case)
    errors = {name: relative_error(got, want[f"stage.{name}"]) for name, got in stages.items()}
    assert {name: error for name, error in errors.items() if not error < 1e-4} == {}


@slow
def test_chunks_of_latents_decode_as_upstreams_do(ming):
    want, decoding, chunks = expected("ming/dense"), Decoding(ming._pipeline.decoder(), [8]), []
    for part in np.split(want["decode.input"], [4, 8]):
        decoding.feed(part, final=len(part) == 2)
        launch([decoding], width=1)
        chunks.append(decoding.take())
    assert relative_error(np.concatenate(chunks), want["stage.stream.audio"]) < 1e-4


def test_filter_banks_equal_kaldis():
    want = expected("ming/dense")
    got = filter_banks(want["stage.fbank.audio"], 80)
    assert relative_error(got, want["stage.fbank.features"]) < 1e-4


def test_the_prompts_of_the_other_modes(ming):
    want = expected("ming/dense")
    family = ming._family
    text = request_args("ming/dense", "plain")["text"]
    music = "Genre: 迪斯科. Mood: 快乐. Instrument: 架子鼓. Theme: 生日. Duration: 10s."
    assert np.array_equal(
        family.for_music().prompt(music, Conditions()).ids, want["stage.music.prompt_ids"]
    )
    background = {"env": "Rainfall", "snr": 10.0} | dict.fromkeys(
        ("genre", "mood", "instrument", "theme")
    )
    prompt = family.prompt(
        text, Conditions(options=SpeechOptions(instruction={"background": background}))
    )
    assert np.array_equal(prompt.ids, want["stage.bgm.prompt_ids"])
    assert np.array_equal(family.rewrite_prompt(text).prompt.ids, want["stage.text.prompt_ids"])


def test_english_fields_mean_the_chinese_ones():
    assert caption({"Emotion": "happy", "speed": "fast"}, None) == caption(
        {"情感": "高兴", "语速": "快速"}, None
    )
    assert caption("轻柔", "灵韵") == caption({"风格": "轻柔", "IP": "灵韵"}, None)
    assert json.loads(caption('say "hi"}', None))["audio_sequence"][0]["风格"] == 'say "hi"}'


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"instruction": {"emotoin": "sad"}}, "did you mean emotion"),
        ({"speaker_embedding": np.ones(5)}, "speaker_embedding should be"),
        ({"noise": np.ones((2, 4, 24)), "max_steps": 3}, "fewer than max_steps"),
        ({"ref_audio": CLIP}, "campplus.onnx, so a clip needs"),
        ({"speaker": "gone.json"}, "cannot read gone.json"),
        ({"hooks": audex_jax.Hooks(logits=lambda x, step: x)}, "no logits"),
    ],
)
def test_bad_requests(ming, options, message):
    with pytest.raises(InputError, match=message):
        ming.speak(TEXT, **options)


def test_ming_3_is_refused_by_name(copy_of):
    edit_json((folder := copy_of("ming/dense")) / "config.json", ditar_config={"patch_size": 1})
    with pytest.raises(CheckpointError, match=r"Ming-3\.0"):
        audex_jax.load(folder)


@slow
def test_the_stop_head(ming):
    want = expected("ming/dense")
    args = request_args("ming/dense", "plain") | {"noise": want["plain.noise"]}
    probabilities = jax.nn.softmax(want["stage.plain.stop_logits"])[:, 1]
    np.testing.assert_allclose(ming.speak(**args).stop_probabilities, probabilities, atol=1e-4)
    assert (
        len(ming.speak(**args, min_steps=0).rows)
        == 1 + np.argmax(probabilities > 0.5)
        < len(probabilities)
    )
    assert ming.speak(**args, stop_threshold=1).stop_reason == "max_steps"
    coarse = ming.speak(**args, solver_steps=5).frames[:4]
    assert 1e-3 < relative_error(coarse, want["plain.frames"][:4]) < 1


@pytest.mark.ci_only
def test_text_mode_music_and_long_text(ming):
    want = expected("ming/dense")
    asked = ming._family.rewrite_prompt(request_args("ming/dense", "plain")["text"])
    job = text_job(ming._pipeline.runtime, asked, "rewrite", {"max_steps": 1})
    ming.engine().run(TextRequest([job]))
    assert job.rows.tolist() == [want["stage.text.logits"][-1].argmax()]
    (logits, _), _ = recorded(LanguageModel(asked.head.lm), ming.params["lm"], asked.prompt.rows)
    assert relative_error(logits[0, -3:], want["stage.text.logits"]) < 1e-4
    with pytest.raises(audex_jax.GenerationError, match="cut off"):
        ming.rewrite("x^2", max_steps=2)
    music = ming.music("Genre: a. Mood: b. Instrument: c. Theme: d. Duration: 1s.", **BRIEF)
    assert len(music.frames) == 8

    patch = ming._family.tokenizer.id("<audioPatch>")
    free, named = (
        ming.speak(f"{TEXT} " * 8, speaker=name, **BRIEF).pieces for name in (None, "灵韵")
    )
    assert [np.sum(piece.prompt_ids == patch) for piece in (*free, *named)] == [0, 2, 0, 0]


@slow
def test_cloning_computes_an_embedding_for_each_clip(ming, copy_of, tmp_path):
    with pytest.warns(UserWarning, match="latents alone"):
        bare = ming.replace().voice(CLIP, "Hello.")
    write_embedder(
        (folder := copy_of("ming/dense")) / "campplus.onnx", [1, "frames", 80], repeats=3
    )
    tts = audex_jax.load(folder, dtype="float32")
    voice = audex_jax.load_voice(tts.voice(CLIP, "Hello.").save(tmp_path / "v.json"))
    assert np.array_equal(voice.frames, bare.frames)
    assert (bare.embeddings, voice.embeddings.shape) == (None, (1, 192))
    by_hand = ming.speak(
        TEXT, ref_audio=CLIP, ref_text="Hello.", speaker_embedding=voice.embeddings, **BRIEF
    )
    assert np.array_equal(tts.speak(TEXT, speaker=voice, **BRIEF).frames, by_hand.frames)

    timbre = audex_jax.load_voice(tts.voice(CLIP).save(tmp_path / "t.json"))
    assert len(tts.speak(TEXT, speaker=timbre, **BRIEF).prompt_ids) < len(by_hand.prompt_ids)
    dialogue = tts.speak(
        " speaker_1:A\n speaker_2:B\n", ref_audio=[CLIP, CLIP], ref_text="Both.", **BRIEF
    )
    assert np.sum(dialogue.prompt_ids == tts._family.tokenizer.id("<|vision_pad|>")) == 2


@slow
def test_the_encoders_depth_can_be_lowered_to_what_upstream_runs(ming):
    vae = ming.config.codec
    shallow = replace(vae, encoder=replace(vae.encoder, layers=vae.encoder.layers[:4]))
    means = ming.replace(config=replace(ming.config, codec=shallow)).encode(CLIP)
    assert (
        relative_error(means, expected("ming/dense")["stage.vae_encode.moments_4_layers"][:, :24])
        < 1e-4
    )


@pytest.mark.parametrize("lists_them", ["tokenizer_config.json", "added_tokens.json"])
def test_a_vocabulary_and_merges_stand_for_the_tokenizer(ming, copy_of, lists_them):
    folder = copy_of("ming/dense")
    whole = Tokenizer.from_file(str(folder / "tokenizer.json"))
    added = {token.content: index for index, token in whole.get_added_tokens_decoder().items()}
    whole.model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text("{}")
    decoder = {
        "added_tokens_decoder": {index: {"content": token} for token, index in added.items()}
    }
    (folder / lists_them).write_text(json.dumps(added if "added" in lists_them else decoder))
    family, text = open_family(find_model(folder)), "It's 12:30 <audio>,\n cafe\u0301  你好!"
    got, want = (each.prompt(text, Conditions()).ids.tolist() for each in (family, ming._family))
    assert got == want
    assert family.tokenizer.decode(got) == ming._family.tokenizer.decode(want)
