"""DAC's tensor names as its authors' code saves them, and its sizes as the shapes give them."""

from collections.abc import Callable
from itertools import count, takewhile

from audex_jax.checkpoint.names import NameTable, Shape, Source, under
from audex_jax.checkpoint.tensors import Tensors
from audex_jax.common.errors import CheckpointError
from modeling.codecs.dac import DILATIONS

Names = Callable[[str, str], NameTable]  # from a module's name and its tensors' prefix


def shape_of(tensors: Tensors, name: str, rank: int = 3) -> Shape:
    if name not in tensors.names:
        raise CheckpointError(f"{tensors.origin}: tensor {name} is missing")
    shape = tensors.shape(name)
    if len(shape) != rank or 0 in shape:
        raise CheckpointError(f"{tensors.origin}: tensor {name} has shape {list(shape)}")
    return shape


def numbered(tensors: Tensors, pattern: str, first: int = 0, rank: int = 3) -> list[Shape]:
    """The shapes of a run of numbered tensors, of which there must be one at least."""
    later = takewhile(tensors.names.__contains__, map(pattern.format, count(first + 1)))
    return [shape_of(tensors, name, rank) for name in (pattern.format(first), *later)]


def normed_conv(module: str, prefix: str, shape: Shape | None = None) -> NameTable:
    """A weight-normalised convolution. Given its one-tap `shape`, it is read as a matrix."""
    weight = Source(f"{prefix}weight_v", shape, lengths=(f"{prefix}weight_g", 0))
    leaf = "weight" if shape else "kernel"
    return {f"{module}/{leaf}": weight, f"{module}/bias": Source(f"{prefix}bias")}


def codebook_names(index: int, prefix: str, narrow: int, wide: int) -> NameTable:
    book = normed_conv("narrow", f"{prefix}in_proj.", (narrow, wide, 1))
    book |= normed_conv("widen", f"{prefix}out_proj.", (wide, narrow, 1))
    return under(
        f"quantizer/codebook_{index}", book | {"entries": Source(f"{prefix}codebook.weight")}
    )


def network_names(prefix: str, blocks: int, conv: Names, *, is_decoder: bool) -> NameTable:
    """Parts are numbered in the order that they run: a decoder's block resamples first."""

    def snake(module: str, at: str) -> NameTable:
        return {f"{module}/alpha": Source(f"{at}alpha")}

    def in_order(at: str, first: int, **parts: Names) -> NameTable:
        tables = (
            names(module, f"{at}{n}.") for n, (module, names) in enumerate(parts.items(), first)
        )
        return {path: source for table in tables for path, source in table.items()}

    table = in_order(prefix, 0, conv_in=conv) | in_order(
        prefix, blocks + 1, snake_out=snake, conv_out=conv
    )
    first_unit, resampling = (2, 0) if is_decoder else (0, len(DILATIONS))
    for block in range(blocks):
        at = f"{prefix}{block + 1}.block."
        table |= in_order(at, resampling, **{f"snake_{block}": snake, f"resample_{block}": conv})
        for n in range(len(DILATIONS)):
            parts = {
                f"snake_{n}": snake,
                f"conv_{n}": conv,
                f"mix_snake_{n}": snake,
                f"mix_{n}": conv,
            }
            table |= under(f"units_{block}", in_order(f"{at}{first_unit + n}.block.", 0, **parts))
    return table
