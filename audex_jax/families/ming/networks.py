"""Ming's three networks, and the names of their tensors."""

from audex_jax.checkpoint.architectures import llama
from audex_jax.checkpoint.names import (
    NameTable,
    Source,
    attention_rows,
    each_expert,
    fused,
    linears,
    norms,
    under,
)
from audex_jax.checkpoint.network import Network, OpenTensors, floats, ints
from modeling.codecs.spectral_vae import SpectralDecoder, SpectralEncoder, SpectralVaeConfig
from modeling.config import BackboneConfig, LMConfig, MoEConfig
from modeling.models.flow_lm import DiTConfig, FlowConfig, FlowLM, FlowRows
from modeling.sharding import whole_units

LM_UNUSED = ("audio.*", "model.lm_head.*", "*.audio_gate.*", "*.image_gate.*")
DECODER_UNUSED = ("audio.encoder.*", "*.embed_tokens.*", "[!a]*")  # the last: all but audio.*
ENCODER_UNUSED = ("*",)  # its later layers too, so that its depth can be lowered


def lm_network(model: FlowLM, has_stacked_experts: bool, tensors: OpenTensors) -> Network:
    patch = floats(1, 1, model.flow.patch, model.flow.latent_width)
    speaker = floats(1, 1, model.flow.speaker_width)
    rows = FlowRows(ints(1, 1), patch, speaker, floats(1, 1))
    return Network(
        module=model,
        inputs=(rows,),
        names=_lm_names(model.config, model.flow, has_stacked_experts),
        open_tensors=tensors,
        unused=LM_UNUSED,
        units=whole_units(model.config.backbone),
    )


def decoder_network(config: SpectralVaeConfig, tensors: OpenTensors) -> Network:
    inputs = (floats(1, 1, config.latent_width),)
    return Network(SpectralDecoder(config), inputs, _decoder_names(config), tensors, DECODER_UNUSED)


def encoder_network(config: SpectralVaeConfig, tensors: OpenTensors) -> Network:
    inputs = (floats(1, config.hop), ints(1))
    return Network(SpectralEncoder(config), inputs, _encoder_names(config), tensors, ENCODER_UNUSED)


def _lm_names(lm: LMConfig, flow: FlowConfig, has_stacked_experts: bool) -> NameTable:
    if lm.tied_head:  # only the dense model has one
        table = llama.backbone_names(lm.backbone, "model.model.")
        table["embedding/weight"] = Source("model.model.embed_tokens.weight")
        table["head/weight"] = Source("model.lm_head.weight")  # which PEFT's format names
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
        at = f"{prefix}layers.{index}."
        rows = attention_rows(config, index)
        qkv = f"{at}attention.query_key_value.weight"
        attention = fused(qkv, config.hidden_size, packing=None, **rows)
        attention |= linears(at, out="attention.dense")
        entries = under("attention", attention)
        if isinstance(layer.feed_forward, MoEConfig):
            entries |= under("moe", _moe_names(layer.feed_forward, f"{at}mlp.", is_stacked))
        table |= under(f"backbone/layer_{index}", entries)
    return table


def _moe_names(config: MoEConfig, prefix: str, is_stacked: bool) -> NameTable:
    if is_stacked:
        table = {
            f"{projection}/weight": Source(f"{prefix}experts.{projection}_proj")
            for projection in ("gate", "up", "down")
        }
    else:
        table = each_expert(prefix + "experts.{}.{}_proj.weight", config.experts)
    table |= under("shared", llama.mlp_names(f"{prefix}shared_experts."))
    table["router"] = Source(f"{prefix}gate.weight")
    return table


def _dit_names(config: DiTConfig, prefix: str) -> NameTable:
    table = linears(prefix, out="final_layer.linear", **{"in": "x_embedder"})
    table |= norms(prefix, norm="final_layer.norm_final")
    for index in range(config.num_layers):
        at = f"{prefix}blocks.{index}."
        layer_norms = {f"mixer_norm_{index}": "norm1", f"feed_forward_norm_{index}": "norm2"}
        table |= norms(at, **layer_norms)
        attention = linears(f"{at}attn.", query="to_q", key="to_k", value="to_v", out="to_out.0")
        table |= under(f"attention_{index}", attention)
        table |= under(f"mlp_{index}", linears(f"{at}mlp.ff.", up="0.0", down="2"))
    return table


def _decoder_names(config: SpectralVaeConfig) -> NameTable:
    return {
        **linears("audio.decoder.", latent_in="fc1", head="head.out"),
        **llama.backbone_names(config.decoder, "audio.decoder.decoder."),
        # Stored in bfloat16. An exact Hann window would move the samples by about 1e-3.
        "window": Source("audio.decoder.head.istft.window"),
    }


def _encoder_names(config: SpectralVaeConfig) -> NameTable:
    return {
        **linears("audio.encoder.", samples_in="fc1", mix="fc2", out="fc3"),
        **llama.backbone_names(config.encoder, "audio.encoder.encoder."),
        **llama.backbone_names(config.pooler, "audio.encoder.aggregator.", path="pooler"),
        "summary": Source("audio.encoder.cls_embed"),
    }
