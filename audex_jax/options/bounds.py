"""Checking that a scalar has the right type and lies in its range."""

import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np

from audex_jax.common.errors import InputError
from sampling.declarations import MAX_COUNT


@dataclass(frozen=True)
class Number:
    """The type and the range of a number."""

    kind: type
    low: float
    high: float
    excludes_low: bool = False

    def check(self, name: str, value: Any) -> Any:
        """Return `value` as a plain number, or raise an `InputError` that mentions `name`."""
        if getattr(value, "shape", None) == ():
            value = value.item()
        if self.kind is int and isinstance(value, float) and value.is_integer():
            value = int(value)
        if not self._accepts(value):
            raise InputError(f"{name} should be {self}, not {value!r:.40}")
        return self.kind(value)

    def _accepts(self, value: Any) -> bool:
        number_type = numbers.Integral if self.kind is int else numbers.Real
        if isinstance(value, bool) or not isinstance(value, number_type):
            return False
        if self.excludes_low and value == self.low:
            return False
        return self.low <= value <= self.high  # type: ignore[operator]

    def __str__(self) -> str:
        noun = "a whole number" if self.kind is int else "a number"
        if self.excludes_low:
            return f"{noun} above {self.low} and at most {self.high}"
        return f"{noun} from {self.low} to {self.high}"


@dataclass(frozen=True)
class Switch:
    """A value that is True or False."""

    kind: type = bool

    def check(self, name: str, value: Any) -> bool:
        """Return `value` as a plain bool, or raise an `InputError` that mentions `name`."""
        if not isinstance(value, bool | np.bool_):
            raise InputError(f"{name} should be {self}, not {value!r:.40}")
        return bool(value)

    def __str__(self) -> str:
        return "True or False"


POSITIVE_COUNT = Number(int, 1, MAX_COUNT)


def optional_count(name: str, value: Any) -> int | None:
    """Return `value` as a positive whole number, or None if it is None."""
    return None if value is None else POSITIVE_COUNT.check(name, value)
