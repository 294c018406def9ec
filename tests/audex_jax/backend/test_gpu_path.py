"""What a GPU does differently, run on the CPU: it must give what the CPU's own path gives."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
import trials
from conftest import FAMILIES
from helpers import (
    FEW_CANDIDATES,
    TEXT,
    as_on_a_gpu,
    job_of,
    needs_new_jax,
    relative_error,
    run_command,
)

import audex_jax
from audex_jax.engine.batch import RunningBatch
from audex_jax.engine.codec import takes_tf32
from audex_jax.engine.loop import TextRequest
from eval import cer
from modeling.config import MLPConfig, MoEConfig
from modeling.ops.dispatch import Backend, using
from modeling.ops.matmul import matmul_rows
from modeling.quantized import Quantized
from sampling import step
from scripts.gpu.tf32 import snr_db

ci_only, exhaustive = pytest.mark.ci_only, pytest.mark.exhaustive
MOE = MoEConfig(8, 2, MLPConfig(32, "relu2", gated=False))


def assert_same_frames(got, want):
    for rows, right in zip(jax.tree.leaves(got.rows), jax.tree.leaves(want.rows), strict=True):
        assert len(rows) == len(right) > 0
        np.testing.assert_allclose(rows, right, atol=1e-3)  # Ming's are floats


def in_floats(matrix):
    return np.asarray(matrix.expanded() if isinstance(matrix, Quantized) else matrix, np.float32)


@pytest.mark.parametrize("is_crowded", [False, True])
@pytest.mark.parametrize(
    ("platform", "form", "tokens"),
    [
        ("cpu", "float32", 1),
        ("cpu", "float32", 70),
        ("gpu", "float32", 1),
        ("gpu", "float32", 70),
        ("gpu", "float32", 300),
        ("gpu", "int8", 70),
    ],
)
def test_plain_experts_give_each_token_its_own(platform, form, tokens, is_crowded):
    trial = trials.experts(form, tokens, 64, MOE)
    x, experts, ids, weights = trial.operands
    ids = np.tile(np.int32([7, 8]), (tokens, 1)) if is_crowded else ids  # 8 is another device's
    with using(Backend(platform)):
        got = jax.jit(trial.call)(x, experts, ids, weights)
    hidden = np.maximum(np.einsum("nd,efd->nef", x, in_floats(experts.inner[0])), 0) ** 2
    shares = np.einsum("nke,nk->ne", ids[..., None] == np.arange(8), weights)
    want = np.einsum("nef,edf,ne->nd", hidden, in_floats(experts.down), shares, optimize=True)
    assert relative_error(got, want) < trial.tolerance


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_only_the_wanted_rows_of_a_head_are_read(platform):
    new, others = trials.Operands(), np.array([[3], [1000]])
    x, head = new.normal(2, 64), new.matrix("float32", 1024, 64)
    wanted = np.r_[3, 256:768, 1000]
    spoilt = np.full_like(head, np.nan)
    spoilt[wanted] = head[wanted]
    with using(Backend(platform)):
        got = jax.jit(partial(matmul_rows, rows=range(256, 768)))(x, spoilt, others=others)
    assert np.isfinite(got).all()
    for row, ids in enumerate([wanted[:-1], wanted[1:]]):
        assert relative_error(got[row, ids], head[ids] @ x[row]) < 1e-5


@ci_only
def test_a_request_for_codes_draws_the_same_from_part_of_the_head(dense):
    codes = dense._family.codes
    options = {"temperature": 1.0, "max_steps": 30, "allowed_token_min": codes[0]}
    options |= {"allowed_token_max": codes[-1], "allowed_special_token": dense._family.eos[0]}
    assert job_of(dense, TEXT, **options).config.spec.codes_only
    whole = dense.speak(TEXT, logprobs=True, **options)  # which needs every logit
    assert_same_frames(dense.speak(TEXT, **options), whole)


@ci_only
def test_the_next_block_is_queued_before_the_last_is_fetched(dense, monkeypatch):
    steps = [7, 230, 150]
    options = {"max_steps": steps, "min_steps": steps, "seed": [1, 2, 3]} | FEW_CANDIDATES
    speak = partial(audex_jax.TTS.speak_many, texts=[TEXT] * 3, batch_size=2, **options)
    plain, ahead, collect = speak(dense), [], RunningBatch.collect

    def noting(batch, steps_ahead):
        collect(batch, steps_ahead)
        ahead.append(batch.is_in_flight)

    monkeypatch.setattr(RunningBatch, "collect", noting)
    for got, want in zip(speak(as_on_a_gpu(dense)), plain, strict=True):
        assert_same_frames(got, want)
    assert any(ahead) and not ahead[-1]


@exhaustive
def test_a_gpus_plain_path_draws_the_same(family):
    tts, options, _ = family
    assert_same_frames(as_on_a_gpu(tts).speak(TEXT, **options), tts.speak(TEXT, **options))


@needs_new_jax
@ci_only
def test_a_step_through_the_kernels_gives_the_same_row_and_state(model):
    plain = model("audex/hybrid")
    inputs = plain.decode_inputs("Yes.", temperature=0.9)
    cache = step.empty_cache(inputs.config, 1, 256)
    cache = step.prefill(inputs.config, plain.params["lm"], cache, inputs.rows, inputs.n_valid)

    def one_step(tts):
        config = tts.decode_inputs("Yes.", temperature=0.9).config
        assert bool(config.backend.kernels and config.backend.interpret) == (tts is not plain)
        decode_step = jax.jit(partial(step.decode_step, config))
        return jax.tree.leaves(decode_step(tts.params["lm"], cache, inputs.state))

    interpreted = one_step(model("audex/hybrid", kernels="interpret"))
    for got, want in zip(interpreted, one_step(plain), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-3)


@needs_new_jax
@exhaustive
@pytest.mark.parametrize("case", [case for case, _, _ in FAMILIES.values()])
def test_a_few_steps_through_the_kernels(case, model):
    tts = model(case, kernels="interpret")
    assert "interpreted GPU kernels for attention" in tts.backend
    options, jobs = {"max_steps": 3, "min_steps": 3, "temperature": 0.9}, []
    for speaker in (tts, model(case)):  # so few steps give some families no frame, so no `speak`
        jobs += speaker.engine().run(
            TextRequest([replace(job_of(speaker, "Yes.", **options), output=None)])
        )
    assert_same_frames(*jobs)


@exhaustive
@needs_new_jax
def test_from_text_to_cer_through_the_kernels(capsys, tmp_path):
    flags = {"lang": "en-24", "limit": 1, "max_steps": 2, "judge": "whisper-tiny"}
    for kernels in ("interpret", "off"):
        _, out, _ = run_command(
            cer.command, capsys, kernels=kernels, out=tmp_path / kernels, **flags
        )
        assert ("interpreted GPU kernels" in out) == (kernels == "interpret") and "CER" in out
    got, want = (sorted((tmp_path / kernels).rglob("*.wav")) for kernels in ("interpret", "off"))
    assert len(got) == 2
    assert [file.read_bytes() for file in got] == [file.read_bytes() for file in want]


@ci_only
@pytest.mark.parametrize("rounds", [True, False])
def test_tf32_keeps_the_bundled_codec_within_50_db(nano, rounds):
    frames = nano.speak("Hello there.").frames
    assert 50 < snr_db(*nano._pipeline.load_network("codec"), frames, rounds) < 100


@exhaustive
def test_a_codec_takes_tf32_only_if_it_stays_within_50_db(family):
    tts, options, _ = family
    (codec, params), frames = tts._pipeline.load_network("codec"), tts.speak(TEXT, **options).frames
    worst = min(snr_db(codec, params, frames, rounds) for rounds in (True, False))
    assert takes_tf32(codec, "gpu", "bfloat16") == (worst > 50)
    assert not takes_tf32(codec, "gpu", "float32") and not takes_tf32(codec, "cpu", "bfloat16")
