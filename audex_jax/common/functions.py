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
    """The attribute `name` or `__name__`, or else the name of the object's class."""
    for attribute in ("name", "__name__"):
        name = getattr(function, attribute, None)
        if isinstance(name, str):
            return name
    return type(function).__name__


def revision_of(function: Any) -> str | None:
    """The attribute `revision`, with which a user promises that the results do not change."""
    declared = getattr(function, "revision", None)
    revision = str(declared) if isinstance(declared, str | int | float) else None
    # The names `partial` and `transcribe` do not tell two functions apart, so more is added.
    if isinstance(function, partial):
        revision = revision or revision_of(function.func)
        call = (name_of(function.func), function.args, function.keywords)
        return f"{revision} of {call}" if revision else None
    if inspect.ismethod(function):
        revision = revision or revision_of(function.__self__)
        return f"{revision} of {name_of(function.__self__)}" if revision else None
    return revision or None


def identity_of(function: Function) -> str:
    """A key made of the function's name and revision.

    Without a revision, the key matches only this very function, within this process.
    """
    owner = getattr(function, "__self__", function)  # a bound method is new at each access
    return f"{name_of(function)} {revision_of(function) or _token_of(owner)}"


def _token_of(value: object) -> str:
    """A random name that lasts as long as `value`. Its `id` would pass to a later object."""
    if id(value) in _tokens:
        return _tokens[id(value)]
    token = secrets.token_hex(8)
    with suppress(TypeError):  # an object that has no weak references gets a new token each time
        weakref.finalize(value, _tokens.pop, id(value))
        _tokens[id(value)] = token
    return token
