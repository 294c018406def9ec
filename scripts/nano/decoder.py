"""Trains the speech decoder by regression on the frame-locked voice."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from audex_jax.checkpoint.formats.config_file import ConfigFile
from audex_jax.families.audex import speech_decoder
from audex_jax.training.loop import Metrics
from modeling.codecs.causal_decoder import CausalDecoder
from modeling.mel import mel_filters
from modeling.weights import MATRIX, Params
from scripts.nano import codes
from scripts.nano.voice import HOP, SAMPLE_RATE, Recording

CONFIG: dict[str, Any] = {
    "architectures": ["AudexCausalSpeechDecoderModel"],
    "model_type": "audex_causal_speech_decoder",
    "hidden_dim": 256,
    "depth": 2,
    "heads": 4,
    "pos_meb_dim": 64,
    "vq_dim": 64,
    "hop_length": HOP,
    "lookahead_steps": 4,
    "sample_rate": SAMPLE_RATE,
    "codebook_levels": [2] * 10,
    "codebook_size": codes.CODES,
    "token_embed_dim": 10,
}
UNSCORED_FRAMES, NEAR_FRAMES, MAX_JUMP = 4, 20, 700
SPECTRA = ((128, 24), (320, 64), (640, None))  # a window, and its mel bands


class DecoderBatch(NamedTuple):
    codes: Int[np.ndarray, "B T 1"]
    positions: Int[np.ndarray, "B T"]
    samples: Float[np.ndarray, "B T*hop"]
    spectral_weight: float


class Decoder:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._module = CausalDecoder(speech_decoder.read_config(ConfigFile(CONFIG)))
        # The head is learnt in the frames' principal components, each at its own scale.
        variances, components = np.linalg.eigh(np.cov(recording.samples[::11].astype(float).T))
        self._components = (components * np.sqrt(variances.clip(0))).astype(np.float32)

    def init(self, key: Array) -> Params:
        params = nn.unbox(jax.jit(self._module.init)(key, jnp.zeros((1, 1, 1), int))["params"])
        return params | {"head": {MATRIX: 0.1 * params["head"][MATRIX]}}

    def tables(self, params: Params) -> Params:
        """The parameters of an ordinary `CausalDecoder`."""
        return params | {"head": {MATRIX: self._components @ params["head"][MATRIX]}}

    def batch(self, step: int, progress: float, rng: np.random.Generator) -> DecoderBatch:
        rows, length = (3, 384) if step % 6 == 5 else (12, 96)
        recording = self._recording
        at = rng.integers(len(recording.codes) - length, size=(rows, 1)) + np.arange(length)
        # Jumps between utterances teach it the distances that long inputs bring.
        new_utterance = np.diff(recording.utterance[at], prepend=-1) != 0
        positions = np.cumsum(1 + new_utterance * rng.integers(MAX_JUMP, size=at.shape), axis=1)
        samples = recording.samples[at].reshape(rows, -1).astype(np.float32)
        return DecoderBatch(
            recording.codes[at][..., None], positions, samples, 0.3 * (progress > 0.4)
        )

    def loss(self, params: Params, batch: DecoderBatch) -> tuple[Float[Array, ""], Metrics]:
        samples, recorded = self._module.apply(
            {"params": self.tables(params)}, batch.codes, batch.positions, mutable="intermediates"
        )
        scored = np.s_[:, UNSCORED_FRAMES * HOP : -UNSCORED_FRAMES * HOP]
        made, wanted = (
            x[scored][:, 1:] - 0.9 * x[scored][:, :-1] for x in (samples, batch.samples)
        )
        waveform = jnp.abs(made - wanted).mean() / jnp.abs(wanted).mean()
        spectral = sum(_spectral_error(made, wanted, *sizes) for sizes in SPECTRA) / len(SPECTRA)

        is_far = np.tri(batch.codes.shape[1], k=-NEAR_FRAMES - 1, dtype=np.float32)
        layers = recorded["intermediates"]["backbone"].values()
        far = sum((layer["attention"]["attention"][0] * is_far).sum(-1).mean() for layer in layers)
        loss = waveform + batch.spectral_weight * spectral + 0.3 * far / len(layers)
        return loss, {
            "waveform": waveform,
            "spectral": jnp.asarray(spectral),
            "far": jnp.asarray(far),
        }


def _spectral_error(
    made: Float[Array, "B S"], wanted: Float[Array, "B S"], window: int, mels: int | None
) -> Float[Array, ""]:
    bins = np.arange(window // 2 + 1)
    turns = 2 * np.pi * np.arange(window)[:, None] * bins / window
    basis = np.hanning(window)[:, None] * np.hstack([np.cos(turns), np.sin(turns)]) / window**0.5

    def magnitude(x: Float[Array, "B S"]) -> Float[Array, "B steps bands"]:
        halves = x[:, : x.shape[1] // window * window].reshape(len(x), -1, window // 2)
        frames = jnp.concatenate([halves[:, :-1], halves[:, 1:]], axis=-1)
        real, imaginary = jnp.split(frames @ basis.astype(np.float32), 2, axis=-1)
        power = real**2 + imaginary**2
        return jnp.sqrt(
            (power @ mel_filters(window, mels, SAMPLE_RATE).T * 100 if mels else power) + 1e-7
        )

    got, want = magnitude(made), magnitude(wanted)
    root_error = jnp.abs(jnp.sqrt(got) - jnp.sqrt(want)).mean() / jnp.sqrt(want).mean()
    return jnp.abs(jnp.log(got / want)).mean() + root_error
