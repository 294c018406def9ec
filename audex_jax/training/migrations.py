"""Turning the record of a run that an earlier release began into today's form."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any


def upgrade_run_record(
    stored: Mapping[str, Any], curve_names: Iterable[str], fingerprints: Sequence[str]
) -> dict[str, Any]:
    """The content of a `training.json`, as today's release would have written it.

    Args:
        stored: What the file holds.
        curve_names: The keys of today's curves.
        fingerprints: `tts.fingerprints()`, of the model that is to go on with the run.
    """
    record = dict(stored)

    # The first release had one objective and one optimiser, and kept only the losses.
    for name in ("method", "loss", "optimizer"):
        record.setdefault(name, None)
    for name in curve_names:
        record.setdefault(name, {})

    # Earlier releases may have given the same weights another fingerprint.
    fingerprint, *former_fingerprints = fingerprints
    if record.get("weights") in former_fingerprints:
        record["weights"] = fingerprint
    return record
