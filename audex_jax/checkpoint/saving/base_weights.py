"""The stored weights that a language model was loaded from, which a LoRA names as its base."""

from functools import cache, cached_property
from typing import Any, Self
from weakref import WeakValueDictionary

import jax
import numpy as np
from flax.traverse_util import flatten_dict

from audex_jax.checkpoint.formats.orbax_params import OrbaxParams
from audex_jax.checkpoint.formats.safetensors_file import SafeTensorsFile
from audex_jax.checkpoint.loading.host_arrays import on_host
from audex_jax.checkpoint.loading.parameters import read_parameter
from audex_jax.checkpoint.loading.weight_form import WeightForm, quantization_of
from audex_jax.checkpoint.network import Network
from audex_jax.checkpoint.saving.fingerprints import checksum_of, digest_of
from audex_jax.checkpoint.tensors import Tensors
from audex_jax.common.waits import waiting
from modeling.weights import Params

EMBEDDING_TABLES = ("embedding/weight", "codes/weight")  # how their paths end
# The sample of a tensor that goes into a fingerprint. Adapters store fingerprints, so a change to
# any of these would refuse them all.
RUNS_PER_PARAMETER = 64
RUN_LENGTH = 256
VALUES_PER_TOKEN = 8


class BaseWeights:
    """A language model's weights as they are stored, before `dtype`, `quantize` or a mesh.

    They are the published tensors of `network`, unless they are made by `from_saved`.
    """

    def __init__(self, network: Network) -> None:
        self.network = network
        self.saved: OrbaxParams | None = None
        self._recorded_fingerprint: str | None = None
        # The arrays that were loaded from these weights, by path and id. They need no comparing.
        self._loaded: WeakValueDictionary[tuple[str, int], Any] = WeakValueDictionary()

    @classmethod
    def from_saved(cls, network: Network, saved: OrbaxParams, fingerprint: str | None) -> Self:
        """The weights of a converted model or of a full fine-tuning."""
        weights = cls(network)
        weights.saved = saved
        weights._recorded_fingerprint = fingerprint
        return weights

    @cached_property
    def fingerprint(self) -> str | None:
        """A digest of the stored values, or None for a converted model that recorded none."""
        if self.saved:
            return self._recorded_fingerprint
        with waiting("Taking the fingerprint of the checkpoint"):
            return _sampled_digest(self.network, self._tensors)

    def fingerprint_of(self, params: Params) -> str | None:
        """`fingerprint`, unless `params` differ from what was loaded. A LoRA is a difference."""
        if self.fingerprint is None:
            return None
        checksums = {}
        for path, value in sorted(flatten_dict(params, sep="/").items()):
            if not self.is_source_of(path, value):
                checksums[path] = [checksum_of(on_host(leaf)) for leaf in jax.tree.leaves(value)]
        if not checksums:
            return self.fingerprint
        return digest_of((self.fingerprint, checksums))

    def note_loaded(self, params: Params) -> None:
        """Remember that `params` have just been loaded from these weights."""
        for path, value in flatten_dict(params, sep="/").items():
            for leaf in jax.tree.leaves(value):
                self._loaded[path, id(leaf)] = leaf

    def is_source_of(self, path: str, value: Any) -> bool:
        """Whether `value` is the stored parameter at `path`, in whatever form it is held."""
        if all((path, id(leaf)) in self._loaded for leaf in jax.tree.leaves(value)):
            return True
        if self.network.shapes.get(path) != value.shape:
            return False
        return is_held_form_of(path, self.read(path), value)

    def read(self, path: str) -> Any:
        """Read one parameter onto the host, in its stored type."""
        if self.saved:
            return self.saved.read_one(path)
        source = self.network.names[path]
        shape = self.network.shapes[path]
        return read_parameter(self._tensors.read, source, shape, convert=lambda stored: stored)

    @cached_property
    def _tensors(self) -> Tensors:
        return self.network.checked_tensors()


def is_held_form_of(path: str, stored: Any, held: Any) -> bool:
    """Whether loading `stored` in the type and quantization of `held` gives exactly `held`."""
    dtype = "bfloat16" if getattr(held, "dtype", None) == "bfloat16" else "float32"
    loaded = WeightForm(dtype, quantization_of({path: held})).convert(path, stored)
    structure: object = jax.tree.structure(loaded)
    if structure != jax.tree.structure(held):
        return False
    pairs = zip(jax.tree.leaves(loaded), jax.tree.leaves(held), strict=True)
    return all(np.array_equal(expected, on_host(leaf)) for expected, leaf in pairs)


def _sampled_digest(network: Network, tensors: Tensors) -> str:
    """A digest of some values from every tensor of `network`.

    Training changes a matrix throughout, so a sample tells checkpoints apart without a second
    reading of them. Only an embedding table may change in a few rows, so each of its rows counts.
    """
    open_file = cache(SafeTensorsFile)

    def view(name: str) -> np.ndarray:
        file, name_in_file = tensors.place(name)
        if file.suffix != ".safetensors":
            return tensors.read(name)
        return open_file(file).memory_map(name_in_file)

    checksums = []
    for path, shape in sorted(network.shapes.items()):
        source = network.names[path]
        runs = max(RUNS_PER_PARAMETER // len(source.names), 1)
        for name in source.stored_shapes(shape):
            if path.endswith(EMBEDDING_TABLES):
                sample = view(name)[..., :VALUES_PER_TOKEN]
            else:
                sample = _spaced_runs(view(name), runs)
            # As float64, so that a copy of the checkpoint in a wider type is the same base.
            checksums.append(checksum_of(sample.astype(np.float64)))
    return digest_of(checksums)


def _spaced_runs(tensor: np.ndarray, runs: int) -> np.ndarray:
    """That many runs of consecutive values, spread evenly over `tensor`."""
    values = tensor.reshape(-1)
    if values.size <= runs * RUN_LENGTH:
        return values
    starts = np.arange(runs) * (values.size // runs)
    return values[starts[:, None] + np.arange(RUN_LENGTH)]
