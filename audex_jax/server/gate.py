"""Who may come in, and how many at once."""

import ipaddress
import secrets
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from audex_jax.server.refusals import RefusalError, response_to


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class RequestGuard:
    def __init__(self, app: ASGIApp, api_key: str | None, queue: int) -> None:
        self._app, self._api_key, self._places = app, api_key, queue

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        is_work = scope["type"] == "websocket" or scope["method"] == "POST"
        if refusal := self._refusal(scope, is_work):
            return await response_to(refusal)(scope, receive, send)
        self._places -= is_work
        try:
            return await self._app(scope, receive, send)
        finally:
            self._places += is_work

    def _refusal(self, scope: Scope, is_work: bool) -> RefusalError | None:
        headers = Headers(scope=scope)
        if self._api_key and scope["path"] not in ("/", "/page.js", "/health"):
            given = headers.get("authorization", "").partition(" ")[2].strip()
            if not secrets.compare_digest(given.encode("latin-1"), self._api_key.encode()):
                return RefusalError("the API key is missing or wrong", None, 401, "invalid_api_key")
        if not self._api_key and _is_from_another_site(headers):
            return RefusalError("without an API key, pages of other sites may not call", None, 403)
        if is_work and self._places <= 0:
            return RefusalError("the queue is full; try again shortly", None, 429, "queue_full")
        return None


def _is_from_another_site(headers: Headers) -> bool:
    """Any page in the user's browser can post to loopback, but must say where it is from."""
    try:
        return "origin" in headers and urlsplit(headers["origin"]).netloc != headers.get("host")
    except ValueError:
        return True
