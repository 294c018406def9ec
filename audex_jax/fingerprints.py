"""Digests that tell whether stored work belongs to a model."""

import dataclasses
import hashlib
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from audex_jax.files import read_bytes
from modeling.rotary import Table
from modeling.weights import Params


class Fingerprints(NamedTuple):
    current: str
    former: str  # what earlier versions wrote on this processor, which differs with AVX-512

    def for_work_in(self, record: Path) -> str:
        """Work that was begun under the former one goes on under it."""
        is_former = record.is_file() and self.former.encode() in read_bytes(record)
        return self.former if is_former else self.current


class Fingerprinter:
    """Reads the weights again only when they are other arrays."""

    def __init__(self) -> None:
        self._summed: tuple[list[Any], list[int]] = ([], [])  # leaves, and their checksums

    def of(self, params: Params, config: Any, *more: str) -> Fingerprints:
        leaves = jax.tree.leaves(params)
        if list(map(id, leaves)) != list(map(id, self._summed[0])):
            sums = [zlib.crc32(np.ascontiguousarray(leaf).view(np.uint8).data) for leaf in leaves]
            self._summed = (leaves, sums)

        def digest(fields: Any) -> str:
            return hashlib.sha256(repr((self._summed[1], fields, *more)).encode()).hexdigest()[:16]

        return Fingerprints(digest(dataclasses.astuple(config)), digest(_former_fields(config)))


def _former_fields(value: Any) -> Any:
    if isinstance(value, Table):
        return getattr(value, "by_numpy", value)  # `dataclasses.asdict` does not copy it
    if dataclasses.is_dataclass(value):
        value = tuple(getattr(value, field.name) for field in dataclasses.fields(value))
    return tuple(map(_former_fields, value)) if type(value) is tuple else value
