"""Trains the thinker. Its embedding is computed from the lexicon, and written out as a table."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from audex_jax.checkpoint.architectures import read_architecture
from audex_jax.checkpoint.formats.config_file import ConfigFile
from audex_jax.families.audex import template
from audex_jax.training.loop import Metrics
from modeling.backbone import Backbone
from modeling.ops.matmul import matmul
from modeling.weights import MATRIX, Params
from scripts.nano import codes
from scripts.nano.lexicon import MARKERS, MAX_PHONES, VOCAB_SIZE, Lexicon
from scripts.nano.rows import END, TEXT, RowBatch

WIDTH = 128
PHONE_WIDTH = 16
LAST_PHONES = 3  # a token's embedding also reads so many phones from its end
CONFIG: dict[str, Any] = {
    "architectures": ["NemotronHForCausalLM"],
    "model_type": "nemotron_h",
    "dtype": "bfloat16",
    "vocab_size": VOCAB_SIZE,
    "hidden_size": WIDTH,
    "num_hidden_layers": 10,
    "hybrid_override_pattern": "MEM*EM*EME",
    "layer_norm_epsilon": 1e-5,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
    "mamba_num_heads": 8,
    "mamba_head_dim": 24,
    "n_groups": 2,
    "ssm_state_size": 16,
    "conv_kernel": 4,
    "chunk_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 48,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "moe_shared_expert_intermediate_size": 256,
    "routed_scaling_factor": 1.0,
    "norm_topk_prob": True,
    "n_group": 1,
    "topk_group": 1,
    "mlp_hidden_act": "relu2",
    "bos_token_id": MARKERS.index("<s>"),
    "eos_token_id": MARKERS.index("<|im_end|>"),
    "pad_token_id": MARKERS.index(template.UNKNOWN),
}


def curriculum(progress: float, rng: np.random.Generator) -> tuple[Any, Any]:
    """Draw a row length and a speed-up. Fast speech fits more words in a batch, so it is first."""
    if progress < 0.22:
        return rng.choice((64, 128, 256)), rng.choice((8, 3))
    if progress < 0.32:
        return rng.choice((128, 256)), rng.choice((3, 2, 1))
    if progress < 0.75 and rng.random() < 0.5:
        return rng.choice((128, 256, 512), p=(0.4, 0.45, 0.15)), 3
    return rng.choice((128, 256, 512, 768, 1536), p=(0.1, 0.46, 0.27, 0.14, 0.03)), 1


def echo_curriculum(progress: float, rng: np.random.Generator) -> tuple[Any, Any]:
    """Draw a row length and a speed-up, for the stage whose texts repeat words."""
    if progress < 0.8 and rng.random() < 0.6:
        return rng.choice((128, 256), p=(0.4, 0.6)), 3
    return rng.choice((128, 256, 512, 768), p=(0.05, 0.3, 0.45, 0.2)), 1


class Thinker:
    """The language model in the form that is trained, with its loss."""

    def __init__(self, lexicon: Lexicon) -> None:
        self._backbone = Backbone(read_architecture(ConfigFile(CONFIG)).config.backbone)
        self._free_tokens = lexicon.free_tokens
        self._text_tokens = len(lexicon.tokens)

        def slots(phones: codes.Phones) -> list[int]:
            blank = (len(codes.SYMBOLS),)
            first = phones + blank * MAX_PHONES
            last = phones[::-1] + blank * LAST_PHONES
            return [*first[:MAX_PHONES], *last[:LAST_PHONES]]

        def form(token: str, phones: codes.Phones) -> int:
            """An id for the number of a token's phones, and for whether it continues a word."""
            return 2 * len(phones) + int(token.startswith("##"))

        tokens = lexicon.tokens.items()
        self._phones = jnp.array([slots(phones) for _, phones in tokens])
        self._forms = jnp.array([form(token, phones) for token, phones in tokens])

    def init(self, key: Array) -> Params:
        tables = {  # rows, width and scale
            "phone": (len(codes.SYMBOLS) + 1, PHONE_WIDTH, 1.0),
            "spelling": (WIDTH, (MAX_PHONES + LAST_PHONES) * PHONE_WIDTH, 0.04),
            "form": (2 * MAX_PHONES + 2, WIDTH, 0.3),
            "free": (self._free_tokens, WIDTH, 0.05),
            "code_in": (codes.SYMBOL_SLOTS + codes.MAX_FRAMES + 2, WIDTH, 0.5),
            "code_out": (codes.SYMBOL_SLOTS + codes.MAX_FRAMES + 2, WIDTH, 0.02),
            "class_out": (TEXT + 1, WIDTH, 0.01),
        }
        key, *keys = jax.random.split(key, len(tables) + 1)
        params = {}
        for name, table_key in zip(tables, keys, strict=True):
            rows, width, scale = tables[name]
            params[name] = scale * jax.random.normal(table_key, (rows, width))
        params["phone"] = params["phone"].at[-1].set(0)
        params["free"] = params["free"].at[: len(MARKERS) + 2].multiply(12)  # they have no phones
        backbone = jax.jit(self._backbone.init)(key, jnp.zeros((1, 1, WIDTH)))["params"]
        return params | {"backbone": nn.unbox(backbone)}

    def loss(
        self, params: Params, batch: RowBatch, attention_weight: float
    ) -> tuple[Float[Array, ""], Metrics]:
        """The NLL for each phone, plus a loss that guides attention along the text."""
        (hidden, _), recorded = self._backbone.apply(
            {"params": params["backbone"]}, self._embed(params, batch.ids), mutable="intermediates"
        )
        # Every text token has the same row in the head, so they are one class with their mass.
        text_mass = np.where(np.arange(TEXT + 1) == TEXT, np.log(VOCAB_SIZE - codes.CODES - 1), 0)
        logits = matmul(hidden, self._class_rows(params)) + text_mass
        target_logit = jnp.take_along_axis(logits, batch.target[..., None], axis=-1)[..., 0]
        smoothed = (1 - batch.smoothing) * target_logit + batch.smoothing * logits.mean(-1)
        nll = jax.nn.logsumexp(logits, axis=-1) - smoothed

        has_text = batch.weight == 1
        attention_loss = _attention_loss(recorded["intermediates"], batch, has_text)

        symbols = jnp.stack([logits.argmax(-1), batch.target]) % codes.SYMBOL_SLOTS
        wrong = jnp.sum((symbols[0] != symbols[1]) & has_text & (batch.target != END))
        phones = batch.phones.sum()
        loss = jnp.sum(nll * batch.weight) / phones + attention_weight * attention_loss
        return loss, {"attention": attention_loss, "wrong_phones": wrong / phones}

    def export_params(self, params: Params) -> Params:
        """The parameters of an ordinary `LanguageModel`."""
        classes = np.full(VOCAB_SIZE, TEXT)
        first_code = self._text_tokens
        classes[first_code : first_code + codes.CODES] = np.arange(codes.CODES)
        classes[MARKERS.index(template.SPEECH_END)] = END
        return {
            "embedding": {MATRIX: self._embed(params, np.arange(VOCAB_SIZE))},
            "backbone": params["backbone"],
            "head": {MATRIX: self._class_rows(params)[classes]},
        }

    def _embed(self, params: Params, ids: Int[np.ndarray, "*rows"]) -> Float[Array, "*rows D"]:
        """Embed a text token from its phones, and a speech code from its fields."""
        token = jnp.minimum(ids, self._text_tokens - 1)
        spelling = params["phone"][self._phones[token]].reshape(*ids.shape, -1)
        text = matmul(spelling, params["spelling"]) + params["form"][self._forms[token]]
        text += params["free"].at[token].get(mode="fill", fill_value=0)
        code = jnp.clip(ids - self._text_tokens, 0, codes.CODES - 1)
        is_text = (ids < self._text_tokens)[..., None]
        return jnp.where(is_text, text, _by_field(params["code_in"])[code])

    def _class_rows(self, params: Params) -> Float[Array, "classes D"]:
        """The head's row for each code, for the end of speech, and for all text tokens."""
        return params["class_out"].at[: codes.CODES].add(_by_field(params["code_out"]))


def _attention_loss(
    intermediates: dict[str, Any], batch: RowBatch, has_text: Any
) -> Float[Array, ""]:
    """The NLL of the text positions that the first three heads should attend to.

    Heads 0 and 2 follow the token being spoken. Head 1 follows the previous frame's token in the
    first attention layer, and the next token in the second.
    """
    layers = [intermediates[name] for name in sorted(intermediates)]
    maps = [layer["attention"]["attention"][0] for layer in layers if "attention" in layer]
    loss = jnp.zeros(())
    for weights, second_target in zip(maps, (1, 2), strict=True):
        targets = batch.attention_targets[..., (0, second_target, 0)].swapaxes(1, 2)
        on_target = jnp.take_along_axis(weights[:, :3], targets[..., None], axis=-1)[..., 0]
        nll = -jnp.log(on_target + 1e-6).mean(1)
        loss += jnp.sum(nll * has_text) / has_text.sum().clip(1)
    return loss


def _by_field(table: Float[Array, "fields D"]) -> Float[Array, "codes D"]:
    """Each code's row as the sum of one vector for each of its fields."""
    symbol, left, ends = jnp.split(table, np.cumsum([codes.SYMBOL_SLOTS, codes.MAX_FRAMES]))
    return (ends[:, None, None] + left[:, None] + symbol).reshape(codes.CODES, -1)
