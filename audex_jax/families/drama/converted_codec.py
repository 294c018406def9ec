"""The codec in the `drama-rs-v1` layout, where each convolution is stored as a matrix."""

from audex_jax.checkpoint.architectures.descript import read_numbered_shapes, read_shape
from audex_jax.checkpoint.names import AxisOrder, NameTable, Source, attention_rows, fused, under
from audex_jax.checkpoint.tensors import Tensors
from audex_jax.families.drama.config import (
    ENCODER_STRIDES,
    ENCODER_WINDOW,
    QUANTIZER_WINDOW,
    SAMPLE_RATE,
    read_codec_stack,
)
from modeling.codecs.causal_dac import HALVINGS, CausalDacConfig
from modeling.codecs.dac import DILATIONS, TAPS, DacEncoderConfig, QuantizerConfig
from modeling.config import BackboneConfig, MLPConfig

# How each kind of kernel is flattened to a matrix.
CONV = AxisOrder(lambda out, inputs, taps: ((out,), (taps, inputs)), (0, 2, 1))
DEPTHWISE = AxisOrder(lambda out, inputs, taps: ((out,), (taps,)), (0, 1))
# Transposed convolutions, whose taps span two strides or one.
OVERLAPPING = AxisOrder(lambda inputs, out, taps: ((taps // 2, out), (2, inputs)), (3, 1, 2, 0))
DOUBLING = AxisOrder(lambda inputs, out, taps: ((taps, out), (inputs,)), (2, 1, 0))
# A snake's alpha, without its axes of size 1.
FLAT = AxisOrder(lambda _, channels, __: ((channels,),), (0,))


def leaves(prefix: str, leaf: str, **tensors: str) -> NameTable:
    """One leaf of each module. This layout gives tensors no `.weight` ending."""
    return {f"{module}/{leaf}": Source(prefix + tensor) for module, tensor in tensors.items()}


def read_config(tensors: Tensors) -> CausalDacConfig:
    """The codec's config, from the shapes of its tensors."""
    codebook_shapes = read_numbered_shapes(tensors, "vq{}.codebook_n", rank=2)
    first_size, entry_width = codebook_shapes[0]
    channels, columns = read_shape(tensors, "dec.in.w", rank=2)
    width = columns // TAPS
    encoder_channels, _ = read_shape(tensors, "enc.in.w", rank=2)
    quantizer = QuantizerConfig(
        codebooks=len(codebook_shapes),
        codebook_size=codebook_shapes[-1][0],
        width=width,
        entry_width=entry_width,
        by_cosine=True,
        first_size=first_size,
        stores_widened=True,
    )
    return CausalDacConfig(
        quantizer,
        DacEncoderConfig(encoder_channels, ENCODER_STRIDES, latent_width=width),
        encoder_stack=read_codec_stack(tensors, "enc.b3.tr.l{}.w2", ENCODER_WINDOW),
        before_quantizer=read_codec_stack(tensors, "pre.l{}.w2", QUANTIZER_WINDOW),
        after_quantizer=read_codec_stack(tensors, "post.l{}.w2", QUANTIZER_WINDOW),
        channels=channels,
        sample_rate=SAMPLE_RATE,
    )


def names(config: CausalDacConfig, *, is_decoder: bool) -> NameTable:
    """The names of the decoder or of the encoder. Each includes the quantizer."""
    table = _quantizer_names(config.quantizer)
    return table | (_decoder_names(config) if is_decoder else _encoder_names(config))


def _decoder_names(config: CausalDacConfig) -> NameTable:
    table = _dac_names("dec.", len(config.strides), resampler="up", layout=OVERLAPPING)
    for index in range(HALVINGS):
        table |= _conv(f"double_{index}", f"up{index}", DOUBLING)
        table |= under(f"refine_{index}", _convnext_names(f"up{index}.cnx."))
    return table | under("stack", _stack_names(config.after_quantizer, "post."))


def _encoder_names(config: CausalDacConfig) -> NameTable:
    table = _dac_names("enc.", len(config.strides), resampler="down", layout=CONV)
    for index in range(HALVINGS):
        table |= _conv(f"halve_{index}", f"down{index}")
        table |= under(f"refine_{index}", _convnext_names(f"down{index}.cnx."))
    table |= under("encoder_stack", _stack_names(config.encoder_stack, "enc.b3.tr."))
    return table | under("stack", _stack_names(config.before_quantizer, "pre."))


def _conv(module: str, tensor: str, layout: AxisOrder = CONV) -> NameTable:
    return {
        f"{module}/kernel": Source(f"{tensor}.w", layout=layout),
        f"{module}/bias": Source(f"{tensor}.b"),
    }


def _snake(module: str, tensor: str) -> NameTable:
    return {f"{module}/alpha": Source(tensor, layout=FLAT)}


def _convnext_names(prefix: str) -> NameTable:
    return {
        "conv/kernel": Source(f"{prefix}dw_w", layout=DEPTHWISE),
        **leaves(prefix, "bias", conv="dw_b", norm="ln_b"),
        **leaves(prefix, "gain", norm="ln_w"),
        **under("mlp", leaves(prefix, "weight", up="pw1_w", down="pw2_w")),
        **under("mlp", leaves(prefix, "bias", up="pw1_b", down="pw2_b")),
        "scale": Source(f"{prefix}gamma"),
    }


def _dac_names(prefix: str, blocks: int, resampler: str, layout: AxisOrder) -> NameTable:
    """The names of DAC's convolutional blocks. `layout` is that of each block's `resampler`."""
    table = _conv("conv_in", f"{prefix}in") | _conv("conv_out", f"{prefix}out")
    table |= _snake("snake_out", f"{prefix}out.alpha")
    for block in range(blocks):
        at = f"{prefix}b{block}."
        table |= _snake(f"snake_{block}", f"{at}alpha")
        table |= _conv(f"resample_{block}", at + resampler, layout)
        for unit in range(len(DILATIONS)):
            table |= under(f"units_{block}", _unit_names(f"{at}ru{unit}.", unit))
    return table


def _unit_names(prefix: str, unit: int) -> NameTable:
    return {
        **_snake(f"snake_{unit}", f"{prefix}a1"),
        **_conv(f"conv_{unit}", f"{prefix}c1"),
        **_snake(f"mix_snake_{unit}", f"{prefix}a2"),
        **_conv(f"mix_{unit}", f"{prefix}c2"),
    }


def _quantizer_names(config: QuantizerConfig) -> NameTable:
    # One tensor holds the projected entries of all the codebooks, one after another.
    vectors_shape = (sum(config.sizes), config.width)
    table: NameTable = {}
    start = 0
    for index, size in enumerate(config.sizes):
        at = f"vq{index}."
        codebook = {
            "narrow/weight": Source(f"{at}in_w"),
            "narrow/bias": Source(f"{at}in_b"),
            "entries": Source(f"{at}codebook_n"),
            "vectors": Source("rvq.table", shape=vectors_shape, rows=slice(start, start + size)),
        }
        table |= under(f"quantizer/codebook_{index}", codebook)
        start += size
    return table


def _stack_names(config: BackboneConfig, prefix: str) -> NameTable:
    width = config.hidden_size
    table = leaves(prefix, "gain", norm="norm")
    for index, layer in enumerate(config.layers):
        at = f"{prefix}l{index}."
        attention = fused(f"{at}wqkv", width, packing=None, **attention_rows(config))
        attention["out/weight"] = Source(f"{at}wo")
        assert isinstance(layer.feed_forward, MLPConfig)
        mlp_rows = layer.feed_forward.intermediate_size
        mlp = fused(f"{at}w13", width, gate=mlp_rows, up=mlp_rows)
        mlp["down/weight"] = Source(f"{at}w2")
        entries = {
            **leaves(at, "gain", mixer_norm="attn_norm", feed_forward_norm="ffn_norm"),
            **under("attention", attention),
            **under("mlp", mlp),
            "mixer_scale": Source(f"{at}attn_scale"),
            "feed_forward_scale": Source(f"{at}ffn_scale"),
        }
        table |= under(f"layer_{index}", entries)
    return table
