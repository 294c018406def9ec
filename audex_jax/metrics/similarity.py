"""Speaker similarity: the cosine between the embeddings of two clips."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from jaxtyping import Float

from audex_jax.audio.clips import Audio, Clip, Samples, read_audio
from audex_jax.audio.resampling import resample
from audex_jax.backend.programs import apply_module, prepare_jax
from audex_jax.checkpoint.architectures import hubert
from audex_jax.checkpoint.formats.torch_file import TorchFile
from audex_jax.checkpoint.hub.repository import open_repository
from audex_jax.checkpoint.network import Network, floats, ints
from audex_jax.checkpoint.tensors import SINGLE_FILE, SafeTensors, Tensors
from audex_jax.common.caching import BoundedCache, content_digest
from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath
from audex_jax.common.functions import name_of
from audex_jax.common.sizes import bucket, padded
from modeling.models.wavlm import XVector

Embed = Callable[[Samples, int], Any]

WAVLM = "microsoft/wavlm-base-plus-sv"
RATE = 16_000
FEWEST_SAMPLES, MOST_SAMPLES = RATE // 2, 30 * RATE


class WavLM:
    """transformers' `WavLMForXVector`, as a function from 16 kHz samples to an embedding."""

    def __init__(self, source: StrPath) -> None:
        repository = open_repository(source)
        config = hubert.read_xvector(repository.config())
        self.name = f"{repository.name} ({repository.fingerprint[:12]})"
        self._normalises = repository.config("preprocessor_config.json").flag("do_normalize")
        tensors: Tensors = (
            SafeTensors(repository)
            if repository.has(SINGLE_FILE)
            else TorchFile(repository.file("pytorch_model.bin"))
        )
        is_legacy = any(name.endswith(hubert.LEGACY) for name in tensors.names)
        names = hubert.xvector_names(config, hubert.LEGACY if is_legacy else hubert.PARAMETRIZED)
        self._module, unused = XVector(config), ("classifier.*", "objective.*")
        network = Network(self._module, (floats(1, RATE), ints(1)), names, lambda: tensors, unused)
        prepare_jax()
        self._params = network.load(network.checked_tensors())

    def __call__(self, samples: Samples, rate: int) -> Float[np.ndarray, " E"]:
        clip = resample(samples, rate, RATE)[:MOST_SAMPLES]
        if self._normalises:
            clip = (clip - clip.mean()) / np.sqrt(clip.var() + 1e-7)
        length = max(len(clip), FEWEST_SAMPLES)
        audio = padded(clip, min(bucket(length, 2**16), MOST_SAMPLES))[None]
        return np.asarray(apply_module(self._module, self._params, audio, np.array([length])))[0]


@cache
def speaker_model() -> WavLM:
    return WavLM(WAVLM)


class Similarity:
    def __init__(self, embed: Embed) -> None:
        self._embed, self.name = embed, name_of(embed)
        self._references: BoundedCache[np.ndarray] = BoundedCache(2**22)

    def __call__(self, clip: Clip, reference: Clip) -> float:
        wanted = self._references.get(content_digest(reference), lambda: self.direction(reference))
        return float(self.direction(clip) @ wanted)

    def direction(self, audio: Audio) -> Float[np.ndarray, " E"]:
        vector = np.ravel(np.asarray(self._embed(resample(*read_audio(audio), RATE), RATE), float))
        if not np.isfinite(vector).all():
            raise InputError(f"the embedder {self.name} gave values that are not finite")
        return vector / max(np.linalg.norm(vector), 1e-30)
