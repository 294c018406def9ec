"""Errors in the shape that OpenAI's clients read."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi.responses import JSONResponse

from audex_jax.common.errors import AudexError, GenerationError, InputError

STATUSES = {InputError: 400, GenerationError: 422}
TYPES = {401: "authentication_error", 429: "rate_limit_error", 503: "server_error"}


class RefusalError(AudexError):
    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code


def typed(fields: Mapping[str, Any], name: str, kind: Any, default: Any = None) -> Any:
    """A request's field, which is refused if it is of another kind."""
    if name in fields and not isinstance(fields[name], kind):
        raise RefusalError(f"{name} cannot be {json.dumps(fields[name], default=repr):.40}", name)
    return fields.get(name, default)


def described(error: AudexError) -> tuple[int, dict[str, Any]]:
    if not isinstance(error, RefusalError):
        status = next((code for kind, code in STATUSES.items() if isinstance(error, kind)), 503)
        error = RefusalError(str(error), status=status)
    message, param = _printable(str(error)), error.param and _printable(error.param)
    kind = TYPES.get(error.status, "invalid_request_error")
    return error.status, {"message": message, "type": kind, "param": param, "code": error.code}


def response_to(error: AudexError) -> JSONResponse:
    status, fields = described(error)
    return JSONResponse({"error": fields}, status, {"Retry-After": "1"} if status == 429 else None)


def _printable(text: str) -> str:
    """A message may quote the request, in which JSON allows half a surrogate pair."""
    return text.encode(errors="replace").decode()[:500]
