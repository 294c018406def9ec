"""IBM's speech DAC, from its torch file. Sizes come from the tensors: its config.json is wrong."""

import math
from collections.abc import Callable
from itertools import count, takewhile
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from audex_jax.audio.clips import Samples
from audex_jax.checkpoint.names import NameTable, Shape, Source, under
from audex_jax.checkpoint.network import Network, example
from audex_jax.checkpoint.repository import open_repository
from audex_jax.checkpoint.torch_file import TorchFile
from audex_jax.engine.decoding import Frames
from audex_jax.engine.programs import apply_module
from audex_jax.engine.runtime import padded
from audex_jax.errors import CheckpointError
from audex_jax.files import StrPath
from modeling.codecs import CodecConfig
from modeling.codecs.dac import (
    DILATIONS,
    DacConfig,
    DacDecoder,
    DacEncoderConfig,
    DacQuantizingEncoder,
    QuantizerConfig,
)
from modeling.weights import Params

REPOSITORY, FILE = "ibm-research/DAC.speech.v1.0", "weights_24khz_1.5kbps_v1.0.pth"
CODEBOOKS, SAMPLE_RATE, FRAME_BUCKET = 2, 24_000, 125


def open_file(source: StrPath | None) -> TorchFile:
    """The file itself, or the folder or hub repository that holds it."""
    if source is not None and Path(source).expanduser().is_file():
        return TorchFile(Path(source).expanduser())
    return TorchFile(open_repository(REPOSITORY if source is None else source).file(FILE))


def read_config(file: TorchFile) -> DacConfig:
    books = _numbered(file, "quantizer.quantizers.{}.codebook.weight", first=0, rank=2)
    if len(books) != CODEBOOKS:
        raise CheckpointError(f"{file.origin} has {len(books)} codebooks; OuteTTS needs {FILE}")
    channels, width, _ = _shape(file, "decoder.model.0.weight_v")
    strides = _strides(file, "decoder.model.{}.block.1.weight_v")
    quantizer = QuantizerConfig(CODEBOOKS, books[0][0], width, books[0][1], by_cosine=True)
    return DacConfig(quantizer, SAMPLE_RATE, channels, strides, original=True)


def decoder_network(config: CodecConfig, file: TorchFile) -> Network:
    assert isinstance(config, DacConfig)
    names = _quantizer_names(config.quantizer) | _network_names(
        "decoder.model.", len(config.strides), is_decoder=True
    )
    inputs = (example(1, 1, CODEBOOKS), example(1))
    return Network(DacDecoder(config), inputs, names, lambda: file, ("encoder.*", "*.in_proj.*"))


def encoder_network(config: CodecConfig, file: TorchFile) -> Network:
    assert isinstance(config, DacConfig)
    strides = _strides(file, "encoder.block.{}.block.4.weight_v")
    channels = _shape(file, "encoder.block.0.weight_v")[0]
    module = DacQuantizingEncoder(
        DacEncoderConfig(channels, strides, config.quantizer.width), config.quantizer
    )
    names = _quantizer_names(config.quantizer) | under(
        "encoder", _network_names("encoder.block.", len(strides), is_decoder=False)
    )
    inputs = (example(1, 4 * config.hop, dtype=jnp.float32), example(1))
    return Network(module, inputs, names, lambda: file, ("decoder.*",))


def encode(samples: Samples, module: DacQuantizingEncoder, params: Params) -> Frames:
    hop = math.prod(module.encoder_config.strides)
    frames = math.ceil(len(samples) / hop)
    audio = padded(samples, hop * FRAME_BUCKET * math.ceil(frames / FRAME_BUCKET))[None]
    return np.asarray(apply_module(module, params, audio, np.array([frames * hop], np.int32)))[
        0, :frames
    ]


def _shape(file: TorchFile, name: str, rank: int = 3) -> Shape:
    shape = file.shape(name)
    if len(shape) != rank or 0 in shape:
        raise CheckpointError(f"{file.origin}: tensor {name} has shape {list(shape)}")
    return shape


def _numbered(file: TorchFile, pattern: str, first: int, rank: int = 3) -> list[Shape]:
    names = takewhile(set(file.names).__contains__, map(pattern.format, count(first)))
    return [_shape(file, name, rank) for name in names]


def _strides(file: TorchFile, pattern: str) -> tuple[int, ...]:
    _shape(file, pattern.format(1))
    return tuple(max(taps // 2, 1) for _, _, taps in _numbered(file, pattern, first=1))


def _conv(module: str, prefix: str, shape: Shape | None = None) -> NameTable:
    """A weight-normalised convolution. Given its one-tap `shape`, it is read as a matrix."""
    weight = Source(f"{prefix}weight_v", shape, lengths=(f"{prefix}weight_g", 0))
    leaf = "weight" if shape else "kernel"
    return {f"{module}/{leaf}": weight, f"{module}/bias": Source(f"{prefix}bias")}


def _snake(module: str, prefix: str) -> NameTable:
    return {f"{module}/alpha": Source(f"{prefix}alpha")}


def _quantizer_names(config: QuantizerConfig) -> NameTable:
    table, narrow, wide = {}, config.entry_width or config.width, config.width
    for index in range(CODEBOOKS):
        at = f"quantizer.quantizers.{index}."
        book = _conv("narrow", f"{at}in_proj.", (narrow, wide, 1))
        book |= _conv("widen", f"{at}out_proj.", (wide, narrow, 1))
        table |= under(f"codebook_{index}", book | {"entries": Source(f"{at}codebook.weight")})
    return under("quantizer", table)


def _network_names(prefix: str, blocks: int, *, is_decoder: bool) -> NameTable:
    """Parts are numbered in the order that they run: a decoder's block resamples first."""

    def in_order(at: str, first: int, **parts: Callable[[str, str], NameTable]) -> NameTable:
        tables = (
            names(module, f"{at}{n}.") for n, (module, names) in enumerate(parts.items(), first)
        )
        return {path: source for table in tables for path, source in table.items()}

    table = in_order(prefix, 0, conv_in=_conv) | in_order(
        prefix, blocks + 1, snake_out=_snake, conv_out=_conv
    )
    first_unit, resampling = (2, 0) if is_decoder else (0, len(DILATIONS))
    for block in range(blocks):
        at = f"{prefix}{block + 1}.block."
        table |= in_order(at, resampling, **{f"snake_{block}": _snake, f"resample_{block}": _conv})
        for n in range(len(DILATIONS)):
            parts = {
                f"snake_{n}": _snake,
                f"conv_{n}": _conv,
                f"mix_snake_{n}": _snake,
                f"mix_{n}": _conv,
            }
            table |= under(f"units_{block}", in_order(f"{at}{first_unit + n}.block.", 0, **parts))
    return table
