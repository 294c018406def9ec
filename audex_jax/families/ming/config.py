"""Ming's config: the language model with its heads, and the VAE."""

from dataclasses import replace
from typing import get_args

from audex_jax.checkpoint.architectures import llama
from audex_jax.checkpoint.formats.config_file import ConfigFile
from modeling.codecs.spectral_vae import SpectralVaeConfig
from modeling.config import (
    AttentionConfig,
    BackboneConfig,
    LayerConfig,
    LMConfig,
    MLPConfig,
    MoEConfig,
    Projection,
)
from modeling.models.flow_lm import DiTConfig, FlowConfig
from modeling.rotary import interleaved_rotary

POOLER_LAYERS, SPEAKER_WIDTH = 4, 192


def read_lm(file: ConfigFile) -> LMConfig:
    llm = file.section("llm_config")
    is_dense = llm.choice("model_type", ("qwen2", "bailing_moe")) == "qwen2"
    backbone = llama.read_backbone(llm) if is_dense else _read_bailing(llm)
    return LMConfig(backbone, llm.size("vocab_size"), tied_head=is_dense)


def _read_bailing(file: ConfigFile) -> BackboneConfig:
    if file.flag("use_bias") or file.flag("use_qkv_bias"):
        file.refuse("biases are not supported in this type of model")
    attention = llama.read_attention(file)
    # Its rotary is called 3D, but speech gives all three axes the same position.
    plain = ConfigFile({"rope_theta": file.positive("rope_theta")}, file.origin)
    attention = replace(attention, rotary=llama.read_rotary(plain, attention.head_dim))
    experts, width = file.size("num_experts", high=4096), file.size("moe_intermediate_size")
    shared = file.size("num_shared_experts", 0, low=0)
    moe = MoEConfig(
        experts=experts,
        chosen=(chosen := file.size("num_experts_per_tok", high=experts)),
        expert=MLPConfig(width),
        shared=MLPConfig(shared * width) if shared else None,
        normalise=file.flag("norm_topk_prob", True) and chosen > 1,
        scoring="softmax",
    )
    dense = file.size("first_k_dense_replace", 0, low=0)
    layers = (
        LayerConfig(attention, MLPConfig(file.size("intermediate_size")) if index < dense else moe)
        for index in range(file.size("num_hidden_layers", high=llama.MAX_LAYERS))
    )
    norm_eps = file.positive("rms_norm_eps", 1e-6)
    return BackboneConfig(file.size("hidden_size"), tuple(layers), norm_eps)


def read_vae(file: ConfigFile) -> SpectralVaeConfig:
    vae = file.section("audio_tokenizer_config")
    encoding, decoding = vae.section("enc_kwargs"), vae.section("dec_kwargs")
    encoder, decoder = _read_vae_stack(encoding), _read_vae_stack(decoding)
    return SpectralVaeConfig(
        encoder=encoder,
        pooler=replace(encoder, layers=(encoder.layers * POOLER_LAYERS)[:POOLER_LAYERS]),
        decoder=decoder,
        latent_width=decoding.size("latent_dim"),
        stride=decoding.size("output_dim"),
        pooling=vae.size("patch_size", high=64),
        sample_rate=vae.size("sample_rate"),
    )


def _read_vae_stack(half: ConfigFile) -> BackboneConfig:
    fields = {"model_type": "qwen2"} | half.section("backbone").fields
    return llama.read_backbone(ConfigFile(fields, half.origin))


def read_flow(file: ConfigFile, latent_width: int) -> FlowConfig:
    head = file.section("ditar_config")
    patch = head.size("patch_size", high=64)
    if patch == 1:
        head.refuse(
            "a patch_size of 1 marks Ming-3.0-tts, whose prompts differ; it is not supported"
        )
    history = head.size("history_patch_size", patch, high=4096)
    aggregator = _read_dit(file.section("aggregator_config"))
    return FlowConfig(_read_dit(head), aggregator, latent_width, patch, history, SPEAKER_WIDTH)


def _read_dit(file: ConfigFile) -> DiTConfig:
    width, heads = file.size("hidden_size", high=2**16), file.size("num_heads")
    file.require_divides(2 * heads, width, "hidden_size and twice num_heads")
    rotary = interleaved_rotary(10_000.0, width // heads)
    mlp_width = int(width * file.positive("mlp_ratio", 4.0))
    return DiTConfig(
        AttentionConfig(heads, heads, width // heads, rotary, biased=get_args(Projection)),
        MLPConfig(mlp_width, "gelu_tanh", gated=False, bias=True),
        file.size("depth", high=256),
    )
