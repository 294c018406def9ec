"""A sequence that outgrows its KV cache gets NaN and stops, and its neighbours go on."""

from dataclasses import dataclass, replace
from functools import cache, partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import needs_new_jax

from modeling.backbone import Backbone, BackboneState, LanguageModel
from modeling.config import AttentionConfig, BackboneConfig, LayerConfig, LMConfig, MambaConfig
from modeling.ops.dispatch import Backend, using
from modeling.weights import call
from sampling import step
from sampling.heads.token import TokenHead
from sampling.settings import SamplerSpec, Settings, Stop

ATTENTION = AttentionConfig(2, 1, 8)
MAMBA = MambaConfig(2, 4, 1, 4)
CAPACITY = 4


def lm_with(mixer):
    return LMConfig(BackboneConfig(16, (LayerConfig(mixer),)), vocab_size=20)


LM = lm_with(ATTENTION)


def tokens(*shape):
    return np.ones(shape, np.int32)


@cache
def random_params(config):
    return nn.unbox(jax.jit(LanguageModel(config).init)(jax.random.key(0), tokens(1, 1)))["params"]


def apply(config, lengths, ids, n_valid=None, capacity=CAPACITY):
    """The logits and the next state, after a state whose sequences have these lengths."""
    state = BackboneState.empty(config.backbone, len(lengths), capacity)
    state = state.replace(length=np.array(lengths, np.int32))
    run = jax.jit(LanguageModel(config).apply)
    return run({"params": random_params(config)}, ids, state, n_valid)


def assert_only_these_are_nan(logits, is_nan):
    is_nan = np.array(is_nan)
    assert np.isnan(logits[is_nan]).all() and np.isfinite(logits[~is_nan]).all()


def decode(config, params, cache, running):
    """The cache after one step, and each slot's stop."""
    slots = len(running)
    state = step.SamplingState(
        pending=tokens(slots, config.spec.branches),
        settings=jax.tree.map(partial(np.full, slots), Settings()),
        seed=np.zeros((slots, 2), np.uint32),
        step=np.zeros(slots, np.int32),
        limit=np.full(slots, 99),
        running=np.array(running),
    )
    cache, _, sampled = jax.jit(step.decode_step, static_argnums=0)(config, params, cache, state)
    return cache, sampled.stop.tolist()


@pytest.mark.parametrize("window", [None, 2])
def test_valid_inputs_overflow_and_padding_does_not(window):
    config = lm_with(replace(ATTENTION, window=window))
    logits, state = apply(config, [1, 2, 3, 9], tokens(4, 3), n_valid=np.array([3, 3, 1, 0]))
    assert_only_these_are_nan(logits, [False, True, False, False])
    assert state.has_overflowed.tolist() == [False, True, False, False]


def test_inputs_that_no_such_cache_could_hold_are_an_error():
    with pytest.raises(ValueError, match="5 inputs do not fit a cache of 4 positions"):
        apply(LM, [0], tokens(1, 5))


def test_a_recurrent_state_has_no_capacity():
    logits, _ = apply(lm_with(MAMBA), [9], tokens(1, 5))
    assert np.isfinite(logits).all()


@pytest.mark.slow
@needs_new_jax
def test_the_gpu_kernel_overflows_alike():
    config = lm_with(AttentionConfig(2, 1, 64))
    random_params(config)  # which are cached, so they must not be made inside a trace
    with using(Backend("gpu", frozenset({"attention/float32"}), interpret=True)):
        step_from = partial(apply, config, [63, 64], tokens(2, 1), capacity=64)
        assert "decode_attention" in str(jax.make_jaxpr(step_from)())
        logits, _ = step_from()
    assert_only_these_are_nan(logits, [False, True])


def test_a_step_stops_the_slots_that_overflow_in_any_branch():
    config = step.DecodeConfig(TokenHead(LM, eos=()), SamplerSpec(branches=2))
    params, n_valid = random_params(LM), np.array([[3, 3], [3, 4], [5, 5], [4, 4]])
    cache = step.empty_cache(config, 4, CAPACITY)
    cache = step.prefill(config, params, cache, tokens(4, 2, 8), n_valid)
    _, stops = decode(config, params, cache, running=[True, True, True, False])
    assert stops == [Stop.RUNNING, Stop.NOT_FINITE, Stop.NOT_FINITE, Stop.RUNNING]


def test_a_larger_cache_does_not_hide_that_a_prefill_overflowed():
    config, params = step.DecodeConfig(TokenHead(LM, eos=()), SamplerSpec()), random_params(LM)
    cache = step.empty_cache(config, 1, CAPACITY)
    cache = step.prefill(config, params, cache, tokens(1, 1, 5), np.array([5]))
    _, stops = decode(config, params, step.with_capacity(config, cache, 16), running=[True])
    assert stops == [Stop.NOT_FINITE]


@dataclass(frozen=True)
class HeadWithCache(TokenHead):
    """It runs a stack with attention on the hidden state, and never looks for NaN."""

    def init_carry(self, slots, capacity, spec):
        return BackboneState.empty(LM.backbone, slots, capacity)

    def sample(self, params, carry, hidden, row, *_):
        top, carry = call(Backbone(LM.backbone), params["depth"], hidden, carry)
        return step.Sample(carry, top[:, 0].argmax(-1), stop=jnp.zeros(len(row), jnp.int32))


def test_the_cache_in_a_heads_carry_overflows_but_not_in_an_idle_slot():
    lm = lm_with(MAMBA)
    config = step.DecodeConfig(HeadWithCache(lm, eos=()), SamplerSpec())
    params = random_params(lm) | {"depth": random_params(LM)["backbone"]}
    cache = step.empty_cache(config, 2, CAPACITY)
    for _ in range(CAPACITY):
        cache, stops = decode(config, params, cache, running=[True, False])
        assert stops == [Stop.RUNNING, Stop.RUNNING]
    cache, stops = decode(config, params, cache, running=[True, False])
    assert stops == [Stop.NOT_FINITE, Stop.RUNNING]
    assert cache.carry.length[1] == 0
