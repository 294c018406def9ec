"""PEFT's format: against peft itself, and there and back in every family."""

import copy
import json
import shutil

import jax
import numpy as np
import peft
import pytest
import torch
import transformers
from flax.traverse_util import flatten_dict
from helpers import edit_json, random_lora, relative_error, run_command
from safetensors.numpy import load_file, save_file

import audex_jax
from audex_jax import CheckpointError, InputError
from audex_jax.checkpoint.architectures import read_architecture
from audex_jax.checkpoint.formats.peft_folder import PeftBase
from audex_jax.checkpoint.hub.repository import open_repository
from audex_jax.checkpoint.saving.adapters import lora_in
from audex_jax.checkpoint.saving.stored_adapter import save_peft_adapter
from audex_jax.checkpoint.tensors import SafeTensors
from audex_jax.cli import commands

pytestmark = pytest.mark.slow
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
IDS = [54, 35, 82, 46, 14, 99, 7]
WEIGHTS = "adapter_model.safetensors"
TINY = {"vocab_size": 120, "hidden_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
# Models whose matrices are fused, permuted or renamed, and the modules that peft can adapt there.
HYBRIDS = {
    "nemotron_h": (
        {"layers_block_type": ["linear_attention", "full_attention"], "head_dim": 8}
        | {"mamba_num_heads": 8, "mamba_head_dim": 6, "n_groups": 2, "ssm_state_size": 5},
        ["in_proj", "q_proj", "lm_head"],
    ),
    "qwen3_5_moe_text": (
        {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2}
        | {"head_dim": 16, "num_experts": 2, "num_experts_per_tok": 2}
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
        | {"linear_key_head_dim": 8, "linear_value_head_dim": 10}
        | {"moe_intermediate_size": 20, "shared_expert_intermediate_size": 28},
        ["in_proj_qkv", "in_proj_z", "q_proj", "shared_expert.up_proj"],
    ),
}


def peer_logits(peer):
    with torch.no_grad():
        return peer.eval()(torch.tensor([IDS])).logits[0].numpy()


def train_with_peft(peer, folder, **config):
    """Save a random LoRA of peft's, and return the logits that it gives."""
    torch.manual_seed(0)
    adapted = peft.get_peft_model(copy.deepcopy(peer), peft.LoraConfig(**config))
    for name, parameter in adapted.named_parameters():
        if "lora_" in name:
            parameter.data.normal_(0, 0.02)
    adapted.save_pretrained(folder)
    return peer_logits(adapted)


def write_for_peft(source, lora, folder):
    repository = open_repository(source)
    tensors = SafeTensors(repository)
    network = read_architecture(repository.config(), tensors.names).network(lambda: tensors)
    return save_peft_adapter(folder, lora, network, PeftBase(str(source), None, None))


def check_both_ways(source, peer, folder, **config):
    plain = peer_logits(peer)
    want = train_with_peft(peer, folder / "theirs", **config)
    assert relative_error(plain, want) > 0.01
    lm = audex_jax.load_lm(source, dtype="float32", adapter=folder / "theirs")
    assert relative_error(lm.logits(IDS), want) < 1e-4

    rng = np.random.default_rng(0)
    shapes = lora_in(lm.params)
    lora = jax.tree.map(lambda leaf: rng.normal(0, 0.03, leaf.shape).astype("f4"), shapes)
    lm._runtime.params = audex_jax.apply_lora(lm.params, lora)
    want = lm.logits(IDS)
    assert relative_error(plain, want) > 0.01
    adapted = peft.PeftModel.from_pretrained(peer, write_for_peft(source, lora, folder / "ours"))
    assert relative_error(peer_logits(adapted), want) < 1e-4


@pytest.mark.ci_only
def test_smollm2_equals_peft_in_both_directions(tmp_path):
    peer = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    config = {"r": 4, "lora_alpha": 12, "use_rslora": True, "ensure_weight_tying": True}
    config |= {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"layers\.1\d\..*down_proj": 5}}
    config |= {"target_modules": ["q_proj", "v_proj", "down_proj", "embed_tokens"]}
    check_both_ways(SMOLLM2, peer, tmp_path, **config)


@pytest.mark.ci_only
@pytest.mark.parametrize("model_type", HYBRIDS)
def test_fused_and_permuted_matrices_equal_peft(model_type, tmp_path):
    sizes, targets = HYBRIDS[model_type]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **TINY, **sizes, initializer_range=0.2)
    peer = transformers.AutoModelForCausalLM.from_config(config)
    peer.save_pretrained(tmp_path / "model")
    check_both_ways(tmp_path / "model", peer, tmp_path, r=2, lora_alpha=20, target_modules=targets)


@pytest.mark.parametrize(
    "case",
    [
        *("audex/hybrid", "outetts/qwen3", "higgs/tiny", "ming/dense", "ming/moe"),
        pytest.param("drama/small", marks=pytest.mark.ci_only),
    ],
)
def test_every_family_reads_back_what_it_wrote(case, model, tmp_path):
    tts = model(case)
    rng = np.random.default_rng(0)
    for index, targets in enumerate([(), ["*/attention/key/*"]]):
        lora = jax.tree.map(lambda leaf: rng.random(leaf.shape, "f4"), tts.lora(2, targets))
        folder = tts.with_adapter(lora).save_adapter(tmp_path / str(index), format="peft")
        got = flatten_dict(lora_in(tts.with_adapter(folder).params["lm"]))
        want = flatten_dict(lora)
        assert got.keys() == want.keys()
        assert all(np.array_equal(got[path], want[path]) for path in want)


def write_by_hand(folder, tensors, **config):
    folder.mkdir()
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2} | config
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(
        {f"base_model.model.{name}": value for name, value in tensors.items()}, folder / WEIGHTS
    )
    return folder


def test_a_lora_on_one_expert_changes_that_one_alone(model, tmp_path):
    tts = model("audex/hybrid")
    stacks = flatten_dict(tts.params["lm"], sep="/")
    path = next(path for path in stacks if path.endswith("moe/up/weight"))
    experts, rows, columns = stacks[path].shape
    module = tts._family.network("lm").names[path].names[1].removesuffix(".weight")
    tensors = {
        f"{module}.lora_A.weight": np.ones((2, columns), "f4"),
        f"{module}.lora_B.weight": np.ones((rows, 2), "f4"),
    }
    adapted = tts.with_adapter(write_by_hand(tmp_path / "in", tensors, lora_alpha=3))
    matrix = flatten_dict(adapted.params["lm"], sep="/")[path]
    changes = (np.asarray(matrix.up) @ np.asarray(matrix.down)).mean(axis=(1, 2))
    assert changes.tolist() == [0, 3] + [0] * (experts - 2)
    with pytest.raises(InputError, match="has no place for a LoRA on"):
        adapted.save_adapter(tmp_path / "out", format="peft")


@pytest.fixture(scope="module")
def tied(model):
    tts = model("outetts/qwen3")
    assert tts.config.lm.tied_head
    return tts


@pytest.fixture(scope="module")
def written(tied, tmp_path_factory):
    lora = random_lora(tied, 0.1, ["embedding/*", "*layer_0/attention/query/*"])
    return tied.with_adapter(lora).save_adapter(
        tmp_path_factory.mktemp("peft") / "a", format="peft"
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_dora": True}, "use_dora is set"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save is set"),
        ({"bias": "all"}, "bias is set"),
        ({"lora_bias": True}, "lora_bias is set"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens is set"),
        ({"a_later_variant": {"on": True}}, "a_later_variant is set"),
        ({"init_lora_weights": "pissa"}, "changed the base's weights"),
        ({"peft_type": "IA3"}, "is not supported"),
        ({"r": 4}, "the rank 4"),
        ({"rank_pattern": {"(": 2}}, "not a regular expression"),
    ],
)
def test_a_config_that_is_no_plain_lora_is_refused(change, message, tied, written, tmp_path):
    folder = shutil.copytree(written, tmp_path / "adapter")
    edit_json(folder / "adapter_config.json", **change)
    with pytest.raises(CheckpointError, match=message):
        tied.with_adapter(folder)


def test_tensors_that_would_be_misread_are_refused(tied, written, tmp_path):
    stored = load_file(written / WEIGHTS)
    tensors = {name.removeprefix("base_model.model."): value for name, value in stored.items()}
    query = "model.layers.0.self_attn.q_proj"
    down, up = f"{query}.lora_A.weight", f"{query}.lora_B.weight"
    table = np.asarray(tied.params["lm"]["embedding"]["weight"])
    whole_table = "model.embed_tokens.base_layer.weight"
    tied.with_adapter(write_by_hand(tmp_path / "sound", tensors | {whole_table: table}))

    faulty = {
        "changes them differently": tensors | {"lm_head.lora_B.weight": table[:, :2].copy()},
        "ensure_weight_tying": {name: tensors[name] for name in tensors if "lm_head" not in name},
        "replaces the weight of": tensors | {whole_table: table * 2},
        "no part of a plain LoRA": tensors | {f"{query}.lora_magnitude_vector": table[0]},
        "should have two factors": {down: tensors[down]},
        "not a matrix that can take": {f"audio.{name}": tensors[name] for name in (down, up)},
        "does not fit": tensors | {up: tensors[up][1:]},
        "not finite": tensors | {up: tensors[up] * np.nan},
    }
    for index, (message, content) in enumerate(faulty.items()):
        with pytest.raises(CheckpointError, match=message):
            tied.with_adapter(write_by_hand(tmp_path / str(index), content))


def test_it_is_not_written_without_the_rest_of_the_change(tied, written, tmp_path):
    halved = tied.replace({"lm": jax.tree.map(lambda x: np.asarray(x) / 2, tied.params["lm"])})
    with pytest.raises(CheckpointError, match="trained on other weights"):
        halved.with_adapter(written)
    with pytest.raises(InputError, match="would leave out the other changes"):
        halved.with_adapter(halved.read_lora(written)).save_adapter(tmp_path / "a", format="peft")


def test_the_command_writes_it_and_load_reads_it(tmp_path, capsys):
    tts = audex_jax.load()
    adapted = tts.with_adapter(random_lora(tts, 0.1, "*/attention/out/*"))
    flags = {"peft": True, "out": tmp_path / "peft"}
    assert "needs --adapter" in run_command(commands, capsys, "export", **flags).error
    run = adapted.save_adapter(tmp_path / "run")
    assert run_command(commands, capsys, "export", adapter=run, **flags).status == 0
    assert (tmp_path / "peft" / WEIGHTS).is_file()
    assert audex_jax.load(adapter=tmp_path / "peft").fingerprint() == adapted.fingerprint()
