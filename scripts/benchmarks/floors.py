"""The bytes of weights that a program cannot avoid reading."""

from typing import Any

from flax.traverse_util import flatten_dict

from audex_jax.common.caching import size_in_bytes
from audex_jax.families.base import Family
from modeling.config import MoEConfig
from modeling.weights import ROUTED_EXPERTS, Params
from sampling.heads.token import TokenHead

PREFILL_PATHS = ("backbone/", "floor_", "aggregator/")  # a prompt needs no head


def expert_share(family: Family[Any], tokens: int) -> float:
    """The share of a layer's experts that so many tokens choose, if they choose at random."""
    for layer in family.config.lm.backbone.layers:
        moe = layer.feed_forward
        if isinstance(moe, MoEConfig):
            return 1 - (1 - moe.chosen / moe.experts) ** tokens
    return 1.0


def step_bytes(
    family: Family[Any],
    params: Params,
    tokens: int,
    is_prompt: bool = False,
    codes_only: bool = False,
) -> float:
    """The bytes of weights that one pass of so many tokens through the language model reads.

    With `codes_only`, nothing but the codec's tokens may be sampled.
    """
    total = 0.0
    for path, leaf in flatten_dict(params, sep="/").items():
        if is_prompt and not _is_needed_for_prompt(family, path):
            continue
        total += _times_read(family, path, tokens, codes_only) * size_in_bytes(leaf)
    return total


def _is_needed_for_prompt(family: Family[Any], path: str) -> bool:
    """Whether the state after a prompt needs this parameter. The last feed-forward adds nothing."""
    last_layer = f"backbone/layer_{len(family.config.lm.backbone.layers) - 1}"
    is_last_feed_forward = path.startswith((f"{last_layer}/mlp/", f"{last_layer}/moe/"))
    return path.startswith(PREFILL_PATHS) and not is_last_feed_forward


def _times_read(family: Family[Any], path: str, tokens: int, codes_only: bool) -> float:
    """How often a pass reads the parameter at `path`. It is a fraction if only a part is read."""
    is_tied = family.config.lm.tied_head
    head = family.head
    if isinstance(head, TokenHead) and path == ("embedding/weight" if is_tied else "head/weight"):
        return len(head.head_rows) / head.lm.vocab_size if codes_only else 1
    if ROUTED_EXPERTS.fullmatch(path):
        return expert_share(family, tokens)
    if path == "embedding/weight":  # which is only looked up in
        return 0
    if path.endswith("codes/weight"):
        return 1 if is_tied and family.name == "higgs" else 0
    if path.startswith("dit/"):  # too large to stay in a cache between the solver's steps
        return family.defaults({})["solver_steps"]
    return 1
