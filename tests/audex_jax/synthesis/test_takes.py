"""Bad takes are flagged, and `retries` and `best_of` hide nothing."""

import numpy as np
import pytest
from helpers import TEXT, tone

from audex_jax import GenerationError, InputError, StopReason
from audex_jax.synthesis.takes import flags_of


def audio(*seconds):
    """Sound and silence in turn."""
    return np.concatenate([tone(length, 8_000) * (n % 2 == 0) for n, length in enumerate(seconds)])


@pytest.mark.parametrize(
    ("seconds", "reason", "text", "flags"),
    [
        ((1.5, 1, 1.5), "eos", TEXT, ()),
        ((1, 4, 1), "eos", TEXT, ("stall",)),
        ((2, 30), "max_steps", TEXT, ("cut_off", "run_on", "stall")),
        ((20,), "audio_end", TEXT, ("run_on",)),
        ((0.3,), "eos", TEXT, ("instant_stop",)),
        ((0.3,), "eos", "<|emotion:enthusiasm|>[whispers softly] No.", ()),
        ((0, 1.6), "eos", TEXT, ("silent",)),
        ((1, 9, 1), "eos", None, ()),
    ],
)
def test_flags(seconds, reason, text, flags):
    assert flags_of(audio(*seconds), 8_000, text, StopReason(reason)) == flags


@pytest.fixture
def coin(dense):
    """Options under which each step ends the take half of the time."""
    end, code = dense._family.head.audio_end[0], dense._family.codes[0]
    allowed = {"allowed_token_min": code, "allowed_token_max": code, "allowed_special_token": end}
    return allowed | {"temperature": 100, "max_steps": 30}


def test_retries_go_on_until_a_take_is_clean(dense, coin):
    speech = dense.speak("Hello", retries=100, **coin)
    *failed, last = speech.takes
    assert failed
    assert all(take.flags and not take.is_kept for take in failed)
    assert (last.is_kept, last.flags, last.seconds) == (True, (), speech.seconds)


def test_when_retries_run_out_the_fault_stays_on_the_result(dense, coin):
    speech = dense.speak(TEXT, retries=2, min_steps=2, **coin)
    assert (len(speech.takes), speech.flags) == (3, ("instant_stop",))
    assert np.array_equal(speech.rows, dense.speak(TEXT, min_steps=2, **coin).rows)
    with pytest.raises(GenerationError, match=r"no audio .* in 3 take"):
        dense.speak(TEXT, retries=2, **coin | {"allowed_token_max": 0})


def test_best_of_keeps_what_the_judge_hears_best(dense):
    heard = []

    def judge(samples, rate):
        heard.append(samples)
        return TEXT if len(heard) == 2 else "Something else."

    speech = dense.speak(TEXT, best_of=2, judge=judge, temperature=1, max_steps=12, min_steps=12)
    assert [(take.cer > 0, take.is_kept) for take in speech.takes] == [(True, False), (False, True)]
    assert speech.audio is heard[1]
    assert not np.array_equal(*heard)


@pytest.mark.parametrize("option", ["retries", "best_of"])
def test_neither_can_be_streamed(dense, option):
    with pytest.raises(InputError, match=f"{option} needs the whole audio"):
        dense.stream(TEXT, judge=print, **{option: 2})
