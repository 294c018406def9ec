"""The codec in the `drama-rs-v1` layout, where each convolution is stored as a matrix."""

import numpy as np

from audex_jax.checkpoint.architectures.descript import numbered, shape_of
from audex_jax.checkpoint.names import AxisOrder, NameTable, Source, attention_rows, fused, under
from audex_jax.checkpoint.tensors import Tensors
from audex_jax.families.drama import config as sizes
from modeling.codecs.causal_dac import HALVINGS, CausalDacConfig
from modeling.codecs.dac import DILATIONS, TAPS, DacEncoderConfig, QuantizerConfig
from modeling.config import BackboneConfig, MLPConfig

CONV = AxisOrder(lambda out, inputs, taps: ((out,), (taps, inputs)), (0, 2, 1))
DEPTHWISE = AxisOrder(lambda out, inputs, taps: ((out,), (taps,)), (0, 1))
OVERLAPPING = AxisOrder(lambda inputs, out, taps: ((taps // 2, out), (2, inputs)), (3, 1, 2, 0))
DOUBLING = AxisOrder(lambda inputs, out, taps: ((taps, out), (inputs,)), (2, 1, 0))
FLAT = AxisOrder(lambda _, channels, __: ((channels,),), (0,))


def named(prefix: str, leaf: str, **tensors: str) -> NameTable:
    """One leaf of each module. This layout gives tensors no `.weight` ending."""
    return {f"{module}/{leaf}": Source(prefix + tensor) for module, tensor in tensors.items()}


def read_config(file: Tensors) -> CausalDacConfig:
    def stack(prefix: str, window: int) -> BackboneConfig:
        layers = numbered(file, prefix + ".l{}.w2", rank=2)
        return sizes.codec_stack(len(layers), layers[0][0], layers[0][1], window)

    books = numbered(file, "vq{}.codebook_n", rank=2)
    channels, columns = shape_of(file, "dec.in.w", rank=2)
    width, (first, narrow) = columns // TAPS, books[0]
    return CausalDacConfig(
        QuantizerConfig(len(books), books[-1][0], width, narrow, True, first, stores_widened=True),
        DacEncoderConfig(shape_of(file, "enc.in.w", rank=2)[0], sizes.ENCODER_STRIDES, width),
        encoder_stack=stack("enc.b3.tr", sizes.ENCODER_WINDOW),
        before_quantizer=stack("pre", sizes.QUANTIZER_WINDOW),
        after_quantizer=stack("post", sizes.QUANTIZER_WINDOW),
        channels=channels,
        sample_rate=sizes.SAMPLE_RATE,
    )


def names(config: CausalDacConfig, *, is_decoder: bool) -> NameTable:
    table = _quantizer_names(config.quantizer) | _chain_names(len(config.strides), is_decoder)
    for index in range(HALVINGS):
        at = f"{'up' if is_decoder else 'down'}{index}"
        resampler, layout = ("double", DOUBLING) if is_decoder else ("halve", CONV)
        table |= _conv(f"{resampler}_{index}", at, layout)
        table |= under(f"refine_{index}", _convnext_names(f"{at}.cnx."))
    if is_decoder:
        return table | under("stack", _stack_names(config.after_quantizer, "post."))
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
        **named(prefix, "bias", conv="dw_b", norm="ln_b"),
        **named(prefix, "gain", norm="ln_w"),
        **under("mlp", named(prefix, "weight", up="pw1_w", down="pw2_w")),
        **under("mlp", named(prefix, "bias", up="pw1_b", down="pw2_b")),
        "scale": Source(f"{prefix}gamma"),
    }


def _chain_names(blocks: int, is_decoder: bool) -> NameTable:
    side, resampler, layout = ("dec", "up", OVERLAPPING) if is_decoder else ("enc", "down", CONV)
    table = _conv("conv_in", f"{side}.in") | _conv("conv_out", f"{side}.out")
    table |= _snake("snake_out", f"{side}.out.alpha")
    for block in range(blocks):
        at = f"{side}.b{block}."
        table |= _snake(f"snake_{block}", f"{at}alpha")
        table |= _conv(f"resample_{block}", at + resampler, layout)
        for n in range(len(DILATIONS)):
            unit = _snake(f"snake_{n}", f"{at}ru{n}.a1") | _conv(f"conv_{n}", f"{at}ru{n}.c1")
            unit |= _snake(f"mix_snake_{n}", f"{at}ru{n}.a2") | _conv(f"mix_{n}", f"{at}ru{n}.c2")
            table |= under(f"units_{block}", unit)
    return table


def _quantizer_names(config: QuantizerConfig) -> NameTable:
    table: NameTable = {}
    ends = np.cumsum(config.sizes).tolist()
    for index, (size, end) in enumerate(zip(config.sizes, ends, strict=True)):
        book = named(f"vq{index}.", "weight", narrow="in_w")
        book |= named(f"vq{index}.", "bias", narrow="in_b")
        book["entries"] = Source(f"vq{index}.codebook_n")
        book["vectors"] = Source("rvq.table", (ends[-1], config.width), slice(end - size, end))
        table |= under(f"quantizer/codebook_{index}", book)
    return table


def _stack_names(config: BackboneConfig, prefix: str) -> NameTable:
    table = named(prefix, "gain", norm="norm")
    for index, layer in enumerate(config.layers):
        at, mlp = f"{prefix}l{index}.", layer.feed_forward
        assert isinstance(mlp, MLPConfig)
        attention = fused(f"{at}wqkv", config.hidden_size, None, **attention_rows(config))
        entries = {
            **named(at, "gain", mixer_norm="attn_norm", feed_forward_norm="ffn_norm"),
            **under("attention", attention | named(at, "weight", out="wo")),
            **under(
                "mlp",
                fused(
                    f"{at}w13",
                    config.hidden_size,
                    gate=mlp.intermediate_size,
                    up=mlp.intermediate_size,
                ),
            ),
            **under("mlp", named(at, "weight", down="w2")),
            "mixer_scale": Source(f"{at}attn_scale"),
            "feed_forward_scale": Source(f"{at}ffn_scale"),
        }
        table |= under(f"layer_{index}", entries)
    return table
