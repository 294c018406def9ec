"""Presets: the options that a sweep found best, kept in a file."""

import os
from pathlib import Path
from typing import Any

from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath, check_format, write_json
from audex_jax.common.text_files import read_json
from audex_jax.options.schema import SCALARS, Options, checked

PRESET_FORMAT = 1
PRESET_FILE = "preset.json"


def write_preset(path: StrPath, options: Options, **notes: Any) -> Path:
    return write_json(path, {"format": PRESET_FORMAT, **notes, "options": options})


def read_preset(path: StrPath) -> Options:
    """The options in a preset file, or in the preset of a results folder."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"preset should be a file or a folder, not a {type(path).__name__}")
    file = Path(path) / PRESET_FILE if Path(path).expanduser().is_dir() else path
    fields = read_json(file)
    check_format(fields, PRESET_FORMAT, file, "a preset")
    options = fields.get("options")
    # A preset is passed around, so it holds numbers only and can never name a file to open.
    if not isinstance(options, dict) or not set(options) <= set(SCALARS):
        raise InputError(
            f"{file} is not a preset: its options should be among {', '.join(SCALARS)}"
        )
    return checked_in(file, options)


def checked_in(path: StrPath, options: Options) -> Options:
    try:
        return checked(options)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
