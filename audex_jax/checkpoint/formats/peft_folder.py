"""A LoRA as the peft library stores it: `adapter_config.json` and `adapter_model.safetensors`."""

import hashlib
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
from jaxtyping import Float
from safetensors.numpy import save_file

from audex_jax.checkpoint.formats.config_file import ConfigFile
from audex_jax.checkpoint.formats.safetensors_file import FLOATS, SafeTensorsFile
from audex_jax.common.errors import CheckpointError
from audex_jax.common.files import write_json

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
PREFIX = "base_model.model."
FINGERPRINT_KEY = "audex_jax_base_fingerprint"  # in the metadata, where peft does not mind it
# The names of a module's two factors.
LINEAR_FACTORS = ("lora_A.weight", "lora_B.weight")
EMBEDDING_FACTORS = ("lora_embedding_A", "lora_embedding_B")
FACTOR_NAME = re.compile(r"(.+)\.(lora_[AB]\.weight|lora_embedding_[AB])")
WHOLE_WEIGHT_NAME = re.compile(r"(.+?)(?:\.base_layer)?\.weight")

# The fields that are read, or that cannot change what trained factors compute. Any other must be
# off, since each new variant of LoRA in peft comes with a new field.
KNOWN_FIELDS = {
    *("peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora"),
    *("bias", "init_lora_weights", "ensure_weight_tying"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("target_modules_to_tie", "task_type", "auto_mapping", "peft_version", "inference_mode"),
    *("base_model_name_or_path", "revision", "runtime_config", "lora_dropout", "fan_in_fan_out"),
    *("eva_config", "megatron_core", "qalora_group_size"),
}
# The others, such as PiSSA and LoftQ, change the base's weights too.
PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")
MERGE_ADVICE = "merge it with peft's merge_and_unload, and load the merged model"


class ModuleLora(NamedTuple):
    """The change `up @ down` to a torch module's weight. Any scale is in `up`."""

    down: Float[np.ndarray, "rank I"]
    up: Float[np.ndarray, "O rank"]
    is_embedding: bool = False


class PeftFolder:
    """An opened PEFT adapter. It refuses any that is more than a plain LoRA."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._config = ConfigFile.read(folder / CONFIG)
        _validate_config(self._config)
        if not (folder / WEIGHTS).is_file():
            self.refuse(f"{WEIGHTS} is missing; save the adapter with safe_serialization=True")
        self._file = SafeTensorsFile(folder / WEIGHTS)

        # The names of the tensors, by module. peft saves an embedding table whole beside its LoRA.
        self._factors: dict[str, dict[str, str]] = defaultdict(dict)
        self._whole_weights: dict[str, str] = {}
        for name in self._file.names:
            self._classify(name)
        if not self._factors:
            self.refuse(f"{WEIGHTS} holds no LoRA")

    @property
    def base_model(self) -> str | None:
        """The name of the model that it was trained on, if it says."""
        return self._config.get("base_model_name_or_path", str, "") or None

    @property
    def base_fingerprint(self) -> str | None:
        """The fingerprint of its base, which only our own files have."""
        return (self._file.metadata or {}).get(FINGERPRINT_KEY)

    @property
    def ties_embeddings(self) -> bool:
        """Whether a tied head shares the LoRA of the embedding table."""
        return self._config.flag("ensure_weight_tying")

    @property
    def digest(self) -> str:
        """A digest of both files."""
        digest = hashlib.sha256((self.folder / CONFIG).read_bytes())
        with self._file.path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()[:16]

    def read_modules(self) -> dict[str, ModuleLora]:
        """Each module's LoRA, by the module's name."""
        return {module: self._read_module(module) for module in self._factors}

    def read_whole_weights(self) -> dict[str, np.ndarray]:
        """The weights that are stored whole, by the module's name."""
        return {module: self._read(name) for module, name in self._whole_weights.items()}

    def refuse(self, reason: str) -> NoReturn:
        """Raise a `CheckpointError` that names the folder."""
        raise CheckpointError(f"{self.folder}: {reason}")

    def _classify(self, name: str) -> None:
        unprefixed = name.removeprefix(PREFIX)
        if match := FACTOR_NAME.fullmatch(unprefixed):
            module, factor = match.groups()
            self._factors[module][factor] = name
        elif "lora_" not in name and (match := WHOLE_WEIGHT_NAME.fullmatch(unprefixed)):
            self._whole_weights[match[1]] = name
        else:
            self.refuse(f"tensor {name} is no part of a plain LoRA; {MERGE_ADVICE}")

    def _read_module(self, module: str) -> ModuleLora:
        names = self._factors[module]
        is_embedding = set(names) == set(EMBEDDING_FACTORS)
        if not is_embedding and set(names) != set(LINEAR_FACTORS):
            self.refuse(f"{module} should have two factors, and has {', '.join(sorted(names))}")
        factors = EMBEDDING_FACTORS if is_embedding else LINEAR_FACTORS
        first, second = (self._read(names[factor]).astype(np.float32) for factor in factors)

        rank, scale = self._rank_and_scale(module)
        if first.ndim != 2 or second.ndim != 2 or (len(first), second.shape[1]) != (rank, rank):
            self.refuse(
                f"{CONFIG} gives {module} the rank {rank}, "
                f"and its factors have the shapes {list(first.shape)} and {list(second.shape)}"
            )
        if is_embedding:  # whose factors multiply to the table's transpose
            return ModuleLora(down=second.T, up=first.T * scale, is_embedding=True)
        return ModuleLora(down=first, up=second * scale)

    def _rank_and_scale(self, module: str) -> tuple[int, float]:
        config = self._config
        ranks = config.section("rank_pattern")
        alphas = config.section("alpha_pattern")
        rank_key = _first_match(ranks, module)
        alpha_key = _first_match(alphas, module)
        rank = ranks.size(rank_key) if rank_key else config.size("r")
        alpha = alphas.positive(alpha_key) if alpha_key else config.positive("lora_alpha")
        return rank, alpha / (math.sqrt(rank) if config.flag("use_rslora") else rank)

    def _read(self, name: str) -> np.ndarray:
        if self._file.kind(name) not in FLOATS:
            self.refuse(f"tensor {name} is {self._file.kind(name)}, expected floats")
        tensor = self._file.read(name)
        if not np.isfinite(tensor).all():
            self.refuse(f"tensor {name} has values that are not finite")
        return tensor


def _validate_config(config: ConfigFile) -> None:
    config.choice("peft_type", ("LORA",))
    for name, value in config.fields.items():
        if name not in KNOWN_FIELDS and value:
            config.refuse(f"{name} is set, which a plain LoRA cannot express; {MERGE_ADVICE}")
    if config.get("bias", str, "none") != "none":
        config.refuse(f"bias is set, which a plain LoRA cannot express; {MERGE_ADVICE}")
    initialisation = config.fields.get("init_lora_weights", True)
    if initialisation not in PLAIN_INITIALISATIONS:
        config.refuse(
            f"init_lora_weights {initialisation!r:.40} may have changed the base's weights too; "
            + MERGE_ADVICE
        )


def _first_match(patterns: ConfigFile, module: str) -> str | None:
    """The first key of `patterns` that matches the end of `module`, from a dot on."""
    for pattern in patterns.fields:
        try:
            if re.fullmatch(rf"(?:.*\.)?(?:{pattern})", module):
                return pattern
        except re.error as error:
            patterns.refuse(f"{pattern!r:.60} is not a regular expression ({error})")
    return None


class PeftLora(NamedTuple):
    """A whole LoRA, as it is written."""

    modules: Mapping[str, ModuleLora]
    targets: Mapping[str, str]  # what the config calls each module
    ties_embeddings: bool


class PeftBase(NamedTuple):
    """What a written adapter says of the model that it belongs to."""

    name: str
    revision: str | None
    fingerprint: str | None


def write_peft_folder(folder: Path, lora: PeftLora, base: PeftBase) -> None:
    """Write both files into `folder`."""
    tensors = {}
    ranks = {}
    for module, (down, up, is_embedding) in lora.modules.items():
        ranks[lora.targets[module]] = len(down)
        if is_embedding:
            factors = zip(EMBEDDING_FACTORS, (up.T, down.T), strict=True)
        else:
            factors = zip(LINEAR_FACTORS, (down, up), strict=True)
        for factor, values in factors:
            tensors[f"{PREFIX}{module}.{factor}"] = np.ascontiguousarray(values, np.float32)
    metadata = {"format": "pt"}
    if base.fingerprint:
        metadata[FINGERPRINT_KEY] = base.fingerprint
    save_file(tensors, folder / WEIGHTS, metadata)

    # Each alpha equals its rank. The scale is then 1 even for a reader that ignores the patterns.
    highest = max(ranks.values())
    lower_ranks = {re.escape(target): rank for target, rank in ranks.items() if rank < highest}
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "base_model_name_or_path": base.name,
        "revision": base.revision,
        "target_modules": sorted(ranks),
        "r": highest,
        "lora_alpha": highest,
        "rank_pattern": lower_ranks,
        "alpha_pattern": lower_ranks,
        "ensure_weight_tying": lora.ties_embeddings,
        "bias": "none",
        "inference_mode": True,
    }
    write_json(folder / CONFIG, config)
