"""Hooks and `replace`: changing a model without editing the package."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import TEXT

from audex_jax import Hooks, InputError
from modeling.config import MoEConfig

OPTIONS = {"temperature": 0, "max_steps": 12, "min_steps": 12}


def test_a_logits_hook_sees_each_requests_step_and_its_changed_globals(dense, compiles):
    first = dense._family.codes.start

    def count_up(logits, step):
        return logits.at[first + offset + step].set(1e4)

    for offset in (0, 7):
        speech = dense.speak(TEXT, hooks=Hooks(logits=count_up), **OPTIONS)
        assert speech.frames[:, 0].tolist() == list(range(offset, offset + 12))
    compiles.clear()
    dense.speak(TEXT, hooks=Hooks(logits=lambda x, n: x.at[first + 7 + n].set(1e4)), **OPTIONS)
    assert compiles == []


@pytest.mark.slow
def test_a_settings_hook_can_schedule_guidance(dense):
    def guide_after(start):
        return Hooks(settings=lambda s, step: s.replace(cfg_scale=jnp.where(step >= start, 9, 1)))

    plain, guided = (dense.speak(TEXT, cfg_scale=scale, **OPTIONS).rows for scale in (1, 9))
    assert np.array_equal(dense.speak(TEXT, hooks=guide_after(0), **OPTIONS).rows, guided)
    late = dense.speak(TEXT, hooks=guide_after(4), **OPTIONS).rows
    assert np.array_equal(late[:4], plain[:4])
    assert not np.array_equal(late, plain)


@pytest.mark.slow
def test_a_state_hook_acts_from_its_step_on(dense):
    def forget(state, step):
        return state.replace(layers=jax.tree.map(lambda a: a * (step < 5), state.layers))

    plain = dense.speak(TEXT, **OPTIONS).rows
    hooked = dense.speak(TEXT, hooks=Hooks(state=forget), **OPTIONS).rows
    assert np.array_equal(hooked[:5], plain[:5])
    assert not np.array_equal(hooked, plain)


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        (Hooks(logits=lambda logits, step: logits[:5]), "logits hook must return"),
        (Hooks(settings=lambda settings, step: {}), "settings hook must return"),
        (Hooks(settings=lambda s, step: s.replace(repetition_window=step)), "repetition_window"),
        (print, "audex_jax.Hooks"),
    ],
)
def test_bad_hooks_are_named(dense, hooks, message):
    with pytest.raises(InputError, match=message):
        dense.speak(TEXT, hooks=hooks)


def test_replaced_weights_are_used_and_noticed(dense):
    before = dense.speak(TEXT, **OPTIONS)
    lm = dense.params["lm"] | {
        "embedding": jax.tree.map(np.negative, dense.params["lm"]["embedding"])
    }
    changed = dense.replace(params={"lm": lm})
    assert changed.params["codec"]["head"]["weight"] is dense.params["codec"]["head"]["weight"]
    assert changed.fingerprint() != dense.fingerprint() == dense.replace().fingerprint()
    assert not np.array_equal(changed.speak(TEXT, **OPTIONS).rows, before.rows)
    assert np.array_equal(dense.speak(TEXT, **OPTIONS).rows, before.rows)

    changed.params["lm"]["embedding"] = dense.params["lm"]["embedding"]  # an edit in place
    assert np.array_equal(changed.speak(TEXT, **OPTIONS).rows, before.rows)
    assert changed.fingerprint() == dense.fingerprint()


@pytest.mark.slow
def test_a_replaced_config_is_used_and_noticed(model):
    def one_expert(layer):
        is_moe = isinstance(layer.feed_forward, MoEConfig)
        return (
            replace(layer, feed_forward=replace(layer.feed_forward, chosen=1)) if is_moe else layer
        )

    tts = model("audex/hybrid")
    changed = tts.replace(config=tts.config.with_layers(one_expert))
    assert changed.fingerprint() != tts.fingerprint()
    assert not np.array_equal(changed.speak(TEXT, **OPTIONS).rows, tts.speak(TEXT, **OPTIONS).rows)


def test_misshapen_weights_are_named(dense):
    with pytest.raises(InputError, match=r"lm/head/weight has shape \[3\]"):
        dense.replace(params={"lm": dense.params["lm"] | {"head": {"weight": np.zeros(3)}}})
