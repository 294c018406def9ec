"""The backbone against transformers, and against itself."""

from functools import cache

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from helpers import expected, relative_error

import audex_jax
from modeling.backbone import BackboneState, LanguageModel
from modeling.config import MLPConfig, MoEConfig
from modeling.layers import moe
from sampling.scoring import Batch, nll

slow = pytest.mark.slow
COMMON = {"vocab_size": 120, "hidden_size": 48, "intermediate_size": 40, "eos_token_id": 2}
COMMON |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
STRETCH = {"factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 5e4}
CONFIGS = {
    "llama": {
        "num_hidden_layers": 2,
        "attention_bias": True,
        "mlp_bias": True,
        "rope_parameters": STRETCH
        | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    },
    "qwen2": {
        "num_hidden_layers": 2,
        "use_sliding_window": True,
        "sliding_window": 9,
        "max_window_layers": 1,
        "tie_word_embeddings": True,
        "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4},
    },
    "qwen3": {
        "num_hidden_layers": 2,
        "head_dim": 16,
        "rope_parameters": STRETCH | {"rope_type": "yarn"},
    },
    "qwen3_5_moe_text": {
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        **{"num_hidden_layers": 3, "head_dim": 16, "num_experts": 8, "num_experts_per_tok": 3},
        **{"linear_num_key_heads": 2, "linear_num_value_heads": 6},
        **{"linear_key_head_dim": 8, "linear_value_head_dim": 10},
        **{"moe_intermediate_size": 20, "shared_expert_intermediate_size": 28},
    },
    "nemotron_h": {
        "layers_block_type": [
            "linear_attention",
            "moe",
            "full_attention",
            "mlp",
            "linear_attention",
        ],
        **{
            "head_dim": 8,
            "mamba_num_heads": 8,
            "mamba_head_dim": 6,
            "n_groups": 2,
            "ssm_state_size": 5,
        },
        **{
            "chunk_size": 16,
            "n_routed_experts": 8,
            "num_experts_per_tok": 3,
            "n_group": 2,
            "topk_group": 1,
        },
        **{"moe_intermediate_size": 20, "moe_shared_expert_intermediate_size": 28},
        **{"routed_scaling_factor": 2.5, "use_bias": True},
    },
}
TYPES = [
    "nemotron_h",
    *(pytest.param(name, marks=slow) for name in ("llama", "qwen2", "qwen3", "qwen3_5_moe_text")),
]
IDS = np.random.default_rng(0).integers(3, 120, 300)  # longer than one prefill chunk


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(model_type):
        # Seed 0 gives Qwen3.5 a router tie, on which transformers' own two paths disagree.
        torch.manual_seed(1 if model_type == "qwen3_5_moe_text" else 0)
        config = transformers.AutoConfig.for_model(model_type, **COMMON, **CONFIGS[model_type])
        peer = transformers.AutoModelForCausalLM.from_config(config).eval()
        for name, value in peer.state_dict().items():  # so that no bias or gain is neutral
            is_gain = "norm" in name and bool(value.any())  # a zero-centred gain starts at 0
            value.copy_(torch.randn(value.shape) * 0.2 + is_gain)
        peer.save_pretrained(folder := tmp_path_factory.mktemp(model_type))
        return folder, peer

    return save


def peer_logits(peer, ids):
    with torch.no_grad():
        return peer(torch.tensor(ids)[None]).logits[0].numpy()


@pytest.mark.parametrize("model_type", TYPES)
def test_logits_equal_transformers(saved, model_type):
    folder, peer = saved(model_type)
    assert relative_error(audex_jax.load_lm(folder).logits(IDS), peer_logits(peer, IDS)) < 1e-4


@slow
@pytest.mark.parametrize("model_type", ["nemotron_h", "qwen3"])
def test_gradients_equal_torchs(saved, model_type, tmp_path):
    (folder, peer), ids = saved(model_type), IDS[None, :40]
    peer.zero_grad()
    peer(torch.tensor(ids), labels=torch.tensor(ids), use_cache=False).loss.backward()
    # Saved in place of the weights, torch's gradients load into our layout.
    parameters = dict(peer.named_parameters())
    grads = {
        k: parameters[k].grad if k in parameters and parameters[k].grad is not None else 0 * v
        for k, v in peer.state_dict().items()
    }
    peer.save_pretrained(tmp_path, state_dict=grads)
    lm, batch = audex_jax.load_lm(folder), Batch(ids, np.ones_like(ids, bool), None, None, None)
    got = jax.jit(jax.grad(lambda params: nll(lm._head, params, batch).score.mean()))(lm.params)
    for (path, gradient), want in zip(
        jax.tree.leaves_with_path(got),
        jax.tree.leaves(audex_jax.load_lm(tmp_path).params),
        strict=True,
    ):
        assert np.abs(gradient - want).max() <= 1e-3 * np.abs(want).max(), path


@slow
def test_real_weights_equal_transformers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    ids = transformers.AutoTokenizer.from_pretrained(name).encode("The capital of France is")
    peer = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    lm = audex_jax.load_lm(name, dtype="float32")
    assert relative_error(lm.logits(ids), peer_logits(peer, ids)) < 1e-4
    continued = peer.generate(torch.tensor([ids]), max_new_tokens=8, do_sample=False)
    assert lm.generate(ids, max_steps=8).tolist() == continued[0, len(ids) :].tolist()


@pytest.mark.parametrize("model_type", TYPES)
def test_prefill_equals_stepping_whatever_the_rows_lengths(saved, model_type):
    lm = audex_jax.load_lm(saved(model_type)[0])
    whole, lengths = lm.logits(IDS), np.array([37, 0, 2])
    apply = jax.jit(lambda *inputs: LanguageModel(lm.config).apply({"params": lm.params}, *inputs))
    _, state = apply(
        np.tile(IDS[:40], (3, 1)), BackboneState.empty(lm.config.backbone, 3, 64), lengths
    )
    for _ in range(12):
        logits, state = apply(IDS[lengths, None], state, np.ones(3, int))
        assert relative_error(logits[:, 0], whole[lengths]) < 1e-4
        lengths += 1


@slow
def test_a_mesh_shards_the_hybrid_and_keeps_its_logits(saved):
    folder, peer = saved("nemotron_h")
    lm = audex_jax.load_lm(folder, mesh=jax.make_mesh((2,), ("model",)))
    assert relative_error(lm.logits(IDS), peer_logits(peer, IDS)) < 1e-4
    layers = lm.params["backbone"]
    for weight in (
        layers["layer_0"]["mamba"]["in"]["weight"],
        layers["layer_1"]["moe"]["up"]["weight"],
    ):
        assert 2 * weight.addressable_shards[0].data.size == weight.size


@slow
def test_min_steps_masks_the_end_token(saved):
    lm = audex_jax.load_lm(saved("llama")[0])
    two_choices = {"allowed_token_min": 2, "allowed_token_max": 3, "temperature": 100}
    ids = lm.generate([5], min_steps=30, **two_choices).tolist()
    assert ids[:30] == [3] * 30
    assert ids[-1] == 2


def test_audex_stages(model):
    tts, want = model("audex/hybrid"), expected("audex/hybrid")
    apply = jax.jit(
        lambda ids: LanguageModel(tts.config.lm).apply(
            {"params": tts.params["lm"]}, ids, mutable="intermediates"
        )
    )
    (logits, _), recorded = apply(want["plain.prompt_ids"][None])
    layers = recorded["intermediates"]["backbone"]
    assert relative_error(logits[0, -1], want["stage.plain.logits"][0]) < 1e-4
    got = layers["layer_1"]["moe"]["routing"][0][0]
    assert relative_error(got, want["stage.plain.router1"]) < 1e-4
    assert relative_error(layers["layer_3"]["residual"][0][0], want["stage.plain.layer3"]) < 1e-4


@pytest.mark.parametrize("tokens", [1, 256])
def test_unchosen_experts_cost_almost_nothing(tokens):
    layer = moe.MoE(MoEConfig(experts=128, chosen=6, expert=MLPConfig(512, "relu2", gated=False)))
    x = jax.ShapeDtypeStruct((1, tokens, 512), jnp.float32)
    params = nn.unbox(jax.eval_shape(layer.init, jax.random.key(0), x))
    needed = tokens * 6 * 2 * (2 * 512 * 512)
    assert jax.jit(layer.apply).lower(params, x).cost_analysis()["flops"] < 2 * needed
