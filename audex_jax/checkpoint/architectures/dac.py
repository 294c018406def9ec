"""The tensor names of DAC's networks as transformers saves them."""

from audex_jax.checkpoint.names import NameTable, Source, convolutions, linears, under
from modeling.codecs.dac import DILATIONS


def _snakes(prefix: str, **tensors: str) -> NameTable:
    return {f"{name}/alpha": Source(f"{prefix}{tensor}.alpha") for name, tensor in tensors.items()}


def network_names(prefix: str, blocks: int, resampler: str) -> NameTable:
    """An encoder or a decoder; they differ in the name of a block's strided convolution."""
    table = convolutions(prefix, conv_in="conv1", conv_out="conv2")
    table |= _snakes(prefix, snake_out="snake1")
    for block in range(blocks):
        at = f"{prefix}block.{block}."
        table |= _snakes(at, **{f"snake_{block}": "snake1"})
        table |= convolutions(at, **{f"resample_{block}": resampler})
        for unit in range(len(DILATIONS)):
            within = f"{at}res_unit{unit + 1}."
            parts = _snakes(within, **{f"snake_{unit}": "snake1", f"mix_snake_{unit}": "snake2"})
            parts |= convolutions(within, **{f"conv_{unit}": "conv1", f"mix_{unit}": "conv2"})
            table |= under(f"units_{block}", parts)
    return table


def quantizer_names(prefix: str, codebooks: int) -> NameTable:
    table: NameTable = {}
    for index in range(codebooks):
        at = f"{prefix}quantizer.quantizers.{index}."
        book = linears(at, narrow="project_in", widen="project_out")
        table |= under(f"codebook_{index}", book | {"entries": Source(f"{at}codebook.embed")})
    return under("quantizer", table)


def decoder_names(prefix: str, codebooks: int, blocks: int) -> NameTable:
    """From codes to samples, in XCodec and in the codecs that descend from it."""
    return {
        **quantizer_names(prefix, codebooks),
        **linears(prefix, latent="fc2"),
        **network_names(f"{prefix}acoustic_decoder.", blocks, "conv_t1"),
    }
