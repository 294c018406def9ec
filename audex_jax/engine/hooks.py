"""Telling hooks apart by what they compute, whatever they are called."""

import hashlib
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from audex_jax.common.errors import InputError
from audex_jax.common.functions import Function, identity_of, revision_of
from modeling.backbone import BackboneState
from sampling.heads.flow import FlowHead
from sampling.settings import Hooks, Settings, call_hook, keywords_of
from sampling.step import Head

PROBE_CAPACITY = 512
ARGUMENTS = {
    "state": ("state", "step"),
    "settings": ("settings", "step"),
    "logits": ("logits", "step"),
    "guidance": ("conditional", "unconditional", "step"),
}
GUIDANCE_KEYWORDS: dict[str, Any] = {"cfg_scale": np.float32(0), "time": np.float32(0)}


class TracedHooks(NamedTuple):
    """What tells one set of hooks from another."""

    program: str  # a digest of the traced programs with their constants
    callbacks: list[Function]  # the Python behind `jax.pure_callback`, which no trace shows
    compiled: str  # hooks with the same one may share a compiled program

    @property
    def stored(self) -> list[str]:
        """The digest for a fingerprint, and then the one that leaves the callbacks out."""
        with_callbacks = " ".join([self.program, *map(identity_of, self.callbacks)])
        return [with_callbacks, self.program]


def check_signatures(hooks: Hooks) -> None:
    """Raise unless each hook can be called, and each of `extra_args` is taken by one."""
    # A settings hook may read any of them from `settings.extra_args`.
    unused = set() if hooks.settings else set(hooks.extra_args)
    for name, positional in ARGUMENTS.items():
        hook = getattr(hooks, name)
        if hook is None:
            continue
        offered = dict(hooks.extra_args)
        if name == "guidance":
            offered |= GUIDANCE_KEYWORDS
        try:
            keywords = keywords_of(hook, offered)
            inspect.signature(hook).bind(*positional, **keywords)
        except TypeError as error:
            raise InputError(
                f"the {name} hook should take ({', '.join(positional)}), and then only what "
                f"extra_args names: {error}"
            ) from None
        unused -= set(keywords)
    if unused:
        raise InputError(f"no hook has a parameter {min(unused)}, which extra_args names")


def trace_hooks(head: Head, hooks: Hooks, branches: int, settings: Settings) -> TracedHooks:
    """Trace each hook, and check that it returns what it is given."""
    digest = hashlib.sha256()
    callbacks = []
    identities = ""  # of the Python objects that a compiled program would call
    for name in ARGUMENTS:
        hook = getattr(hooks, name)
        if not hook:
            continue
        value = jax.eval_shape(partial(_example_value, name, head, branches, settings))
        offered = _offered_keywords(name, head, settings)
        traced = _trace_hook(hook, [value] * (len(ARGUMENTS[name]) - 1), offered)
        if _layout(traced.out_info) != _layout(value):
            raise InputError(f"the {name} hook must return the structure and shapes it is given")

        digest.update(f"{name} {traced.lower().as_text()}".encode())
        for key in sorted(offered):
            digest.update(key.encode())
        for equation in _equations(traced.jaxpr):
            if equation.primitive.name == "pure_callback":
                callbacks.append(equation.params["callback"].callback_func)
            if "callback" in equation.params:  # it may write to what its hook closes over
                identities += f" {id(hook)}"

    program = digest.hexdigest()[:16] if hooks != Hooks() else ""
    for callback in callbacks:
        identities += f" {[id(part) for part in _parts_of(callback)]} {revision_of(callback)}"
    return TracedHooks(program, callbacks, compiled=program + identities)


def _example_value(name: str, head: Head, branches: int, settings: Settings) -> Any:
    """Return a value like the one that the hook called `name` takes and returns."""
    if name == "state":
        return BackboneState.empty(head.backbone, branches, PROBE_CAPACITY)
    if name == "settings":
        return settings
    shape = head.patch_shape if isinstance(head, FlowHead) else head.logits_shape
    return np.zeros(shape, np.float32)


def _offered_keywords(name: str, head: Head, settings: Settings) -> dict[str, Any]:
    offered: dict[str, Any] = dict(settings.extra_args or {})
    if name == "guidance":
        offered |= GUIDANCE_KEYWORDS
        if head.logits_shape:  # only a flow has a time
            offered["time"] = None
    return offered


def _parts_of(callback: Function) -> list[Any]:
    """Return the objects that it is made of. A hook may put them together anew at each trace."""
    if isinstance(callback, partial):
        return [*_parts_of(callback.func), *callback.args, *callback.keywords.values()]
    if inspect.ismethod(callback):
        return [callback.__func__, callback.__self__]
    if inspect.isfunction(callback):
        captured = inspect.getclosurevars(callback).nonlocals.values()
        return [callback.__code__, *captured, *(callback.__defaults__ or ())]
    return [callback]


def _trace_hook(hook: Callable[..., Any], values: list[Any], offered: dict[str, Any]) -> Any:
    if not offered:  # stored fingerprints hold the text of exactly this program
        return jax.jit(lambda value, step: hook(value, step)).trace(*values, np.int32(0))
    whole = jax.jit(lambda *args, **named: call_hook(hook, *args, **named), keep_unused=True)
    return whole.trace(*values, np.int32(0), **offered)


def _layout(tree: Any) -> tuple[Any, list[tuple[int, ...]]]:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [leaf.shape for leaf in leaves]


def _equations(jaxpr: Any) -> Iterator[Any]:
    """Yield the equations of `jaxpr`, and of every jaxpr within it."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.tree.leaves(equation.params):
            if hasattr(inner, "eqns"):
                yield from _equations(inner)
