"""Presets: all that a sweep's leading cell spoke with, kept in a file."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from audex_jax.common.errors import InputError, located
from audex_jax.common.files import StrPath, check_format, write_json
from audex_jax.common.text_files import read_json
from audex_jax.options.schema import OPTIONS, SCALARS, Options, scalars_in
from audex_jax.options.validation import validate_options

PRESET_FORMAT = 2  # format 1 has only numeric options, and reads as it is
PRESET_FILE = "preset.json"
# A preset is passed around, so none of its options can name a file to open.
HELD_OPTIONS = (*SCALARS, *(name for name, option in OPTIONS.items() if option.is_in_presets))
VOICE_SOURCES = ("speaker", "ref_audio", "ref_frames", "speaker_embedding")


@dataclass(frozen=True)
class Preset:
    """The content of a preset file."""

    options: Options = field(default_factory=dict)  # a voice is the content of a voice file
    extra_args: Options = field(default_factory=dict)  # of the hooks
    # A training run's folder. False is no adapter, and None is whichever the model has.
    adapter: str | Literal[False] | None = None
    adapter_digest: str | None = None
    weights: str | None = None  # the fingerprint, if the cell had weights that no folder holds
    needs: list[str] = field(default_factory=list)  # options that no file can hold, such as hooks

    def under(self, overrides: Mapping[str, Any]) -> Options:
        """Return its options, with `overrides` in their place and without the key `preset`."""
        overrides = {name: value for name, value in overrides.items() if value is not None}
        if missing := [name for name in self.needs if name not in overrides]:
            raise InputError(
                f"the preset's cell spoke with {' and '.join(missing)}, which a file cannot hold; "
                "give that beside the preset"
            )
        options = self.options | self.extra_args
        if any(name in overrides for name in VOICE_SOURCES):
            options = {name: options[name] for name in options if name not in VOICE_SOURCES}
        if "min_steps" in options and "max_steps" in overrides:
            max_steps = SCALARS["max_steps"].check("max_steps", overrides["max_steps"])
            options["min_steps"] = min(options["min_steps"], max_steps)
        return {name: value for name, value in (options | overrides).items() if name != "preset"}


def write_preset(path: StrPath, preset: Preset, **notes: Any) -> Path:
    """Write a preset file. `notes` are further keys, for people to read."""
    return write_json(path, {"format": PRESET_FORMAT, **notes, **vars(preset)})


def read_preset(path: StrPath) -> Preset:
    """Read a preset file, or the preset of a results folder."""
    from pydantic import TypeAdapter, ValidationError  # slow to import

    if not isinstance(path, str | os.PathLike):
        raise InputError(f"preset should be a file or a folder, not a {type(path).__name__}")
    file = Path(path) / PRESET_FILE if Path(path).expanduser().is_dir() else path
    fields = read_json(file)
    check_format(fields, PRESET_FORMAT, file, "a preset")
    options = fields.get("options")
    if not isinstance(options, dict) or not set(options) <= set(HELD_OPTIONS):
        raise InputError(
            f"{file} is not a preset: its options should be among {', '.join(HELD_OPTIONS)}"
        )
    try:
        preset = TypeAdapter(Preset).validate_python(fields)
    except ValidationError as error:
        raise InputError(f"{file} is damaged: its {error.errors()[0]['loc'][0]} is wrong") from None
    if not _is_inline(options.get("speaker", [])):
        raise InputError(
            f"{file} is not a preset: its speaker should be a name or a list of voices"
        )
    if not all(isinstance(value, int | float) for value in preset.extra_args.values()):
        raise InputError(f"{file} is not a preset: its extra_args should be numbers")
    with located(str(file)):
        validate_options(scalars_in(options))
    return preset


def _is_inline(speaker: Any) -> bool:
    """Whether `speaker` is a name or a list of voices, rather than a path."""
    if isinstance(speaker, str):
        return not re.search(r"[/\\.~]", speaker)
    return isinstance(speaker, list) and all(isinstance(voice, dict) for voice in speaker)


def without_preset(arguments: Mapping[str, Any]) -> Options:
    """Return the `arguments` of `speak`, with the options of their `preset` spelt out."""
    if arguments.get("preset") is None:
        return dict(arguments)
    return read_preset(arguments["preset"]).under(arguments)
