"""The bytes of weights that a program cannot avoid reading."""

from typing import Any

from flax.traverse_util import flatten_dict

from audex_jax.common.caching import size_in_bytes
from audex_jax.families.base import Family
from modeling.config import MoEConfig
from modeling.weights import ROUTED_EXPERTS, Params

FOR_PROMPTS = ("backbone/", "floor_", "aggregator/")  # a prompt needs no head


def expert_share(family: Family[Any], tokens: int) -> float:
    """Of a layer's experts, how many `tokens` are expected to choose if they choose at random."""
    for layer in family.config.lm.backbone.layers:
        if isinstance(moe := layer.feed_forward, MoEConfig):
            return 1 - (1 - moe.chosen / moe.experts) ** tokens
    return 1.0


def step_bytes(family: Family[Any], params: Params, tokens: int, is_prompt: bool = False) -> float:
    """For one pass of `tokens` through the language model."""
    is_tied, total = family.config.lm.tied_head, 0.0
    for path, leaf in flatten_dict(params, sep="/").items():
        share = 1.0
        if is_prompt and not path.startswith(FOR_PROMPTS):
            continue
        if ROUTED_EXPERTS.fullmatch(path):
            share = expert_share(family, tokens)
        elif path == "embedding/weight":  # a lookup, unless it is also the head
            share = is_tied and family.name in ("audex", "outetts")
        elif path.endswith("codes/weight"):
            share = is_tied and family.name == "higgs"
        elif path.startswith("dit/"):  # too large to stay in a cache between the solver's steps
            share = family.defaults({})["solver_steps"]
        total += share * size_in_bytes(leaf)
    return total
