"""`add`, `abort` and `step`, and what the engine does for all its clients."""

import jax
import numpy as np
import pytest
from helpers import TEXT

from audex_jax import Chunk, Failed, Finished, GenerationError
from audex_jax.engine import codec, programs
from audex_jax.engine.batch import RunningBatch


def lively(steps, **options):
    return {"temperature": 1.0, "max_steps": steps, "min_steps": steps} | options


def watch(monkeypatch, owner, name, note):
    """Return a list that gains `note(*args)` at each call of the owner's function `name`."""
    notes = []
    function = getattr(owner, name)

    def noting(*args):
        notes.append(note(*args))
        return function(*args)

    monkeypatch.setattr(owner, name, noting)
    return notes


def assert_alike(got, want):
    assert np.array_equal(got.rows, want.rows)
    np.testing.assert_allclose(got.audio, want.audio, atol=1e-5)


def test_requests_join_and_leave_between_steps(dense):
    engine = dense.engine(batch_size=2)
    events = []
    streamed = engine.add(dense.request(TEXT, stream=True, chunk_frames=8, **lively(60)))
    aborted = engine.add(dense.request(TEXT, **lively(200, seed=1)))
    for _ in range(3):
        events += engine.step()
    late = engine.add(dense.request("Late.", **lively(20, seed=2)))
    assert (len(engine), engine.running) == (3, 2)
    engine.abort(aborted)
    events += engine.events()

    results = {event.request_id: event.result for event in events if isinstance(event, Finished)}
    assert list(results) == [late, streamed] and len(engine) == 0
    assert_alike(results[late], dense.speak("Late.", **lively(20, seed=2)))
    assert_alike(results[streamed], dense.speak(TEXT, **lively(60)))
    chunks = [event for event in events if isinstance(event, Chunk)]
    assert {chunk.request_id for chunk in chunks} == {streamed}
    assert np.array_equal(
        np.concatenate([chunk.audio for chunk in chunks]), results[streamed].audio
    )
    engine.abort(late)  # which has ended


@pytest.mark.parametrize(
    ("owner", "name"), [(programs, "prefill"), (programs, "decode_block"), (codec, "push_blocks")]
)
def test_an_error_on_the_device_fails_its_request_and_the_next_one_runs(
    dense, monkeypatch, owner, name
):
    engine = dense.engine()
    request = dense.request("A text of its own.", **lively(20))
    with monkeypatch.context() as broken:
        broken.setattr(owner, name, lambda *_: 1 / 0)
        engine.add(request)
        (failed,) = engine.events()
    assert isinstance(failed, Failed) and isinstance(failed.error, ZeroDivisionError)
    assert_alike(engine.run(request), dense.speak("A text of its own.", **lively(20)))


def test_equal_clips_are_decoded_once_and_each_has_its_own_array(dense, monkeypatch):
    pushes = watch(monkeypatch, codec, "push_blocks", lambda *args: len(args[3]))
    first, second = dense.speak_many([TEXT] * 2, **lively(20))
    assert pushes == [1] and np.array_equal(first.audio, second.audio)
    assert not np.shares_memory(first.audio, second.audio)


def test_a_broken_codec_fails_every_request_that_shares_its_clip(dense):
    broken = dense.replace(
        params={"codec": jax.tree.map(lambda a: a * np.nan, dense.params["codec"])}
    )
    outcomes = list(broken.speak_as_completed([TEXT] * 3, batch_size=2, **lively(20)))
    assert [type(outcome) for _, outcome in outcomes] == [GenerationError] * 3


def test_prompts_share_a_prefill_and_clips_share_the_codec(dense, monkeypatch):
    texts = ["One.", "The second.", "And a third one.", "Four!"]
    alone = [dense.speak(text, **lively(30)) for text in texts]
    prefills = watch(monkeypatch, programs, "prefill", lambda *args: len(args[-1]))
    pushes = watch(monkeypatch, codec, "push_blocks", lambda *args: len(args[3]))
    for got, want in zip(dense.speak_many(texts, **lively(30)), alone, strict=True):
        assert_alike(got, want)
    assert prefills == pushes == [4]


def test_the_next_block_is_queued_before_the_codec_is_waited_for(dense, monkeypatch):
    batches = watch(monkeypatch, RunningBatch, "launch", lambda batch, _: batch)
    queued = watch(monkeypatch, codec.Decoding, "wait", lambda _: batches[-1].is_in_flight)
    pushes = watch(monkeypatch, codec, "push_blocks", lambda *args: args[4].shape[1])
    list(dense.stream(TEXT, chunk_frames=6, **lively(40)))
    _first, *later, _last = queued
    assert len(later) > 1 and all(later)
    assert set(pushes) == {8}  # a small chunk is not padded to a clip's block


@pytest.mark.slow
def test_a_long_prompt_is_prefilled_between_the_blocks_of_a_stream(dense, monkeypatch):
    engine = dense.engine()
    long = lively(8, split=False)
    engine.add(dense.request(TEXT, stream=True, chunk_frames=4, **lively(100)))
    engine.step()
    order = watch(monkeypatch, programs, "prefill", lambda *args: f"prefill {args[3].shape[2]}")
    watch(monkeypatch, RunningBatch, "launch", lambda *_: order.append("decode"))
    engine.add(dense.request(f"{TEXT} " * 25, **long))
    first, _ = (event.result for event in engine.events() if isinstance(event, Finished))
    assert order.count("prefill 256") >= 2
    assert "prefill 256, prefill" not in ", ".join(order)
    assert_alike(first, dense.speak(f"{TEXT} " * 25, **long))


@pytest.mark.slow
def test_a_batch_grows_and_shrinks_without_changing_any_result(dense, monkeypatch):
    sizes = watch(monkeypatch, RunningBatch, "resize", lambda _, size: size.slots)
    engine = dense.engine()
    requests = [lively(n, seed=n) for n in (180, 20, 21, 22)]
    engine.add(dense.request(TEXT, **requests[0]))
    engine.step()
    for options in requests[1:]:
        engine.add(dense.request(TEXT, **options))
    results = sorted(engine.events(), key=lambda event: event.request_id)
    assert sizes == [1, 4, 1]
    for event, options in zip(results, requests, strict=True):
        assert_alike(event.result, dense.speak(TEXT, **options))


def test_online_a_request_gives_up_its_slot_between_pieces_and_can_be_paused(dense):
    engine = dense.engine(1, online=True)
    long = dense.request("Some words. " * 60, **lively(4))
    first = engine.add(long)
    second = engine.add(dense.request("Hi.", **lively(4)))
    assert [event.request_id for event in engine.events()] == [second, first]
    paused = engine.add(long)
    engine.pause(paused)
    assert (list(engine.events()), len(engine), engine.running) == ([], 1, 0)
    engine.resume(paused)
    (event,) = engine.events()
    assert_alike(event.result, dense.engine().run(long))
