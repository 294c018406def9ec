"""Downloading, against a mock hub on loopback."""

import errno
import hashlib
import json
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import urlsplit

import huggingface_hub
import pytest
from helpers import tone
from huggingface_hub import constants, file_download

import audex_jax
from audex_jax import CheckpointError
from audex_jax.checkpoint.repository import open_repository
from audex_jax.families import RELEASES, find_model, open_family
from audex_jax.synthesis.cloning import Voices

NAME, OLD, NEW = "some/model", "a" * 40, "b" * 40
CONFIG, WEIGHTS = "config.json", "model.safetensors"


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        hub, (*_, route) = self.server, urlsplit(self.path).path.split("/", 3)
        hub.asked.append((self.command, route, self.headers["Range"]))
        if hub.is_down:
            return
        if hub.faults:
            self.answer(hub.faults.pop())
            return
        _, revision, *file = route.split("/", 2)
        revision = route.rpartition("/")[2] if self.path.startswith("/api/") else revision
        commit = hub.main if revision == "main" else revision
        if commit not in hub.commits:
            self.answer(404, X_Error_Code="RevisionNotFound")
        elif self.path.startswith("/api/"):
            files = [{"rfilename": k, "size": len(v)} for k, v in hub.commits[commit].items()]
            self.answer(200, json.dumps({"sha": commit, "siblings": files}).encode())
        elif (data := hub.commits[commit].get(file[0])) is None:
            self.answer(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        else:
            start = int((self.headers["Range"] or "bytes=0-")[6:].split("-")[0])
            tag = hashlib.sha256(data).hexdigest()
            self.answer(206 if start else 200, data[start:], X_Repo_Commit=commit, ETag=tag)

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: self.server.breaks.pop() if self.server.breaks else None])

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.commits = {OLD: {CONFIG: b"{}", WEIGHTS: b"old"}, NEW: {CONFIG: b"{}", WEIGHTS: b"new"}}
        hub.main, hub.is_down, hub.faults, hub.breaks, hub.asked = OLD, False, [], [], []
        url = f"http://127.0.0.1:{hub.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(time, "sleep", lambda _: None)
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        yield hub
        hub.shutdown()


def files_in(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*.*")}


def test_an_alias_is_pinned_and_gives_only_what_speaking_needs(hub, checkpoint, dense):
    pinned = RELEASES["audex-2b"].commit
    hub.commits[pinned] = files_in(checkpoint("audex/dense") / "model")
    tts = audex_jax.load("audex-2b", dtype="float32")
    assert (tts.name, tts.revision) == ("nvidia/Nemotron-Labs-Audex-2B", pinned)
    fetched = {route.rpartition("/")[2] for _, route, _ in hub.asked if "folder_full" in route}
    assert fetched == {"model-00001-of-00002.safetensors"}
    assert find_model("audex-2b", "main").revision == OLD
    hub.is_down = True
    assert audex_jax.load("audex-2b", dtype="float32").fingerprint() == dense.fingerprint()


def test_a_pin_that_cannot_be_had_gives_way_to_main_aloud(hub, caplog):
    assert find_model("audex-2b").file(CONFIG).parent.name == OLD
    hub.is_down = True
    assert find_model("audex-2b").revision == OLD
    assert caplog.text.count("cannot be had at its pinned") == 2
    with pytest.raises(CheckpointError, match="no network"):
        find_model("higgs-4b")


def test_all_files_come_from_one_commit(hub):
    repository = open_repository(NAME)
    hub.main = NEW
    assert repository.file(WEIGHTS).read_bytes() == b"old"
    assert open_repository(NAME).file(WEIGHTS).read_bytes() == b"new"


@pytest.mark.parametrize(("status", "message"), [(429, "rate limit"), (503, "answers 503")])
def test_a_passing_fault_is_waited_out_and_a_lasting_one_is_named(hub, status, message):
    hub.faults = [status] * 3
    repository = open_repository(NAME)
    hub.faults = [status] * 3
    assert repository.file(CONFIG).read_bytes() == b"{}"
    hub.faults = [status] * 99
    for fetch in (lambda: open_repository("another/model"), lambda: repository.file(WEIGHTS)):
        with pytest.raises(CheckpointError, match=message):
            fetch()


def test_a_gated_model_says_how_to_get_in(hub):
    hub.faults = [403]
    with pytest.raises(CheckpointError, match="hf auth login"):
        open_repository(NAME)


def test_a_broken_download_goes_on_where_it_stopped(hub):
    hub.commits[OLD][WEIGHTS] = data = bytes(range(256)) * (constants.DOWNLOAD_CHUNK_SIZE // 200)
    repository, hub.breaks = open_repository(NAME), [len(data) - 9]
    assert repository.file(WEIGHTS).read_bytes() == data
    assert hub.asked[-1][2] not in (None, "bytes=0-")


def test_room_for_all_shards_is_checked_before_any_is_fetched(hub, checkpoint, monkeypatch):
    hub.commits[OLD] = files = files_in(checkpoint("drama/small") / "model")
    shards = [len(data) for name, data in files.items() if name.endswith(".safetensors")]
    family = open_family(open_repository(NAME))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=sum(shards) - 1))
    with pytest.raises(CheckpointError, match=r"more disk space in .* HF_HOME"):
        family.network("lm").checked_tensors()
    assert len(shards) > 1 and not any(route.endswith(".safetensors") for _, route, _ in hub.asked)


def test_a_disk_that_fills_up_is_named(hub, monkeypatch):
    def fill(*_, **__):
        raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(file_download, "http_get", fill)
    with pytest.raises(CheckpointError, match="no disk space left"):
        open_repository(NAME).file(WEIGHTS)


@pytest.mark.parametrize("by_another_program", [False, True])
def test_offline_an_uncached_embedder_is_not_taken_for_absent(hub, checkpoint, by_another_program):
    hub.commits[OLD] = files = files_in(checkpoint("ming/dense") / "model")
    for name in files:
        huggingface_hub.hf_hub_download(NAME, name)
    files["campplus.onnx"] = b"never fetched"
    if not by_another_program:
        open_repository(NAME)
    hub.is_down = True
    voices = Voices(open_family(open_repository(NAME)), None)
    with pytest.raises(CheckpointError, match=r"campplus\.onnx: no network, and not cached"):
        voices.named_by({"ref_audio": (tone(), 24_000), "ref_text": "A tone."})


def test_offline_an_absent_file_is_still_absent(hub):
    open_repository(NAME).file(CONFIG)
    hub.is_down = True
    assert not open_repository(NAME).offers("campplus.onnx")
