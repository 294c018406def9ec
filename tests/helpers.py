import json
from pathlib import Path

import numpy as np
import pytest

from audex_jax.cli import flags

ROOT = Path(__file__).parents[1]
REFERENCE = ROOT / "tests" / "reference"
TEXT = "Our neighbour sold a brass compass in the rain."


def expected(case):
    return np.load(REFERENCE / case / "expected.npz")


def request_args(case, name):
    requests = json.loads((REFERENCE / case / "case.json").read_text())["requests"]
    return next(request["args"] for request in requests if request["name"] == name)


def relative_error(got, want):
    assert np.shape(got) == np.shape(want)
    return np.abs(np.asarray(got) - want).max() / np.abs(want).max()


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def tone(seconds=1.0, rate=24_000, hertz=220):
    return (0.3 * np.sin(2 * np.pi * hertz * np.arange(int(seconds * rate)) / rate)).astype("f4")


def run_command(command, capsys, *arguments):
    """The exit status, standard output and standard error of a command."""
    with pytest.raises(SystemExit) as stopped:
        flags.run(command, "command", [str(argument) for argument in arguments])
    return stopped.value.code, *capsys.readouterr()
