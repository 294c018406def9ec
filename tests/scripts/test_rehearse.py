"""The rehearsal: its releases are the published ones, and it runs a user's command on them."""

import re
from dataclasses import replace

import pytest
from click.testing import CliRunner

from scripts import rehearse
from scripts.rehearsal.layouts import LAYOUTS
from scripts.rehearsal.observed import remote_host

exhaustive = pytest.mark.exhaustive


@pytest.mark.parametrize(
    ("alias", "file", "tensors", "values"),
    [
        ("audex-2b", "model-00001-of-00002.safetensors", 227, 2_250_360_832),
        ("audex-2b", "decoder/model.safetensors", 80, 613_758_976),
        ("outetts-0.6b", "model.safetensors", 310, 602_013_696),
        ("outetts-0.6b", ".pth", 252, 73_909_506),
        ("ming-0.5b", "model.safetensors", 1_180, 1_479_454_868),
    ],
)
def test_each_file_has_its_published_size(alias, file, tensors, values):
    files = {}
    for layout in LAYOUTS[alias](is_small=False):
        files |= layout.weights
    [name] = [name for name in files if name.endswith(file)]
    assert len(files[name]) == tensors
    assert sum(tensor.size for tensor in files[name].values()) == values


def test_only_loopback_counts_as_this_machine():
    assert remote_host("socket.connect", (None, ("127.0.0.1", 80))) is None
    assert remote_host("socket.getaddrinfo", ("localhost", 80)) is None
    assert remote_host("socket.connect", (None, ("192.0.2.1", 80))) == "192.0.2.1"
    assert remote_host("socket.getaddrinfo", ("hub.invalid", 443)) == "hub.invalid"


def run_rehearsal(folder, *arguments):
    return CliRunner().invoke(rehearse.main, [*arguments, "--small", "--folder", str(folder)])


@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param(("audex-2b", "--no-eval"), marks=pytest.mark.ci_only),
        pytest.param(
            ("audex-2b", "--no-speak", "--judge", "openai/whisper-tiny"),
            marks=exhaustive,
        ),
        pytest.param(("outetts-0.6b",), marks=exhaustive),
        pytest.param(("ming-0.5b",), marks=exhaustive),
    ],
    ids=" ".join,
)
def test_a_small_release_is_rehearsed_and_every_phase_is_seen(arguments, tmp_path):
    result = run_rehearsal(tmp_path, *arguments)
    assert result.exit_code == 0, result.output
    header, _, row = result.stdout.splitlines()
    assert re.findall(r"\w+", header)[1:] == ["download", "load", "compile", "speech", "whole"]
    peaks = [float(peak) for peak in re.findall(r"([\d.]+) GB", row)]
    assert len(peaks) == 5 and min(peaks) > 0 and max(peaks) == peaks[-1]


@pytest.mark.exhaustive
def test_a_needless_download_fails_the_rehearsal(tmp_path, monkeypatch):
    (layout,) = LAYOUTS["audex-2b"](is_small=True)
    stricter = replace(layout, unneeded_weights=tuple(layout.weights))
    monkeypatch.setitem(LAYOUTS, "audex-2b", lambda is_small: [stricter])
    result = run_rehearsal(tmp_path, "audex-2b", "--no-eval")
    assert result.exit_code == 1 and "model-00001-of-00002.safetensors for nothing" in result.output
