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
UNSCORED_FRAMES = 4  # at each end of a row
NEAR_FRAMES = 20  # attention that reaches further back is penalised
MAX_JUMP = 700  # in position, between utterances
PRE_EMPHASIS = 0.9
SPECTRA = ((128, 24), (320, 64), (640, None))  # a window, and its mel bands


class DecoderBatch(NamedTuple):
    """Stretches of the recording, and the weight of the spectral loss at this step."""

    codes: Int[np.ndarray, "B T 1"]
    positions: Int[np.ndarray, "B T"]
    samples: Float[np.ndarray, "B T*hop"]
    spectral_weight: float


class TrainableSpeechDecoder:
    """Audex's speech decoder in the form that is trained, with its batches and its loss."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._module = CausalDecoder(speech_decoder.read_config(ConfigFile(CONFIG)))
        # The head is learnt in the frames' principal components, each at its own scale.
        variances, components = np.linalg.eigh(np.cov(recording.samples[::11].astype(float).T))
        self._components = (components * np.sqrt(variances.clip(0))).astype(np.float32)

    def init(self, key: Array) -> Params:
        params = nn.unbox(jax.jit(self._module.init)(key, jnp.zeros((1, 1, 1), int))["params"])
        return params | {"head": {MATRIX: 0.1 * params["head"][MATRIX]}}

    def export_params(self, params: Params) -> Params:
        """The parameters of an ordinary `CausalDecoder`."""
        return params | {"head": {MATRIX: self._components @ params["head"][MATRIX]}}

    def batch(self, step: int, progress: float, rng: np.random.Generator) -> DecoderBatch:
        """Draw random stretches of the recording. Every sixth batch has a few long ones."""
        is_long = step % 6 == 5
        rows = 3 if is_long else 12
        length = 384 if is_long else 96
        recording = self._recording
        starts = rng.integers(len(recording.codes) - length, size=(rows, 1))
        frames = starts + np.arange(length)
        # Jumps between utterances teach it the distances that long inputs bring.
        starts_utterance = np.diff(recording.utterance[frames], prepend=-1) != 0
        jumps = np.where(starts_utterance, rng.integers(MAX_JUMP, size=frames.shape), 0)
        samples = recording.samples[frames].reshape(rows, -1).astype(np.float32)
        return DecoderBatch(
            codes=recording.codes[frames][..., None],
            positions=np.cumsum(1 + jumps, axis=1),
            samples=samples,
            spectral_weight=0.3 if progress > 0.4 else 0.0,
        )

    def loss(self, params: Params, batch: DecoderBatch) -> tuple[Float[Array, ""], Metrics]:
        """The errors of the waveform and of its spectra, with a penalty on distant attention."""
        variables = {"params": self.export_params(params)}
        samples, recorded = self._module.apply(
            variables, batch.codes, batch.positions, mutable="intermediates"
        )
        predicted, target = _scored_signal(samples), _scored_signal(batch.samples)
        waveform = jnp.abs(predicted - target).mean() / jnp.abs(target).mean()
        spectral_errors = (_spectral_error(predicted, target, *sizes) for sizes in SPECTRA)
        spectral = sum(spectral_errors) / len(SPECTRA)

        is_far = np.tri(batch.codes.shape[1], k=-NEAR_FRAMES - 1, dtype=np.float32)
        layers = recorded["intermediates"]["backbone"].values()
        maps = [layer["attention"]["attention"][0] for layer in layers]
        far = sum((weights * is_far).sum(-1).mean() for weights in maps)
        loss = waveform + batch.spectral_weight * spectral + 0.3 * far / len(maps)
        metrics = {"waveform": waveform, "spectral": jnp.asarray(spectral), "far": jnp.asarray(far)}
        return loss, metrics


def _scored_signal(samples: Any) -> Float[Array, "B S"]:
    """The samples without the frames at each end, after pre-emphasis."""
    margin = UNSCORED_FRAMES * HOP
    inner = samples[:, margin:-margin]
    return inner[:, 1:] - PRE_EMPHASIS * inner[:, :-1]


def _spectral_error(
    predicted: Float[Array, "B S"], target: Float[Array, "B S"], window: int, mels: int | None
) -> Float[Array, ""]:
    """The error of the log and the root magnitudes of an STFT, in `mels` bands if given."""
    bins = np.arange(window // 2 + 1)
    angles = 2 * np.pi * np.arange(window)[:, None] * bins / window
    basis = np.hanning(window)[:, None] * np.hstack([np.cos(angles), np.sin(angles)]) / window**0.5

    def magnitude(x: Float[Array, "B S"]) -> Float[Array, "B steps bands"]:
        halves = x[:, : x.shape[1] // window * window].reshape(len(x), -1, window // 2)
        frames = jnp.concatenate([halves[:, :-1], halves[:, 1:]], axis=-1)
        real, imaginary = jnp.split(frames @ basis.astype(np.float32), 2, axis=-1)
        power = real**2 + imaginary**2
        if mels:
            power = power @ mel_filters(window, mels, SAMPLE_RATE).T * 100
        return jnp.sqrt(power + 1e-7)

    predicted, target = magnitude(predicted), magnitude(target)
    root_error = jnp.abs(jnp.sqrt(predicted) - jnp.sqrt(target)).mean() / jnp.sqrt(target).mean()
    log_error = jnp.abs(jnp.log(predicted / target)).mean()
    return log_error + root_error
