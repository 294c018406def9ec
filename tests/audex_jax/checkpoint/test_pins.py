"""The weights that load are those that were asked for, or the user is told."""

import json
import logging
import re

import numpy as np
import pytest
from huggingface_hub import constants

from audex_jax import CheckpointError, InputError
from audex_jax.api.opening import open_model
from audex_jax.checkpoint.hub.repository import open_repository
from audex_jax.checkpoint.saving.conversion import write_conversion
from audex_jax.families import RELEASES, find_model
from audex_jax.families.audex import speech_encoder
from audex_jax.families.base import Parts
from audex_jax.families.outetts import codec as dac
from scripts.rehearsal.hub import files_in

LATEST = "b" * 40  # a commit that is nobody's pin
CONFIG = "config.json"
FILES = {CONFIG: b"{}"}
AUDEX = RELEASES["audex-2b"]
XCODEC2_PIN = "64bd034d12d441299cdd535b15c33efd6ccdf252"


@pytest.fixture
def hub(empty_hub):
    """A hub that has Audex's main branch, and not its pinned commit."""
    empty_hub.publish(AUDEX.hub_id, LATEST, FILES)
    return empty_hub


def advice_in(error):
    """The argument that an error says to give, as a dict."""
    name, value = re.search(r'give (\w+)="(.+?)" \(--\1 \2\)', str(error.value)).groups()
    return {name: value}


def warnings_in(caplog):
    return [record.message for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_missing_pin_is_an_error_whose_advice_works(hub):
    with pytest.raises(CheckpointError, match=AUDEX.commit) as error:
        find_model("audex-2b")
    assert advice_in(error) == {"revision": "main"}
    assert find_model("audex-2b", **advice_in(error)).revision == LATEST


def test_offline_a_cached_main_is_offered_and_not_taken(hub):
    find_model("audex-2b", "main").file(CONFIG)
    hub.is_down = True
    with pytest.raises(CheckpointError, match="no network") as error:
        find_model("audex-2b")
    assert find_model("audex-2b", **advice_in(error)).revision == LATEST


@pytest.mark.parametrize("fault", ["no network", "hf auth login"])
def test_main_is_not_offered_when_it_would_fail_too(hub, fault):
    hub.is_down = fault == "no network"
    hub.faults = [403]
    with pytest.raises(CheckpointError, match=fault) as error:
        find_model("audex-2b")
    assert "main" not in str(error.value)


def test_a_mirror_cannot_pass_main_off_as_a_commit(hub, monkeypatch):
    monkeypatch.setattr(hub, "commit_of", lambda request: LATEST)
    with pytest.raises(CheckpointError, match='revision="main"'):
        find_model("audex-2b")
    with pytest.raises(CheckpointError, match=f"answers with the commit {LATEST}"):
        open_repository(AUDEX.hub_id, AUDEX.commit)


@pytest.mark.parametrize("fault", ["no network", "offline mode", "answers 503", "answers 404"])
def test_an_unchecked_branch_names_its_cached_commit(hub, caplog, monkeypatch, fault):
    open_repository(AUDEX.hub_id).file(CONFIG)
    assert not warnings_in(caplog)
    hub.is_down = fault == "no network"
    hub.faults = [503 if "503" in fault else 404]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", fault == "offline mode")
    assert open_repository(AUDEX.hub_id).revision == LATEST
    (warning,) = [message for message in warnings_in(caplog) if "cached commit" in message]
    assert LATEST in warning
    assert fault in warning


@pytest.mark.parametrize(
    ("alias", "commit", "earlier_revision"),
    [
        ("outetts-0.6b", "e7bcd87b0ca47fd8c46317c8f745a5e4e19c7b5c", "e7bcd87"),
        ("outetts-1b", "f445d0d301c7fc9e47fd545eb9f9d2912afe7a77", "f445d0d"),
        ("drama-3-int4", "a6f588691a13b6607cb09f9800556487ab7aa0fe", "main"),
    ],
)
def test_a_pin_finds_what_an_earlier_release_downloaded(
    hub, caplog, alias, commit, earlier_revision
):
    hub.publish(RELEASES[alias].hub_id, commit, FILES)
    earlier = find_model(alias, earlier_revision)
    earlier.file(CONFIG)
    hub.is_down = True
    assert RELEASES[alias].commit == commit
    assert find_model(alias).fingerprint == earlier.fingerprint
    assert not warnings_in(caplog)


def test_the_advice_for_outetts_codec_reaches_the_codec(hub, checkpoint):
    case = checkpoint("outetts/qwen3")
    hub.publish(dac.REPOSITORY, "c" * 40, files_in(case / "codec"))
    with pytest.raises(CheckpointError, match=dac.COMMIT) as error:
        open_model(case / "model", None, Parts())
    opened = open_model(case / "model", None, Parts(**advice_in(error)))
    assert opened.codec.checked_tensors()
    assert hub.downloaded(dac.REPOSITORY) == {dac.FILE}


def test_xcodec2_is_pinned_and_its_advice_reaches_it(hub, checkpoint, dense, monkeypatch):
    levels = dense.config.codec.levels
    monkeypatch.setattr(speech_encoder, "LEVELS", levels)
    config = {"model_type": "xcodec2", "quantization_levels": levels}
    files = {CONFIG: json.dumps(config).encode()}

    def commit_of_encoder(**parts):
        model = open_model(checkpoint("audex/dense") / "model", None, Parts(**parts))
        model.family.network("encoder")
        return hub.requests[-1].revision

    hub.publish(speech_encoder.XCODEC2, LATEST, files)
    with pytest.raises(CheckpointError, match=XCODEC2_PIN) as error:
        commit_of_encoder()
    assert commit_of_encoder(**advice_in(error)) == LATEST
    hub.commits[XCODEC2_PIN] = files
    assert commit_of_encoder() == XCODEC2_PIN


def test_an_unknown_codec_is_not_replaced_by_xcodec2(hub, checkpoint, tmp_path):
    (tmp_path / CONFIG).write_text(json.dumps({"model_type": "encodec"}))
    model = open_model(checkpoint("audex/dense") / "model", None, Parts(codec=tmp_path))
    with pytest.raises(CheckpointError, match=r"'encodec' is not supported .*xcodec2"):
        model.family.network("encoder")


def test_a_folder_named_like_a_hub_id_does_not_replace_an_alias(hub, tmp_path, monkeypatch):
    hub.commits[AUDEX.commit] = FILES
    (tmp_path / AUDEX.hub_id).mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    assert find_model("audex-2b").revision == AUDEX.commit
    assert find_model("audex-2b", "main").revision == LATEST
    assert find_model(AUDEX.hub_id).folder == tmp_path / AUDEX.hub_id


def test_a_model_folder_that_an_alias_hides_is_pointed_out(tmp_path, monkeypatch, caplog):
    folder = tmp_path / "audex-nano"
    folder.mkdir()
    monkeypatch.chdir(tmp_path)
    find_model("audex-nano")
    assert not warnings_in(caplog)
    (folder / CONFIG).write_text("{}")
    assert find_model("audex-nano").folder != folder
    assert "give ./audex-nano" in caplog.text
    assert find_model("./audex-nano").folder == folder


@pytest.mark.slow
def test_a_converted_model_refuses_experts_that_it_would_not_read(checkpoint, tmp_path):
    published = open_repository(checkpoint("drama/q4") / "model")
    params = {"weight": np.zeros(1)}
    unset = dict.fromkeys(("codec", "experts", "mesh", "fingerprint"))
    converted = write_conversion(tmp_path / "converted", published, None, params, **unset)
    with pytest.raises(InputError, match="holds the experts that it was converted with"):
        open_model(converted, None, Parts(experts=tmp_path))
