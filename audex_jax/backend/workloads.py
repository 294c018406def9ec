"""The calls that a model makes of the kernels, found by tracing its programs from shapes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding

from audex_jax.backend.cases import Case
from audex_jax.common.sizes import data_shards
from modeling.config import BackboneConfig
from modeling.models.flow_lm import FlowRows
from modeling.ops.attention import causal_attention
from modeling.ops.dispatch import Backend, KernelCall, recording_calls, using
from modeling.ops.top_k import sample_top_k
from modeling.weights import Params
from sampling import step
from sampling.heads.delay import DelayHead
from sampling.heads.depth import DepthHead, DepthRows
from sampling.heads.flow import FlowHead
from sampling.heads.token import TokenHead
from sampling.settings import SamplerSpec, Settings

CAPACITY = 512  # at which a program is traced


class EngineProgram(NamedTuple):
    """The size of one of the engine's programs: a decode step, or a chunk of prefill."""

    slots: int
    branches: int = 1
    tokens: int = 1  # more than one is a chunk of prefill
    # Only attention depends on the capacity, and only sampling on top-k. So their calls are varied
    # after one trace.
    capacities: tuple[int, ...] = (256, CAPACITY)
    other_top_ks: tuple[int, ...] = ()

    def __str__(self) -> str:
        kind = "guided " if self.branches > 1 else ""
        if self.tokens > 1:
            return f"a {kind}prefill of {self.slots} x {self.tokens} tokens"
        noun = "slot" if self.slots == 1 else "slots"
        return f"{self.slots} {kind}{noun}"


WORKLOADS = (
    EngineProgram(1, capacities=(256, 512, 1024, 4096)),
    EngineProgram(16, capacities=(256, 512, 2048), other_top_ks=(32, 64, 128)),
    *(EngineProgram(slots) for slots in (128, 256)),
    # On an H100, Audex 30B has 64 slots beside a judge and 72 without one.
    *(EngineProgram(slots, branches=2) for slots in (1, 16, 64, 72, 256)),
    *(
        EngineProgram(slots, branches, tokens)
        for slots, tokens in ((1, 64), (1, 256), (16, 64))
        for branches in (1, 2)
    ),
    EngineProgram(8, branches=2, tokens=64),  # all that fit beside Audex 30B
)


class ModelShapes(NamedTuple):
    """A language model in shapes, with one layer of each kind."""

    head: step.Head
    params: Params
    backbone: BackboneConfig
    kv_dtype: str
    mesh: Mesh | None
    backend: Backend

    @classmethod
    def of(
        cls, head: step.Head, params: Params, kv_dtype: str, mesh: Mesh | None, backend: Backend
    ) -> "ModelShapes":
        """The shapes of a whole model, less each layer that is like an earlier one."""
        params = jax.tree.map(_shape_of, params)
        distinct_layers = {}
        for index, layer in enumerate(head.backbone.layers):
            weights = params["backbone"][f"layer_{index}"]
            leaves, structure = jax.tree.flatten(weights)
            distinct_layers[layer, structure, *leaves] = (layer, weights)

        layers = []
        backbone_params = {"norm": params["backbone"]["norm"]}
        for index, (layer, weights) in enumerate(distinct_layers.values()):
            layers.append(layer)
            backbone_params[f"layer_{index}"] = weights
        backbone = replace(head.backbone, layers=tuple(layers))
        params = params | {"backbone": backbone_params}
        return cls(head, params, backbone, kv_dtype, mesh, backend)


@dataclass(frozen=True)
class _ShortenedHead:
    """A head on another backbone."""

    head: step.Head
    backbone: BackboneConfig

    def __getattr__(self, name: str) -> Any:
        return getattr(self.head, name)


def workloads_for(head: step.Head) -> list[EngineProgram]:
    """The workloads that `head` can run. A user's custom head has none, as its rows are unknown."""
    if isinstance(head, TokenHead | FlowHead):
        return list(WORKLOADS)
    if isinstance(head, DelayHead | DepthHead):
        return [workload for workload in WORKLOADS if workload.branches == 1]
    return []


def cases_of(model: ModelShapes, workload: EngineProgram) -> list[Case]:
    """The calls that one program makes."""
    program = jax.jit(partial(_run_workload, model, workload))
    if model.mesh and workload == WORKLOADS[0]:
        # On a mesh, each layer's first use also traces it whole, which no device ever runs.
        with recording_calls():
            program.trace(model.params)
    with recording_calls() as calls:
        program.trace(model.params)
    # A recording does not show `vmap`, under which each codebook of each slot is sampled.
    lanes = workload.slots * prod(model.head.logits_shape[:-1])
    cases = []
    for traced in _outermost(calls, model.backend):
        call_lanes = lanes if traced.operation is sample_top_k else None
        for call in _variations(traced, workload):
            cases.append(Case(call, (str(workload),), call_lanes))
    return cases


def _run_workload(model: ModelShapes, workload: EngineProgram, params: Params) -> Any:
    """One prefill or decode step on blank rows, to be traced."""
    head = cast(step.Head, _ShortenedHead(model.head, model.backbone))
    spec = _default_spec(model.head, workload)
    config = step.DecodeConfig(head, spec, model.kv_dtype, model.mesh, model.backend)
    slots = workload.slots
    if slots > 1 and workload.tokens == 1:  # only a batch that decodes grows with the mesh
        slots *= data_shards(model.mesh)
    cache = step.empty_cache(config, slots, CAPACITY)
    zeros = jnp.zeros(slots, jnp.int32)
    if workload.tokens > 1:
        rows = _blank_rows(model.head, slots, workload.branches, workload.tokens)
        return step.prefill(config, params, cache, rows, zeros)
    state = step.SamplingState(
        pending=_blank_rows(model.head, slots, workload.branches),
        settings=jax.tree.map(lambda value: jnp.full(slots, value), Settings()),
        seed=jnp.zeros((slots, 2), jnp.uint32),
        step=zeros,
        limit=zeros,
        running=jnp.ones(slots, bool),
    )
    with using(model.backend):
        return step.decode_step(config, params, cache, state)


def _default_spec(head: step.Head, workload: EngineProgram) -> SamplerSpec:
    """The sampler that the released models with such a head have by default."""
    if isinstance(head, FlowHead):
        return SamplerSpec(workload.branches, solver_steps=10)
    vocab_size = head.logits_shape[-1]
    if isinstance(head, DepthHead):
        return SamplerSpec(top_k_bucket=vocab_size, window=64, resamples=True, compacts=True)
    top_k = 32 if isinstance(head, DelayHead) else 128
    return SamplerSpec(workload.branches, top_k_bucket=min(top_k, vocab_size))


def _variations(call: KernelCall, workload: EngineProgram) -> Iterator[KernelCall]:
    """The call, at each of the workload's capacities or buckets of top-k."""
    if call.operation is causal_attention:
        x, cache, *others = call.operands
        rows, heads, _, head_dim = cache.keys.shape
        for capacity in workload.capacities:
            entries = jax.ShapeDtypeStruct((rows, heads, capacity, head_dim), cache.keys.dtype)
            resized = cache.replace(keys=entries, values=entries)
            yield call._replace(operands=(x, resized, *others))
        return
    yield call
    if call.operation is sample_top_k and call.static["keeps_crossing"]:
        vocab_size = len(call.operands[0])
        for top_k in workload.other_top_ks:
            yield call._replace(static=call.static | {"count": min(top_k, vocab_size)})


def _blank_rows(head: step.Head, *batch_shape: int) -> step.Rows:
    """Rows of zeros in the head's layout, with these leading axes."""

    def ids(*shape: int) -> jax.Array:
        return jnp.zeros((*batch_shape, *shape), jnp.int32)

    if isinstance(head, DelayHead):
        return ids(head.model.codebooks)
    if isinstance(head, DepthHead):
        row = ids(1 + head.model.depth.codebooks)
        return DepthRows(row, row)
    if isinstance(head, FlowHead):
        patch = jnp.zeros((*batch_shape, *head.patch_shape))
        speaker = jnp.zeros((*batch_shape, head.model.flow.speaker_width))
        return FlowRows(ids(), patch, speaker, jnp.zeros(batch_shape))
    return ids()


def _outermost(calls: list[KernelCall], backend: Backend) -> Iterator[KernelCall]:
    """Leave out the calls that a plain definition makes, since its kernel makes none of them."""
    # A call's inner calls follow it in the recording. This counts the call together with them.
    counts: dict[str, int] = {}
    index = 0
    while index < len(calls):
        case = Case(calls[index], ())
        if case.key not in counts:
            with recording_calls() as nested_calls:
                jax.jit(case.run, static_argnums=0).trace(backend, *case.split(case.shapes))
            counts[case.key] = len(nested_calls)
        yield case.call
        index += counts[case.key]


def _shape_of(leaf: Any) -> jax.ShapeDtypeStruct:
    sharding = leaf.sharding if isinstance(leaf.sharding, NamedSharding) else None
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)
