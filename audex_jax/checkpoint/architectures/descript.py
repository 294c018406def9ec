"""DAC's tensor names as its authors' code saves them, and its sizes as the shapes give them."""

from collections.abc import Callable

from audex_jax.checkpoint.names import NameTable, Shape, Source, under
from audex_jax.checkpoint.tensors import Tensors
from audex_jax.common.errors import CheckpointError
from modeling.codecs.dac import DILATIONS

ModuleNames = Callable[[str, str], NameTable]  # from a module's name and its tensors' prefix


def read_shape(tensors: Tensors, name: str, rank: int = 3) -> Shape:
    """The shape of a tensor, which must exist, have `rank` axes and not be empty."""
    if name not in tensors.names:
        raise CheckpointError(f"{tensors.origin}: tensor {name} is missing")
    shape = tensors.shape(name)
    if len(shape) != rank or 0 in shape:
        raise CheckpointError(f"{tensors.origin}: tensor {name} has shape {list(shape)}")
    return shape


def read_numbered_shapes(
    tensors: Tensors, pattern: str, first: int = 0, rank: int = 3
) -> list[Shape]:
    """The shapes of a run of numbered tensors, of which there must be one at least."""
    shapes = [read_shape(tensors, pattern.format(first), rank)]
    number = first + 1
    while pattern.format(number) in tensors.names:
        shapes.append(read_shape(tensors, pattern.format(number), rank))
        number += 1
    return shapes


def normed_conv(module: str, prefix: str, shape: Shape | None = None) -> NameTable:
    """A weight-normalised convolution. Given its one-tap `shape`, it is read as a matrix."""
    weight = Source(f"{prefix}weight_v", shape, lengths=(f"{prefix}weight_g", 0))
    leaf = "weight" if shape else "kernel"
    return {f"{module}/{leaf}": weight, f"{module}/bias": Source(f"{prefix}bias")}


def codebook_names(index: int, prefix: str, entry_width: int, width: int) -> NameTable:
    """A codebook's entries, and its projections between `width` and `entry_width`."""
    table = normed_conv("narrow", f"{prefix}in_proj.", shape=(entry_width, width, 1))
    table |= normed_conv("widen", f"{prefix}out_proj.", shape=(width, entry_width, 1))
    table["entries"] = Source(f"{prefix}codebook.weight")
    return under(f"quantizer/codebook_{index}", table)


def network_names(prefix: str, blocks: int, conv: ModuleNames, *, is_decoder: bool) -> NameTable:
    """The names of an encoder or a decoder. `conv` gives those of one convolution.

    Torch's `Sequential` numbers modules in the order in which they run. A decoder's block has its
    snake and resampler before its residual units, and an encoder's block has them after.
    """
    table = conv("conv_in", f"{prefix}0.")
    table |= _snake("snake_out", f"{prefix}{blocks + 1}.")
    table |= conv("conv_out", f"{prefix}{blocks + 2}.")
    snake_number = 0 if is_decoder else len(DILATIONS)
    first_unit_number = 2 if is_decoder else 0
    for block in range(blocks):
        at = f"{prefix}{block + 1}.block."
        table |= _snake(f"snake_{block}", f"{at}{snake_number}.")
        table |= conv(f"resample_{block}", f"{at}{snake_number + 1}.")
        for unit in range(len(DILATIONS)):
            unit_prefix = f"{at}{first_unit_number + unit}.block."
            table |= under(f"units_{block}", _unit_names(unit_prefix, unit, conv))
    return table


def _unit_names(prefix: str, unit: int, conv: ModuleNames) -> NameTable:
    return {
        **_snake(f"snake_{unit}", f"{prefix}0."),
        **conv(f"conv_{unit}", f"{prefix}1."),
        **_snake(f"mix_snake_{unit}", f"{prefix}2."),
        **conv(f"mix_{unit}", f"{prefix}3."),
    }


def _snake(module: str, prefix: str) -> NameTable:
    return {f"{module}/alpha": Source(f"{prefix}alpha")}
