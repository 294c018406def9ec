"""From resolved options to a request's arrays and to the plan that is compiled in."""

import hashlib
from dataclasses import fields, replace
from typing import Any

import jax
import numpy as np

from audex_jax.engine.options import SCALARS, Options
from audex_jax.engine.sizes import bucket, padded
from audex_jax.errors import InputError
from modeling.backbone import BackboneState
from sampling.settings import Hooks, Plan, Settings
from sampling.step import Task
from sampling.token_task import TokenTask

ARRAY_TYPES = {float: np.float32, int: np.int32, bool: np.bool_}
MIN_RANKED, MIN_WINDOW, MIN_NOISE, PROBE_CAPACITY = 32, 64, 64, 512


def settings_for(options: Options) -> Settings:
    values: dict[str, Any] = {
        f.name: np.array(options.get(f.name, f.default), ARRAY_TYPES[SCALARS[f.name].kind])
        for f in fields(Settings)
        if f.name in SCALARS
    }
    if (noise := options.get("noise")) is not None:
        values["noise"] = padded(noise, bucket(len(noise), MIN_NOISE))
    return Settings(**values)


def plan_for(task: Task, options: Options, hooks: Hooks | None = None) -> Plan:
    """The least machinery that serves these options, and whatever a hook may make of them."""
    hooks = Hooks() if hooks is None else hooks
    if not isinstance(hooks, Hooks):
        raise InputError(f"hooks should be an audex_jax.Hooks, not {type(hooks).__name__}")
    settings = settings_for(options)
    varied = _settings_varied_by(hooks, settings)
    if foreign := varied - set(options) - {"noise"}:
        raise InputError(
            f"the settings hook changes {min(foreign)}, which this model does not support"
        )
    if hooks.logits and not task.logits_shape:
        raise InputError("this model does not support a logits hook: it has no logits")
    if fixed := varied & {"repetition_window", "repetition_aware_window"}:
        raise InputError(f"a hook cannot change {min(fixed)}; give it as an option")
    if task.logits_shape:
        plan = _token_plan(settings, varied, task.logits_shape[-1])
        if isinstance(task, TokenTask) and not varied & {"allowed_token_min", "allowed_token_max"}:
            ends = (int(settings.allowed_token_min), int(settings.allowed_token_max))
            plan = replace(plan, codes_only=all(end in task.head_rows for end in ends))
    else:
        noise_steps = 0 if settings.noise is None else len(settings.noise)
        plan = Plan(solver_steps=options["solver_steps"], noise_steps=noise_steps)
    if hooks == Hooks():
        return plan
    return replace(plan, hooks=hooks, hooks_digest=hooks_digest(task, hooks, plan.lanes))


def _token_plan(settings: Settings, varied: set[str], vocab_size: int) -> Plan:
    def may_be_on(name: str, is_on: Any) -> bool:
        return name in varied or bool(is_on)

    if settings.top_k > 0 and "top_k" not in varied:
        ranked = min(bucket(int(settings.top_k), MIN_RANKED), vocab_size)
    else:
        ranked = vocab_size * may_be_on("top_p", settings.top_p < 1 or "top_k" in varied)
    penalises = may_be_on("repetition_penalty", settings.repetition_penalty != 1)
    redraws = may_be_on("repetition_aware_sampling", settings.repetition_aware_sampling)
    window = int(
        max(penalises * settings.repetition_window, redraws * settings.repetition_aware_window)
    )
    return Plan(
        lanes=2 if may_be_on("cfg_scale", settings.cfg_scale > 1) else 1,
        ranked=ranked,
        window=window and bucket(window, MIN_WINDOW),
        restricts=may_be_on("allowed_token_min", settings.allowed_token_min >= 0),
        redraws=redraws,
        compacts=may_be_on("compact_sorted_multinomial", settings.compact_sorted_multinomial),
    )


def hooks_digest(task: Task, hooks: Hooks, lanes: int) -> str:
    """A digest of what the hooks compute, constants included, whatever they are called."""
    values = {
        "state": lambda: BackboneState.empty(task.backbone, lanes, PROBE_CAPACITY),
        "settings": lambda: settings_for({}),
        "logits": lambda: np.zeros(task.logits_shape, np.float32),
    }
    digest = hashlib.sha256()
    for name, make in values.items():
        if hook := getattr(hooks, name):
            value = jax.eval_shape(make)
            lowered = jax.jit(lambda value, step: hook(value, step)).lower(value, np.int32(0))
            if _layout(lowered.out_info) != _layout(value):
                raise InputError(
                    f"the {name} hook must return the structure and shapes it is given"
                )
            digest.update(f"{name} {lowered.as_text()}".encode())
    return digest.hexdigest()[:16]


def _layout(tree: Any) -> tuple[Any, list[tuple[int, ...]]]:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [leaf.shape for leaf in leaves]


def _settings_varied_by(hooks: Hooks, settings: Settings) -> set[str]:
    varied: set[str] = set()

    def probe(before: Settings, step: jax.Array) -> None:
        after = hooks.settings(before, step) if hooks.settings else before
        if not isinstance(after, Settings):
            raise InputError(
                "the settings hook must return settings, as from settings.replace(...)"
            )
        names = (field.name for field in fields(Settings))
        varied.update(name for name in names if getattr(after, name) is not getattr(before, name))

    if hooks.settings:
        jax.eval_shape(probe, settings, np.int32(0))
    return varied
