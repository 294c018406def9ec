"""Errors in the shape that OpenAI's clients read."""

from typing import Any

from fastapi.responses import JSONResponse

from audex_jax.errors import AudexError, GenerationError, InputError

TYPES = {401: "authentication_error", 429: "rate_limit_error", 503: "server_error"}


class RefusalError(AudexError):
    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code


def described(error: AudexError) -> tuple[int, dict[str, Any]]:
    if not isinstance(error, RefusalError):
        status = (
            400
            if isinstance(error, InputError)
            else 422
            if isinstance(error, GenerationError)
            else 503
        )
        error = RefusalError(str(error), status=status)
    # A message may quote the request, in which JSON allows half a surrogate pair.
    message, param = (
        own and own.encode(errors="replace").decode()[:500] for own in (str(error), error.param)
    )
    kind = TYPES.get(error.status, "invalid_request_error")
    return error.status, {"message": message, "type": kind, "param": param, "code": error.code}


def response_to(error: AudexError) -> JSONResponse:
    status, fields = described(error)
    return JSONResponse({"error": fields}, status, {"Retry-After": "1"} if status == 429 else None)
