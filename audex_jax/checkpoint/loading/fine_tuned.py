"""Choosing a form for trained weights that does not round their training away.

Rounding usually keeps a small change on average: weights lie anywhere between two codes, so a few
cross to the next. But weights that started on the codes themselves, and moved less than half a
step, all round back to where they started. They are known by a rounding error that is too small.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from audex_jax.checkpoint.loading.weight_form import WeightForm
from modeling.quantized import Quantized, as_floats

SAMPLED_COLUMNS = 64  # a whole number of blocks, so that a sample is rounded as its matrix is
# Of the mean squared error that weights between the codes would have.
LOWEST_USUAL_ERROR = 0.9
CHANCE_MARGIN = 4  # over the root of the sample's size, so that chance widens no small matrix


def form_that_keeps_changes(path: str, stored: Any, form: WeightForm) -> WeightForm:
    """`form`, or the next wider one that does not round the parameter back to where it started."""
    if isinstance(stored, Quantized) or stored.ndim < 2:
        return form
    sample = stored[..., :SAMPLED_COLUMNS]
    sample = sample.reshape(-1, sample.shape[-1])
    for candidate in _this_and_wider(form):
        if not _rounds_back(sample, candidate.convert(path, sample)):
            return candidate
    return replace(form, quantize=None, dtype="float32")


def _this_and_wider(form: WeightForm) -> Iterator[WeightForm]:
    yield form
    if form.quantize == "int4":
        yield replace(form, quantize="int8")
    if form.quantize:
        yield replace(form, quantize=None)


def _rounds_back(sample: Float[np.ndarray, "rows columns"], rounded: Any) -> bool:
    """Whether `sample` lies nearer to its `rounded` values than chance would put it."""
    if not isinstance(rounded, Quantized) and rounded.itemsize >= sample.itemsize:
        return False
    errors = np.asarray(jax.jit(as_floats)(rounded)) - sample.astype(np.float32)
    has_moved = errors != 0  # the others have nothing to lose
    if not has_moved.any():
        return False
    # An error that is spread evenly over a step has a twelfth of its square as its variance.
    relative_error = 12 * np.mean(np.square(errors[has_moved] / _steps(rounded)[has_moved]))
    margin = CHANCE_MARGIN / math.sqrt(has_moved.sum())
    return bool(relative_error < LOWEST_USUAL_ERROR - margin)


def _steps(rounded: Any) -> Float[np.ndarray, "rows columns"]:
    """The distance from each value to the next that its form can hold."""
    if isinstance(rounded, Quantized):
        scales = rounded.scales.astype(np.float32)
        steps = np.repeat(scales, rounded.block[1], axis=-1)[:, : rounded.shape[-1]]
    else:
        _, exponents = np.frexp(rounded.astype(np.float32))
        steps = np.ldexp(np.float32(jnp.finfo(rounded.dtype).eps), exponents - 1)
    return np.maximum(steps, np.finfo(np.float32).tiny)
