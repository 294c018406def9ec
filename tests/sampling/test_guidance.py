"""The variants of guidance, guidance hooks, and the user's own numbers."""

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import TEXT

from audex_jax import Hooks, InputError
from sampling.guidance import apply_guidance
from sampling.settings import Settings

slow = pytest.mark.slow
GREEDY = {"temperature": 0, "max_steps": 12, "min_steps": 12}


def test_rescaling_restores_the_conditional_spread():
    cond, uncond = np.random.default_rng(0).standard_normal((2, 50))
    plain, half, whole = (
        apply_guidance(cond, uncond, Settings(cfg_scale=4, cfg_rescale=share), 0, Hooks())
        for share in (None, 0.5, 1)
    )
    np.testing.assert_allclose(whole, plain * cond.std() / plain.std(), rtol=1e-5)
    np.testing.assert_allclose(half, (plain + whole) / 2, rtol=1e-5)


@slow
def test_an_interval_is_swept_with_one_compile(dense, compiles):
    plain, whole = (dense.speak(TEXT, cfg_scale=scale, **GREEDY).rows for scale in (1, 9))
    compiles.clear()
    spans = {"cfg_start": [0, 4, 0, 0], "cfg_end": [99, 99, 0, 4]}
    rows = [speech.rows for speech in dense.speak_many([TEXT] * 4, cfg_scale=9, **spans, **GREEDY)]
    assert compiles.count("jit(decode_block)") == 1
    assert [np.array_equal(got, whole) for got in rows] == [True, False, False, False]
    assert [np.array_equal(got, plain) for got in rows] == [False, False, True, False]
    assert np.array_equal([rows[1][:4], rows[3][:4]], [plain[:4], whole[:4]])


@slow
def test_a_guidance_hook_reads_its_own_numbers_without_compiling_again(dense, compiles):
    def mine(cond, uncond, step, strength):
        return cond + strength * (cond - uncond)

    hooks = Hooks(guidance=mine, extra_args={"strength": 0.0})
    want = [dense.speak(TEXT, cfg_scale=scale, **GREEDY).rows for scale in (1, 9)]
    speeches = dense.speak_many([TEXT] * 2, hooks=hooks, strength=[None, 8], **GREEDY)
    assert np.array_equal([speech.rows for speech in speeches], want)
    assert speeches[1].settings["strength"] == 8
    compiles.clear()
    dense.speak_many([TEXT] * 2, hooks=hooks, strength=[2, 3], **GREEDY)
    assert compiles == []


def test_hooks_that_read_different_numbers_differ(dense):
    numbers = {"a": 0.0, "b": 0.0}
    first = Hooks(logits=lambda x, step, a, b: x * a, extra_args=numbers)
    second = Hooks(logits=lambda x, step, a, b: x * b, extra_args=numbers)
    assert dense.fingerprint(first) != dense.fingerprint(second)


@slow
@pytest.mark.parametrize("negative", ["No.", "Something else, and at some length. " * 40])
def test_a_negative_prompt_is_the_second_branch(model, negative):
    tts, second = model("audex/hybrid"), Hooks(guidance=lambda cond, uncond, step: uncond)
    for hooks, text in ((second, negative), (Hooks(guidance=lambda cond, *_: cond), TEXT)):
        rows = tts.speak(TEXT, negative_prompt=negative, hooks=hooks, **GREEDY).rows
        assert np.array_equal(rows, tts.speak(text, split=False, **GREEDY).rows)


@pytest.mark.ci_only
def test_mings_hook_sees_two_velocities_and_the_time(model):
    def frames(text=TEXT, **options):
        return model("ming/dense").speak(text, max_steps=2, **options).frames

    def late(cond, uncond, step, cfg_scale, time):
        return cond + jnp.where(time >= 0.3, cfg_scale, 0) * (cond - uncond)

    by_option = frames(cfg_time_start=0.3)
    np.testing.assert_allclose(frames(hooks=Hooks(guidance=late)), by_option, atol=1e-4)
    assert not np.allclose(by_option, frames(), atol=1e-2)
    second = Hooks(guidance=lambda cond, uncond, step: uncond)
    np.testing.assert_allclose(
        frames(negative_prompt="No.", hooks=second), frames("No.", cfg_scale=0), atol=1e-4
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cfg_start": 5, "cfg_end": 2}, "cfg_start .5. is above cfg_end"),
        ({"cfg_time_end": 0.5}, "does not support cfg_time_end"),
        ({"negative_prompt": " "}, "negative_prompt is blank"),
        ({"hooks": Hooks(logits=lambda x, step, bias: x)}, "missing a required argument: 'bias'"),
        ({"hooks": Hooks(logits=lambda x, step: x, extra_args={"bias": 0})}, "no hook has"),
        ({"hooks": Hooks(extra_args={"top_k": 0})}, "cannot be the name"),
        ({"hooks": Hooks(logits=lambda x, _, n: x, extra_args={"n": 0}), "n": 0.5}, "whole number"),
        ({"hooks": Hooks(guidance=lambda cond, uncond, step: cond[:3])}, "guidance hook must"),
    ],
)
def test_bad_options_are_named(dense, options, message):
    with pytest.raises(InputError, match=message):
        dense.speak(TEXT, **options)
