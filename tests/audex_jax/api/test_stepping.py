"""The way from a loaded model to the pure functions, and back to audio."""

import jax
import numpy as np
import pytest
from helpers import TEXT

from audex_jax import InputError
from sampling import step


def generate(tts, inputs):
    """Return the rows of one take and their number, from a loop that is compiled whole."""

    def loop(params, state):
        cache = step.empty_cache(inputs.config, 1, inputs.capacity)
        cache = step.prefill(inputs.config, params, cache, inputs.rows, inputs.n_valid)

        def advance(carry, _):
            cache, state, sampled = step.decode_step(inputs.config, params, *carry)
            return (cache, state), jax.tree.map(lambda rows: rows[0], sampled.row)

        (_, state), rows = jax.lax.scan(advance, (cache, state), length=inputs.state.limit[0])
        return rows, state.step[0]

    return jax.jit(loop)(tts.params["lm"], inputs.state)


@pytest.mark.ci_only
def test_a_loop_of_ones_own_gives_what_speak_gives(family, family_speech):
    tts, options, _ = family
    frames = tts.frames(*generate(tts, tts.decode_inputs(TEXT, seed=5, **options)))
    assert len(frames)
    np.testing.assert_allclose(frames, family_speech.frames, atol=1e-4)
    np.testing.assert_array_equal(tts.frames(family_speech.rows), family_speech.frames)


@pytest.mark.slow
def test_a_negative_prompt_is_the_second_branch(dense):
    options = {"cfg_scale": 3, "max_steps": 8, "min_steps": 8, "temperature": 0}
    inputs = dense.decode_inputs(TEXT, negative_prompt="No.", **options)
    (with_text, with_negative), *_ = inputs.n_valid
    assert with_negative < with_text
    frames = dense.frames(*generate(dense, inputs))
    np.testing.assert_array_equal(
        frames, dense.speak(TEXT, negative_prompt="No.", **options).frames
    )


def test_only_guidance_adds_a_branch(dense):
    assert dense.decode_inputs(TEXT, cfg_scale=1).rows.shape[:2] == (1, 1)
    guided = dense.decode_inputs(TEXT, cfg_scale=2).rows
    assert guided.shape[:2] == (1, 2) and (guided[0, 0] != guided[0, 1]).any()


def test_what_is_not_one_take_is_refused(dense):
    with pytest.raises(InputError, match="pieces"):
        dense.decode_inputs(f"{TEXT} " * 40)
    with pytest.raises(InputError, match="best_of"):
        dense.decode_inputs(TEXT, best_of=2)
    with pytest.raises(InputError, match="one take"):
        dense.frames(np.zeros((8, 2), np.int32))
    with pytest.raises(InputError, match="steps should be"):
        dense.frames(np.zeros(8, np.int32), steps=9)
