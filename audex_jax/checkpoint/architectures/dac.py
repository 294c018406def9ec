"""The tensor names of DAC's networks as transformers saves them."""

from audex_jax.checkpoint.names import NameTable, Source, convolutions, linears, under
from modeling.codecs.dac import DILATIONS


def _snakes(prefix: str, **tensors: str) -> NameTable:
    """The parameter of each named snake activation."""
    return {f"{name}/alpha": Source(f"{prefix}{tensor}.alpha") for name, tensor in tensors.items()}


def network_names(prefix: str, blocks: int, resampler: str) -> NameTable:
    """The names of an encoder or a decoder. `resampler` is a block's strided convolution."""
    table = convolutions(prefix, conv_in="conv1", conv_out="conv2")
    table |= _snakes(prefix, snake_out="snake1")
    for block in range(blocks):
        at = f"{prefix}block.{block}."
        table |= _snakes(at, **{f"snake_{block}": "snake1"})
        table |= convolutions(at, **{f"resample_{block}": resampler})
        for unit in range(len(DILATIONS)):
            table |= under(f"units_{block}", _unit_names(f"{at}res_unit{unit + 1}.", unit))
    return table


def _unit_names(prefix: str, unit: int) -> NameTable:
    table = _snakes(prefix, **{f"snake_{unit}": "snake1", f"mix_snake_{unit}": "snake2"})
    return table | convolutions(prefix, **{f"conv_{unit}": "conv1", f"mix_{unit}": "conv2"})


def quantizer_names(prefix: str, codebooks: int) -> NameTable:
    table: NameTable = {}
    for index in range(codebooks):
        at = f"{prefix}quantizer.quantizers.{index}."
        codebook = linears(at, narrow="project_in", widen="project_out")
        codebook["entries"] = Source(f"{at}codebook.embed")
        table |= under(f"codebook_{index}", codebook)
    return under("quantizer", table)


def decoder_names(prefix: str, codebooks: int, blocks: int) -> NameTable:
    """The names of the path from codes to samples, in XCodec and its descendants."""
    return {
        **quantizer_names(prefix, codebooks),
        **linears(prefix, latent="fc2"),
        **network_names(f"{prefix}acoustic_decoder.", blocks, "conv_t1"),
    }
