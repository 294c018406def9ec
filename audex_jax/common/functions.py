"""What can be known of a user's function: its name, and the revision that the user declares.

Its code is not hashed, because that cannot tell what it returns. It may read a file or a global.
"""

import inspect
import secrets
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

Function = Callable[..., Any]

_tokens: dict[int, str] = {}  # by the id of an object that is alive


def name_of(function: Any) -> str:
    names = (getattr(function, attribute, None) for attribute in ("name", "__name__"))
    return next((name for name in names if isinstance(name, str)), type(function).__name__)


def revision_of(function: Any) -> str | None:
    """The attribute `revision`, with which a user promises that the results do not change."""
    declared = getattr(function, "revision", None)
    revision = str(declared) if isinstance(declared, str | int | float) else None
    # The names `partial` and `transcribe` do not tell two functions apart, so more is added.
    if isinstance(function, partial):
        revision = revision or revision_of(function.func)
        call = (name_of(function.func), function.args, function.keywords)
        return revision and f"{revision} of {call}"
    if inspect.ismethod(function):
        revision = revision or revision_of(function.__self__)
        return revision and f"{revision} of {name_of(function.__self__)}"
    return revision or None


def identity_of(function: Function) -> str:
    """Its name and revision. Without a revision, it equals only itself, within this process."""
    owner = getattr(function, "__self__", function)  # a bound method is new at each access
    return f"{name_of(function)} {revision_of(function) or _token_of(owner)}"


def _token_of(value: object) -> str:
    """A random name that lasts as long as `value`. Its `id` would pass to a later object."""
    token = _tokens.get(id(value), secrets.token_hex(8))
    with suppress(TypeError):  # not every object can be watched
        if id(value) not in _tokens:
            weakref.finalize(value, _tokens.pop, id(value))
            _tokens[id(value)] = token
    return token
