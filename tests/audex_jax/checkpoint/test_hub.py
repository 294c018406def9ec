"""Downloading, against a mock hub on loopback."""

import errno
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
from helpers import tone
from huggingface_hub import constants, file_download

import audex_jax
from audex_jax import CheckpointError
from audex_jax.checkpoint.hub.repository import open_repository
from audex_jax.families import RELEASES, find_model, open_family
from audex_jax.options.speech import SpeechOptions
from audex_jax.synthesis.cloning import VoiceEncoder
from scripts.rehearsal.hub import files_in, size_of

NAME = "some/model"
OLD, NEW = "a" * 40, "b" * 40  # commits
CONFIG, WEIGHTS = "config.json", "model.safetensors"
AUDEX = RELEASES["audex-2b"].hub_id


@pytest.fixture
def hub(empty_hub):
    empty_hub.publish(NAME, NEW, {CONFIG: b"{}", WEIGHTS: b"new"})
    empty_hub.publish(NAME, OLD, {CONFIG: b"{}", WEIGHTS: b"old"})
    empty_hub.main[AUDEX] = OLD
    return empty_hub


def test_an_alias_is_pinned_and_gives_only_what_speaking_needs(hub, checkpoint, dense):
    pinned = RELEASES["audex-2b"].commit
    hub.commits[pinned] = files_in(checkpoint("audex/dense") / "model")
    tts = audex_jax.load("audex-2b", dtype="float32")
    assert (tts.name, tts.revision) == ("nvidia/Nemotron-Labs-Audex-2B", pinned)
    from_full_model = {request.file for request in hub.requests if "_full" in request.file}
    assert from_full_model == {"checkpoint_folder_full/model-00001-of-00002.safetensors"}
    assert find_model("audex-2b", "main").revision == OLD
    hub.is_down = True
    assert audex_jax.load("audex-2b", dtype="float32").fingerprint() == dense.fingerprint()


def test_all_files_come_from_one_commit(hub):
    repository = open_repository(NAME)
    hub.main[NAME] = NEW
    assert repository.file(WEIGHTS).read_bytes() == b"old"
    assert open_repository(NAME).file(WEIGHTS).read_bytes() == b"new"


@pytest.mark.parametrize(("status", "message"), [(429, "rate limit"), (503, "answers 503")])
def test_a_passing_fault_is_waited_out_and_a_lasting_one_is_named(hub, status, message):
    hub.faults = [status] * 3
    repository = open_repository(NAME)
    hub.faults = [status] * 3
    assert repository.file(CONFIG).read_bytes() == b"{}"
    hub.faults = [status] * 99
    with pytest.raises(CheckpointError, match=message):
        open_repository("another/model")
    with pytest.raises(CheckpointError, match=message):
        repository.file(WEIGHTS)


def test_a_download_lies_in_the_folder_when_the_cache_is_a_link(hub, tmp_path, monkeypatch):
    (tmp_path / "large-disk").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "large-disk")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "link"))
    repository = open_repository(NAME)
    downloaded = repository.file(WEIGHTS)
    assert downloaded.is_relative_to(repository.folder)
    assert downloaded.read_bytes() == b"old"


def test_a_gated_model_says_how_to_get_in(hub):
    hub.faults = [403]
    with pytest.raises(CheckpointError, match="hf auth login"):
        open_repository(NAME)


def test_a_broken_download_goes_on_where_it_stopped(hub):
    data = bytes(range(256)) * (constants.DOWNLOAD_CHUNK_SIZE // 200)
    hub.commits[OLD][WEIGHTS] = data
    repository = open_repository(NAME)
    hub.breaks = [len(data) - 9]
    assert repository.file(WEIGHTS).read_bytes() == data
    assert hub.requests[-1].byte_range not in (None, "bytes=0-")


def test_room_for_all_shards_is_checked_before_any_is_fetched(hub, checkpoint, monkeypatch):
    files = files_in(checkpoint("drama/small") / "model")
    hub.commits[OLD] = files
    shards = [size_of(data) for name, data in files.items() if name.endswith(".safetensors")]
    family = open_family(open_repository(NAME))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=sum(shards) - 1))
    with pytest.raises(CheckpointError, match=r"more disk space in .* HF_HOME"):
        family.network("lm").checked_tensors()
    assert len(shards) > 1
    assert not any(request.file.endswith(".safetensors") for request in hub.requests)


def test_a_disk_that_fills_up_is_named(hub, monkeypatch):
    def fill(*_, **__):
        raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(file_download, "http_get", fill)
    with pytest.raises(CheckpointError, match="no disk space left"):
        open_repository(NAME).file(WEIGHTS)


@pytest.mark.parametrize("by_another_program", [False, True])
def test_offline_an_uncached_embedder_is_not_taken_for_absent(hub, checkpoint, by_another_program):
    files = files_in(checkpoint("ming/dense") / "model")
    hub.commits[OLD] = files
    for name in files:
        huggingface_hub.hf_hub_download(NAME, name)
    files["campplus.onnx"] = b"never fetched"
    if not by_another_program:
        open_repository(NAME)
    hub.is_down = True
    voices = VoiceEncoder(open_family(open_repository(NAME)), None)
    with pytest.raises(CheckpointError, match=r"campplus\.onnx: no network, and not cached"):
        voices.voices_for(SpeechOptions(ref_audio=(tone(), 24_000), ref_text="A tone."))


@pytest.mark.parametrize("revision", ["main", OLD, OLD[:7]], ids=["branch", "hash", "short hash"])
def test_offline_another_programs_partial_download_is_used(hub, revision):
    huggingface_hub.hf_hub_download(NAME, CONFIG)
    hub.is_down = True
    repository = open_repository(NAME, revision)
    assert repository.revision == OLD
    assert repository.file(CONFIG).read_bytes() == b"{}"


def test_offline_mode_sends_no_request(hub, monkeypatch):
    open_repository(NAME).file(CONFIG)
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository = open_repository(NAME)
    assert repository.file(CONFIG).read_bytes() == b"{}"
    with pytest.raises(CheckpointError, match="no network, and not cached"):
        repository.file(WEIGHTS)
    assert not hub.requests


def test_offline_an_absent_file_is_still_absent(hub):
    open_repository(NAME).file(CONFIG)
    hub.is_down = True
    assert not open_repository(NAME).offers("campplus.onnx")
