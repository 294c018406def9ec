"""Each fault gets one clear line, before anything is compiled."""

import json
import shutil
from dataclasses import replace

import jax
import numpy as np
import pytest
import safetensors.numpy
from helpers import TEXT, edit_json, tone

import audex_jax
from audex_jax import AudexError, CheckpointError, GenerationError, InputError
from audex_jax.common.files import write_whole

THINKER, DECODER = "checkpoint_folder_audiogen", "audex_causal_speech_decoder"


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        *((blank, {}, "blank") for blank in ("", " \n", "...", "😀", "\u00a0")),
        (None, {}, "should be a string"),
        ("half \ud83d", {}, "not valid Unicode"),
        (TEXT, {"temprature": 1}, "did you mean temperature"),
        (TEXT, {"ref_audio": "a.wav"}, "does not support ref_audio"),
        (TEXT, {"sigma": 0.2}, "does not support sigma"),
        (TEXT, {"temperature": float("nan")}, "temperature"),
        (TEXT, {"temperature": -1}, "temperature"),
        (TEXT, {"temperature": "hot"}, "temperature"),
        (TEXT, {"cfg_scale": 0.5}, "cfg_scale"),
        (TEXT, {"cfg_scale": float("inf")}, "cfg_scale"),
        (TEXT, {"top_p": 0}, "top_p"),
        (TEXT, {"top_k": 2.5}, "top_k"),
        (TEXT, {"seed": -1}, "seed"),
        (TEXT, {"max_steps": 0}, "max_steps"),
        (TEXT, {"min_steps": 9, "max_steps": 8}, "min_steps"),
        (TEXT, {"allowed_token_min": 0, "allowed_token_max": 10**6}, "allowed_token_max"),
        (TEXT, {"allowed_token_min": 5, "allowed_token_max": 4}, "no token is allowed"),
    ],
)
@pytest.mark.parametrize("method", ["speak", "stream"])
def test_bad_requests(dense, compiles, method, text, options, message):
    with pytest.raises(InputError, match=message) as raised:
        getattr(dense, method)(text, **options)
    assert "\n" not in str(raised.value)
    assert compiles == []


def test_a_prompt_that_cannot_fit(dense):
    with pytest.raises(InputError, match=r"max_context \(20\)"):
        dense.replace(config=replace(dense.config, max_context=20)).speak(TEXT)


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        ([TEXT, " "], {}, "request 1: the text is blank"),
        (TEXT, {}, "list"),
        ([TEXT], {"seed": [1, 2]}, "2 values"),
    ],
)
def test_bad_batches(dense, compiles, texts, options, message):
    with pytest.raises(InputError, match=message):
        dense.speak_many(texts, **options)
    assert compiles == []


@pytest.mark.parametrize("frames", [[[10**6]], [[-1]], [[0.5]], [[1, 2]], []])
def test_bad_frames(dense, frames):
    with pytest.raises(InputError, match="frames should"):
        dense.decode(frames)


def test_what_a_model_cannot_do(nano):
    clip = (tone(), 24_000)
    for call in (
        lambda: nano.sound("Rain."),
        lambda: nano.transcribe(clip),
        lambda: nano.encode(clip),
    ):
        with pytest.raises(InputError, match="audex-nano does not have"):
            call()
    with pytest.raises(InputError, match="keeps nothing"):
        nano.speak("\N{MODIFIER LETTER APOSTROPHE}")


def test_an_instant_stop_is_an_error_that_spares_the_rest_of_a_batch(dense):
    end = dense._family.head.audio_end[0]
    requests = [
        {"text": TEXT, "allowed_token_min": end, "allowed_token_max": end},
        {"text": TEXT, "max_steps": 9},
    ]
    outcomes = dict(dense.speak_as_completed(requests))
    assert isinstance(outcomes[0], GenerationError)
    assert "no audio" in str(outcomes[0])
    assert len(outcomes[1].audio)


@pytest.mark.parametrize("part", ["lm", "codec"])
def test_one_nan_weight_is_an_error(dense, part):
    params = jax.tree.map(np.array, dense.params)
    params[part]["backbone"]["layer_0"]["mlp"]["up"]["weight"][0, 0] = np.nan
    with pytest.raises(GenerationError, match="NaN"):
        dense.replace(params).speak(TEXT, max_steps=9)


def rewrite_decoder(folder, change):
    file = folder / DECODER / "model.safetensors"
    change(tensors := safetensors.numpy.load_file(file))
    safetensors.numpy.save_file(tensors, file)


def first_shard(folder):
    return min(folder.glob("checkpoint_folder_full/*.safetensors"))


HEAD = "module.head.proj.weight"
DAMAGE = {
    "00001-of-.* is truncated": lambda f: first_shard(f).write_bytes(
        first_shard(f).read_bytes()[:-9]
    ),
    "has no file checkpoint_folder_full/model-00001": lambda f: first_shard(f).unlink(),
    "git lfs pull": lambda f: first_shard(f).write_text(
        "version https://git-lfs.github.com/spec/v1"
    ),
    f"{HEAD} is missing": lambda f: rewrite_decoder(f, lambda t: t.pop(HEAD)),
    f"{HEAD} has shape": lambda f: rewrite_decoder(f, lambda t: t.update({HEAD: t[HEAD][1:]})),
    f"{HEAD} is I32": lambda f: rewrite_decoder(
        f, lambda t: t.update({HEAD: t[HEAD].astype("i4")})
    ),
    "layers.2.* has no place": lambda f: edit_json(
        f / THINKER / "config.json", num_hidden_layers=2
    ),
    "hidden_size is missing": lambda f: edit_json(f / THINKER / "config.json", hidden_size=None),
    "hidden_size should be": lambda f: edit_json(f / THINKER / "config.json", hidden_size="80"),
    "vocab_size is 99": lambda f: edit_json(f / THINKER / "config.json", vocab_size=99),
    "not valid JSON": lambda f: (f / DECODER / "config.json").write_text("{"),
    "not a usable tokenizer": lambda f: (f / THINKER / "tokenizer.json").write_text("{}"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damaged_checkpoints(copy_of, compiles, message):
    DAMAGE[message](folder := copy_of("audex/dense"))
    with pytest.raises(CheckpointError, match=message):
        audex_jax.load(folder)
    assert compiles == []


def test_an_index_cannot_point_outside_its_model(copy_of):
    index = copy_of("audex/dense") / THINKER / "model.safetensors.index.json"
    edit_json(
        index, weight_map=dict.fromkeys(json.loads(index.read_text())["weight_map"], "../../x")
    )
    with pytest.raises(CheckpointError, match="outside"):
        audex_jax.load(index.parents[1])


def test_the_full_folder_alone_is_enough(copy_of, dense):
    shutil.rmtree((folder := copy_of("audex/dense")) / THINKER)
    assert audex_jax.load(folder, dtype="float32").fingerprint() == dense.fingerprint()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"source": "audex-nanno"}, "did you mean audex-nano"),
        ({"source": "./no/such/folder"}, "not a folder"),
        ({"dtype": "float16"}, "dtype"),
        ({"quantize": "int3"}, "quantize"),
        ({"mesh": {"model": 64}}, "needs 64 devices"),
        ({"mesh": {"tensor": 2}}, "data and model"),
        ({"max_context": 0}, "max_context"),
    ],
)
def test_bad_load_arguments(arguments, message):
    with pytest.raises(AudexError, match=message):
        audex_jax.load(**arguments)


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    file = write_whole(tmp_path / "kept.wav", b"old")

    def fill_the_disk(path, data):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(type(file), "write_bytes", fill_the_disk)
    with pytest.raises(InputError, match="No space left"):
        write_whole(file, b"new")
    assert [(f.name, f.read_bytes()) for f in tmp_path.iterdir()] == [("kept.wav", b"old")]
