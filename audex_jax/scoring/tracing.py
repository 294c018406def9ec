"""What the backbone computes at each token of a prompt and its speech."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict
from jaxtyping import Array, Float

from audex_jax.common.errors import InputError
from audex_jax.common.sizes import bucket, padded
from audex_jax.scoring.examples import MIN_LENGTH, Example
from audex_jax.text.tokenizer import PromptTokenizer
from modeling.backbone import Backbone, BackboneState
from modeling.jit import PlatformJit
from modeling.ops.recurrences import RecurrentState
from modeling.weights import Params
from sampling.step import Head, Rows


@dataclass(frozen=True, eq=False, repr=False)
class Trace:
    """Each dict is keyed by a layer's index, and holds the layers that have such a thing."""

    tokens: list[str]
    prompt_length: int  # the speech begins at this token
    residuals: dict[int, Float[np.ndarray, "T D"]]  # after the layer
    attention: dict[int, Float[np.ndarray, "heads T T"]]  # by query, and then by key
    routing: dict[int, Float[np.ndarray, "T experts"]]  # zero for an expert that was not chosen
    state_norms: dict[int, Float[np.ndarray, "T heads"]]  # Frobenius, after the token

    def __repr__(self) -> str:
        kinds = ("residuals", "attention", "routing", "state_norms")
        held = ", ".join(f"{len(getattr(self, kind))} {kind}" for kind in kinds)
        return f"Trace({len(self.tokens)} tokens; layers with {held})"


def trace(
    head: Head, params: Params, example: Example, tokenizer: PromptTokenizer, layers: Any
) -> Trace:
    count, length = len(head.backbone.layers), example.start + example.steps
    chosen = np.ravel(range(count) if layers is None else layers)
    if chosen.dtype.kind != "i" or not all(-count <= index < count for index in chosen):
        raise InputError(f"layers should be indices below {count}, not {layers!r:.60}")
    rows = jax.tree.map(partial(padded, size=bucket(length, MIN_LENGTH)), example.rows)
    found: dict[str, dict[int, Any]] = {"residual": {}, "attention": {}, "routing": {}, "norm": {}}
    recorded = _token_by_token(head, tuple(sorted({*map(int, chosen % count)})), params, rows)
    for (index, kind), values in sorted(recorded.items()):
        own = np.asarray(values[:length])
        found[kind][index] = own[:, :, 0, :length].swapaxes(0, 1) if kind == "attention" else own
    for kind in ("residual", "routing"):
        found[kind] = {index: values[:, 0] for index, values in found[kind].items()}
    return Trace(_labels(example, tokenizer), example.start, *found.values())


@partial(PlatformJit, static_argnums=(0, 1))
def _token_by_token(
    head: Head, layers: tuple[int, ...], params: Params, rows: Rows
) -> dict[tuple[int, str], Array]:
    """A parallel pass would never form the recurrent state after each token."""
    inputs = head.embed(params, jax.tree.map(lambda own: own[None, None], rows))[0, 0]
    apply = partial(Backbone(head.backbone).apply, mutable="intermediates")

    def advance(state: BackboneState, x: Float[Array, " D"]) -> tuple[BackboneState, Any]:
        (_, state), sown = apply({"params": params["backbone"]}, x[None, None], state)
        seen = {}
        for index in layers:
            for path, (value,) in flatten_dict(sown["intermediates"][f"layer_{index}"]).items():
                seen[index, path[-1]] = value[0]
            if isinstance(own := state.layers[index], RecurrentState):
                seen[index, "norm"] = jnp.linalg.norm(own.ssm[0], axis=(-2, -1)).reshape(-1)
        return state, seen

    return jax.lax.scan(advance, BackboneState.empty(head.backbone, 1, len(inputs)), inputs)[1]


def _labels(example: Example, tokenizer: PromptTokenizer) -> list[str]:
    """A row that is no token of the vocabulary is named for what it holds."""
    prompt = [tokenizer.label(int(own)) if own >= 0 else "<audio>" for own in example.prompt.ids]
    if isinstance(example.sampled, np.ndarray) and example.sampled.ndim == 1:
        return prompt + list(map(tokenizer.label, example.sampled.tolist()))
    return prompt + [f"<step {step}>" for step in range(example.steps)]
