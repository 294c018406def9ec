"""Ming's config and tensor names: the language model with its heads, and the VAE."""

from dataclasses import replace
from typing import get_args

from audex_jax.checkpoint.architectures import llama
from audex_jax.checkpoint.config_file import ConfigFile
from audex_jax.checkpoint.names import NameTable, Source, each_expert, fused, linears, norms, under
from modeling.codecs.spectral_vae import SpectralVaeConfig
from modeling.config import (
    AttentionConfig,
    BackboneConfig,
    LayerConfig,
    LMConfig,
    MLPConfig,
    MoEConfig,
    Projection,
    RotaryConfig,
)
from modeling.flow_lm import DiTConfig, FlowConfig
from modeling.layers.rotary import base_frequencies

POOLER_DEPTH, SPEAKER_WIDTH = 4, 192
LM_UNUSED = ("audio.*", "model.lm_head.*", "*.audio_gate.*", "*.image_gate.*")
DECODER_UNUSED = ("audio.encoder.*", "*.embed_tokens.*", "[!a]*")
ENCODER_UNUSED = ("*",)  # its later layers too, so that its depth can be lowered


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
    return BackboneConfig(
        file.size("hidden_size"), tuple(layers), file.positive("rms_norm_eps", 1e-6)
    )


def read_vae(file: ConfigFile) -> SpectralVaeConfig:
    vae = file.section("audio_tokenizer_config")
    encoding, decoding = vae.section("enc_kwargs"), vae.section("dec_kwargs")
    encoder, decoder = (
        llama.read_backbone(
            ConfigFile({"model_type": "qwen2"} | half.section("backbone").fields, half.origin)
        )
        for half in (encoding, decoding)
    )
    return SpectralVaeConfig(
        encoder=encoder,
        pooler=replace(encoder, layers=(encoder.layers * POOLER_DEPTH)[:POOLER_DEPTH]),
        decoder=decoder,
        latent_width=decoding.size("latent_dim"),
        stride=decoding.size("output_dim"),
        pooling=vae.size("patch_size", high=64),
        sample_rate=vae.size("sample_rate"),
    )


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
    rotary = RotaryConfig(
        tuple(base_frequencies(10_000.0, width // heads).tolist()), interleaved=True
    )
    return DiTConfig(
        AttentionConfig(heads, heads, width // heads, rotary, biased=get_args(Projection)),
        MLPConfig(
            int(width * file.positive("mlp_ratio", 4.0)), "gelu_tanh", gated=False, bias=True
        ),
        file.size("depth", high=256),
    )


def lm_names(lm: LMConfig, flow: FlowConfig, has_stacked_experts: bool) -> NameTable:
    if lm.tied_head:
        table = llama.backbone_names(lm.backbone, "model.model.")
        table["embedding/weight"] = Source("model.model.embed_tokens.weight")
    else:
        table = _bailing_names(lm.backbone, "model.model.", has_stacked_experts)
        table["embedding/weight"] = Source("model.model.word_embeddings.weight")
    head = "flowloss.cfm.model."
    return table | {
        **linears("", speaker="spk_head", stop_head="stop_head"),
        **under("aggregator", _dit_names(flow.aggregator, "linear_proj_audio.")),
        "summary": Source("linear_proj_audio.word_embedder.weight"),
        **under("dit", _dit_names(flow.velocity, head)),
        **under("time", linears(f"{head}t_embedder.time_mlp.", up="0", down="2")),
        **linears(head, condition="c_embedder.cond_embedder"),
    }


def _bailing_names(config: BackboneConfig, prefix: str, is_stacked: bool) -> NameTable:
    table = llama.backbone_names(config, prefix)
    for index, layer in enumerate(config.layers):
        at, attention, moe = f"{prefix}layers.{index}.", layer.mixer, layer.feed_forward
        assert isinstance(attention, AttentionConfig)
        queries, keys = (
            attention.heads * attention.head_dim,
            attention.kv_heads * attention.head_dim,
        )
        mixer = fused(
            f"{at}attention.query_key_value.weight",
            config.width,
            query=queries,
            key=keys,
            value=keys,
        )
        entries = under("attention", mixer | linears(at, out="attention.dense"))
        if isinstance(moe, MoEConfig):
            experts = each_expert(at + "mlp.experts.{}.{}_proj.weight", moe.experts)
            if is_stacked:
                experts = {
                    f"{n}/weight": Source(f"{at}mlp.experts.{n}_proj")
                    for n in ("gate", "up", "down")
                }
            experts |= under("shared", llama.mlp_names(f"{at}mlp.shared_experts."))
            entries |= under("moe", experts | {"router": Source(f"{at}mlp.gate.weight")})
        table |= under(f"backbone/layer_{index}", entries)
    return table


def _dit_names(config: DiTConfig, prefix: str) -> NameTable:
    table = linears(prefix, out="final_layer.linear", **{"in": "x_embedder"})
    table |= norms(prefix, norm="final_layer.norm_final")
    for n in range(config.depth):
        at = f"{prefix}blocks.{n}."
        table |= norms(at, **{f"mixer_norm_{n}": "norm1", f"feed_forward_norm_{n}": "norm2"})
        table |= under(
            f"attention_{n}",
            linears(f"{at}attn.", query="to_q", key="to_k", value="to_v", out="to_out.0"),
        )
        table |= under(f"mlp_{n}", linears(f"{at}mlp.ff.", up="0.0", down="2"))
    return table


def decoder_names(config: SpectralVaeConfig) -> NameTable:
    return {
        **linears("audio.decoder.", latent_in="fc1", head="head.out"),
        **llama.backbone_names(config.decoder, "audio.decoder.decoder."),
        # Stored in bfloat16. An exact Hann window would move the samples by about 1e-3.
        "window": Source("audio.decoder.head.istft.window"),
    }


def encoder_names(config: SpectralVaeConfig) -> NameTable:
    return {
        **linears("audio.encoder.", samples_in="fc1", mix="fc2", out="fc3"),
        **llama.backbone_names(config.encoder, "audio.encoder.encoder."),
        **llama.backbone_names(config.pooler, "audio.encoder.aggregator.", "pooler"),
        "summary": Source("audio.encoder.cls_embed"),
    }
