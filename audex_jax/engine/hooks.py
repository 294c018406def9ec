"""Telling hooks apart by what they compute, whatever they are called."""

import hashlib
import inspect
import pickle
import secrets
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import cloudpickle
import jax
import numpy as np

from audex_jax.common.errors import InputError
from modeling.backbone import BackboneState
from sampling.settings import Hooks, Settings
from sampling.step import Head

PROBE_CAPACITY, PROCESS = 512, secrets.token_hex(8)


class Digests(NamedTuple):
    compiled: str  # hooks with the same one may share a compiled program
    stored: list[str]  # for a fingerprint, and then what earlier versions used


def hooks_digests(head: Head, hooks: Hooks, branches: int, settings: Settings) -> Digests:
    """Of the traced programs with their constants, and of the Python that they call back."""
    values = {
        "state": lambda: BackboneState.empty(head.backbone, branches, PROBE_CAPACITY),
        "settings": lambda: settings,
        "logits": lambda: np.zeros(head.logits_shape, np.float32),
    }
    digest, called, identities = hashlib.sha256(), b"", ""
    for name, make in values.items():
        if hook := getattr(hooks, name):
            value = jax.eval_shape(make)
            traced = jax.jit(lambda value, step: hook(value, step)).trace(value, np.int32(0))
            if _layout(traced.out_info) != _layout(value):
                raise InputError(
                    f"the {name} hook must return the structure and shapes it is given"
                )
            digest.update(f"{name} {traced.lower().as_text()}".encode())
            for equation in _equations(traced.jaxpr):
                if equation.primitive.name == "pure_callback":
                    called += _content(equation.params["callback"].callback_func)
                if "callback" in equation.params:  # it may write to what its own hook closes over
                    identities += f" {id(hook)}"
    program = digest.hexdigest()[:16] if hooks != Hooks() else ""
    digest.update(called)
    whole = digest.hexdigest()[:16] if called else program
    return Digests(whole + identities, [whole, program])


def _layout(tree: Any) -> tuple[Any, list[tuple[int, ...]]]:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [leaf.shape for leaf in leaves]


def _equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.tree.leaves(equation.params):
            if hasattr(inner, "eqns"):
                yield from _equations(inner)


def _content(function: Callable[..., Any]) -> bytes:
    """What cannot be pickled is equal only to itself, in this process."""
    source = b""
    with suppress(OSError, TypeError):  # a function that can be imported is pickled by its name
        source = inspect.getsource(function).encode()
    try:
        return source + cloudpickle.dumps(function)
    except (pickle.PicklingError, TypeError):
        return f"{PROCESS} {id(function)}".encode()
