"""A loaded speech model: the public API."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from jaxtyping import PyTree

from audex_jax.api.listening import Listening
from audex_jax.api.scoring import Scoring
from audex_jax.checkpoint.loading.weight_form import WeightForm
from audex_jax.checkpoint.saving import adapters
from audex_jax.checkpoint.saving.conversion import write_conversion
from audex_jax.checkpoint.saving.export import export
from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath, check_new_folder
from audex_jax.common.provenance import Provenance
from audex_jax.families.base import ModelConfig
from modeling.adapters import folded
from modeling.weights import Params
from sampling.settings import Hooks


class TTS(Listening, Scoring):
    """A speech model, made by `audex_jax.load`."""

    def replace(self, params: Any = None, config: ModelConfig | None = None) -> "TTS":
        """A changed model on the same devices, which shares all other weights.

        Args:
            params: A dict with a new `lm`, a new `codec` or both.
            config: `tts.config`, changed with `dataclasses.replace`.
        """
        if not isinstance(config, type(self.config) | None):
            raise InputError("config should be like tts.config; change it with dataclasses.replace")
        if not isinstance(params, Mapping | None) or set(params or ()) - set(self.params):
            raise InputError(f"params should be a dict with the keys {' or '.join(self.params)}")
        return TTS(self._pipeline.replaced(params or {}, config or self.config))

    def lora(self, rank: int = 16, targets: str | Sequence[str] = (), seed: int = 0) -> Params:
        """The factors of a new LoRA, for `audex_jax.apply_lora`. At first it changes nothing.

        Args:
            rank: Of each matrix's change.
            targets: Patterns of paths in `params["lm"]`. By default all but the routed experts.
            seed: Of the factors that start random.
        """
        patterns = [targets] if isinstance(targets, str) else targets
        factors = adapters.new_lora(
            self.params["lm"], adapters.RANK.check("rank", rank), patterns, seed
        )
        return adapters.replicated(factors, self.mesh)

    def with_adapter(self, adapter: StrPath | Params | None) -> "TTS":
        """The model with `adapter` in place of any LoRA that it has. This one stays as it is.

        `adapter` is a run's folder or one of its checkpoints, or the factors from `lora`. With
        None the model has no adapter at all, so a full fine-tuning is undone too.
        """
        return TTS(self._pipeline.with_adapter(adapter))

    def save_adapter(self, folder: StrPath, *, full: bool = False) -> Path:
        """Write the model's LoRA, or with `full` all its weights, to a new `folder` for `load`."""
        params = folded(self.params["lm"]) if full else adapters.lora_in(self.params["lm"])
        if not params:
            raise InputError("this model has no LoRA; with_adapter gives it one")
        fields = {"kind": "full" if full else "lora", "family": self.family, "model": self.name}
        if self.base_adapter and not full:
            fields["base_adapter"] = str(self.base_adapter)
        return adapters.save_adapter(check_new_folder(folder, self.folder), params, **fields)

    def shardings(self, tree: Params, *, fsdp: bool | None = None) -> PyTree:
        """Where each leaf of a `tree` like `params["lm"]`, or of a LoRA, goes on the mesh.

        With `fsdp` they are divided over `data` as well. By default it is as the model was loaded.
        """
        is_divided = self._pipeline.placement.fsdp if fsdp is None else fsdp
        return self._family.network("lm").shardings(
            tree, WeightForm(mesh=self.mesh, fsdp=is_divided)
        )

    def convert(self, folder: StrPath) -> Path:
        """Save the model as it is held, quantized or sharded, in a new `folder` for `load`."""
        family, sizes = self._family, dict(self.mesh.shape) if self.mesh else None
        self._pipeline.check_writable()
        lm, params = (
            None if family.converted_weights else family.network("lm"),
            folded(self.params["lm"]),
        )
        codec, experts = family.given_parts.codec, family.given_parts.experts
        return write_conversion(folder, family.repository, lm, params, codec, experts, sizes)

    def export(self, folder: StrPath, dtype: str = "auto") -> Path:
        """Write the language model, with any adapter merged, into a copy of its published files.

        Args:
            folder: A new folder.
            dtype: `auto` keeps each tensor's published type, and `float32` widens it.
        """
        self.check_export(folder)
        lm = self._family.network("lm")
        return export(folder, self._family.repository, lm, self.params["lm"], dtype)

    def check_export(self, folder: StrPath) -> None:
        """Raise now, before a long run, if `export` would refuse `folder` or this model."""
        if self._family.converted_weights:
            raise InputError(
                f"{self.name} is converted; to export, load its source with the adapter"
            )
        check_new_folder(folder, outside=self.folder)
        self._pipeline.check_writable()

    def fingerprint(self, hooks: Hooks | None = None) -> str:
        """A digest of the weights, the config and any `hooks`: it differs when one of them does."""
        return self.fingerprints(hooks)[0]

    def fingerprints(self, hooks: Hooks | None = None) -> list[str]:
        """`fingerprint`, and then those under which earlier versions may have stored its work."""
        return self._pipeline.fingerprints(hooks)

    def provenance(self, hooks: Hooks | None = None) -> Provenance:
        """All that decides its speech with these `hooks`, apart from the options of `speak`."""
        return self._pipeline.provenance(hooks)

    def release(self) -> None:
        """Free kept voices, prefixes and judges, and the compiled programs. The weights stay."""
        self._pipeline.release()
        jax.clear_caches()

    def __repr__(self) -> str:
        return f"TTS({self.name!r}, family={self.family}, dtype={self.dtype})"
