"""Digests that tell whether stored work belongs to a model."""

import dataclasses
import hashlib
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from audex_jax.checkpoint.loading.host_arrays import on_host
from audex_jax.checkpoint.loading.threads import map_in_threads
from audex_jax.common.files import read_bytes
from audex_jax.common.waits import waiting
from modeling.rotary import Table
from modeling.weights import Params


def fingerprint_in(record: Path, fingerprints: Sequence[str]) -> str | None:
    """The one under which the work in `record` was begun, which it then goes on under."""
    content = read_bytes(record) if record.is_file() else b""
    return next((own for own in fingerprints if own.encode() in content), None)


class Fingerprinter:
    """Reads the weights again only when they are other arrays."""

    def __init__(self) -> None:
        self._summed: tuple[list[Any], list[int]] = ([], [])  # leaves, and their checksums

    def of(self, params: Params, configs: Sequence[Any], hooks: list[str] | None) -> list[str]:
        """For the first config and the first digest of hooks, and then those of earlier versions.

        Those hashed `max_context` as it was given, and rotary tables that differ with AVX-512.
        """
        leaves = jax.tree.leaves(params)
        if list(map(id, leaves)) != list(map(id, self._summed[0])):
            with waiting("Taking the fingerprint of the weights"):
                self._summed = (leaves, _checksums(leaves))
        contents = (
            repr((self._summed[1], fields(config), *more))
            for config in configs
            for fields in (dataclasses.astuple, _former_fields)
            for more in ([[own] for own in hooks] if hooks else [[]])
        )
        return [hashlib.sha256(own.encode()).hexdigest()[:16] for own in dict.fromkeys(contents)]


def _checksums(leaves: Sequence[Any]) -> list[int]:
    def checksum(index: int) -> int:
        return zlib.crc32(np.ravel(on_host(leaves[index])).view(np.uint8).data)

    indices = range(len(leaves))
    if jax.process_count() > 1:  # hosts must gather arrays in the same order
        return list(map(checksum, indices))
    sums = dict(map_in_threads(checksum, {index: leaves[index].nbytes for index in indices}))
    return [sums[index] for index in indices]


def _former_fields(value: Any) -> Any:
    if isinstance(value, Table):
        return getattr(value, "by_numpy", value)  # `dataclasses.asdict` does not copy it
    if dataclasses.is_dataclass(value):
        value = tuple(getattr(value, field.name) for field in dataclasses.fields(value))
    return tuple(map(_former_fields, value)) if type(value) is tuple else value
