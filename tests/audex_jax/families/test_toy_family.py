"""A family that the engine has never met: three codes a row, a delay, and a cache in its head."""

from dataclasses import dataclass
from functools import cache

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from safetensors.numpy import save_file

import audex_jax
from audex_jax.checkpoint.names import Source
from audex_jax.checkpoint.network import Network, ints
from audex_jax.checkpoint.tensors import SafeTensors
from audex_jax.engine.jobs import Prompt
from audex_jax.families.base import ModelConfig
from audex_jax.options.schema import SAMPLER_DEFAULTS, SPEECH_DEFAULTS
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
from sampling.sampler import empty_history, sample_tokens
from sampling.step import Sample

pytestmark = pytest.mark.slow
BOOKS, VALUES, WIDTH = 3, 11, 16
BODY = BackboneConfig(WIDTH, (LayerConfig(MambaConfig(2, 4, 1, 4), MLPConfig(24)),))
DEPTH = BackboneConfig(WIDTH, (LayerConfig(AttentionConfig(2, 1, 8)),))
CODEC = DacConfig(
    QuantizerConfig(BOOKS, VALUES, 8), sample_rate=8000, channels=8, strides=(3,), original=True
)


class Toy(nn.Module):
    def setup(self):
        self.codes = Embedding(BOOKS * VALUES, WIDTH)
        self.head = Dense(BOOKS * VALUES, (None, None))
        self.backbone, self.depth = Backbone(BODY), Backbone(DEPTH)

    def embed(self, rows):
        return self.codes(rows + VALUES * jnp.arange(BOOKS)).sum(-2)

    def run_depth(self, hidden, state, n_valid):
        return self.depth(hidden, state, n_valid)

    def logits(self, top):
        return 4 * self.head(top).reshape(*top.shape[:-1], BOOKS, VALUES)

    def __call__(self, rows):
        return self.logits(self.depth(self.backbone(self.embed(rows))[0])[0])


NETWORKS = {
    "lm": (Toy(), (ints(1, 1, BOOKS),)),
    "codec": (DacDecoder(CODEC), (ints(1, 1, BOOKS), ints(1))),
}


@cache
def shapes_of(network):
    module, inputs = NETWORKS[network]
    params = nn.unbox(jax.eval_shape(module.init, jax.random.key(0), *inputs))["params"]
    return {path: leaf.shape for path, leaf in flatten_dict(params, sep="/").items()}


@dataclass(frozen=True)
class ToyHead:
    backbone = BODY
    logits_shape = (BOOKS, VALUES)

    def init_carry(self, slots, capacity, spec):
        return BackboneState.empty(DEPTH, slots, capacity), jnp.zeros((slots, WIDTH))

    def embed(self, params, rows):
        return Toy().apply({"params": params}, rows, method="embed")

    def prefill(self, params, carry, hidden, rows, n_valid):
        top, cache = Toy().apply(
            {"params": params}, hidden[:, 0], carry[0], n_valid, method="run_depth"
        )
        return cache, top[:, -1]

    def sample(self, params, carry, hidden, row, settings, keys, step, spec):
        carry = self.prefill(params, carry, hidden[:, :, None], row, jnp.ones_like(step))
        logits = Toy().apply({"params": params}, carry[1], method="logits")[:, None]
        history, barred = empty_history(len(step), BOOKS, spec), jnp.zeros_like(logits[:, 0], bool)
        row, _ = sample_tokens(logits, history, barred, settings, keys, step, spec)
        return Sample(
            carry, jnp.where(jnp.arange(BOOKS) > step[:, None], 0, row), jnp.zeros_like(step)
        )


@dataclass(frozen=True)
class ToyFamily(audex_jax.Family):
    name = "toy"
    head = ToyHead()

    @classmethod
    def recognises(cls, repository):
        return repository.model_type == "toy"

    @classmethod
    def open(cls, repository, parts):
        return cls(repository, ModelConfig(LMConfig(BODY, VALUES), CODEC, 4096, 100), None)

    def network(self, name):
        module, inputs = NETWORKS[name]
        names = {path: Source(f"{name}/{path}") for path in shapes_of(name)}
        return Network(module, inputs, names, lambda: SafeTensors(self.repository))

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
def folder(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("toy"), np.random.default_rng(0)
    (folder / "config.json").write_text('{"model_type": "toy"}')
    tensors = {
        f"{network}/{path}": rng.normal(0.1, 0.3, shape).astype("f4")
        for network in NETWORKS
        for path, shape in shapes_of(network).items()
    }
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.fixture
def own_registry(monkeypatch):
    monkeypatch.setattr(audex_jax.families, "_registered", dict(audex_jax.families._registered))


@pytest.fixture
def toy(folder, own_registry):
    audex_jax.register_family(ToyFamily)
    return audex_jax.load(folder)


def test_an_installed_package_adds_a_family_by_an_entry_point(
    folder, own_registry, tmp_path, monkeypatch
):
    with pytest.raises(audex_jax.CheckpointError, match="known family: audex, drama"):
        audex_jax.load(folder)
    (package := tmp_path / "toy-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: toy\nVersion: 1\n")
    (package / "entry_points.txt").write_text(f"[audex_jax.families]\ntoy = {__name__}:ToyFamily\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert audex_jax.load(folder).family == "toy"
    with pytest.raises(audex_jax.InputError, match="subclass of Family"):
        audex_jax.register_family(Toy)


def test_stepping_equals_one_pass_even_as_the_heads_cache_grows(toy):
    speech = toy.speak("A toy.", temperature=0, max_steps=530)
    prompt = ToyFamily.prompt(None, "A toy.", None).rows[0]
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
