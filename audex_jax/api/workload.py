"""What a model will be asked first, and the programs that this takes."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from jax.stages import Traced

from audex_jax.api.speaking import SpeakArguments, speech_request
from audex_jax.api.tts import TTS
from audex_jax.common.errors import AudexError, InputError
from audex_jax.engine.jobs import Job
from audex_jax.engine.precompile import codec_program, language_programs
from audex_jax.options.bounds import optional_count
from audex_jax.options.presets import without_preset
from audex_jax.options.schema import Options
from audex_jax.options.validation import arguments_per_text
from audex_jax.synthesis.pipeline import Pipeline

# The prompt of a request with one of these is not known until some weights have run.
NEED_WEIGHTS = ("ref_audio", "previous_takes", "state")


@dataclass(frozen=True)
class Workload:
    """The arguments of a model's first call of `speak_many`."""

    # It is called with a model that has its configs and defaults, but no weights yet.
    requests_for: Callable[[TTS], Iterable[SpeakArguments]]
    batch_size: int | None = None


def as_workload(precompile: Iterable[SpeakArguments] | Workload) -> Workload | None:
    """Return the workload that the `precompile` argument of `load` describes, if any."""
    if isinstance(precompile, Workload):
        return precompile
    try:
        requests = arguments_per_text(precompile, {})
    except InputError:
        raise InputError(
            "precompile should be a list of texts, or of dicts of speak's arguments"
        ) from None
    return Workload(lambda _: requests) if requests else None


def first_programs(workload: Workload, pipeline: Pipeline, spare_bytes: int) -> Iterator[Traced]:
    """Yield the programs that `workload` starts with, on a pipeline whose `params` are shapes."""
    try:
        requests = arguments_per_text(workload.requests_for(TTS(pipeline)), {})
        requests = list(map(without_preset, requests))
        batch_size = optional_count("batch_size", workload.batch_size)
    except AudexError:  # the real call will report it
        return
    foreseeable = list(filter(_is_foreseeable, requests))
    jobs = [job for request in foreseeable for job in _first_jobs(pipeline, request)]
    batch_size = batch_size or pipeline.deployment.batch_size
    is_whole_batch = len(foreseeable) == len(requests)
    # Experts in host memory change how a call's results are placed, which shapes do not show.
    if jobs and is_whole_batch and pipeline.placement.expert_layers is None:
        yield from language_programs(pipeline.runtime, jobs, batch_size, spare_bytes)
    if jobs or not is_whole_batch:
        yield codec_program(pipeline.decoder())


def _is_foreseeable(request: Options) -> bool:
    """Whether the request's first job can be built without any weights."""
    has_judge = request.get("best_of") not in (None, 1)  # which making the request would load
    return not has_judge and all(request.get(name) is None for name in NEED_WEIGHTS)


def _first_jobs(pipeline: Pipeline, request: Options) -> list[Job]:
    options = dict(request)
    text = options.pop("text", None)
    try:
        return [speech_request(pipeline, text, options).first_job()]
    except AudexError:  # the real request will report it
        return []
