"""Reading a speech model's weights while its kernels and programs are prepared."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

import jax
from jax.sharding import Mesh
from jax.stages import Traced

from audex_jax.api.preparation import Preparation
from audex_jax.api.workload import Workload, first_programs
from audex_jax.backend.memory import working_bytes
from audex_jax.backend.placement import Placement
from audex_jax.backend.selection import devices_of
from audex_jax.checkpoint.loading.footprints import Footprint, check_fit, footprint
from audex_jax.checkpoint.loading.reader import Weights
from audex_jax.checkpoint.loading.weight_form import WeightForm
from audex_jax.checkpoint.network import Network
from audex_jax.common.caching import size_in_bytes
from audex_jax.common.hosts import spans_hosts
from audex_jax.families.base import Family
from audex_jax.options.deployment import Deployment
from audex_jax.synthesis.pipeline import Origin, Pipeline
from modeling.ops.dispatch import Backend
from modeling.weights import Params


@dataclass(frozen=True)
class PipelineLoader:
    """Loads a family's two main networks into a `Pipeline`."""

    family: Family[Any]
    lm: Network
    codec: Network
    form: WeightForm
    kernels: str
    attention: str
    codec_device: Any
    deployment: Deployment | None
    origin: Origin | None = None

    def preparation(self, workload: Workload | None = None) -> Preparation:
        """Return a preparation that compiles for `workload`. No weight may be on a device yet."""
        # Hosts agree on a batch's size by a collective, which a second thread must not start.
        if workload is None or spans_hosts(self._mesh):
            return Preparation(self.kernels, self.attention, self._mesh)
        device = devices_of(self._mesh)[0]
        empty_bytes = working_bytes(self._mesh, weight_bytes=0)

        def programs_for(lm: Params, backend: Backend) -> Iterator[Traced]:
            params = {"codec": self.codec.abstract_params(self._codec_form), "lm": lm}
            if device.memory_stats():  # what it reports changes as the weights arrive
                spare_bytes = max(empty_bytes - _bytes_on(device, params), 0)
            else:
                spare_bytes = working_bytes(self._mesh, size_in_bytes(lm))
            return first_programs(workload, self._pipeline(params, backend), spare_bytes)

        return Preparation(self.kernels, self.attention, self._mesh, programs_for)

    def start_on_a_guess(self, preparation: Preparation) -> None:
        """Prepare for weights that are stored as those of a usual release are."""
        preparation.start(self.family.head, self.lm.abstract_params(self.form))

    def check_memory(self, lm_weights: Weights | None) -> None:
        """Raise if the model does not fit. Without `lm_weights`, their types are guessed."""
        device = devices_of(self._mesh)[0]
        codec_bytes = 0
        if self.codec_device in (None, device):
            codec_bytes = footprint(self.codec, WeightForm()).device

        def size_of(form: WeightForm) -> Footprint:
            lm = footprint(self.lm, form, lm_weights)
            return lm._replace(device=lm.device + codec_bytes)

        check_fit(self.family.repository.name, self.form, size_of, device)

    def load(
        self, lm_weights: Weights, codec_weights: Weights, preparation: Preparation
    ) -> Pipeline:
        preparation.start(self.family.head, self.lm.abstract_params(self.form, lm_weights))
        params = {
            "codec": self.codec.load(codec_weights, self._codec_form),
            "lm": self.lm.load(lm_weights, self.form),
        }
        return self._pipeline(params, preparation.finish())

    @property
    def _mesh(self) -> Mesh | None:
        return cast(Mesh | None, self.form.mesh)

    @property
    def _codec_form(self) -> WeightForm:
        return WeightForm(device=self.codec_device)

    def _pipeline(self, params: dict[str, Params], backend: Backend) -> Pipeline:
        form = self.form
        placement = Placement(
            self._mesh,
            self.codec_device,
            backend,
            form.expert_layers,
            form.fsdp,
            form.quantize,
        )
        return Pipeline(self.family, params, placement, self.deployment, self.origin)


def _bytes_on(device: Any, params: Params) -> int:
    """Return the bytes that arrays of these shapes will take on `device`, the default one."""
    total = 0
    for leaf in jax.tree.leaves(params):
        if leaf.sharding is None:
            total += size_in_bytes(leaf)
        elif device in leaf.sharding.device_set:
            total += math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
    return total
