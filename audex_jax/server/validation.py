"""How a request's JSON becomes a pydantic model, and a fault in it a refusal that names it."""

import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
    model_validator,
)

from audex_jax.common.errors import InputError
from audex_jax.common.suggestions import suggestion
from audex_jax.options.bounds import Number, Switch
from audex_jax.server.compat import FIELD_ALIASES
from audex_jax.server.limits import Limits
from audex_jax.server.refusals import RefusalError
from audex_jax.server.voices import is_default

JsonObject = dict[str, Any]


class StrictModel(BaseModel):
    """A JSON object whose fields are never converted from other types.

    Its validators raise `RefusalError`, which pydantic lets through, so validation ends at the
    first fault.
    """

    model_config = ConfigDict(strict=True, frozen=True)

    @field_validator("*", mode="wrap")
    @classmethod
    def _refuse_wrong_type(
        cls, value: Any, validate: ValidatorFunctionWrapHandler, info: ValidationInfo
    ) -> Any:
        try:
            return validate(value)
        except ValidationError as error:
            raise RefusalError(_explain(error, value, info.field_name), info.field_name) from None


class Body(StrictModel):
    """A request's body. A field that is null counts as left out, and an unknown one is refused."""

    @classmethod
    def parse(cls, document: Any, limits: Limits) -> Self:
        """Validate a decoded JSON document."""
        return cls.model_validate(document, context=limits)

    @classmethod
    def parse_form(cls, form: Mapping[str, str | bytes], limits: Limits) -> Self:
        """Validate a multipart form, in which an empty field counts as left out."""
        return cls.parse({name: value for name, value in form.items() if value}, limits)

    @classmethod
    def accepted_fields(cls) -> Collection[str]:
        return cls.model_fields.keys()

    @classmethod
    def collect_fields(cls, document: Any) -> JsonObject:
        """The fields that `document` sets, under our names, wherever it nests them."""
        accepted = cls.accepted_fields()
        fields: JsonObject = {}
        for spelling, value in _flatten(document):
            if value is None:
                continue
            name = FIELD_ALIASES.get(spelling, spelling)
            if name not in accepted:
                hint = suggestion(spelling[:60], accepted)
                raise RefusalError(f"the field {spelling!r:.60} is not supported{hint}", spelling)
            # OpenAI's client always sends a voice, so its default gives way to `speaker`.
            if name not in fields or is_default(fields[name]):
                fields[name] = value
            elif value != fields[name] and not is_default(value):
                raise RefusalError(f"{name} is given twice, with different values", spelling)
        return fields

    @model_validator(mode="before")
    @classmethod
    def _normalize(cls, document: Any) -> JsonObject:
        fields = cls.collect_fields(document)
        for name, field in cls.model_fields.items():
            if field.is_required() and name not in fields:
                raise RefusalError(f"{name} is missing", name)
        return fields


def limits_of(info: ValidationInfo) -> Limits:
    """The limits that `Body.parse` was called with."""
    assert isinstance(info.context, Limits)
    return info.context


def check_range(bounds: Number | Switch, name: str, value: Any) -> Any:
    """Return `value` as the type of `bounds`, or refuse it if it lies outside them."""
    try:
        return bounds.check(name, value)
    except InputError as error:  # a ValueError, whose message pydantic would bury
        raise RefusalError(str(error)) from None


def within(bounds: Number | Switch) -> BeforeValidator:
    """An annotation for a field that must pass `check_range`."""

    def validate(value: Any, info: ValidationInfo) -> Any:
        return check_range(bounds, str(info.field_name), value)

    return BeforeValidator(validate)


def refused_with(message: str) -> WrapValidator:
    """An annotation that words the refusal of a wrong type. `{field}` is the field's name."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise RefusalError(message.format(field=info.field_name), info.field_name) from None

    return WrapValidator(validate)


def _explain(error: ValidationError, value: Any, name: str | None) -> str:
    fault = error.errors()[0]
    if fault["type"] == "literal_error":
        choices = fault["ctx"]["expected"].replace("'", "")
        return f"{name} should be {choices}, not {fault['input']!r:.40}"
    return f"{name} cannot be {json.dumps(value, default=repr):.40}"


def _flatten(document: Any) -> Iterator[tuple[str, Any]]:
    """Its fields, with those in vllm-omni's `extra_params` and sglang-omni's `stage_params`."""
    for name, value in _require_object(document, "the request").items():
        if value is None:
            continue
        if name == "extra_params":
            yield from _require_object(value, name).items()
        elif name == "stage_params":
            yield from _flatten_stages(_require_object(value, name))
        else:
            yield name, value


def _flatten_stages(stage_params: JsonObject) -> Iterator[tuple[str, Any]]:
    for key, value in stage_params.items():
        is_stage = isinstance(value, dict)
        if is_stage:
            yield from value.items()
        else:
            yield key, value


def _require_object(value: Any, name: str) -> JsonObject:
    if not isinstance(value, dict):
        raise RefusalError(f"{name} should be a JSON object", name)
    return value
