"""What every family promises, in float32."""

import json

import jax
import numpy as np
import pytest
from helpers import ROOT, TEXT

from audex_jax import InputError

pytestmark = pytest.mark.slow


def assert_close(got, want):
    np.testing.assert_allclose(got, want, atol=1e-3 * np.abs(want).max())


def test_streamed_equals_whole(family, family_speech):
    tts, options, _ = family
    chunks = list(tts.stream(TEXT, seed=5, chunk_frames=3, **options))
    assert len(chunks) > 2
    assert_close(np.concatenate(chunks), family_speech.audio)


def test_batched_equals_alone(family):
    tts, options, _ = family
    texts = [TEXT, "Short.", f"{TEXT} {TEXT}"]
    for seed, speech in enumerate(tts.speak_many(texts, seed=[0, 1, 2], batch_size=2, **options)):
        alone = tts.speak(texts[seed], seed=seed, **options)
        compare = assert_close if tts.family == "ming" else np.testing.assert_array_equal
        compare(speech.frames, alone.frames)


@pytest.mark.parametrize("seed", [6, 2**32 + 5])
def test_all_the_bits_of_a_seed_count(family, family_speech, seed):
    tts, options, _ = family
    assert not np.array_equal(tts.speak(TEXT, seed=seed, **options).rows, family_speech.rows)


def test_a_seed_repeats_even_after_an_abandoned_stream(family, family_speech):
    tts, options, _ = family
    abandoned = tts.stream(TEXT, seed=5, chunk_frames=3, **options)
    next(abandoned)
    assert np.array_equal(tts.speak(TEXT, seed=5, **options).audio, family_speech.audio)


def test_a_cut_off_is_reported(family_speech):
    assert family_speech.stop_reason == "max_steps"
    assert "cut_off" in family_speech.flags


def test_an_unsupported_option_is_refused_by_name(family):
    tts, _, foreign = family
    with pytest.raises(InputError, match=f"does not support {foreign}"):
        tts.speak(TEXT, **{foreign: 2})


def test_scores_equal_what_was_recorded_while_drawing(family):
    tts, options, _ = family
    if tts.family == "ming":
        speech = tts.speak(TEXT, **options)
        with pytest.raises(InputError, match="does not support logprobs"):
            tts.speak(TEXT, logprobs=True)
        both = tts.score([TEXT, TEXT], [speech, speech.frames], seed=[0, 1])
        assert (tts.score_name, both[0].shape) == ("flow_matching_loss", (4,))
        assert (both[0] > 0).all() and not np.allclose(*both)
        return
    speech = tts.speak(TEXT, logprobs=True, **options)
    of_speech, of_frames = tts.score([TEXT, TEXT], [speech, speech.frames], **options)
    assert (speech.logprobs < 0).all() and len(speech.logprobs) == len(speech.rows)
    np.testing.assert_allclose(of_speech, speech.logprobs, atol=1e-3)
    assert len(of_frames) >= len(speech.frames)
    if tts.family == "drama":  # its frames leave nothing out
        np.testing.assert_allclose(of_frames, speech.logprobs, atol=1e-3)


def test_the_first_release_had_the_same_fingerprint_frames_and_state(family, family_speech):
    tts, options, _ = family
    want = json.loads((ROOT / "tests/stored/1/families.json").read_text())[tts.family]
    assert tts.fingerprint() == want["fingerprint"]
    last_frames = family_speech.frames[-2:].ravel()[-12:]
    np.testing.assert_allclose(last_frames, want["last_frames"], atol=1e-3)
    leaves = jax.tree.leaves(tts.state(TEXT, **options).cache)
    assert "".join(str(leaf.ndim) for leaf in leaves) == want["state_ranks"]
