"""A family that the engine has never met: three codes a row, a delay, and a cache in its head."""

from dataclasses import dataclass
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from audex_jax import TTS
from audex_jax.checkpoint.network import Network, ints
from audex_jax.checkpoint.repository import Repository
from audex_jax.engine.jobs import Prompt
from audex_jax.engine.options import SAMPLER_DEFAULTS, SPEECH_DEFAULTS
from audex_jax.families.base import Family, ModelConfig
from modeling.backbone import Backbone, BackboneState
from modeling.codecs.dac import DacConfig, DacDecoder, QuantizerConfig
from modeling.config import (
    AttentionConfig,
    BackboneConfig,
    LayerConfig,
    LMConfig,
    MambaConfig,
    MLPConfig,
)
from modeling.weights import Dense, Embedding
from sampling.sampler import draw_tokens, empty_history
from sampling.step import Draw

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]
BOOKS, VALUES, WIDTH = 3, 11, 16
BODY = BackboneConfig(WIDTH, (LayerConfig(MambaConfig(2, 4, 1, 4), MLPConfig(24)),))
TOWER = BackboneConfig(WIDTH, (LayerConfig(AttentionConfig(2, 1, 8)),))
CODEC = DacConfig(
    QuantizerConfig(BOOKS, VALUES, 8), sample_rate=8000, channels=8, strides=(3,), original=True
)


class Toy(nn.Module):
    def setup(self):
        self.codes = Embedding(BOOKS * VALUES, WIDTH)
        self.head = Dense(BOOKS * VALUES, (None, None))
        self.backbone, self.tower = Backbone(BODY), Backbone(TOWER)

    def embed(self, rows):
        return self.codes(rows + VALUES * jnp.arange(BOOKS)).sum(-2)

    def climb(self, hidden, state, n_valid):
        return self.tower(hidden, state, n_valid)

    def logits(self, top):
        return 4 * self.head(top).reshape(*top.shape[:-1], BOOKS, VALUES)

    def __call__(self, rows):
        return self.logits(self.tower(self.backbone(self.embed(rows))[0])[0])


@dataclass(frozen=True)
class ToyTask:
    backbone = BODY
    logits_shape = (BOOKS, VALUES)

    def init_carry(self, slots, capacity, plan):
        return BackboneState.empty(TOWER, slots, capacity), jnp.zeros((slots, WIDTH))

    def embed(self, params, rows):
        return Toy().apply({"params": params}, rows, method="embed")

    def absorb(self, params, carry, hidden, rows, n_valid):
        top, cache = Toy().apply(
            {"params": params}, hidden[:, 0], carry[0], n_valid, method="climb"
        )
        return cache, top[:, -1]

    def draw(self, params, carry, hidden, row, settings, keys, step, plan):
        carry = self.absorb(params, carry, hidden[:, :, None], row, jnp.ones_like(step))
        logits = Toy().apply({"params": params}, carry[1], method="logits")[:, None]
        history, barred = empty_history(len(step), BOOKS, plan), jnp.zeros_like(logits[:, 0], bool)
        row, _ = draw_tokens(logits, history, barred, settings, keys, step, plan)
        return Draw(
            carry, jnp.where(jnp.arange(BOOKS) > step[:, None], 0, row), jnp.zeros_like(step)
        )


@dataclass(frozen=True)
class ToyFamily(Family):
    name = "toy"
    task = ToyTask()
    recognises = open = None  # it is built in place, not found in a folder

    def network(self, name):
        if name == "codec":
            return Network(DacDecoder(CODEC), (ints(1, 1, BOOKS), ints(1)), {}, None)
        return Network(Toy(), (ints(1, 1, BOOKS),), {}, None)

    def defaults(self, given):
        return SAMPLER_DEFAULTS | SPEECH_DEFAULTS | {"max_steps": 40}

    def prompt(self, text, given):
        rows = (
            np.array(list(text.encode()), np.int32)[:, None] * np.arange(1, 4, dtype=np.int32)
        ) % VALUES
        return Prompt(rows[None], rows[:, 0], shared=2)

    def frames(self, rows):
        count = max(len(rows) - BOOKS + 1, 0)
        return np.stack([rows[book : book + count, book] for book in range(BOOKS)], axis=1)


@pytest.fixture(scope="module")
def toy():
    family = ToyFamily(
        Repository(Path(), "toy"), ModelConfig(LMConfig(BODY, VALUES), CODEC, 4096, 100), None
    )
    rng = np.random.default_rng(0)

    def random_weights(network):
        shapes = nn.unbox(jax.eval_shape(network.module.init, jax.random.key(0), *network.inputs))[
            "params"
        ]
        return jax.tree.map(
            lambda leaf: jnp.asarray(rng.normal(0.1, 0.3, leaf.shape), "f4"), shapes
        )

    return TTS(family, {name: random_weights(family.network(name)) for name in ("lm", "codec")})


def test_stepping_equals_one_pass_even_as_the_heads_cache_grows(toy):
    speech = toy.speak("A toy.", temperature=0, max_steps=530)
    prompt = toy._family.prompt("A toy.", None).rows[0]
    logits = jax.jit(Toy().apply)(
        {"params": toy.params["lm"]}, np.concatenate([prompt, speech.rows])[None]
    )
    best = np.asarray(logits[0, len(prompt) - 1 : -1]).argmax(-1)
    assert np.array_equal(speech.rows[BOOKS:], best[BOOKS:])
    assert speech.rows[0, 1:].tolist() == [0, 0]
    assert speech.frames.shape == (528, BOOKS)

    lengths = np.array([len(speech.frames)])
    samples, counts = jax.jit(DacDecoder(CODEC).apply)(
        {"params": toy.params["codec"]}, speech.frames[None], lengths
    )
    np.testing.assert_allclose(speech.audio, samples[0, : counts[0]], atol=1e-4)


def test_it_batches_and_streams(toy):
    texts = ["One.", "The second.", "Three", "And a fourth one.", "V!!"]
    limits = [30, 9, 40, 21, 33]
    batch = toy.speak_many(texts, seed=range(5), max_steps=limits, batch_size=2)
    for seed, (text, limit, speech) in enumerate(zip(texts, limits, batch, strict=True)):
        stream = toy.stream(text, seed=seed, max_steps=limit, chunk_frames=4)
        np.testing.assert_allclose(np.concatenate(list(stream)), speech.audio, atol=1e-4)
        assert np.array_equal(stream.speech.rows, speech.rows)
    assert len(np.unique(batch[2].frames)) > 5
