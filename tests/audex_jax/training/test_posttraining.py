"""GRPO and DPO, the pure pieces that they are made of, and watching a run."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from helpers import TEXT, flattened, read_rows, relative_error, run_command
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import audex_jax
from audex_jax import InputError, posttrain
from audex_jax.checkpoint.saving.adapters import lora_in
from audex_jax.cli import commands
from audex_jax.training import losses, rollouts

slow = pytest.mark.slow
PROMPTS = ["Red kites.", "A blue door."]
FRAMES = [np.arange(6)[:, None] * 3, np.arange(6)[:, None] * 5]
QUICK = {"rank": 2, "targets": "*/layer_3/attention/*", "progress": False, "learning_rate": 0.01}
ROLLOUTS = QUICK | {"group_size": 4, "temperature": 1.5, "max_steps": 120}


def brevity(speech):
    return -speech.seconds


def test_grpo_matches_torch():
    rng = np.random.default_rng(0)
    new, old, reference = -rng.random((3, 4, 7), "f4")
    mask, rewards = rng.random((4, 7)) < 0.7, rng.random(4)

    leaf, r = torch.tensor(new, requires_grad=True), torch.tensor(rewards)
    advantage = ((r - r.mean()) / (r.std() + 1e-4))[:, None]
    ratio, gap = (leaf - torch.tensor(old)).exp(), torch.tensor(reference) - leaf
    gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
    want = (0.04 * (gap.exp() - gap - 1) - gain)[torch.tensor(mask)].sum()
    want.backward()

    others = (old, reference, mask, losses.advantages(rewards[None])[0], np.ones(4), 0.2, 0.04)
    got, grads = jax.value_and_grad(lambda x: losses.grpo(x, *others)["loss"])(new)
    assert got == pytest.approx(want.item(), rel=1e-5)
    assert relative_error(grads, leaf.grad.numpy()) < 1e-5
    assert 0 < losses.grpo(new, *others)["clipped"] < mask.sum()


def test_dpo_matches_torch():
    new, reference = -30 * np.random.default_rng(0).random((2, 5, 2), "f4")
    leaf = torch.tensor(new, requires_grad=True)
    gains = leaf - torch.tensor(reference)
    want = -torch.nn.functional.logsigmoid(0.1 * (gains[:, 0] - gains[:, 1]))[:4].sum()
    want.backward()
    mask = np.arange(5) < 4
    got, grads = jax.value_and_grad(lambda x: losses.dpo(x, reference, mask, 0.1)["loss"])(new)
    assert got == pytest.approx(want.item(), rel=1e-5)
    assert relative_error(grads, leaf.grad.numpy()) < 1e-5


@slow
@pytest.mark.parametrize(
    "negative", [None, "No.", "Something quite other, and longer than it. " * 2]
)
def test_logprobs_are_those_of_the_distribution_that_was_sampled(dense, negative):
    seen = {}

    def record(logits, step):
        jax.debug.callback(lambda x, n: seen.setdefault(int(n), x), logits, step)
        return logits

    options = {"cfg_scale": 3, "cfg_start": 2, "temperature": 0.7, "max_steps": 6, "min_steps": 6}
    hooks = audex_jax.Hooks(logits=record)
    speech = dense.speak(TEXT, hooks=hooks, negative_prompt=negative, logprobs=True, **options)
    want = [jax.nn.log_softmax(seen[n] / 0.7)[token] for n, token in enumerate(speech.rows)]
    batch = dense.batch(TEXT, speech)  # which takes the negative prompt from the speech
    logprobs = jax.jit(dense.logprobs, static_argnames="as_sampled")
    got, mask = logprobs(dense.params, batch, as_sampled=True)
    np.testing.assert_allclose(got[mask], want, atol=2e-3)
    np.testing.assert_allclose(logprobs(dense.params, batch)[0][mask], speech.logprobs, atol=1e-3)
    given, _ = logprobs(dense.params, batch, temperature=0.7, cfg_scale=3)
    np.testing.assert_allclose(given[mask][2:], want[2:], atol=2e-3)


@pytest.mark.ci_only
def test_grpo_learns_resumes_and_can_be_watched(nano, tmp_path, compiles):
    def run(name, callback):
        arguments = {"validation": ["Yes."], "judge": lambda *_: "yet", "save_every": 2}
        more = {"steps": 4, "num_iterations": 2, "callback": callback}
        return posttrain(
            nano, PROMPTS, tmp_path / name, "grpo", brevity, **ROLLOUTS | arguments | more
        )

    def kill(step, figures):
        if step == 3:
            raise KeyboardInterrupt

    logged, before = [], nano.fingerprint()
    whole = run("whole", lambda step, figures: logged.append(figures | {"compiles": len(compiles)}))
    steps = [entry for entry in logged if "loss" in entry]
    assert [entry["ratio"] for entry in steps] == pytest.approx([1] * 4, abs=1e-4)
    assert (steps[0]["kl"], steps[-1]["kl"] > 0) == (pytest.approx(0, abs=1e-6), True)
    assert list(whole.rewards.values()) == [entry["reward"] for entry in steps]
    assert whole.validation_cers == dict.fromkeys((0, 2, 4), pytest.approx(1 / 3))
    assert nano.fingerprint() == before != whole.tts.fingerprint()
    assert whole.tts.params["lm"]["embedding"]["weight"] is nano.params["lm"]["embedding"]["weight"]

    with pytest.raises(KeyboardInterrupt):
        run("killed", kill)
    halfway = nano.with_adapter(tmp_path / "killed" / "checkpoints" / "2")
    kept = audex_jax.load(dtype="float32", adapter=tmp_path / "whole" / "checkpoints" / "2")
    assert halfway.fingerprint() == kept.fingerprint() != before
    compiles.clear()
    resumed = run("killed", None)
    assert (resumed.rewards, resumed.tts.fingerprint()) == (whole.rewards, whole.tts.fingerprint())
    assert "jit(decode_block)" not in compiles

    events = EventAccumulator(str(tmp_path / "killed" / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("reward")] == [1, 2, 3, 4]
    assert events.Audio("samples/0")[-1].length_frames > 1000


@slow
def test_equal_rewards_teach_nothing_and_failures_rank_last(nano, tmp_path):
    level = posttrain(nano, PROMPTS, tmp_path / "a", reward=lambda _: 3, steps=2, **ROLLOUTS)
    assert (level.rewards, level.losses) == ({1: 3, 2: 3}, {1: 0, 2: 0})
    second_factors = jax.tree.leaves(lora_in(level.tts.params["lm"]))[1::2]
    assert not any(factor.any() for factor in second_factors)

    rows = read_rows(["No.", TEXT], "prompts")
    sampler = rollouts.Rollouts(nano, brevity, None, nano.settings(max_steps=60, split=False), None)
    (short, long), rewarded = sampler.groups(nano, rows, 2, (0, 0), None)
    assert rewarded.metrics["failed"] == 0.5
    assert [example.steps for example in long.examples] == [60, 60]
    assert long.rewards.max() < short.rewards.min()

    stop = dict.fromkeys(("allowed_token_min", "allowed_token_max"), nano._family.head.audio_end[0])
    (mute,), _ = rollouts.Rollouts(nano, "cer", str, nano.settings(**stop), None).groups(
        nano, rows[:1], 2, (0, 0), None
    )
    assert [example.steps for example in mute.examples] == [1, 1]
    assert mute.rewards.tolist() == [-1, -1]


@pytest.mark.ci_only
@pytest.mark.parametrize(
    "family",
    ["audex", "outetts", "higgs", "ming", pytest.param("drama", marks=pytest.mark.exhaustive)],
    indirect=True,
)
def test_every_family_learns_from_its_rollouts(family, tmp_path, monkeypatch):
    (tts, options, _), logged = family, []
    monkeypatch.setattr(rollouts, "FAILURES", set())  # random weights never stop
    options = options | QUICK | {"targets": "backbone/layer_0/*", "group_size": 2, "steps": 1}
    options |= {"callback": lambda step, figures: logged.append(figures), "batch_size": 1}
    if tts.family == "ming":
        with pytest.raises(InputError, match="does not support grpo"):
            posttrain(tts, PROMPTS, tmp_path, **options)
    method, name, start = ("dpo", "loss", np.log(2)) if tts.family == "ming" else ("grpo", "kl", 0)
    posttrain(tts, PROMPTS[:1], tmp_path, method, lambda speech: speech.rows.std(), **options)
    assert 0 < logged[0]["gradient"] < np.inf
    assert logged[0][name] == pytest.approx(start, abs=1e-3)


@pytest.mark.ci_only
def test_dpo_from_a_file_of_pairs_and_a_second_stage(nano, tmp_path, capsys):
    np.save(tmp_path / "good.npy", FRAMES[0])
    row = {"text": PROMPTS[0], "chosen": "good.npy", "rejected": FRAMES[1].tolist()}
    (tmp_path / "pairs.jsonl").write_text(json.dumps(row))
    flags = {
        "method": "dpo",
        "steps": 4,
        "learning_rate": 0.01,
        "rank": 2,
        "target": QUICK["targets"],
    }
    arguments = ("posttrain", tmp_path / "pairs.jsonl", "-o", tmp_path / "a", "--dtype", "float32")
    status, out, _ = run_command(commands, capsys, *arguments, **flags)
    assert (status, "4 steps: reward" in out) == (0, True)
    first = nano.with_adapter(tmp_path / "a")
    margins = [
        np.subtract(*map(np.sum, tts.score(PROMPTS[:1] * 2, FRAMES))) for tts in (nano, first)
    ]
    assert margins[1] > margins[0] + 1

    def custom_loss(params, batch):
        logprobs, mask = first.logprobs(params, batch)
        return -logprobs.sum() / mask.sum(), {"steps": mask.sum()}

    rows, settings = [(PROMPTS[0], FRAMES[0])], {"steps": 2, "progress": False, "null_dropout": 0}
    second = audex_jax.finetune(
        first, rows, tmp_path / "b", loss=custom_loss, optimizer=optax.sgd(1e-3), **settings
    )
    assert second.losses[1] == pytest.approx(-first.score(*rows[0], ends=True).mean(), rel=1e-4)
    assert second.losses[2] < second.losses[1]
    assert nano.with_adapter(tmp_path / "b").fingerprint() == second.tts.fingerprint()
    with pytest.raises(InputError, match="different optimizer"):
        audex_jax.finetune(
            first, rows, tmp_path / "b", loss=custom_loss, optimizer=optax.sgd(1.0), **settings
        )


@slow
def test_a_lora_on_fully_tuned_weights_brings_them_along(dense, checkpoint, tmp_path):
    halved = dense.replace(
        {"lm": jax.tree.map(lambda leaf: np.asarray(leaf) / 2, dense.params["lm"])}
    )
    tuned = dense.with_adapter(halved.save_adapter(tmp_path / "full", full=True))
    lora = jax.tree.map(jnp.ones_like, tuned.lora(rank=1, targets="*/up/*"))
    tuned.with_adapter(lora).save_adapter(tmp_path / "lora")
    loaded = audex_jax.load(checkpoint("audex/dense") / "model", adapter=tmp_path / "lora")
    want = audex_jax.apply_lora(halved.params, lora)["lm"]
    assert np.array_equal(flattened(loaded.params["lm"]), flattened(want))
    shutil.rmtree(tmp_path / "full")
    with pytest.raises(audex_jax.CheckpointError, match="which is missing"):
        dense.with_adapter(tmp_path / "lora")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "ppo"}, "grpo or dpo"),
        ({"group_size": 1}, "group_size should be"),
        ({"temperature": 0}, "every take of a prompt is the same"),
        ({"reward": "moss"}, "did you mean mos"),
        ({"reward": {"pace": "a"}}, "weight of pace"),
        ({"best_of": 2}, "does not support best_of"),
        ({"stepz": 2}, "unknown option stepz"),
        ({"optimizer": optax.sgd(1.0), "learning_rate": 1.0}, "its own learning rate"),
        ({"prompts": [("Yes.", *FRAMES)]}, "are for dpo"),
        (
            {"prompts": [{"text": "Yes.", "rejected": FRAMES[0]}], "method": "dpo"},
            "row 0: a pair needs both",
        ),
        ({"prompts": ["Yes.", ("No.", *FRAMES)]}, "row 1: give preferred and rejected in every"),
        ({"loss_type": "ppo"}, "loss_type should be one of dapo"),
        ({"method": "dpo", "scale_rewards": "none"}, "are for grpo"),
        ({"protocol": "heard"}, "unknown protocol"),
    ],
)
def test_bad_arguments_are_named_before_training(dense, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        posttrain(
            dense, **{"prompts": PROMPTS, "out": tmp_path / "run", "reward": "pace"} | options
        )
    assert not (tmp_path / "run").exists()
