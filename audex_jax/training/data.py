"""Reading a run's rows, and splitting them into a train set and a validation set."""

import math
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from audex_jax.audio.clips import MAX_ENCODED_SECONDS, is_audio, read_clip
from audex_jax.common.errors import InputError, located
from audex_jax.common.files import StrPath
from audex_jax.data.readers import iterate_python_rows, read_records
from audex_jax.data.records import ManifestOptions
from audex_jax.options.bounds import Number
from audex_jax.training.rows import (
    PreferencePair,
    TrainingRow,
    parse_manifest_row,
    parse_python_row,
)

Data = StrPath | Iterable[Any]  # a manifest, or rows

DEFAULT_VALIDATION_SHARE = 0.05


class Splits(NamedTuple):
    """The rows to learn from, and those to validate on."""

    train: list[TrainingRow]
    validation: list[TrainingRow]


def read_splits(
    data: Data,
    validation: Data | float | None,
    options: ManifestOptions,
    *,
    seed: int,
    prompts: bool = False,
) -> Splits:
    """Read `data`. `validation` is other data, or the share of the rows to draw at random."""
    rows = read_rows(data, options, prompts=prompts)
    if not isinstance(validation, int | float | None):
        return Splits(train=rows, validation=read_rows(validation, options, prompts=prompts))

    share = Number(float, 0, 0.5).check("validation", validation or 0)
    shuffled_indices = np.random.default_rng(seed).permutation(len(rows))
    validation_indices = set(shuffled_indices[: math.floor(share * len(rows))])
    return Splits(
        train=[row for index, row in enumerate(rows) if index not in validation_indices],
        validation=[row for index, row in enumerate(rows) if index in validation_indices],
    )


def read_rows(
    data: Data, options: ManifestOptions | None = None, *, prompts: bool = False
) -> list[TrainingRow]:
    """Read every row, and validate all that can be validated without a model.

    Rows that are `prompts` need only a text, and may hold a pair of takes.
    """
    options = options or ManifestOptions()
    if isinstance(data, str | os.PathLike):
        data_name = f"{data}"
        rows = _read_manifest_rows(data, options, prompts)
    else:
        data_name = "the data"
        rows = _read_python_rows(data, options, prompts)
    if not rows:
        raise InputError(f"{data_name} has no rows")
    return rows


def _read_manifest_rows(
    path: StrPath, options: ManifestOptions, prompts: bool
) -> list[TrainingRow]:
    rows = []
    for record in read_records(path, options):
        with located(record.origin):
            row = parse_manifest_row(record, is_prompt=prompts)
            _check_audio_is_readable(row)
        rows.append(row)
    return rows


def _read_python_rows(
    entries: Iterable[Any], options: ManifestOptions, prompts: bool
) -> list[TrainingRow]:
    rows = []
    for index, entry in enumerate(iterate_python_rows(entries)):
        origin = f"row {index}"
        with located(origin):
            row = parse_python_row(entry, origin, options.column, is_prompt=prompts)
            _check_audio_is_readable(row)
        rows.append(row)
    return rows


def _check_audio_is_readable(row: TrainingRow) -> None:
    takes = row.spoken if isinstance(row.spoken, PreferencePair) else [row.spoken]
    for take in takes:
        if is_audio(take):
            read_clip(take, MAX_ENCODED_SECONDS)
