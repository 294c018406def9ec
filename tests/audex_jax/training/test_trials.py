"""A run's folder knows the user's functions by what they give, and not by their code."""

import itertools
from functools import partial

import jax
import numpy as np
import optax
import pytest

import audex_jax
from audex_jax import InputError
from audex_jax.synthesis.speech import Speech
from audex_jax.training.reward_trial import check_trial, store_trial
from audex_jax.training.trials import Trial, try_optimizer

PARAMS = {"gain": np.ones(30, np.float32), "matrix": np.ones((20, 30), np.float32)}


def two_rates(gain_rate):
    optimizers = {"fast": optax.adam(gain_rate), "slow": optax.adam(1e-3)}
    return optax.multi_transform(optimizers, {"gain": "fast", "matrix": "slow"})


def clipped(norm):
    return optax.chain(optax.clip_by_global_norm(norm), optax.adam(1e-3))


def masked(share):
    mask = {"gain": 1, "matrix": np.arange(600).reshape(20, 30) < 600 * share}
    return optax.stateless(lambda grads, _: jax.tree.map(lambda g, m: g * m, grads, mask))


def warmed_up(decay_steps):
    return optax.adam(optax.warmup_cosine_decay_schedule(0, 1e-3, 20, decay_steps))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "value", "other"),
    [
        (two_rates, 1e-2, 2e-2),
        (warmed_up, 60, 80),
        (clipped, 1, 5),
        (masked, 0.5, 0.6),
        (lambda decay: optax.adamw(1e-3, weight_decay=decay), 1e-4, 0),
        (lambda b2: optax.adam(1e-3, b2=b2), 0.999, 0.98),
        (lambda beta: optax.contrib.muon(1e-3, beta=beta), 0.95, 0.5),
        (lambda build: build(1e-3), partial(optax.lion, weight_decay=0), optax.sign_sgd),
        (lambda is_on: optax.adafactor(1e-3, 16, factored=is_on), True, False),
    ],
)
def test_an_optimizer_is_known_by_its_updates(build, value, other):
    first, same, changed = (try_optimizer(build(v), PARAMS, 60) for v in (value, value, other))
    assert (same.agrees_with(first), changed.agrees_with(first)) == (True, False)


def test_a_loss_may_move_only_as_far_as_the_models_own_arithmetic_explains():
    earlier = Trial([2.0], [5.0], 1e-4, 5e-2)
    assert not Trial([2.01], [5.0], 1e-4, 5e-2).agrees_with(earlier)
    assert Trial([2.01], [5.01], 1e-4, 5e-2).agrees_with(earlier)
    assert not Trial([2.5], [5.01], 1e-4, 5e-2).agrees_with(earlier)


def distance(target, speech):
    return -abs(speech.seconds - target)


def store(tts, folder, reward):
    ids = np.zeros(1, int)
    fields = (np.ones(2400, "f4"), 24_000, ids[None], ids, ids, audex_jax.StopReason("audio_end"))
    speech, scorer = Speech("Yes.", *fields, {}, audex_jax.Timing()), tts.scorer(reward)
    store_trial(folder, [scorer], [None, speech], np.array([[np.nan], [scorer.score(speech)]]))


def test_a_reward_is_known_by_its_scores(dense, tmp_path):
    store(dense, tmp_path, partial(distance, 1))
    check_trial(tmp_path, [dense.scorer(lambda speech: speech.seconds - 1)])
    other = partial(distance, 2)
    for other.revision in (None, "1"):
        with pytest.raises(InputError, match=r"different reward.*choose another folder"):
            check_trial(tmp_path, [dense.scorer(other)])


def test_a_reward_that_varies_needs_a_revision_to_resume(dense, tmp_path):
    def varying(speech, calls=itertools.count(1)):  # noqa: B008
        return next(calls)

    store(dense, tmp_path, varying)
    with pytest.raises(InputError, match="give it the attribute revision"):
        check_trial(tmp_path, [dense.scorer(varying)])
    varying.revision = "1"
    check_trial(tmp_path, [dense.scorer(varying)])
    varying.revision = "2"
    with pytest.raises(InputError, match="another revision"):
        check_trial(tmp_path, [dense.scorer(varying)])


@pytest.mark.ci_only
def test_a_folder_refuses_another_closure(dense, nano, tmp_path):
    def penalised(weight):
        def loss(params, batch):  # whose penalty and its gradient are 0 at the start
            matrices = jax.tree.leaves(params, is_leaf=lambda node: hasattr(node, "base"))
            change = sum((matrix.up**2).sum() for matrix in matrices if hasattr(matrix, "base"))
            return dense.loss(params, batch) + weight * change

        return loss

    rows = [("Yes.", np.arange(6)[:, None])]
    settings = {"steps": 1, "rank": 1, "targets": "*/layer_1/attention/*", "progress": False}
    finetune = partial(audex_jax.finetune, dense, rows, tmp_path / "loss", **settings)
    assert finetune(loss=penalised(1)).losses == finetune(loss=penalised(1)).losses
    with pytest.raises(InputError, match="different loss"):
        finetune(loss=penalised(2))

    settings |= {"targets": "*/layer_3/attention/*", "group_size": 4, "temperature": 1.5}
    corpus = audex_jax.prepare(nano, [("Red kites.", rows[0][1])], tmp_path / "corpus")
    posttrain = partial(audex_jax.posttrain, nano, corpus, tmp_path / "reward", **settings)
    assert posttrain(reward=partial(distance, 1)).rewards[1] > -1
    with pytest.raises(InputError, match="different reward"):
        posttrain(reward=partial(distance, 2))
