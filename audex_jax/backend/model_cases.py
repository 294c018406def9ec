"""The cases that check one model's kernels. They are kept, since tracing them takes seconds."""

import hashlib
import pickle
from dataclasses import replace
from pathlib import Path

import jax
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
    """For each kernel of the model's backend: its traced calls, or else the standard ones."""
    names, library = model.backend.kernels, model.backend.fused_attention
    cases = [case for case in _kept_or_traced(model) if case.call.variant in names]
    untraced = names - {case.call.variant for case in cases}
    cases += [case for name in sorted(untraced) for case in standard_cases(name)]
    return [case.with_library(library) for case in cases]


def _kept_or_traced(model: ModelShapes) -> list[Case]:
    if not (folder := cache_folder("verdicts")):
        return _traced(model)
    file = folder / f"{_digest(model)}.pickle"
    if not file.exists():
        write_whole(file, pickle.dumps(_traced(model)))
    return pickle.loads(file.read_bytes())


def _traced(model: ModelShapes) -> list[Case]:
    """Each case once, with all the workloads that it serves."""
    by_key: dict[str, Case] = {}
    title = "Finding the shapes at which to check the GPU kernels, once for this model"
    for workload in tqdm(workloads_for(model.head), title, leave=False, unit="program"):
        for case in cases_of(model, workload):
            earlier = by_key.get(case.key, case)
            workloads = tuple(dict.fromkeys(earlier.workloads + case.workloads))
            by_key[case.key] = replace(case, workloads=workloads)
    return list(by_key.values())


def _digest(model: ModelShapes) -> str:
    # A config's `repr` leaves out its rotary table. Floats hash alike in every process.
    mixers = (layer.mixer for layer in model.backbone.layers)
    tables = [hash(getattr(mixer, "rotary", None) or 0) for mixer in mixers]
    shapes = jax.tree.map(
        lambda a: (a.shape, a.dtype, a.sharding and a.sharding.spec), model.params
    )
    mesh = model.mesh and model.mesh.shape
    parts = (model.head, tables, shapes, mesh, model.kv_dtype, model.backend.platform)
    return hashlib.sha256(f"{parts} {source_digest(SOURCES)}".encode()).hexdigest()[:16]
