"""The attributes of a loaded speech model."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from jax.sharding import Mesh
from tokenizers import Tokenizer

from audex_jax.backend.selection import describe
from audex_jax.families.base import Guidance, ModelConfig
from audex_jax.synthesis.pipeline import Pipeline
from modeling.weights import Params

SpeakArguments = str | Mapping[str, Any]


class Model:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._family = pipeline, pipeline.family

    @property
    def name(self) -> str:
        """The alias, hub id or folder that it was loaded from."""
        return self._family.repository.name

    @property
    def revision(self) -> str | None:
        """The commit on the hub, if it came from there."""
        return self._family.repository.revision

    @property
    def folder(self) -> Path:
        """Where its files are."""
        return self._family.repository.folder

    @property
    def adapter(self) -> Path | None:
        """The folder of the training run that it was loaded or adapted with, if there is one."""
        return self._pipeline.adapter.folder if self._pipeline.adapter else None

    @property
    def adapter_digest(self) -> str | None:
        """What tells that adapter from any that is later saved in its place."""
        return self._pipeline.adapter.digest if self._pipeline.adapter else None

    @property
    def base_adapter(self) -> Path | None:
        """The folder of the full fine-tuning whose weights it holds, if it holds any."""
        return self._family.base_adapter

    @property
    def family(self) -> str:
        """Such as `audex` or `higgs`."""
        return self._family.name

    @property
    def config(self) -> ModelConfig:
        """A frozen dataclass with `lm`, `codec`, `max_context` and `piece_chars`."""
        return self._family.config

    @property
    def params(self) -> dict[str, Params]:
        """The weights, as two Flax trees under `lm` and `codec`."""
        return self._pipeline.params

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """A copy of the text tokenizer, from the `tokenizers` library."""
        return self._family.tokenizer.copy()

    @property
    def dtype(self) -> str:
        """Of the language model's matrices."""
        return self._pipeline.runtime.dtype

    @property
    def mesh(self) -> Mesh | None:
        """The devices that the language model is sharded over, if it is."""
        return self._pipeline.placement.mesh

    @property
    def backend(self) -> str:
        """The devices and the kernels that run the language model, in words."""
        return describe(self._pipeline.placement.backend, self.mesh)

    @property
    def batch_size(self) -> int | None:
        """The default batch size, if a deploy config sets one."""
        return self._pipeline.deployment.batch_size

    @property
    def sample_rate(self) -> int:
        """Of the audio that it makes, in hertz."""
        return self.config.codec.sample_rate

    @property
    def guidance(self) -> Guidance | None:
        """The unguided and guided values of `cfg_scale`, if the family has guidance."""
        return self._family.guidance

    def supports(self, option: str) -> bool:
        """Whether `speak` takes the `option` of this name with this model, such as `ref_audio`."""
        if option == "logprobs":
            return bool(self._family.head.logits_shape)
        return option in self._family.defaults({})

    def has_voice(self, name: str) -> bool:
        """Whether `speaker` may be this built-in `name`. Ming has no list, and takes any."""
        return self._family.has_named_voices or name in self._family.published_voices

    @property
    def score_name(self) -> str:
        """What `score` returns: `log_probability`, or for Ming `flow_matching_loss`."""
        return self._family.score_name
