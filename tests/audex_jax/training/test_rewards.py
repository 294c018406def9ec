"""What a rollout is sampled from, what it is rewarded with, and what that teaches."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
from helpers import read_rows

from audex_jax.training import losses, posttraining, rollouts
from audex_jax.training.dpo import DPO
from audex_jax.training.grpo import GRPO, GRPOSettings
from audex_jax.training.preprocessing import ExamplePair
from audex_jax.training.recipe import Recipe
from audex_jax.training.rollouts import RolloutGroup, Rollouts

NAN = float("nan")


def take_of(text="Yes.", seconds=0.1, flags=()):
    audio = np.sin(np.arange(2400, dtype=np.float32))
    return SimpleNamespace(text=text, audio=audio, sample_rate=24_000, flags=flags, seconds=seconds)


def score_of(tts, text, transcript, reward="cer", **options):
    return tts.scorer(reward, judge=lambda *_: transcript, **options).score(take_of(text))


@pytest.mark.parametrize(
    ("text", "said", "dropped", "language"),
    [
        ("Turn to page 7.", "Turn to page seven.", "Turn to page.", None),
        ("“Turn to page 7.”", "Turn to page seven.", "Turn to page.", "en-GB"),
        ("Lies Seite 7.", "Lies Seite sieben.", "Lies Seite.", "de"),
        ("请看第7页。", "請看第七頁。", "请看第页。", None),
        ("किताब पढ़ो", "किताब पढ़ो", "कताब पढ़ो", None),
    ],
)
def test_saying_it_beats_leaving_it_out(dense, text, said, dropped, language):
    assert score_of(dense, text, said, language=language) == 0
    assert score_of(dense, text, dropped, language=language) < 0


def test_the_protocol_can_be_chosen_for_a_reward_and_for_best_of(dense):
    assert score_of(dense, "Page 7.", "Page seven.", protocol="default") < 0
    options = {"best_of": 2, "judge": lambda *_: "Page seven."}
    selectors = [
        dense.request("Page 7.", protocol=protocol, **options).setup.selector
        for protocol in (None, "default")
    ]
    assert [selector.score(take_of("Page 7.")) == 0 for selector in selectors] == [True, False]


def test_a_looping_transcript_costs_no_more_in_a_mix(dense):
    assert score_of(dense, "Yes.", "yes " * 99, {"cer": 2, lambda _: 5: 0.1}) == -1.5


def rewarded(tts, monkeypatch, reward, takes):
    monkeypatch.setattr(rollouts, "generate_takes", lambda *_: takes)
    rows = read_rows(["Yes."] * len(takes), "prompts")
    sampler = Rollouts(tts, reward, lambda *_: "yet", tts.settings(), None)
    return sampler.sample_takes(tts, rows, range(len(takes)))


@pytest.mark.parametrize("missing", [None, NAN])
def test_a_take_without_a_reward_is_not_a_failed_one(dense, monkeypatch, missing):
    takes = [take_of(seconds=1), take_of(seconds=2), take_of(seconds=3), take_of(flags=["silent"])]
    result = rewarded(
        dense, monkeypatch, lambda take: missing if take.seconds == 2 else take.seconds, takes
    )
    np.testing.assert_array_equal(result.rewards, [1, NAN, 3, 0])
    assert [result.metrics[name] for name in ("reward", "failed", "unscored")] == [
        4 / 3,
        0.25,
        0.25,
    ]
    (advantages,) = losses.advantages(result.rewards[None], "none")
    np.testing.assert_allclose(advantages, [-1 / 3, 0, 5 / 3, -4 / 3])


def test_each_reward_of_a_mix_is_logged(dense, monkeypatch):
    mix = {"cer": 3, lambda take: take.seconds: 1, lambda take: 7: 0}
    metrics = rewarded(dense, monkeypatch, mix, [take_of(seconds=1), take_of(seconds=2)]).metrics
    logged = {name: value for name, value in metrics.items() if name.startswith("reward")}
    want = {"reward": 0.5, "reward/cer": -1 / 3, "reward/<lambda>_2": 1.5, "reward/<lambda>_3": 7}
    assert logged == pytest.approx(want)


def test_rounding_noise_is_no_advantage():
    assert not losses.advantages(np.array([[0.1 + 0.2, 0.3, 0.3]])).any()
    assert np.abs(losses.advantages(np.array([[0, 1e-6]]))).max() < 0.01


def test_scale_rewards_and_loss_type_are_trls():
    rewards = np.array([[1.0, 3.0], [0.0, 8.0]])
    centred = np.array([[-1, 1], [-4, 4]])
    deviations = {"group": np.sqrt([[2], [32]]), "batch": np.sqrt(38 / 3), "none": 1 - 1e-4}
    for scale, deviation in deviations.items():
        np.testing.assert_allclose(losses.advantages(rewards, scale), centred / (deviation + 1e-4))
    weights = {"dapo": [1 / 8] * 2, "bnpo": [1 / 8] * 2, "grpo": [1 / 4, 1 / 12]}
    for loss_type, want in (weights | {"dr_grpo": [1 / 20] * 2}).items():
        np.testing.assert_allclose(losses.token_weights(np.array([2, 6]), loss_type, 10), want)


@pytest.mark.parametrize("case", ["audex/dense", "outetts/qwen3", "higgs/tiny", "drama/small"])
def test_grpo_samples_with_no_filter_unless_it_is_given(model, case):
    tts = model(case)
    options = posttraining._resolve_speak_options({}, tts, "grpo")
    spec = tts.request("Yes.", **options).setup.config.spec
    assert (spec.top_k_bucket, spec.resamples, options["repetition_penalty"]) == (0, False, 1)
    assert options.get("codebook_top_k", 0) == options["min_steps"] == 0
    assert posttraining._resolve_speak_options({"top_k": 5}, tts, "grpo")["top_k"] == 5


@pytest.mark.slow
def test_a_take_that_runs_on_ends_where_its_text_should_have(dense):
    options = posttraining._resolve_speak_options({}, dense, "grpo")
    codes = dense._family.codes
    options |= {"allowed_token_min": codes[0], "allowed_token_max": codes[-1]}  # so it never stops
    sampler = Rollouts(dense, "duration", None, options, None)
    (take,) = sampler.sample_takes(dense, read_rows(["Yes."], "prompts"), [0]).takes
    assert (take.seconds, "cut_off" in take.flags) == (pytest.approx(4, abs=0.03), True)


@pytest.mark.slow
def test_a_group_with_equal_rewards_keeps_its_kl_term(dense):
    examples = [dense.examples("Yes.", np.arange(6)[:, None] * n)[0] for n in (1, 2)]
    groups = [RolloutGroup(examples, np.ones(2))]

    def grpo(beta):
        settings = GRPOSettings(0.2, "dapo", "group")
        return GRPO(dense, Recipe(), settings, beta=beta, num_iterations=1, max_steps=9)

    assert grpo(0).build_micro_batches(groups, dense, lambda _: True) == []
    (micro_batch,) = grpo(0.5).build_micro_batches(groups, dense, lambda _: True)
    drifted = jax.tree.map(lambda leaf: np.asarray(leaf) * 1.05, dense.params["lm"])
    loss, metrics = jax.jit(grpo(0.5).loss)(drifted, micro_batch)
    assert 0 < loss == pytest.approx(0.5 * metrics["kl"])


@pytest.mark.slow
def test_mings_dpo_is_diffusion_dpo(model):
    tts, rng = model("ming/dense"), np.random.default_rng(0)
    flow = tts.config.flow
    takes = [rng.standard_normal((steps * flow.patch, flow.latent_width)) for steps in (2, 5)]
    pair = ExamplePair(*(tts.examples("Yes.", take)[0] for take in takes))
    beta = posttraining._resolve_beta(None, "dpo", tts)
    dpo = DPO(tts, Recipe(batch_size=1), beta=beta, num_iterations=1)
    (micro_batch,) = dpo.batch_pairs([pair], lambda _: True)

    # The reference's error is greater by 0.001 at each step of the preferred take alone.
    mask = np.asarray(micro_batch.batch.loss_mask)[:, 1:]
    reference = micro_batch.reference_logprobs - mask * np.array([[1e-3], [0]])
    micro_batch = micro_batch._replace(reference_logprobs=reference)
    _, metrics = jax.jit(dpo.loss)(tts.params["lm"], micro_batch)
    assert metrics["margin"] == pytest.approx(2000 / 2 * 1e-3, rel=0.01)


@pytest.mark.slow
def test_dramas_policy_leaves_out_the_codes_that_it_never_samples(model, monkeypatch):
    tts = model("drama/small")
    head, depth = tts._family.head, tts._family.head.model.depth
    batch = tts.batch("Yes.", np.ones((2, depth.codebooks), int)).replace(temperature=np.ones(1))
    shape = batch.loss_mask[:, 1:].shape
    flat = (
        np.zeros((*shape, 1 + depth.values)),
        np.zeros((*shape, depth.codebooks - 1, depth.values)),
    )
    monkeypatch.setattr("sampling.heads.depth.call", lambda *_, **__: flat)
    nll = head.nll({}, None, batch).score[batch.loss_mask[:, 1:]]
    want = np.log(1 + depth.values) + (depth.codebooks - 1) * np.log(head.codebook_size)
    assert (head.codebook_size < depth.values, nll.tolist()) == (True, pytest.approx([want] * 2))
