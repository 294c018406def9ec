"""The layout of Fish's releases: safetensors shards in block FP8 or in GPTQ, and `codec.pth`."""

from functools import cached_property

import numpy as np

from audex_jax.checkpoint.architectures import descript, qwen3_5
from audex_jax.checkpoint.architectures.descript import numbered, shape_of
from audex_jax.checkpoint.formats import gptq
from audex_jax.checkpoint.formats.config_file import ConfigFile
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
from audex_jax.checkpoint.tensors import FP8, SafeTensors, Tensors
from audex_jax.families.drama import config as sizes
from modeling.codecs.causal_dac import HALVINGS, CausalDacConfig
from modeling.codecs.dac import DacEncoderConfig, QuantizerConfig
from modeling.config import BackboneConfig, LMConfig
from modeling.models.depth_lm import DepthConfig
from modeling.weights import ROUTED_EXPERTS

PREFIX, INT4 = "model.language_model.", "drama3-int4"
ENCODER_STACK = "encoder.block.4.block.5."
EARLIER_STACK, LATER_STACK = "quantizer.pre_module.", "quantizer.post_module."
FIRST_BOOK = "quantizer.semantic_quantizer.quantizers.0."
LATER_BOOKS = "quantizer.quantizer.quantizers.{}."
NORMED = "conv.parametrizations.weight.original"


def expert_packing(file: ConfigFile) -> Packing | None:
    if "quantization_config" not in file:
        return None
    quantization = file.section("quantization_config")
    quantization.choice("quant_method", ("bsgemm-moe",))
    block = quantization.sizes("weight_block_size")
    if len(block) != 2:
        quantization.refuse("weight_block_size should be two numbers")
    return Packing("", "_scale_inv", FP8, (block[0], block[1]))  # a multiplier, despite its name


class DramaRelease:
    def __init__(self, repository: Repository) -> None:
        self._repository, self.file = repository, repository.config()
        self._quantization = self.file.section("quantization_config")
        self._is_int4 = self._quantization.fields.get("quant_method") == INT4
        self._packing = None if self._is_int4 else expert_packing(self.file)

    def lm_tensors(self, lm: LMConfig) -> Tensors:
        return SafeTensors(self._repository)

    def lm_names(self, lm: LMConfig, depth: DepthConfig) -> NameTable:
        audio_tokens = range(depth.first_audio_token, depth.first_audio_token + depth.values)
        end = self.file.size("eos_token_id", low=0, high=lm.vocab_size - 1)
        candidates = np.array([end, *audio_tokens])
        table = qwen3_5.backbone_names(lm.backbone, PREFIX, packing=self._packing) | {
            "embedding/weight": Source(f"{PREFIX}embed_tokens.weight"),
            "head/weight": Source(
                "lm_head.weight", (lm.vocab_size, lm.backbone.hidden_size), candidates
            ),
            "codes/weight": Source("audio_decoder.codebook_embeddings.weight"),
        }
        for index in range(depth.layers):
            if (book := index - depth.shared_layers) < 0:
                at, codes = f"audio_decoder_mtp_shared.layers.{index}.", "semantic_embedding"
            else:
                at, codes = f"audio_decoder_mtp.layers.{book}.", "codebook_embedding"
                table[f"code_head_{book}/weight"] = Source(f"audio_decoder_mtp.heads.{book}.weight")
            table |= under(f"floor_{index}", _depth_names(depth.layer, at, codes))
        return _in_int4(table, self._quantization) if self._is_int4 else table

    @cached_property
    def codec_tensors(self) -> Tensors:
        return TorchFile(self._repository.file("codec.pth"), prefix="generator.")

    def codec_config(self) -> CausalDacConfig:
        file = self.codec_tensors

        def stack(prefix: str, window: int) -> BackboneConfig:
            layers = numbered(file, prefix + "layers.{}.feed_forward.w2.weight", rank=2)
            return sizes.codec_stack(len(layers), layers[0][0], layers[0][1], window)

        first, narrow = shape_of(file, f"{FIRST_BOOK}codebook.weight", rank=2)
        later = numbered(file, f"{LATER_BOOKS}codebook.weight", rank=2)
        channels, width, _ = shape_of(file, f"decoder.model.0.{NORMED}1")
        encoder_channels = shape_of(file, f"encoder.block.0.{NORMED}1")[0]
        count, size = 1 + len(later), later[0][0]
        return CausalDacConfig(
            QuantizerConfig(count, size, width, narrow, by_cosine=True, first_size=first),
            DacEncoderConfig(encoder_channels, sizes.ENCODER_STRIDES, width),
            encoder_stack=stack(ENCODER_STACK, sizes.ENCODER_WINDOW),
            before_quantizer=stack(EARLIER_STACK, sizes.QUANTIZER_WINDOW),
            after_quantizer=stack(LATER_STACK, sizes.QUANTIZER_WINDOW),
            channels=channels,
            sample_rate=sizes.SAMPLE_RATE,
        )

    def codec_names(self, config: CausalDacConfig, *, is_decoder: bool) -> NameTable:
        chain, blocks = "decoder.model." if is_decoder else "encoder.block.", len(config.strides)
        table = descript.network_names(chain, blocks, _conv_names, is_decoder=is_decoder)
        widths = (config.quantizer.entry_width or 0, config.quantizer.width)
        for index in range(config.codebooks):
            at = LATER_BOOKS.format(index - 1) if index else FIRST_BOOK
            table |= descript.codebook_names(index, at, *widths)
        resampler, stored = ("double", "upsample") if is_decoder else ("halve", "downsample")
        for index in range(HALVINGS):
            at = f"quantizer.{stored}.{index}."
            table |= convolutions(at, **{f"{resampler}_{index}": "0.conv"})
            block = convolutions(at, conv="1.dwconv.conv") | norms(at, norm="1.norm")
            block |= under("mlp", linears(at, up="1.pwconv1", down="1.pwconv2"))
            table |= under(f"refine_{index}", block | {"scale": Source(f"{at}1.gamma")})
        if is_decoder:
            return table | under("stack", _stack_names(config.after_quantizer, LATER_STACK))
        table |= under("encoder_stack", _stack_names(config.encoder_stack, ENCODER_STACK))
        return table | under("stack", _stack_names(config.before_quantizer, EARLIER_STACK))


def _in_int4(table: NameTable, quantization: ConfigFile) -> NameTable:
    experts, dense = quantization.section("experts"), quantization.section("dense")
    experts.choice("quant_method", ("gptq",))
    dense.choice("quant_method", ("gptq", "gptq_marlin"))
    of_experts, of_dense = (gptq.read_packing(own, quantization) for own in (experts, dense))
    targets = tuple(f".{target}.weight" for target in dense.get("targets", list))

    def packed(path: str, source: Source) -> Source:
        if ROUTED_EXPERTS.fullmatch(path):
            return gptq.packed(source, of_experts)
        return gptq.packed(source, of_dense) if source.names[0].endswith(targets) else source

    return {path: packed(path, source) for path, source in table.items()}


def _depth_names(config: BackboneConfig, prefix: str, codes: str) -> NameTable:
    at = f"{prefix}transformer_layer."
    layer = _layer_names(config, at)
    layer |= centred_norms(at, mixer_norm="attention_norm", feed_forward_norm="ffn_norm")
    head_norms = centred_norms(f"{at}attention.", query_norm="q_norm", key_norm="k_norm")
    stack = under("layer_0", layer | under("attention", head_norms))
    return {
        **linears(prefix, codes=codes, merge="eh_proj"),
        **centred_norms(prefix, code_norm="enorm", below_norm="hnorm"),
        **under("backbone", stack | centred_norms(prefix, norm="final_layernorm")),
    }


def _conv_names(module: str, prefix: str) -> NameTable:
    kernel = Source(f"{prefix}{NORMED}1", lengths=(f"{prefix}{NORMED}0", 0))
    return {f"{module}/kernel": kernel, f"{module}/bias": Source(f"{prefix}conv.bias")}


def _layer_names(config: BackboneConfig, prefix: str) -> NameTable:
    attention = fused(
        f"{prefix}attention.wqkv.weight", config.hidden_size, None, **attention_rows(config)
    )
    return {
        **under("attention", attention | linears(prefix, out="attention.wo")),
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
