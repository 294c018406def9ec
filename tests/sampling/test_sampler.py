"""The sampler's distributions, against worked examples and transformers' processors."""

import jax
import numpy as np
import pytest
import torch
import transformers
from helpers import expected

from audex_jax.options.resolving import build_settings
from modeling.ops import top_k
from sampling import filters
from sampling.sampler import sample_token
from sampling.settings import SamplerSpec

LOGITS = np.log([0.40, 0.25, 0.15, 0.10, 0.06, 0.04]).astype("f4")
candidates = jax.jit(top_k.candidates, static_argnums=2)


def probabilities(logits, count=None, **options):
    top_k_filters = filters.filters_of(build_settings(options), SamplerSpec(compacts=True))
    odds, ids = candidates(logits, top_k_filters, count or len(logits))
    return np.bincount(ids, odds, len(logits)) / np.sum(odds)


def sampled_shares(logits, history, step=99, **options):
    """The share of each token over an even grid of the two random numbers."""
    axis = (np.arange(200, dtype="f4") + 0.5) / 200
    grid = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
    spec = SamplerSpec(
        top_k_bucket=len(logits), window=len(history), masks_vocab=True, resamples=True
    )
    arguments = (
        logits,
        np.array(history),
        np.zeros(len(logits), bool),
        grid,
        build_settings(options),
        step,
    )
    sample = jax.jit(jax.vmap(lambda *a: sample_token(*a, spec), (None, None, None, 0, None, None)))
    return np.bincount(sample(*arguments), minlength=len(logits)) / len(grid)


@pytest.mark.parametrize(
    ("settings", "ordinary", "compact"),
    [
        ((1, 3, 0.75, 0), [0.6154, 0.3846, 0], [0.5, 0.3125, 0.1875]),
        ((1, 0, 0.78, 0.3), [0.5, 0.3125, 0.1875], [0.5, 0.3125, 0.1875]),
        ((0.5, 0, 0.75, 0), [0.7191, 0.2809, 0], [0.7191, 0.2809, 0]),
    ],
)
def test_worked_examples(settings, ordinary, compact):
    options = dict(zip(("temperature", "top_k", "top_p", "min_p"), settings, strict=True))
    for is_compact, want in ((False, ordinary), (True, compact)):
        got = probabilities(LOGITS, compact_sorted_multinomial=is_compact, **options)
        np.testing.assert_allclose(got, [*want, 0, 0, 0], atol=1e-4)


def test_a_tie_at_rank_k_keeps_the_lower_id():
    got = probabilities(np.array([2, 1, 1, 0], "f4"), top_k=2)
    np.testing.assert_allclose(got, [0.7311, 0.2689, 0, 0], atol=1e-4)


@pytest.mark.parametrize(
    ("window", "want"), [(3, [2, -2, 3, 2]), (4, [2, -2, 3, 1]), (0, [4, -1, 3, 2])]
)
def test_the_penalty_counts_each_token_of_its_window_once(window, want):
    settings = build_settings({"repetition_penalty": 2, "repetition_window": window})
    logits = jax.numpy.array([4.0, -1, 3, 2])
    assert filters.penalise(logits, np.array([-1, 3, 0, 1, 1]), settings).tolist() == want


@pytest.mark.parametrize(
    ("step", "threshold", "want"),
    [
        (99, 1, [0.2462, 0.5385, 0.0923, 0.0615, 0.0369, 0.0246]),
        (1, 1, [0.6154, 0.3846, 0, 0, 0, 0]),  # token 0 was in the prompt, not generated
        (99, 2, [0.6154, 0.3846, 0, 0, 0, 0]),
        (99, 0, [0.6154, 0.3846, 0, 0, 0, 0]),
    ],
)
def test_repetition_aware_redraw(step, threshold, want):
    options = {
        "top_k": 2,
        "repetition_aware_sampling": True,
        "repetition_aware_threshold": threshold,
    }
    np.testing.assert_allclose(
        sampled_shares(LOGITS, [-1, 0, 5], step, **options), want, atol=0.006
    )


@pytest.mark.parametrize(
    ("low", "high", "special", "allowed"),
    [(1, 2, 5, [1, 2, 5]), (3, 1, 4, [4]), (-1, 2, 4, range(6))],
)
def test_the_allowed_set(low, high, special, allowed):
    options = {
        "allowed_token_min": low,
        "allowed_token_max": high,
        "allowed_special_token": special,
    }
    assert np.flatnonzero(sampled_shares(LOGITS, [-1], **options)).tolist() == list(allowed)
    assert sampled_shares(LOGITS, [-1], temperature=0, **options)[allowed[0]] == 1


def test_random_settings_equal_transformers():
    rng = np.random.default_rng(0)
    for _ in range(200):
        logits = rng.normal(0, 3, 3000).astype("f4")
        temperature = rng.uniform(0.2, 2)
        k = int(rng.integers(1, 33))
        p = rng.uniform(0.1, 1)
        floor = rng.uniform(0, 0.2)
        peers = [
            transformers.TemperatureLogitsWarper(temperature),
            transformers.TopKLogitsWarper(k),
        ]
        peers += [transformers.TopPLogitsWarper(p), transformers.MinPLogitsWarper(floor)]
        filtered = transformers.LogitsProcessorList(peers)(None, torch.tensor(logits)[None])
        want = filtered.softmax(-1)[0]
        got = probabilities(logits, 32, temperature=temperature, top_k=k, top_p=p, min_p=floor)
        np.testing.assert_allclose(got, want, atol=1e-5)


def test_min_p_alone_needs_no_order():
    uniforms, settings = (np.arange(160, dtype="f4") + 0.5) / 160, build_settings({"min_p": 0.3})
    sampled = jax.vmap(
        lambda uniform: filters.sample(LOGITS[::-1], uniform, settings, SamplerSpec())
    )(uniforms)
    assert (np.bincount(sampled) / 160).tolist() == [0, 0, 0, 0.1875, 0.3125, 0.5]


def test_ranking_by_blocks_equals_a_stable_sort():
    logits = np.random.default_rng(0).normal(size=20_001).round(1).astype("f4")  # many ties
    assert top_k.rank(logits, 64)[1].tolist() == np.argsort(-logits, kind="stable")[:64].tolist()


def test_upstreams_default_distributions():
    higgs = expected("higgs/tiny")
    for logits, want in zip(
        higgs["stage.plain.logits"][9], higgs["stage.plain.probs"], strict=True
    ):
        np.testing.assert_allclose(
            probabilities(logits, temperature=0.8, top_k=30, top_p=0.8), want, atol=1e-5
        )

    oute = expected("outetts/llama")
    options = {"temperature": 0.4, "top_k": 40, "top_p": 0.9, "min_p": 0.05}
    raw = jax.numpy.asarray(oute["stage.speaker.logits"][0])
    history = oute["speaker.prompt_ids"][-64:]
    logits = filters.penalise(raw, history, build_settings({"repetition_penalty": 1.1}))
    np.testing.assert_allclose(
        probabilities(logits, **options), oute["stage.speaker.sampling_probs"][0], atol=1e-5
    )
