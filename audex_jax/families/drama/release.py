"""The layout of Fish's releases: safetensors shards in block FP8 or in GPTQ, and `codec.pth`."""

from functools import cached_property

import numpy as np

from audex_jax.checkpoint.architectures import descript, qwen3_5
from audex_jax.checkpoint.architectures.descript import read_numbered_shapes, read_shape
from audex_jax.checkpoint.formats import gptq
from audex_jax.checkpoint.formats.config_file import ConfigFile
from audex_jax.checkpoint.formats.safetensors_file import FP8
from audex_jax.checkpoint.formats.torch_file import TorchFile
from audex_jax.checkpoint.hub.repository import Repository
from audex_jax.checkpoint.names import (
    NameTable,
    Packing,
    Source,
    attention_rows,
    centred_norms,
    convolutions,
    fused,
    linears,
    norms,
    under,
)
from audex_jax.checkpoint.tensors import SafeTensors, Tensors
from audex_jax.families.drama.config import (
    ENCODER_STRIDES,
    ENCODER_WINDOW,
    QUANTIZER_WINDOW,
    SAMPLE_RATE,
    read_codec_stack,
)
from modeling.codecs.causal_dac import HALVINGS, CausalDacConfig
from modeling.codecs.dac import DacEncoderConfig, QuantizerConfig
from modeling.config import BackboneConfig, LMConfig
from modeling.models.depth_lm import DepthConfig
from modeling.weights import ROUTED_EXPERTS

GPTQ_METHOD = "drama3-int4"

# The prefixes of tensor names.
PREFIX = "model.language_model."
ENCODER_STACK = "encoder.block.4.block.5."
BEFORE_QUANTIZER = "quantizer.pre_module."
AFTER_QUANTIZER = "quantizer.post_module."
FIRST_CODEBOOK = "quantizer.semantic_quantizer.quantizers.0."
LATER_CODEBOOKS = "quantizer.quantizer.quantizers.{}."

# The two tensors of a weight-normalised convolution.
LENGTHS = "conv.parametrizations.weight.original0"
DIRECTIONS = "conv.parametrizations.weight.original1"


def read_expert_packing(file: ConfigFile) -> Packing | None:
    """The routed experts' block FP8, or None if the release is not quantized."""
    if "quantization_config" not in file:
        return None
    quantization = file.section("quantization_config")
    quantization.choice("quant_method", ("bsgemm-moe",))
    block = quantization.sizes("weight_block_size")
    if len(block) != 2:
        quantization.refuse("weight_block_size should be two numbers")
    # `_scale_inv` is a multiplier, despite its name.
    return Packing(codes="", scales="_scale_inv", kind=FP8, block=(block[0], block[1]))


class DramaRelease:
    """The tensors and names of a release."""

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self.file = repository.config()
        self._quantization = self.file.section("quantization_config")
        self._is_gptq = self._quantization.fields.get("quant_method") == GPTQ_METHOD
        self._expert_packing = None if self._is_gptq else read_expert_packing(self.file)

    def lm_tensors(self, lm: LMConfig) -> Tensors:
        return SafeTensors(self._repository)

    def lm_names(self, lm: LMConfig, depth: DepthConfig) -> NameTable:
        # Only the end token and the audio tokens are ever sampled, so the head has only their rows.
        eos_id = self.file.size("eos_token_id", low=0, high=lm.vocab_size - 1)
        audio_ids = range(depth.first_audio_token, depth.first_audio_token + depth.values)
        head = Source(
            "lm_head.weight",
            shape=(lm.vocab_size, lm.backbone.hidden_size),
            rows=np.array([eos_id, *audio_ids]),
        )
        table = qwen3_5.backbone_names(lm.backbone, PREFIX, packing=self._expert_packing) | {
            "embedding/weight": Source(f"{PREFIX}embed_tokens.weight"),
            "head/weight": head,
            "codes/weight": Source("audio_decoder.codebook_embeddings.weight"),
        }
        table |= _depth_names(depth)
        return _with_gptq_packing(table, self._quantization) if self._is_gptq else table

    @cached_property
    def codec_tensors(self) -> Tensors:
        return TorchFile(self._repository.file("codec.pth"), prefix="generator.")

    def codec_config(self) -> CausalDacConfig:
        """The codec's config, from the shapes of its tensors."""
        tensors = self.codec_tensors

        def read_stack(prefix: str, window: int) -> BackboneConfig:
            return read_codec_stack(tensors, prefix + "layers.{}.feed_forward.w2.weight", window)

        first_size, entry_width = read_shape(tensors, f"{FIRST_CODEBOOK}codebook.weight", rank=2)
        later_shapes = read_numbered_shapes(tensors, f"{LATER_CODEBOOKS}codebook.weight", rank=2)
        channels, width, _ = read_shape(tensors, f"decoder.model.0.{DIRECTIONS}")
        encoder_channels, _, _ = read_shape(tensors, f"encoder.block.0.{DIRECTIONS}")
        quantizer = QuantizerConfig(
            codebooks=1 + len(later_shapes),
            codebook_size=later_shapes[0][0],
            width=width,
            entry_width=entry_width,
            by_cosine=True,
            first_size=first_size,
        )
        return CausalDacConfig(
            quantizer,
            DacEncoderConfig(encoder_channels, ENCODER_STRIDES, latent_width=width),
            encoder_stack=read_stack(ENCODER_STACK, ENCODER_WINDOW),
            before_quantizer=read_stack(BEFORE_QUANTIZER, QUANTIZER_WINDOW),
            after_quantizer=read_stack(AFTER_QUANTIZER, QUANTIZER_WINDOW),
            channels=channels,
            sample_rate=SAMPLE_RATE,
        )

    def codec_names(self, config: CausalDacConfig, *, is_decoder: bool) -> NameTable:
        """The names of the decoder or of the encoder. Each includes the quantizer."""
        prefix = "decoder.model." if is_decoder else "encoder.block."
        blocks = len(config.strides)
        table = descript.network_names(prefix, blocks, _conv_names, is_decoder=is_decoder)
        table |= _quantizer_names(config.quantizer)
        if is_decoder:
            table |= _resampler_names("double", "quantizer.upsample.")
            table |= under("stack", _stack_names(config.after_quantizer, AFTER_QUANTIZER))
        else:
            table |= _resampler_names("halve", "quantizer.downsample.")
            table |= under("encoder_stack", _stack_names(config.encoder_stack, ENCODER_STACK))
            table |= under("stack", _stack_names(config.before_quantizer, BEFORE_QUANTIZER))
        return table


def _with_gptq_packing(table: NameTable, quantization: ConfigFile) -> NameTable:
    """`table`, with the routed experts and the config's dense targets read from GPTQ."""
    experts = quantization.section("experts")
    dense = quantization.section("dense")
    experts.choice("quant_method", ("gptq",))
    dense.choice("quant_method", ("gptq", "gptq_marlin"))
    expert_packing = gptq.read_packing(experts, defaults=quantization)
    dense_packing = gptq.read_packing(dense, defaults=quantization)
    dense_suffixes = tuple(f".{target}.weight" for target in dense.get("targets", list))

    packed = dict(table)
    for path, source in table.items():
        if ROUTED_EXPERTS.fullmatch(path):
            packed[path] = gptq.packed_source(source, expert_packing)
        elif source.names[0].endswith(dense_suffixes):
            packed[path] = gptq.packed_source(source, dense_packing)
    return packed


def _quantizer_names(config: QuantizerConfig) -> NameTable:
    table: NameTable = {}
    for index in range(config.codebooks):
        at = FIRST_CODEBOOK if index == 0 else LATER_CODEBOOKS.format(index - 1)
        table |= descript.codebook_names(index, at, config.entry_width or 0, config.width)
    return table


def _resampler_names(module: str, prefix: str) -> NameTable:
    """The convolutions that halve or double the frame rate, each with its ConvNeXt block."""
    table: NameTable = {}
    for index in range(HALVINGS):
        at = f"{prefix}{index}."
        table |= convolutions(at, **{f"{module}_{index}": "0.conv"})
        block = {
            **convolutions(at, conv="1.dwconv.conv"),
            **norms(at, norm="1.norm"),
            **under("mlp", linears(at, up="1.pwconv1", down="1.pwconv2")),
            "scale": Source(f"{at}1.gamma"),
        }
        table |= under(f"refine_{index}", block)
    return table


def _depth_names(depth: DepthConfig) -> NameTable:
    """The depth transformer: its shared layers, then a layer and a head for each later codebook."""
    table: NameTable = {}
    for index in range(depth.shared_layers):
        at = f"audio_decoder_mtp_shared.layers.{index}."
        table |= under(f"floor_{index}", _depth_layer_names(depth.layer, at, "semantic_embedding"))
    for index in range(depth.codebooks - 1):
        table[f"code_head_{index}/weight"] = Source(f"audio_decoder_mtp.heads.{index}.weight")
        at = f"audio_decoder_mtp.layers.{index}."
        layer = _depth_layer_names(depth.layer, at, "codebook_embedding")
        table |= under(f"floor_{depth.shared_layers + index}", layer)
    return table


def _depth_layer_names(config: BackboneConfig, prefix: str, embedding: str) -> NameTable:
    at = f"{prefix}transformer_layer."
    layer = _layer_names(config, at)
    layer |= centred_norms(at, mixer_norm="attention_norm", feed_forward_norm="ffn_norm")
    head_norms = centred_norms(f"{at}attention.", query_norm="q_norm", key_norm="k_norm")
    layer |= under("attention", head_norms)
    backbone = under("layer_0", layer) | centred_norms(prefix, norm="final_layernorm")
    return {
        **linears(prefix, codes=embedding, merge="eh_proj"),
        **centred_norms(prefix, code_norm="enorm", below_norm="hnorm"),
        **under("backbone", backbone),
    }


def _conv_names(module: str, prefix: str) -> NameTable:
    kernel = Source(prefix + DIRECTIONS, lengths=(prefix + LENGTHS, 0))
    return {f"{module}/kernel": kernel, f"{module}/bias": Source(f"{prefix}conv.bias")}


def _layer_names(config: BackboneConfig, prefix: str) -> NameTable:
    rows = attention_rows(config)
    qkv = fused(f"{prefix}attention.wqkv.weight", config.hidden_size, packing=None, **rows)
    return {
        **under("attention", qkv | linears(prefix, out="attention.wo")),
        **under("mlp", linears(f"{prefix}feed_forward.", gate="w1", up="w3", down="w2")),
    }


def _stack_names(config: BackboneConfig, prefix: str) -> NameTable:
    table = norms(prefix, norm="norm")
    for index in range(len(config.layers)):
        at = f"{prefix}layers.{index}."
        layer = _layer_names(config, at)
        layer |= norms(at, mixer_norm="attention_norm", feed_forward_norm="ffn_norm")
        layer["mixer_scale"] = Source(f"{at}attention_layer_scale.gamma")
        layer["feed_forward_scale"] = Source(f"{at}ffn_layer_scale.gamma")
        table |= under(f"layer_{index}", layer)
    return table
