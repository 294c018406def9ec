"""From the arguments of `speak` and its relatives to requests, and running many of those."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from audex_jax.api.presets import apply_preset
from audex_jax.common.errors import AudexError, GenerationError, InputError
from audex_jax.engine.loop import Failed, Finished
from audex_jax.families.base import Family
from audex_jax.options.bounds import optional_count
from audex_jax.options.validation import arguments_per_text
from audex_jax.synthesis.pipeline import Pipeline
from audex_jax.synthesis.requests import ChunkFrames, SpeechRequest, SpeechSetup
from audex_jax.synthesis.speech import Speech
from audex_jax.text.splitting import check_text

SpeakArguments = str | Mapping[str, Any]  # a text, or a dict with a text and options


def speech_setup(
    pipeline: Pipeline,
    arguments: Mapping[str, Any],
    stream: bool = False,
    sound_family: Family[Any] | None = None,
) -> SpeechSetup:
    """Check the options of `speak`, or with `stream` those of `stream`, and prepare for them."""
    arguments = apply_preset(pipeline, arguments)
    chunk_frames = None
    if stream:
        first = optional_count("first_chunk_frames", arguments.pop("first_chunk_frames", None))
        later = optional_count("chunk_frames", arguments.pop("chunk_frames", None))
        defaults = pipeline.deployment
        chunk_frames = ChunkFrames(
            first or defaults.first_chunk_frames, later or defaults.chunk_frames
        )
    return pipeline.setup(arguments, chunk_frames, sound_family)


def speech_request(
    pipeline: Pipeline, text: Any, arguments: Mapping[str, Any], stream: bool = False
) -> SpeechRequest:
    """Check the arguments of `speak` or `stream`, and return the request."""
    check_text(text)  # before a voice is encoded or a judge is loaded
    return SpeechRequest(text, speech_setup(pipeline, arguments, stream))


def speak_as_completed(
    pipeline: Pipeline,
    texts: Iterable[SpeakArguments],
    options: Mapping[str, Any],
    batch_size: int | None,
) -> Iterator[tuple[int, Speech | AudexError]]:
    """Speak all `texts` in one engine, and yield each index with its speech or its error."""
    engine = pipeline.engine(batch_size)
    index_of_request = {}
    for index, arguments in enumerate(arguments_per_text(texts, options)):
        text = arguments.pop("text", None)
        try:
            request = speech_request(pipeline, text, arguments)
        except (InputError, GenerationError) as error:
            yield index, error
        else:
            index_of_request[engine.add(request)] = index
    for event in engine.events():
        if isinstance(event, Finished):
            yield index_of_request[event.request_id], event.result
        elif isinstance(event, Failed):
            if not isinstance(event.error, AudexError):
                raise event.error
            yield index_of_request[event.request_id], event.error


def in_order(outcomes: Iterable[tuple[int, Speech | AudexError]]) -> list[Speech]:
    """Return the speeches in the order of their indices, or raise the first error that comes."""
    speeches = {}
    for index, outcome in outcomes:
        if isinstance(outcome, AudexError):
            raise type(outcome)(f"request {index}: {outcome}")
        speeches[index] = outcome
    return [speeches[index] for index in sorted(speeches)]
