"""What TF32 costs a codec, simulated on the CPU: `python -m scripts.gpu.tf32 ALIAS...`."""

import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from audex_jax.audio.frames import Frames
from audex_jax.checkpoint.loading.weight_form import WeightForm
from audex_jax.engine.codec import CodecRunner
from modeling.codecs import Codec
from modeling.ops.dispatch import Backend, using
from modeling.weights import Params
from scripts.benchmarks.published import RandomTensors, published_family

DROPPED_BITS = 13
PRODUCTS = (jax.lax.dot_general_p, jax.lax.conv_general_dilated_p)


def to_tf32(values: jax.Array, rounds: bool) -> jax.Array:
    """Float32 values with TF32's precision, either rounded or cut short.

    cuBLAS and cuDNN round an operand. A tensor core that is handed float32 cuts it short.
    """
    bits = jax.lax.bitcast_convert_type(values, jnp.int32)
    if rounds:
        bits += 2 ** (DROPPED_BITS - 1)
    return jax.lax.bitcast_convert_type(bits >> DROPPED_BITS << DROPPED_BITS, jnp.float32)


@contextmanager
def simulating_tf32(rounds: bool) -> Iterator[None]:
    """Make float32 products lose what they would on a GPU, unless they ask for full precision."""

    def bind(exact_bind: Callable[..., Any], *operands: Any, precision: Any, **params: Any) -> Any:
        is_highest = jax.lax.Precision.HIGHEST in (precision or ())
        if operands[0].dtype == "float32" and not is_highest:
            operands = tuple(to_tf32(operand, rounds) for operand in operands)
        return exact_bind(*operands, precision=precision, **params)

    # No kernel has this name. It keeps these traces apart from any others in JAX's caches.
    backend = Backend("gpu", frozenset([f"rounds={rounds}"]))
    with ExitStack() as stack, using(backend):
        for product in PRODUCTS:
            stack.enter_context(mock.patch.object(product, "bind", partial(bind, product.bind)))
        yield


def snr_db(codec: Codec, params: Params, frames: Frames, rounds: bool) -> float:
    """The signal-to-noise ratio of a codec's audio in TF32, against its audio in float32."""
    exact = CodecRunner(codec, params).decode(frames).astype(float)
    with simulating_tf32(rounds):
        approximate = CodecRunner(codec, params, tf32=True).decode(frames)
    return 10 * np.log10(np.sum(exact**2) / np.sum((approximate - exact) ** 2))


def measure_published_codec(alias: str) -> dict[str, float]:
    """The ratios of an alias's codec at its published sizes, with random weights and frames."""
    with tempfile.TemporaryDirectory() as folder:
        network = published_family(alias, Path(folder)).network("codec")
        params = network.load(RandomTensors(network), WeightForm())
    codec = network.module
    rng = np.random.default_rng(0)
    shape = (32, codec.config.codebooks)
    codebook_size = codec.config.codebook_size
    # A codec without codebooks takes latents.
    frames = (
        rng.integers(codebook_size, size=shape) if codebook_size else rng.standard_normal(shape)
    )
    return {
        "rounded": snr_db(codec, params, frames, rounds=True),
        "cut": snr_db(codec, params, frames, rounds=False),
    }


if __name__ == "__main__":
    for name in sys.argv[1:]:
        ratios = measure_published_codec(name)
        print(name, {mode: f"{ratio:.0f} dB" for mode, ratio in ratios.items()})
