"""Language models as transformers saves them: a config reader and a name table for each type."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import PurePosixPath

from audex_jax.checkpoint.architectures import llama, nemotron_h, qwen3_5
from audex_jax.checkpoint.formats.config_file import ConfigFile
from audex_jax.checkpoint.hub.repository import Repository
from audex_jax.checkpoint.names import NameTable
from audex_jax.checkpoint.network import Network, OpenTensors, ints
from modeling.backbone import LanguageModel
from modeling.config import BackboneConfig, LMConfig
from modeling.sharding import whole_units

# A config reader, and a name table from that config and the names that are stored.
_Reader = tuple[
    Callable[[ConfigFile], BackboneConfig], Callable[[BackboneConfig, Collection[str]], NameTable]
]

_LLAMA: _Reader = (llama.read_backbone, lambda config, _: llama.names(config))
_NEMOTRON_H: _Reader = (nemotron_h.read_backbone, lambda config, _: nemotron_h.names(config))
_READERS: dict[str, _Reader] = {
    "llama": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA,
    "qwen3_5_moe_text": (qwen3_5.read_backbone, qwen3_5.names),
    "nemotron_dense": _LLAMA,
    "nemotron_dense_audex": _LLAMA,
    "nemotron_h": _NEMOTRON_H,
    "nemotron_h_audex": _NEMOTRON_H,
}


@dataclass(frozen=True)
class Architecture:
    config: LMConfig
    names: NameTable
    max_context: int

    def network(self, open_tensors: OpenTensors, unused: tuple[str, ...] = ()) -> Network:
        # Some files repeat a tied head, and some have layers for speculative decoding.
        unused = (*unused, "lm_head.weight", "mtp.*")
        module, units = LanguageModel(self.config), whole_units(self.config.backbone)
        return Network(module, (ints(1, 1),), self.names, open_tensors, unused, units)


def read_architecture(file: ConfigFile, stored: Collection[str] = ()) -> Architecture:
    read_backbone, names = _READERS[file.choice("model_type", _READERS)]
    if "quantization_config" in file:
        file.refuse("quantized checkpoints of this type are not supported")
    backbone = read_backbone(file)
    config = LMConfig(backbone, file.size("vocab_size"), file.flag("tie_word_embeddings"))
    return Architecture(config, names(backbone, stored), file.size("max_position_embeddings", 4096))


def read_eos(repository: Repository, folder: str = "") -> tuple[int, ...]:
    """The ids that end a reply. The generation config overrides the model's."""
    for name in ("generation_config.json", "config.json"):
        path = str(PurePosixPath(folder, name))
        if repository.has(path) and "eos_token_id" in (file := repository.config(path)):
            return file.sizes("eos_token_id", low=0)
    return ()
