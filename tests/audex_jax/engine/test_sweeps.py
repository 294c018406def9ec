"""What keeps a card full in a sweep: mixed guidance, idle slots, and wide prefills and codecs."""

import jax
import numpy as np
import pytest
from helpers import TEXT, as_on_a_gpu

from audex_jax.engine import codec, mixing, prefill, shapes
from audex_jax.engine.batch import RunningBatch
from modeling.layers import moe


def take(steps, seed=0, **options):
    request = {"text": TEXT, "seed": seed, "temperature": 1.0}
    return request | {"min_steps": steps, "max_steps": steps} | options


@pytest.fixture
def batches(monkeypatch):
    """The branches and the running jobs of each block of steps."""
    seen = []
    launch = RunningBatch.launch

    def noting(batch, steps):
        seen.append((batch.config.spec.branches, len(batch.running)))
        launch(batch, steps)

    monkeypatch.setattr(RunningBatch, "launch", noting)
    return seen


@pytest.mark.parametrize(
    "case", ["audex/dense", pytest.param("audex/hybrid", marks=pytest.mark.slow)]
)
def test_guided_and_unguided_share_a_batch_with_the_same_frames(case, model, batches):
    tts, requests = model(case), [take(20, cfg_scale=scale) for scale in (1, 1.5)]
    together = tts.speak_many(requests, logprobs=True)
    assert set(batches) == {(2, 2)}
    for speech, request in zip(together, requests, strict=True):
        alone = tts.speak(**request, logprobs=True)
        assert np.array_equal(speech.rows, alone.rows)
        assert np.array_equal(speech.prompt_ids, alone.prompt_ids)
        np.testing.assert_allclose(speech.logprobs, alone.logprobs, atol=1e-4)


def test_a_sweep_too_large_to_gain_by_it_keeps_them_apart(dense, batches):
    count = mixing.max_mixed_jobs(is_on_cpu=True)
    dense.speak_many([take(5, seed, cfg_scale=s) for s in (1, 1.5) for seed in range(count)])
    assert set(batches) == {(1, count), (2, count)}


@pytest.mark.slow
def test_a_slot_that_has_finished_or_been_aborted_reads_no_expert(model, monkeypatch):
    readers = []
    run_experts = moe.run_experts

    def note(top_k_ids):
        readers.append(int((top_k_ids >= 0).any(axis=1).sum()))

    def noting(x, experts, top_k_ids, *more, **static):
        if len(top_k_ids) == 2:  # a decode step of both slots
            jax.debug.callback(note, top_k_ids)
        return run_experts(x, experts, top_k_ids, *more, **static)

    monkeypatch.setattr(moe, "run_experts", noting)
    # No other test has this backend, so none shares the program that notes the ids.
    tts = as_on_a_gpu(model("audex/hybrid"), tf32=True)
    for is_aborted in (False, True):
        readers.clear()
        engine = tts.engine(2)
        engine.add(tts.request(**take(200, cfg_scale=1)))
        other = engine.add(tts.request(**take(200 if is_aborted else 3, cfg_scale=1)))
        engine.step()
        if is_aborted:
            engine.abort(other)
        list(engine.events())
        jax.effects_barrier()
        assert readers[0] == 2 and set(readers[-10:]) == {1}


@pytest.mark.slow
def test_an_accelerator_fills_its_prefills_and_its_codec(dense, monkeypatch):
    monkeypatch.setattr(shapes, "working_bytes", lambda *_: 70e9)
    prompts = []
    clips = []
    run, push = prefill.run, codec.CodecRunner.push

    def counting_run(runtime, config, caches, *args):
        prompts.append(len(caches))
        return run(runtime, config, caches, *args)

    def counting_push(decoder, states, blocks):
        clips.append(len(states))
        return push(decoder, states, blocks)

    monkeypatch.setattr(prefill, "run", counting_run)
    monkeypatch.setattr(codec.CodecRunner, "push", counting_push)
    # They end one by one, so each free slot could start a prefill and a call of the codec.
    requests = [take(8 + 4 * (n % 16), n, text=f"Sentence {n}.") for n in range(48)]
    spoken = as_on_a_gpu(dense).speak_many(requests, batch_size=16)
    assert prompts[-3:] == [16, 16, 16] and clips[0] == 16
    for speech, plain in zip(spoken, dense.speak_many(requests, batch_size=4), strict=True):
        assert np.array_equal(speech.rows, plain.rows)
        np.testing.assert_allclose(speech.audio, plain.audio, atol=1e-5)
