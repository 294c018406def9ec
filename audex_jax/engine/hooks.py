"""Telling hooks apart by what they compute, whatever they are called."""

import hashlib
import inspect
import secrets
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from audex_jax.common.errors import InputError
from audex_jax.common.functions import function_digest
from modeling.backbone import BackboneState
from sampling.heads.flow import FlowHead
from sampling.settings import Hooks, Settings, call_hook, keywords_of
from sampling.step import Head

PROBE_CAPACITY, PROCESS = 512, secrets.token_hex(8)
ARGUMENTS = {
    "state": ("state", "step"),
    "settings": ("settings", "step"),
    "logits": ("logits", "step"),
    "guidance": ("conditional", "unconditional", "step"),
}
FOR_GUIDANCE: dict[str, Any] = {"cfg_scale": np.float32(0), "time": np.float32(0)}


class Digests(NamedTuple):
    compiled: str  # hooks with the same one may share a compiled program
    stored: list[str]  # for a fingerprint, and then what earlier versions used


def check_signatures(hooks: Hooks) -> None:
    unread = set() if hooks.settings else set(hooks.extra_args)  # it may read `settings.extra_args`
    for name, positional in ARGUMENTS.items():
        if (hook := getattr(hooks, name)) is None:
            continue
        offered = {**hooks.extra_args, **(FOR_GUIDANCE if name == "guidance" else {})}
        try:
            keywords = keywords_of(hook, offered)
            inspect.signature(hook).bind(*positional, **keywords)
        except TypeError as error:
            raise InputError(
                f"the {name} hook should take ({', '.join(positional)}), and then only what "
                f"extra_args names: {error}"
            ) from None
        unread -= set(keywords)
    if unread:
        raise InputError(f"no hook has a parameter {min(unread)}, which extra_args names")


def hooks_digests(head: Head, hooks: Hooks, branches: int, settings: Settings) -> Digests:
    """Of the traced programs with their constants, and of the Python that they call back."""
    shape = head.patch_shape if isinstance(head, FlowHead) else head.logits_shape
    values: dict[str, Callable[[], Any]] = {
        "state": lambda: BackboneState.empty(head.backbone, branches, PROBE_CAPACITY),
        "settings": lambda: settings,
        "logits": lambda: np.zeros(shape, np.float32),
        "guidance": lambda: np.zeros(shape, np.float32),
    }
    digest, called, identities = hashlib.sha256(), "", ""
    for name, make in values.items():
        if hook := getattr(hooks, name):
            value, offered = jax.eval_shape(make), dict[str, Any](settings.extra_args or {})
            if name == "guidance":
                offered |= FOR_GUIDANCE | ({"time": None} if head.logits_shape else {})
            traced = _traced(hook, [value] * (len(ARGUMENTS[name]) - 1), offered)
            if _layout(traced.out_info) != _layout(value):
                raise InputError(
                    f"the {name} hook must return the structure and shapes it is given"
                )
            digest.update(f"{name} {traced.lower().as_text()}".encode())
            for key in sorted(offered):
                digest.update(key.encode())
            for equation in _equations(traced.jaxpr):
                if equation.primitive.name == "pure_callback":
                    function = equation.params["callback"].callback_func
                    called += function_digest(function) or f"{PROCESS} {id(function)}"
                if "callback" in equation.params:  # it may write to what its own hook closes over
                    identities += f" {id(hook)}"
    program = digest.hexdigest()[:16] if hooks != Hooks() else ""
    digest.update(called.encode())
    whole = digest.hexdigest()[:16] if called else program
    return Digests(whole + identities, [whole, program])


def _traced(hook: Callable[..., Any], values: list[Any], offered: dict[str, Any]) -> Any:
    if not offered:  # stored fingerprints hold the text of exactly this program
        return jax.jit(lambda value, step: hook(value, step)).trace(*values, np.int32(0))
    whole = jax.jit(lambda *own, **named: call_hook(hook, *own, **named), keep_unused=True)
    return whole.trace(*values, np.int32(0), **offered)


def _layout(tree: Any) -> tuple[Any, list[tuple[int, ...]]]:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [leaf.shape for leaf in leaves]


def _equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.tree.leaves(equation.params):
            if hasattr(inner, "eqns"):
                yield from _equations(inner)
