"""The cases that check one model's kernels. They are cached, since tracing them takes seconds."""

import hashlib
import pickle
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
from more_itertools import unique_everseen
from tqdm import tqdm

import modeling
import sampling
from audex_jax.backend.cases import Case
from audex_jax.backend.catalogue import standard_cases
from audex_jax.backend.compiled import cache_folder
from audex_jax.backend.verdicts import source_digest
from audex_jax.backend.workloads import ModelShapes, cases_of, workloads_for
from audex_jax.common.files import write_whole

SOURCES = [Path(file).parent for file in (modeling.__file__, sampling.__file__, __file__)]


def cases_for(model: ModelShapes) -> list[Case]:
    """The cases for each kernel of a model's backend: its traced calls, or else standard ones."""
    kernels = model.backend.kernels
    cases = [case for case in _load_or_trace(model) if case.call.variant in kernels]
    untraced = kernels - {case.call.variant for case in cases}
    for name in sorted(untraced):
        cases += standard_cases(name)
    return [case.with_library(model.backend.fused_attention) for case in cases]


def _load_or_trace(model: ModelShapes) -> list[Case]:
    folder = cache_folder("verdicts")
    if folder is None:
        return _trace_cases(model)
    file = folder / f"{_model_digest(model)}.pickle"
    if not file.exists():
        write_whole(file, pickle.dumps(_trace_cases(model)))
    return pickle.loads(file.read_bytes())


def _trace_cases(model: ModelShapes) -> list[Case]:
    """Each distinct call that the model makes, with all the workloads that make it."""
    by_key: dict[str, Case] = {}
    title = "Finding the shapes at which to check the GPU kernels, once for this model"
    for workload in tqdm(workloads_for(model.head), title, leave=False, unit="program"):
        for case in cases_of(model, workload):
            earlier = by_key.get(case.key, case)
            workloads = tuple(unique_everseen(earlier.workloads + case.workloads))
            by_key[case.key] = replace(case, workloads=workloads)
    return list(by_key.values())


def _model_digest(model: ModelShapes) -> str:
    """A digest of all that the traced calls depend on."""

    def describe(leaf: jax.ShapeDtypeStruct) -> tuple[Any, ...]:
        spec = leaf.sharding.spec if leaf.sharding else None
        return leaf.shape, leaf.dtype, spec

    # A config's `repr` leaves out its rotary table. Floats hash alike in every process.
    mixers = [layer.mixer for layer in model.backbone.layers]
    rotary_hashes = [hash(getattr(mixer, "rotary", None) or 0) for mixer in mixers]
    shapes = jax.tree.map(describe, model.params)
    mesh_shape = model.mesh.shape if model.mesh else None
    parts = (model.head, rotary_hashes, shapes, mesh_shape, model.kv_dtype, model.backend.platform)
    return hashlib.sha256(f"{parts} {source_digest(SOURCES)}".encode()).hexdigest()[:16]
