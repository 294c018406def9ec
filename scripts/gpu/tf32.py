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


def in_tf32(values: jax.Array, rounds: bool) -> jax.Array:
    """cuBLAS and cuDNN round an operand. A tensor core that is handed float32 cuts it short."""
    bits = jax.lax.bitcast_convert_type(values, jnp.int32) + rounds * 2 ** (DROPPED_BITS - 1)
    return jax.lax.bitcast_convert_type(bits >> DROPPED_BITS << DROPPED_BITS, jnp.float32)


@contextmanager
def simulated(rounds: bool) -> Iterator[None]:
    """Float32 products lose what they would on a GPU, unless they ask for the highest precision."""

    def bind(exact: Callable[..., Any], *operands: Any, precision: Any, **rest: Any) -> Any:
        if jax.lax.Precision.HIGHEST not in (precision or ()) and operands[0].dtype == "float32":
            operands = tuple(in_tf32(own, rounds) for own in operands)
        return exact(*operands, precision=precision, **rest)

    # The name keeps these traces apart from any others.
    with ExitStack() as stack, using(Backend("gpu", frozenset([f"rounds={rounds}"]))):
        for product in PRODUCTS:
            stack.enter_context(mock.patch.object(product, "bind", partial(bind, product.bind)))
        yield


def snr_db(codec: Codec, params: Params, frames: Frames, rounds: bool) -> float:
    want = CodecRunner(codec, params).decode(frames).astype(float)
    with simulated(rounds):
        got = CodecRunner(codec, params, tf32=True).decode(frames)
    return 10 * np.log10(np.sum(want**2) / np.sum((got - want) ** 2))


def at_published_size(alias: str) -> dict[str, float]:
    """With random weights and frames."""
    with tempfile.TemporaryDirectory() as folder:
        network = published_family(alias, Path(folder)).network("codec")
        codec, params = network.module, network.load(RandomTensors(network), WeightForm())
    rng, shape, size = (
        np.random.default_rng(0),
        (32, codec.config.codebooks),
        codec.config.codebook_size,
    )
    frames = rng.integers(size, size=shape) if size else rng.standard_normal(shape)
    return {
        "rounded": snr_db(codec, params, frames, True),
        "cut": snr_db(codec, params, frames, False),
    }


if __name__ == "__main__":
    for name in sys.argv[1:]:
        print(name, {way: f"{snr:.0f} dB" for way, snr in at_published_size(name).items()})
