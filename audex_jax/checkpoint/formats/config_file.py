"""Typed access to a checkpoint's JSON files, with errors that name the file and the field."""

import json
import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NoReturn, Self, TypeVar

from audex_jax.common.errors import CheckpointError

T = TypeVar("T")

# No published size comes near this; a larger one is damage, and could exhaust memory.
MAX_SIZE = 2**24


class ConfigFile:
    """A JSON object. A field that is null counts as absent."""

    def __init__(self, fields: Mapping[str, Any], origin: str = "config.json") -> None:
        self.fields = {key: value for key, value in fields.items() if value is not None}
        self.origin = origin

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read a file that holds one JSON object."""
        try:
            fields = json.loads(path.read_bytes(), object_hook=_unwrap_float)
        except OSError as error:
            raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(fields, dict):
            raise CheckpointError(f"{path} should hold a JSON object")
        return cls(fields, str(path))

    def __contains__(self, key: str) -> bool:
        return key in self.fields

    def refuse(self, reason: str) -> NoReturn:
        """Raise a `CheckpointError` that names this file."""
        raise CheckpointError(f"{self.origin}: {reason}")

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """The field, which is required unless there is a default."""
        value = self.fields.get(key, default)
        if value is None:
            self.refuse(f"{key} is missing")
        if kind is float and type(value) is int:
            value = float(str(value))  # a huge one becomes infinity, where `float` would raise
        is_stray_bool = isinstance(value, bool) and kind is not bool  # Python takes it for an int
        if not isinstance(value, kind) or is_stray_bool:
            self.refuse(f"{key} should be of type {kind.__name__}, not {value!r:.60}")
        return value

    def flag(self, key: str, default: bool = False) -> bool:
        return self.get(key, bool, default)

    def size(
        self, key: str, default: int | None = None, *, low: int = 1, high: int = MAX_SIZE
    ) -> int:
        """A whole number from `low` to `high`, both included."""
        value = self.get(key, int, default)
        if not low <= value <= high:
            self.refuse(f"{key} should be from {low} to {high}, not {value}")
        return value

    def sizes(self, key: str, *, low: int = 1) -> tuple[int, ...]:
        """A list of whole numbers; a lone number counts as a list of one."""
        value = self.fields.get(key)
        items = [value] if isinstance(value, int) else self.get(key, list)
        return tuple(ConfigFile({key: item}, self.origin).size(key, low=low) for item in items)

    def positive(self, key: str, default: float | None = None) -> float:
        """A finite number above zero."""
        value = self.get(key, float, default)
        if not 0 < value < math.inf:
            self.refuse(f"{key} should be a positive number, not {value}")
        return value

    def choice(self, key: str, known: Collection[str], default: str | None = None) -> str:
        """A string that is one of `known`."""
        value = self.get(key, str, default)
        if value not in known:
            self.refuse(f"{key} {value!r:.60} is not supported (known: {', '.join(known)})")
        return value

    def section(self, key: str) -> "ConfigFile":
        """A nested object, which is empty if the field is absent."""
        return ConfigFile(self.get(key, dict, {}), f"{self.origin}, {key}")

    def require_divides(self, part: int, whole: int, what: str) -> None:
        """Refuse the fields named in `what` unless `whole` is a multiple of `part`."""
        if whole % part:
            self.refuse(f"{what}: {whole} is not a multiple of {part}")


def _unwrap_float(fields: dict[str, Any]) -> Any:
    """Read `{"__float__": "Infinity"}`, which is how transformers 5 writes infinity."""
    wrapped = fields.get("__float__")
    return float(wrapped) if isinstance(wrapped, str) and len(fields) == 1 else fields
