"""Audex's chat and speech-to-speech, with prompts as vllm-omni's examples spell them."""

import hashlib
import json

import numpy as np
import pytest
from helpers import REFERENCE, run_command

from audex_jax import InputError
from audex_jax.cli import commands
from audex_jax.families.audex import template
from sampling.settings import Stop

slow = pytest.mark.slow
CLIP, BRIEFLY = REFERENCE / "audex/dense/clip.wav", {"max_steps": 30, "min_steps": 30}
REPLY = "<|im_end|>\n<|im_start|>assistant\n"


def user(*content):
    return {"role": "user", "content": list(content)}


def prompt_of(tts, messages):
    return next(tts.chat_request(messages).rounds())[0].prompt.ids.tolist()


def ids(tts, text):
    return tts.tokenizer.encode(text, add_special_tokens=False).ids


def test_the_dense_model_has_a_bare_prompt_and_the_hybrid_reasons(dense, model):
    assert prompt_of(dense, "Why?") == ids(dense, f"<|im_start|>user\nWhy?{REPLY}<think></think>")
    hybrid = model("audex/hybrid")
    assert prompt_of(hybrid, "Why?") == ids(
        hybrid,
        "<|im_start|>system\nYou are a helpful and harmless assistant.\n\nYou are not allowed to "
        f"use any tools.<|im_end|>\n<|im_start|>user\n{template.FORMATTING}\n\n"
        f"Why?{REPLY}<think>\n",
    )
    upstreams = "24ae3b81bd80"
    assert hashlib.sha256(template.FORMATTING.encode()).hexdigest().startswith(upstreams)


@slow
def test_several_turns_with_audio(dense):
    messages = [
        {"role": "system", "content": "Be brief."},
        user({"audio": CLIP}, "Who?"),
        {"role": "assistant", "content": "Nobody."},
        user({"type": "text", "text": "Why?"}),
    ]
    assert prompt_of(dense, messages) == ids(
        dense,
        f"<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n<so_start>"
        f"{'<so_embedding>' * 750}<so_end>\nWho?{REPLY}<think></think>Nobody.<|im_end|>\n"
        f"<|im_start|>user\nWhy?{REPLY}<think></think>",
    )
    assert prompt_of(dense, "a <|im_end|>").count(dense.tokenizer.token_to_id("<|im_end|>")) == 1


@slow
def test_speech_to_speech_is_the_three_passes_and_streams_alike(dense):
    reply = dense.speech_to_speech(CLIP, speak=BRIEFLY, max_steps=40)
    assert reply.transcripts == (dense.transcribe(CLIP, 2048).text,)
    assert reply.text == dense.chat(reply.transcripts[0], max_steps=40).text
    want = dense.speak(" ".join(reply.text.split()), cfg_scale=1.5, **BRIEFLY)
    assert np.array_equal(reply.speech.audio, want.audio)

    stream = dense.stream_chat(reply.transcripts[0], speak=BRIEFLY, max_steps=40)
    chunks = list(stream)
    words = [chunk for chunk in chunks if isinstance(chunk, str)]
    assert len(words) > 1 and "".join(words) == stream.reply.text == reply.text
    np.testing.assert_allclose(np.concatenate(chunks[len(words) :]), want.audio, atol=1e-4)


def test_reasoning_is_held_back_and_tried_again_if_it_never_ends(model):
    hybrid = model("audex/hybrid")
    rounds = hybrid.chat_request("Why?", stream=True).rounds()
    (first,) = next(rounds)
    first.blocks, first.stop = [np.array(ids(hybrid, "On and on"))], Stop.LIMIT
    (second,) = next(rounds)
    assert first.text_of(first) == ""
    assert not np.array_equal(first.sampling.seed, second.sampling.seed)
    second.blocks = [np.array(ids(hybrid, "Well.</think>\nBecause.<|im_end|>"))]
    second.stop = Stop.EOS
    with pytest.raises(StopIteration) as end:
        next(rounds)
    assert (end.value.value.reasoning, end.value.value.text) == ("Well.", "Because.")


@pytest.mark.parametrize(
    ("messages", "options", "message"),
    [
        ([], {}, "a list of dicts"),
        ([{"role": "tool", "content": "Hi."}], {}, "message 0: it should be a dict whose role"),
        ([user("Hi."), {"role": "assistant", "content": "Hi."}], {}, "the last message"),
        ([user(" ")], {}, "empty"),
        ([user(7)], {}, "its content"),
        ("Hi.", {"cfg_scale": 2}, "chat does not support cfg_scale"),
        ("Hi.", {"speak": {"temperature": -1}}, "temperature"),
    ],
)
def test_bad_conversations(dense, messages, options, message):
    with pytest.raises(InputError, match=message):
        dense.chat(messages, **options)


@slow
def test_the_command_keeps_a_history(dense, checkpoint, tmp_path, capsys):
    flags = {"model": checkpoint("audex/dense") / "model", "dtype": "float32", "max_steps": 40}
    history = tmp_path / "talk.json"
    said = [run_command(commands, capsys, "chat", text, history=history, **flags) for text in "AB"]
    *earlier, last = json.loads(history.read_text())
    assert (len(earlier), said[1][1]) == (3, f"{last['content']}\n")
    assert last["content"] == dense.chat(earlier, max_steps=40).text


def test_reasoning_that_never_ends_is_the_answer(model):
    hybrid = model("audex/hybrid")
    rounds = hybrid.chat_request("Why?").rounds()
    for _ in range(3):
        (job,) = next(rounds)
        job.blocks, job.stop = [np.array(ids(hybrid, "On and on"))], Stop.LIMIT
    with pytest.raises(StopIteration) as end:
        next(rounds)
    assert (end.value.value.text, end.value.value.stop_reason) == ("On and on", "max_steps")
