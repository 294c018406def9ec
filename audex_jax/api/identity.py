"""What identifies a model with its hooks: fingerprints and provenance."""

from audex_jax.backend.selection import devices_of, kernels_in
from audex_jax.checkpoint.saving.adapters import without_lora
from audex_jax.common.functions import name_of, revision_of
from audex_jax.common.provenance import PACKAGES, Provenance, library_versions
from audex_jax.engine.hooks import TracedHooks
from audex_jax.engine.specs import spec_for, trace_hooks_of
from audex_jax.families.abilities import SupportsWordTimes
from audex_jax.synthesis.pipeline import Pipeline
from sampling.settings import Hooks


def fingerprints(pipeline: Pipeline, hooks: Hooks | None) -> list[str]:
    """Return the digest of the weights, config and `hooks`, and then those of earlier releases."""
    return pipeline.fingerprints(None if hooks is None else _trace(pipeline, hooks).stored)


def base_fingerprint(pipeline: Pipeline) -> str | None:
    """Return the digest of the language model's weights under any LoRA, however they are held."""
    return pipeline.origin.base.fingerprint_of(without_lora(pipeline.params["lm"]))


def provenance(pipeline: Pipeline, hooks: Hooks | None) -> Provenance:
    """Return all that decides the model's speech with `hooks`, apart from the options."""
    family = pipeline.family
    hooks_digests = None
    revisions = {}  # of the user's code, which cannot be known otherwise
    if hooks is not None:
        traced = _trace(pipeline, hooks)
        hooks_digests = [traced.program]
        for number, callback in enumerate(traced.callbacks, 1):
            label = f"callback {number} of the hooks ({name_of(callback)})"
            revisions[label] = revision_of(callback)
    family_package = type(family).__module__.partition(".")[0]
    if family_package not in PACKAGES:
        revisions[f"the family {family.name}"] = revision_of(family)
    versions = dict(library_versions())
    if isinstance(family, SupportsWordTimes):
        versions["aligner"] = str(family.aligner)
    return Provenance(
        name=pipeline.name,
        fingerprint=pipeline.fingerprints(hooks_digests)[0],
        revisions=revisions,
        versions=versions,
        dtype=pipeline.runtime.dtype,
        kernels=kernels_in(pipeline.placement.backend),
        device=devices_of(pipeline.placement.mesh)[0].device_kind,
        max_context=pipeline.family.config.max_context,
    )


def _trace(pipeline: Pipeline, hooks: Hooks) -> TracedHooks:
    head = pipeline.family.head
    options = pipeline.options({"hooks": hooks})
    return trace_hooks_of(head, options, spec_for(head, options).branches)
