"""Who may come in, and how many at once."""

import ipaddress
import secrets
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from audex_jax.server.refusals import RefusalError, error_response

PUBLIC_PATHS = ("/", "/page.js", "/health")  # these need no API key


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class RequestGuard:
    """ASGI middleware that refuses a wrong key, another site's page, and work past the queue."""

    def __init__(self, app: ASGIApp, api_key: str | None, max_queue: int) -> None:
        self._app = app
        self._api_key = api_key
        self._free_places = max_queue

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
        elif refusal := self._find_refusal(scope):
            await error_response(refusal)(scope, receive, send)
        elif _needs_place_in_queue(scope):
            self._free_places -= 1
            try:
                await self._app(scope, receive, send)
            finally:
                self._free_places += 1
        else:
            await self._app(scope, receive, send)

    def _find_refusal(self, scope: Scope) -> RefusalError | None:
        headers = Headers(scope=scope)
        if self._api_key:
            if scope["path"] not in PUBLIC_PATHS and not _has_key(headers, self._api_key):
                message = "the API key is missing or wrong"
                return RefusalError(message, status=401, code="invalid_api_key")
        elif _is_from_another_site(headers):
            return RefusalError("without an API key, pages of other sites may not call", status=403)
        if _needs_place_in_queue(scope) and self._free_places <= 0:
            message = "the queue is full; try again shortly"
            return RefusalError(message, status=429, code="queue_full")
        return None


def _needs_place_in_queue(scope: Scope) -> bool:
    return scope["type"] == "websocket" or scope["method"] == "POST"


def _has_key(headers: Headers, api_key: str) -> bool:
    _scheme, _, token = headers.get("authorization", "").partition(" ")
    return secrets.compare_digest(token.strip().encode("latin-1"), api_key.encode())


def _is_from_another_site(headers: Headers) -> bool:
    """Whether a page of another origin sent the request.

    Any page in the user's browser can post to loopback, but must say where it is from.
    """
    try:
        return "origin" in headers and urlsplit(headers["origin"]).netloc != headers.get("host")
    except ValueError:
        return True
