"""IBM's speech DAC, from its torch file. Sizes come from the tensors: its config.json is wrong."""

import math
from collections.abc import Sequence
from pathlib import Path

from audex_jax.audio.frames import Frames
from audex_jax.audio.resampling import Samples
from audex_jax.checkpoint.architectures.descript import (
    codebook_names,
    network_names,
    normed_conv,
    read_numbered_shapes,
    read_shape,
)
from audex_jax.checkpoint.formats.torch_file import TorchFile
from audex_jax.checkpoint.hub.repository import open_pinned, open_repository
from audex_jax.checkpoint.names import NameTable, under
from audex_jax.checkpoint.network import Network, floats, ints
from audex_jax.common.errors import CheckpointError
from audex_jax.common.files import StrPath
from audex_jax.common.sizes import padded_to_multiple, round_up
from audex_jax.families.batching import apply_in_batches
from modeling.codecs import CodecConfig
from modeling.codecs.dac import (
    DacConfig,
    DacDecoder,
    DacEncoderConfig,
    DacQuantizingEncoder,
    QuantizerConfig,
)
from modeling.weights import Params

REPOSITORY = "ibm-research/DAC.speech.v1.0"
FILE = "weights_24khz_1.5kbps_v1.0.pth"
COMMIT = "1ea7f64cd0678415e2d8c32d67b190722cb9b149"
CODEBOOKS = 2
SAMPLE_RATE = 24_000
FRAME_BUCKET = 125


def open_file(source: StrPath | None) -> TorchFile:
    """Open the codec's weights. `source` is the file, or a folder or hub id that holds it."""
    if source is None:
        return TorchFile(open_pinned(REPOSITORY, COMMIT, "codec", REPOSITORY).file(FILE))
    path = Path(source).expanduser()
    if path.is_file():
        return TorchFile(path)
    return TorchFile(open_repository(source).file(FILE))


def read_config(file: TorchFile) -> DacConfig:
    """The codec's config, from the shapes of its tensors."""
    codebook_shapes = read_numbered_shapes(file, "quantizer.quantizers.{}.codebook.weight", rank=2)
    if len(codebook_shapes) != CODEBOOKS:
        raise CheckpointError(
            f"{file.origin} has {len(codebook_shapes)} codebooks; OuteTTS needs {FILE}"
        )
    codebook_size, entry_width = codebook_shapes[0]
    channels, width, _ = read_shape(file, "decoder.model.0.weight_v")
    strides = _read_strides(file, "decoder.model.{}.block.1.weight_v")
    quantizer = QuantizerConfig(CODEBOOKS, codebook_size, width, entry_width, by_cosine=True)
    return DacConfig(quantizer, SAMPLE_RATE, channels, strides, original=True)


def decoder_network(config: CodecConfig, file: TorchFile) -> Network:
    assert isinstance(config, DacConfig)
    names = network_names("decoder.model.", len(config.strides), normed_conv, is_decoder=True)
    names |= _quantizer_names(config.quantizer)
    inputs = (ints(1, 1, CODEBOOKS), ints(1))
    unused = ("encoder.*", "*.in_proj.*")
    return Network(DacDecoder(config), inputs, names, lambda: file, unused)


def encoder_network(config: CodecConfig, file: TorchFile) -> Network:
    assert isinstance(config, DacConfig)
    strides = _read_strides(file, "encoder.block.{}.block.4.weight_v")
    channels = read_shape(file, "encoder.block.0.weight_v")[0]
    encoder = DacEncoderConfig(channels, strides, config.quantizer.width)
    module = DacQuantizingEncoder(encoder, config.quantizer)
    encoder_names = network_names("encoder.block.", len(strides), normed_conv, is_decoder=False)
    names = under("encoder", encoder_names) | _quantizer_names(config.quantizer)
    inputs = (floats(1, 4 * config.hop), ints(1))
    return Network(module, inputs, names, lambda: file, unused=("decoder.*",))


def encode(clips: Sequence[Samples], module: DacQuantizingEncoder, params: Params) -> list[Frames]:
    """The codes of each clip."""
    hop = math.prod(module.encoder_config.strides)
    inputs = [
        (padded_to_multiple(samples, hop * FRAME_BUCKET), round_up(len(samples), hop))
        for samples in clips
    ]
    codes = apply_in_batches(module, params, inputs)
    return [
        clip_codes[: length // hop] for clip_codes, (_, length) in zip(codes, inputs, strict=True)
    ]


def _read_strides(file: TorchFile, pattern: str) -> tuple[int, ...]:
    """The stride of each block's resampling convolution, which is half its taps."""
    shapes = read_numbered_shapes(file, pattern, first=1)
    return tuple(max(taps // 2, 1) for _, _, taps in shapes)


def _quantizer_names(config: QuantizerConfig) -> NameTable:
    table: NameTable = {}
    for index in range(CODEBOOKS):
        at = f"quantizer.quantizers.{index}."
        table |= codebook_names(index, at, config.entry_width or 0, config.width)
    return table
