"""The body of each route, in OpenAI's, vllm-omni's and sglang-omni's words.

Only the fields named here get through, and none of them can be a path.
"""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    create_model,
    field_validator,
)

from audex_jax.options.bounds import POSITIVE_COUNT, Number
from audex_jax.options.schema import SCALARS, Options
from audex_jax.server.limits import Limits
from audex_jax.server.refusals import RefusalError
from audex_jax.server.validation import (
    Body,
    JsonObject,
    StrictModel,
    check_range,
    limits_of,
    refused_with,
    within,
)

NUMERIC_OPTIONS = tuple(name for name in SCALARS if name != "best_of")  # that one needs a judge


def _check_text_length(value: Any, info: ValidationInfo) -> Any:
    length = len(str(value))
    limit = limits_of(info).text_characters
    if length > limit:
        name = info.field_name
        raise RefusalError(f"{name} has {length} characters; the limit is {limit}", name)
    return value


def _check_false(value: bool, info: ValidationInfo) -> bool:
    if value:
        raise RefusalError(f"{info.field_name} is not supported; leave it false", info.field_name)
    return value


def _decode_json(text: str | bytes, info: ValidationInfo) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        name = info.field_name
        raise RefusalError(f"{name} is not valid JSON: {error}", name) from None


TEXT_LIMIT = AfterValidator(_check_text_length)
# Far more than any model takes. It stops a body of a million tiny items from filling the memory.
LIST_LIMIT = Field(max_length=1024)

Unsupported = Annotated[bool, AfterValidator(_check_false)]
# A list or an object, as JSON in a form's field. A string could be taken for a path.
JsonInForm = Annotated[list[Any] | JsonObject, BeforeValidator(_decode_json)]

if TYPE_CHECKING:  # a type checker cannot follow a class that is made at run time
    NumericFields = Body
else:
    NumericFields = create_model(
        "NumericFields",
        __base__=Body,
        **{
            name: (Annotated[SCALARS[name].kind | None, within(SCALARS[name])], None)
            for name in NUMERIC_OPTIONS
        },
    )


class SamplingFields(NumericFields):
    """A field for each of `NUMERIC_OPTIONS`, with that option's type and bounds."""

    @field_validator("top_k", mode="before", check_fields=False)
    @classmethod
    def _translate_top_k(cls, value: Any) -> Any:
        return 0 if value == -1 else value  # vLLM's "off"

    def sampling_options(self) -> Options:
        """The numeric options that the request sets."""
        names = [name for name in NUMERIC_OPTIONS if name in self.model_fields_set]
        return {name: getattr(self, name) for name in names}


class ReferenceItem(StrictModel):
    """An item of `references` or `previous_takes`: a text, with a clip or with its codes."""

    model_config = ConfigDict(extra="forbid")

    text: str | None = None
    vq_codes: list[Any] | None = None
    # sglang-omni takes the clip under any of these four names.
    audio_path: str | None = None
    audio: str | None = None
    ref_audio: str | None = None
    data: str | None = None
    media_type: str | None = None  # unused, since the clip's bytes say it

    @property
    def clip(self) -> str:
        return self.audio_path or self.audio or self.ref_audio or self.data or ""


REFERENCE_SHAPE = refused_with("each of {field} has a text, and audio_path or vq_codes")
References = Annotated[list[Annotated[ReferenceItem, REFERENCE_SHAPE]], LIST_LIMIT]


class SpeechFields(SamplingFields):
    """All that a request for speech says apart from its text."""

    model: str | None = None
    language: str = "auto"
    task_type: str = "tts"

    # The voice. A clip is a base64 data URI, or bare base64.
    voice: str | JsonObject = ""  # a name, or OpenAI's {"id": name}
    instructions: Annotated[str | JsonObject, TEXT_LIMIT] = ""
    ref_audio: str | Annotated[list[str], LIST_LIMIT] | None = None
    ref_text: Annotated[str | Annotated[list[str | None], LIST_LIMIT] | None, TEXT_LIMIT] = None
    ref_words: list[Any] | JsonObject | None = None
    speaker_embedding: list[Any] | None = None
    x_vector_only_mode: bool = False
    references: References = Field(default=[])
    previous_takes: References = Field(default=[])

    # The response.
    response_format: str = "wav"
    sample_rate: Annotated[int | None, within(Number(int, 8_000, 192_000))] = None
    speed: Annotated[float, within(Number(float, 0.25, 4))] = 1.0
    stream: bool | None = None
    stream_format: Literal["audio", "sse"] | None = None
    initial_codec_chunk_frames: Annotated[int, within(replace(POSITIVE_COUNT, low=0))] = 0

    # vllm-omni's clients may send these.
    non_streaming_mode: Unsupported = False
    word_timestamps: Unsupported = False

    @field_validator("retries", mode="before", check_fields=False)
    @classmethod
    def _limit_retries(cls, value: Any, info: ValidationInfo) -> Any:
        return check_range(Number(int, 0, limits_of(info).retries), "retries", value)


class SpeechBody(SpeechFields):
    """The body of `POST /v1/audio/speech`."""

    input: Annotated[str, TEXT_LIMIT]


class BatchBody(Body):
    """The body of `POST /v1/audio/speech/batch`: `items`, and any fields of `SpeechBody`.

    Those fields are the items' defaults. They are validated with each item, which fails alone.
    """

    model_config = ConfigDict(extra="allow")

    items: list[Any] = Field(default=[], validate_default=True)
    model: str | None = None

    @classmethod
    def accepted_fields(cls) -> Collection[str]:
        return {"items", *SpeechBody.accepted_fields()}

    @field_validator("items")
    @classmethod
    def _limit_items(cls, items: list[Any], info: ValidationInfo) -> list[Any]:
        limit = limits_of(info).batch_items
        if not 0 < len(items) <= limit:
            raise RefusalError(f"items should list from 1 to {limit} requests", "items")
        return items

    @property
    def defaults(self) -> JsonObject:
        return self.model_extra or {}


class SessionConfigMessage(SpeechFields):
    """The WebSocket's message `session.config`."""

    split_granularity: Literal["none", "sentence", "clause"] | None = None
    stream_audio: bool = False  # it takes the place of `stream`
    input: str = ""  # unused, since the text comes in `input.text`


class InputTextMessage(StrictModel):
    """The WebSocket's message `input.text`."""

    text: str = ""


class VoiceUploadForm(Body):
    """The form of `POST /v1/audio/voices`."""

    name: str = ""
    audio_sample: bytes | str | None = None  # a file, or base64
    ref_text: Annotated[str, TEXT_LIMIT] = ""
    ref_words: JsonInForm | None = None
    speaker_embedding: JsonInForm | None = None
    # vllm-omni's clients send these, which are not kept.
    consent: str | bytes = ""
    speaker_description: str | bytes = ""


class TranscriptionForm(SamplingFields):
    """The form of `POST /v1/audio/transcriptions`."""

    file: Annotated[bytes, refused_with("file should be an uploaded audio file")]
    model: str | None = None
    response_format: Literal["json", "text"] = "json"
    language: str | None = None  # unused, since the model hears it

    @classmethod
    def parse_form(cls, form: Mapping[str, str | bytes], limits: Limits) -> Self:
        fields = cls.collect_fields({name: value for name, value in form.items() if value})
        for name in fields.keys() & NUMERIC_OPTIONS:
            fields[name] = _parse_number(fields[name])
        return cls.parse(fields, limits)


def _parse_number(value: str | bytes) -> Any:
    """The number that a form's field spells, or else the field, for its validator to refuse."""
    if isinstance(value, str):
        for number_type in (int, float):
            with suppress(ValueError):
                return number_type(value)
    return value


class ChatMessage(StrictModel):
    """An item of a chat's `messages`. Its other fields, such as `name`, are ignored."""

    role: str | None = None
    content: Any = None  # a part or a list of parts, each checked as its clip is read


class ChatAudio(SpeechFields):
    """A chat's `audio`, which says how to speak the answer."""

    format: str = "wav"  # it takes the place of `response_format`
    input: str = ""  # unused, since the answer is the text


class ChatBody(SamplingFields):
    """The body of `POST /v1/chat/completions`."""

    messages: list[Annotated[ChatMessage, refused_with("each of {field} should be a JSON object")]]
    model: str | None = None
    modalities: Annotated[list[Literal["text", "audio"]], LIST_LIMIT] = Field(default=["text"])
    audio: JsonObject = Field(default={})  # a `ChatAudio`, read only if the answer is spoken
    stream: bool = False
    # OpenAI's clients may send these, which are unused.
    stream_options: JsonObject | None = None
    user: str | None = None

    @field_validator("messages", mode="before")
    @classmethod
    def _limit_messages(cls, messages: Any, info: ValidationInfo) -> Any:
        limit = limits_of(info).messages
        if isinstance(messages, list) and not 0 < len(messages) <= limit:
            raise RefusalError(f"messages should list from 1 to {limit}", "messages")
        return messages
