"""The digest of the package's source, which every `Provenance` holds."""

from pathlib import Path

import pytest

from audex_jax.common.provenance import Provenance


def test_unchanged_source_is_not_read_again(monkeypatch):
    first = Provenance(name="model")
    monkeypatch.setattr(Path, "read_bytes", lambda path: pytest.fail(f"{path} was read again"))
    assert Provenance(name="model") == first
