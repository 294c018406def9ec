"""Language models as transformers saves them: a config reader and a name table for each type."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import NamedTuple

from audex_jax.checkpoint.architectures import llama, nemotron_h, qwen3_5
from audex_jax.checkpoint.formats.config_file import ConfigFile
from audex_jax.checkpoint.hub.repository import Repository
from audex_jax.checkpoint.names import NameTable
from audex_jax.checkpoint.network import Network, OpenTensors, ints
from modeling.backbone import LanguageModel
from modeling.config import BackboneConfig, LMConfig
from modeling.sharding import whole_units


class _ModelType(NamedTuple):
    """How the checkpoints of one `model_type` are read."""

    read_backbone: Callable[[ConfigFile], BackboneConfig]
    # From the config, and the names of the tensors that are stored.
    names: Callable[[BackboneConfig, Collection[str]], NameTable]


_LLAMA = _ModelType(llama.read_backbone, lambda config, _: llama.names(config))
_NEMOTRON_H = _ModelType(nemotron_h.read_backbone, lambda config, _: nemotron_h.names(config))
_MODEL_TYPES = {
    "llama": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA,
    "qwen3_5_moe_text": _ModelType(qwen3_5.read_backbone, qwen3_5.names),
    "nemotron_dense": _LLAMA,
    "nemotron_dense_audex": _LLAMA,
    "nemotron_h": _NEMOTRON_H,
    "nemotron_h_audex": _NEMOTRON_H,
}


@dataclass(frozen=True)
class Architecture:
    """A language model's config, and the names of its tensors."""

    config: LMConfig
    names: NameTable
    max_context: int

    def network(self, open_tensors: OpenTensors, unused: tuple[str, ...] = ()) -> Network:
        # Some files repeat a tied head, and some have layers for speculative decoding.
        unused = (*unused, "lm_head.weight", "mtp.*")
        return Network(
            module=LanguageModel(self.config),
            inputs=(ints(1, 1),),
            names=self.names,
            open_tensors=open_tensors,
            unused=unused,
            units=whole_units(self.config.backbone),
        )


def read_architecture(file: ConfigFile, stored: Collection[str] = ()) -> Architecture:
    """Read a `config.json`. `stored` has the names of the checkpoint's tensors, if known."""
    model_type = _MODEL_TYPES[file.choice("model_type", _MODEL_TYPES)]
    if "quantization_config" in file:
        file.refuse("quantized checkpoints of this type are not supported")
    backbone = model_type.read_backbone(file)
    config = LMConfig(backbone, file.size("vocab_size"), tied_head=file.flag("tie_word_embeddings"))
    return Architecture(
        config=config,
        names=model_type.names(backbone, stored),
        max_context=file.size("max_position_embeddings", 4096),
    )


def read_eos(repository: Repository, folder: str = "") -> tuple[int, ...]:
    """The ids that end a reply. The generation config overrides the model's."""
    for name in ("generation_config.json", "config.json"):
        path = str(PurePosixPath(folder, name))
        if not repository.has(path):
            continue
        file = repository.config(path)
        if "eos_token_id" in file:
            return file.sizes("eos_token_id", low=0)
    return ()
