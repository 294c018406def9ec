"""The `.pth` reader builds tensors and plain containers, and nothing else."""

import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from audex_jax import CheckpointError
from audex_jax.checkpoint.formats.torch_file import TorchFile


@pytest.fixture
def state():
    base = torch.arange(24.0).reshape(4, 6)
    tensors = torch.nn.Conv1d(2, 3, 4).state_dict()  # an OrderedDict with attributes
    tensors.update(
        view=base[1:, ::2].T, half=base.bfloat16(), trained=torch.nn.Parameter(base), one=base[2, 2]
    )
    return tensors


@pytest.mark.parametrize("wrapped", [False, True])
def test_it_reads_what_torch_wrote(tmp_path, state, wrapped):
    torch.save(
        {"state_dict": state, "metadata": {"kwargs": {"rates": [2]}}} if wrapped else state,
        tmp_path / "a.pth",
    )
    file = TorchFile(tmp_path / "a.pth")
    assert list(file.names) == list(state)
    for name, tensor in state.items():
        assert np.array_equal(file.read(name).astype("f4"), tensor.detach().float().numpy())


def test_code_is_refused_and_not_run(tmp_path):
    class Toucher:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    torch.save({"state_dict": {}, "extra": Toucher()}, tmp_path / "a.pth")
    with pytest.raises(CheckpointError, match="only tensors and plain containers"):
        TorchFile(tmp_path / "a.pth")
    assert not (tmp_path / "touched").exists()


def test_a_truncated_file(tmp_path, state):
    torch.save(state, file := tmp_path / "a.pth")
    file.write_bytes(file.read_bytes()[:-200])
    with pytest.raises(CheckpointError, match="truncated"):
        TorchFile(file)


def test_a_damaged_pickle_gives_tensors_or_an_error_of_ours(tmp_path, state):
    torch.save(state, file := tmp_path / "a.pth")
    with zipfile.ZipFile(file) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    rng, refused = np.random.default_rng(0), 0
    for _ in range(400):
        pickled = bytearray(members["a/data.pkl"])
        pickled[rng.integers(len(pickled))] = rng.integers(256)
        with zipfile.ZipFile(file, "w") as archive:
            for name, content in (members | {"a/data.pkl": bytes(pickled)}).items():
                archive.writestr(name, content)
        try:
            damaged = TorchFile(file)
            assert all(damaged.read(name).size <= 24 for name in damaged.names)
        except CheckpointError:
            refused += 1
    assert 100 < refused < 400
