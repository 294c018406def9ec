"""Whisper's config and tensor names. Audex's listener stores its encoder the same way."""

from audex_jax.checkpoint.formats.config_file import ConfigFile
from audex_jax.checkpoint.names import NameTable, Source, convolutions, linears, norms, under
from modeling.models.whisper import EncoderConfig, StackConfig


def read_stack(file: ConfigFile, side: str, positions: str) -> StackConfig:
    """Read the `side` encoder or decoder. `positions` is the key of its greatest length."""
    file.choice("activation_function", ("gelu",), "gelu")
    stack = StackConfig(
        hidden_size=file.size("d_model"),
        num_layers=file.size(f"{side}_layers", high=256),
        heads=file.size(f"{side}_attention_heads"),
        mlp_width=file.size(f"{side}_ffn_dim"),
        positions=file.size(positions),
    )
    file.require_divides(stack.heads, stack.hidden_size, f"d_model and {side}_attention_heads")
    return stack


def read_encoder(file: ConfigFile) -> EncoderConfig:
    stack = read_stack(file, "encoder", "max_source_positions")
    return EncoderConfig(stack, file.size("num_mel_bins", high=512))


def attention_names(prefix: str) -> NameTable:
    return linears(prefix, query="q_proj", key="k_proj", value="v_proj", out="out_proj")


def stack_names(config: StackConfig, prefix: str) -> NameTable:
    """The names of an encoder or of a decoder."""
    table = {
        **norms(prefix, norm="layer_norm"),
        **convolutions(prefix, conv_0="conv1", conv_1="conv2"),
        "positions": Source(f"{prefix}embed_positions.weight"),
        "embedding/weight": Source(f"{prefix}embed_tokens.weight"),
    }
    for index in range(config.num_layers):
        at = f"{prefix}layers.{index}."
        layer = {
            **norms(at, mixer_norm="self_attn_layer_norm", feed_forward_norm="final_layer_norm"),
            **norms(at, cross_norm="encoder_attn_layer_norm"),
            **under("attention", attention_names(f"{at}self_attn.")),
            **under("cross", attention_names(f"{at}encoder_attn.")),
            **under("mlp", linears(at, up="fc1", down="fc2")),
        }
        table |= under(f"layer_{index}", layer)
    return table
