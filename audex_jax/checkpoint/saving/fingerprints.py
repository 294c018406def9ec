"""Digests that tell whether stored work belongs to a model."""

import dataclasses
import hashlib
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from audex_jax.checkpoint.loading.host_arrays import on_host
from audex_jax.checkpoint.loading.threads import map_in_threads
from audex_jax.checkpoint.saving.migrations import earlier_config_fields
from audex_jax.common.waits import waiting
from modeling.weights import Params


class Fingerprinter:
    """Computes a model's fingerprints, and reads its weights again only if they are new arrays."""

    def __init__(self) -> None:
        # The last weights and their checksums. Holding the arrays stops their ids being reused.
        self._cached: tuple[list[Any], list[int]] = ([], [])

    def of(self, params: Params, configs: Sequence[Any], hooks: list[str] | None) -> list[str]:
        """The fingerprint for the first config and the first digest in `hooks`.

        After it come the fingerprints that earlier releases gave the same model.
        """
        checksums = self._checksums_of(jax.tree.leaves(params))
        config_fields = [dataclasses.astuple(configs[0]), *earlier_config_fields(configs)]
        fingerprints = []
        for fields in config_fields:
            if hooks:
                fingerprints += [digest_of((checksums, fields, digest)) for digest in hooks]
            else:
                fingerprints.append(digest_of((checksums, fields)))
        return list(dict.fromkeys(fingerprints))

    def _checksums_of(self, leaves: list[Any]) -> list[int]:
        cached_leaves, checksums = self._cached
        if list(map(id, leaves)) != list(map(id, cached_leaves)):
            with waiting("Taking the fingerprint of the weights"):
                checksums = _compute_checksums(leaves)
            self._cached = (leaves, checksums)
        return checksums


def digest_of(value: Any) -> str:
    """A digest of how `value` is written, as fingerprints are stored."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def checksum_of(array: np.ndarray) -> int:
    """The CRC-32 of an array's bytes."""
    return zlib.crc32(np.ravel(array).view(np.uint8).data)


def _compute_checksums(leaves: Sequence[Any]) -> list[int]:
    def checksum(index: int) -> int:
        return checksum_of(on_host(leaves[index]))

    indices = range(len(leaves))
    if jax.process_count() > 1:  # hosts must gather arrays in the same order
        return [checksum(index) for index in indices]
    sizes = {index: leaves[index].nbytes for index in indices}
    by_index = dict(map_in_threads(checksum, sizes))
    return [by_index[index] for index in indices]
