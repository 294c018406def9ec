"""A mock of the Hugging Face hub on loopback, which can also be made to misbehave."""

import hashlib
import json
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

Content = bytes | Path
Files = dict[str, Content]  # by their paths in a repository

API = "/api/models/"


class HubRequest(NamedTuple):
    """What a client asked the hub for."""

    method: str
    repository: str
    revision: str
    file: str  # empty when a commit's listing is asked for
    byte_range: str | None


class MockHub(ThreadingHTTPServer):
    """Serves `commits` under any repository's name, and notes each request."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _HubHandler)
        self.commits: dict[str, Files] = {}
        self.main: dict[str, str] = {}  # the commit of each repository's main branch
        self.requests: list[HubRequest] = []
        self.before_answer: Callable[[HubRequest], object] = lambda request: None
        self.is_down = False
        self.faults: list[int] = []  # statuses to answer with, the last one first
        self.breaks: list[int] = []  # bytes after which to drop a download, the last one first

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.server_port}"

    def publish(self, repository: str, commit: str, files: Files) -> None:
        """Add a commit, and make it the head of the repository's main branch."""
        self.commits[commit] = files
        self.main[repository] = commit

    def commit_of(self, request: HubRequest) -> str | None:
        """The commit that a request names by `main`, by its hash or by the start of that."""
        if request.revision == "main":
            return self.main.get(request.repository)
        for commit in self.commits:
            if commit.startswith(request.revision):
                return commit
        return None

    def downloaded(self, repository: str) -> set[str]:
        """The files of a repository whose contents have been asked for."""
        return {
            request.file
            for request in self.requests
            if request.method == "GET" and request.repository == repository and request.file
        }


@contextmanager
def serving() -> Iterator[MockHub]:
    """A hub that answers in a thread until the context ends."""
    with MockHub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


def files_in(folder: Path) -> Files:
    """All the files under a folder, as a commit."""
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path for path in paths}


def size_of(content: Content) -> int:
    return len(content) if isinstance(content, bytes) else content.stat().st_size


def _etag(content: Content) -> str:
    """A tag that tells contents apart. A file is known by its path, as it may be gigabytes."""
    return hashlib.sha256(content if isinstance(content, bytes) else bytes(content)).hexdigest()


class _HubHandler(BaseHTTPRequestHandler):
    server: MockHub

    def do_HEAD(self) -> None:
        self.do_GET()

    def do_GET(self) -> None:
        hub = self.server
        request = self._parse()
        if request is None:
            self._answer(404, {})
            return
        hub.requests.append(request)
        hub.before_answer(request)
        if hub.is_down:
            return
        commit = hub.commit_of(request)
        if hub.faults:
            self._answer(hub.faults.pop(), {})
        elif commit is None:
            self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        elif not request.file:
            self._send_listing(commit)
        elif request.file in hub.commits[commit]:
            self._send_file(commit, request)
        else:
            self._answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})

    def log_message(self, *_: Any, **__: Any) -> None:
        """Keep quiet: `MockHub.requests` is the log."""

    def _parse(self) -> HubRequest | None:
        """The request, unless it is about no repository."""
        parts = urlsplit(self.path).path.removeprefix(API).lstrip("/").split("/")
        if len(parts) < 4:
            return None
        owner, name, _, revision, *file = map(unquote, parts)
        return HubRequest(
            method=self.command,
            repository=f"{owner}/{name}",
            revision=revision,
            file="/".join(file),
            byte_range=self.headers["Range"],
        )

    def _send_listing(self, commit: str) -> None:
        files = self.server.commits[commit]
        siblings = [{"rfilename": name, "size": size_of(files[name])} for name in files]
        self._answer(200, {}, json.dumps({"sha": commit, "siblings": siblings}).encode())

    def _send_file(self, commit: str, request: HubRequest) -> None:
        content = self.server.commits[commit][request.file]
        byte_range = request.byte_range or "bytes=0-"
        start = int(byte_range.removeprefix("bytes=").partition("-")[0])
        headers = {"X-Repo-Commit": commit, "ETag": _etag(content)}
        self._answer(206 if start else 200, headers, content, start)

    def _answer(
        self, status: int, headers: dict[str, str], content: Content = b"", start: int = 0
    ) -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(size_of(content) - start))
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "GET":
            return
        byte_limit = self.server.breaks.pop() if self.server.breaks else None
        if isinstance(content, bytes):
            self.wfile.write(content[start:][:byte_limit])
        else:
            with content.open("rb") as file:
                self.connection.sendfile(file, start, byte_limit)
