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
    """What `TTS.trace` recorded. Each dict holds the layers that have such a thing, by index."""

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
    """Take `example` through the backbone, and keep what the `layers` of these indices compute."""
    length = example.start + example.steps
    rows = jax.tree.map(partial(padded, size=bucket(length, MIN_LENGTH)), example.rows)
    indices = _layer_indices(layers, count=len(head.backbone.layers))
    recorded = _token_by_token(head, indices, params, rows)

    def by_layer(kind: str) -> dict[int, np.ndarray]:
        layers_with_it = [index for index in indices if (index, kind) in recorded]
        return {index: np.asarray(recorded[index, kind][:length]) for index in layers_with_it}

    # Each step was a sequence of one token, and that axis is dropped.
    return Trace(
        tokens=_labels(example, tokenizer),
        prompt_length=example.start,
        residuals={index: values[:, 0] for index, values in by_layer("residual").items()},
        attention={
            index: values[:, :, 0, :length].swapaxes(0, 1)
            for index, values in by_layer("attention").items()
        },
        routing={index: values[:, 0] for index, values in by_layer("routing").items()},
        state_norms=by_layer("norm"),
    )


def _layer_indices(layers: Any, count: int) -> tuple[int, ...]:
    indices = np.ravel(range(count) if layers is None else layers)
    if indices.dtype.kind != "i" or not all(-count <= index < count for index in indices):
        raise InputError(f"layers should be indices below {count}, not {layers!r:.60}")
    return tuple(np.unique(indices % count).tolist())


@partial(PlatformJit, static_argnums=(0, 1))
def _token_by_token(
    head: Head, layers: tuple[int, ...], params: Params, rows: Rows
) -> dict[tuple[int, str], Array]:
    """Run the backbone a token at a time, since a parallel pass keeps no state for each token."""
    inputs = head.embed(params, jax.tree.map(lambda leaf: leaf[None, None], rows))[0, 0]
    apply = partial(Backbone(head.backbone).apply, mutable="intermediates")

    def advance(state: BackboneState, x: Float[Array, " D"]) -> tuple[BackboneState, Any]:
        (_, state), sown = apply({"params": params["backbone"]}, x[None, None], state)
        seen = {}
        for index in layers:
            for path, (value,) in flatten_dict(sown["intermediates"][f"layer_{index}"]).items():
                seen[index, path[-1]] = value[0]
            layer_state = state.layers[index]
            if isinstance(layer_state, RecurrentState):
                seen[index, "norm"] = jnp.linalg.norm(layer_state.ssm[0], axis=(-2, -1)).reshape(-1)
        return state, seen

    return jax.lax.scan(advance, BackboneState.empty(head.backbone, 1, len(inputs)), inputs)[1]


def _labels(example: Example, tokenizer: PromptTokenizer) -> list[str]:
    """Return a label for each row. One that is not a token is named for what it holds."""
    ids = example.prompt.ids.tolist()
    prompt = [tokenizer.label(token) if token >= 0 else "<audio>" for token in ids]
    if isinstance(example.sampled, np.ndarray) and example.sampled.ndim == 1:
        return prompt + list(map(tokenizer.label, example.sampled.tolist()))
    return prompt + [f"<step {step}>" for step in range(example.steps)]
