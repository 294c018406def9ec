"""A zip archive that torch did not write."""

import zipfile

import pytest

from audex_jax import CheckpointError
from audex_jax.checkpoint.formats.torch_file import TorchFile


def test_an_archive_without_a_pickle_is_refused_with_a_reason(tmp_path):
    with zipfile.ZipFile(tmp_path / "codec.pth", "w") as archive:
        archive.writestr("README.md", "No tensors here.")
    with pytest.raises(CheckpointError, match=r"cannot read .*codec\.pth: it holds no data\.pkl"):
        TorchFile(tmp_path / "codec.pth")
