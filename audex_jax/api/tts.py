"""A loaded speech model: the public API."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from audex_jax.api.scoring import Scoring
from audex_jax.api.speaking import Speaking
from audex_jax.checkpoint.adapters import Adapter
from audex_jax.checkpoint.conversion import write_conversion
from audex_jax.checkpoint.export import export
from audex_jax.checkpoint.storage import Storage
from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath, check_new_folder
from audex_jax.families.base import ModelConfig
from modeling.adapters import folded
from sampling.settings import Hooks


class TTS(Speaking, Scoring):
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

    def with_adapter(self, adapter: StrPath) -> "TTS":
        """The model with what a training run learnt, as `load(adapter=...)` would give it.

        A LoRA shares all other weights with this model, which stays as it is.
        """
        trained, network = Adapter(adapter, self.family), self._family.network("lm")
        if trained.is_full:
            storage = Storage(self.dtype, mesh=self.mesh)
            return self.replace({"lm": network.load(network.checked_store(trained.store), storage)})
        trained.check_fits(network.shapes)
        return self.replace({"lm": trained.applied(self.params["lm"], self.mesh)})

    def convert(self, folder: StrPath) -> Path:
        """Save the model as it is held, quantized or sharded, in a new `folder` for `load`."""
        family, sizes = self._family, dict(self.mesh.shape) if self.mesh else None
        self._pipeline.check_writable()
        lm, params = (
            None if family.is_converted else family.network("lm"),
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
        if self._family.is_converted:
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

    def release(self) -> None:
        """Free kept voices, prefixes and judges, and the compiled programs. The weights stay."""
        self._pipeline.release()
        jax.clear_caches()

    def __repr__(self) -> str:
        return f"TTS({self.name!r}, family={self.family}, dtype={self.dtype})"
