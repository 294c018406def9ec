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

POOLER_LAYERS = 4
SPEAKER_WIDTH = 192


def read_lm(file: ConfigFile) -> LMConfig:
    llm = file.section("llm_config")
    is_dense = llm.choice("model_type", ("qwen2", "bailing_moe")) == "qwen2"
    backbone = llama.read_backbone(llm) if is_dense else _read_bailing(llm)
    return LMConfig(backbone, llm.size("vocab_size"), tied_head=is_dense)


def _read_bailing(file: ConfigFile) -> BackboneConfig:
    """The backbone of the `bailing_moe` type, whose first layers may be dense."""
    if file.flag("use_bias") or file.flag("use_qkv_bias"):
        file.refuse("biases are not supported in this type of model")
    attention = llama.read_attention(file)
    # Its rotary is called 3D, but speech gives all three axes the same position.
    plain_rope = ConfigFile({"rope_theta": file.positive("rope_theta")}, file.origin)
    attention = replace(attention, rotary=llama.read_rotary(plain_rope, attention.head_dim))
    moe = _read_bailing_moe(file)
    dense_layers = file.size("first_k_dense_replace", 0, low=0)
    layers = []
    for index in range(file.size("num_hidden_layers", high=llama.MAX_LAYERS)):
        feed_forward = MLPConfig(file.size("intermediate_size")) if index < dense_layers else moe
        layers.append(LayerConfig(attention, feed_forward))
    norm_eps = file.positive("rms_norm_eps", 1e-6)
    return BackboneConfig(file.size("hidden_size"), tuple(layers), norm_eps)


def _read_bailing_moe(file: ConfigFile) -> MoEConfig:
    experts = file.size("num_experts", high=4096)
    expert_width = file.size("moe_intermediate_size")
    shared_experts = file.size("num_shared_experts", 0, low=0)
    experts_per_token = file.size("num_experts_per_tok", high=experts)
    return MoEConfig(
        experts=experts,
        chosen=experts_per_token,
        expert=MLPConfig(expert_width),
        shared=MLPConfig(shared_experts * expert_width) if shared_experts else None,
        normalise=file.flag("norm_topk_prob", True) and experts_per_token > 1,
        scoring="softmax",
    )


def read_vae(file: ConfigFile) -> SpectralVaeConfig:
    vae = file.section("audio_tokenizer_config")
    encoder_file = vae.section("enc_kwargs")
    decoder_file = vae.section("dec_kwargs")
    encoder = _read_vae_stack(encoder_file)
    decoder = _read_vae_stack(decoder_file)
    # The pooler's layers are like the encoder's first ones, repeated if it has too few.
    pooler_layers = (encoder.layers * POOLER_LAYERS)[:POOLER_LAYERS]
    return SpectralVaeConfig(
        encoder=encoder,
        pooler=replace(encoder, layers=pooler_layers),
        decoder=decoder,
        latent_width=decoder_file.size("latent_dim"),
        stride=decoder_file.size("output_dim"),
        pooling=vae.size("patch_size", high=64),
        sample_rate=vae.size("sample_rate"),
    )


def _read_vae_stack(file: ConfigFile) -> BackboneConfig:
    fields = {"model_type": "qwen2"} | file.section("backbone").fields
    return llama.read_backbone(ConfigFile(fields, file.origin))


def read_flow(file: ConfigFile, latent_width: int) -> FlowConfig:
    """The flow-matching head, and the aggregator that embeds its patches."""
    head = file.section("ditar_config")
    patch = head.size("patch_size", high=64)
    if patch == 1:
        head.refuse(
            "a patch_size of 1 marks Ming-3.0-tts, whose prompts differ; it is not supported"
        )
    history = head.size("history_patch_size", patch, high=4096)
    aggregator = _read_dit(file.section("aggregator_config"))
    return FlowConfig(
        velocity=_read_dit(head),
        aggregator=aggregator,
        latent_width=latent_width,
        patch=patch,
        history=history,
        speaker_width=SPEAKER_WIDTH,
    )


def _read_dit(file: ConfigFile) -> DiTConfig:
    width = file.size("hidden_size", high=2**16)
    heads = file.size("num_heads")
    file.require_divides(2 * heads, width, "hidden_size and twice num_heads")
    head_dim = width // heads
    attention = AttentionConfig(
        heads=heads,
        kv_heads=heads,
        head_dim=head_dim,
        rotary=interleaved_rotary(10_000.0, head_dim),
        biased=get_args(Projection),
    )
    mlp_width = int(width * file.positive("mlp_ratio", 4.0))
    mlp = MLPConfig(mlp_width, "gelu_tanh", gated=False, bias=True)
    return DiTConfig(attention, mlp, num_layers=file.size("depth", high=256))
