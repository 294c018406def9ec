"""Batches are as large as memory allows, and a long request harms no other."""

import jax
import numpy as np
import pytest
from helpers import FEW_CANDIDATES, TEXT, job_of

import eval
from audex_jax import DeviceMemoryError, Failed, Finished
from audex_jax.backend import memory
from audex_jax.common.caching import size_in_bytes
from audex_jax.engine import prefill, resizing, shapes, warm_up
from audex_jax.engine.batch import RunningBatch
from audex_jax.engine.resizing import Size
from sampling import step

OUT_OF_MEMORY = "RESOURCE_EXHAUSTED: Out of memory while trying to allocate"


def take(steps, seed):
    return {"text": TEXT, "seed": seed, "min_steps": steps, "max_steps": steps} | FEW_CANDIDATES


# The first outgrows a cache of 256 while the others are running.
ONE_LONG = [take(300, 0), *(take(100, seed) for seed in range(1, 10))]


@pytest.fixture(autouse=True)
def every_request_starts_in_the_smallest_cache(monkeypatch):
    monkeypatch.setattr(shapes, "ROOM_IN_BATCH", 100)


@pytest.fixture
def sizes(monkeypatch):
    """The size of the batch at each block of steps."""
    seen = []
    launch = RunningBatch.launch

    def noting(batch, steps):
        seen.append(batch.size)
        launch(batch, steps)

    monkeypatch.setattr(RunningBatch, "launch", noting)
    return seen


def leave_room_for(size, tts, monkeypatch):
    state_bytes = shapes.state_bytes(job_of(tts, TEXT).config, *size)
    spare = 1.01 * state_bytes / shapes.SLOTS_SHARE
    monkeypatch.setattr(shapes, "working_bytes", lambda *_: spare)


def refuse_caches(monkeypatch, is_too_large):
    """As a card does whose memory something else has taken."""
    resize_leaf, empty_cache = resizing.resize_leaf, step.empty_cache

    def check(slots, capacity):
        if is_too_large(Size(slots, capacity)):
            raise jax.errors.JaxRuntimeError(OUT_OF_MEMORY)

    def resize_if_small(leaf, shape, sharding):
        if len(shape) == 4:
            check(shape[0], shape[2])
        return resize_leaf(leaf, shape, sharding)

    def empty_if_small(config, slots, capacity):
        check(slots, capacity)
        return empty_cache(config, slots, capacity)

    empty_if_small.eval_shape = empty_cache.eval_shape
    monkeypatch.setattr(resizing, "resize_leaf", resize_if_small)
    monkeypatch.setattr(step, "empty_cache", empty_if_small)


def outcomes(tts, requests, batch_size=None):
    engine = tts.engine(batch_size)
    ids = [engine.add(tts.request(**request)) for request in requests]
    last = {event.request_id: event for event in engine.events()}
    return [last[request_id] for request_id in ids]


def assert_as_if_alone(tts, requests, events):
    for request, event in zip(requests, events, strict=True):
        assert isinstance(event, Finished), event
        assert np.array_equal(event.result.rows, tts.speak(**request).rows)


@pytest.mark.parametrize("fitting", [2, 4])
def test_the_default_batch_is_what_fits(dense, fitting, sizes, monkeypatch):
    leave_room_for(Size(fitting, 256), dense, monkeypatch)
    dense.speak_many([take(10, seed) for seed in range(8)])
    assert max(sizes) == Size(fitting, 256)


@pytest.mark.slow
def test_a_long_request_waits_and_the_batch_stays_within_memory(dense, sizes, monkeypatch):
    leave_room_for(Size(4, 256), dense, monkeypatch)
    swapped = []
    swap_out = RunningBatch.swap_out
    monkeypatch.setattr(RunningBatch, "swap_out", lambda *args: swapped.append(swap_out(*args)))
    events = outcomes(dense, ONE_LONG)
    assert swapped
    assert {Size(4, 256)} < set(sizes) and max(size.capacity for size in sizes) == 512
    assert max(size.slots * size.capacity for size in sizes) == 4 * 256
    monkeypatch.undo()
    assert_as_if_alone(dense, ONE_LONG, events)


@pytest.mark.slow
def test_a_batch_that_cannot_grow_goes_on_with_fewer_slots(dense, sizes, monkeypatch):
    refuse_caches(monkeypatch, lambda size: size.slots * size.capacity > 4 * 256)
    events = outcomes(dense, ONE_LONG, batch_size=4)
    assert max(size.capacity for size in sizes) == 512
    monkeypatch.undo()
    assert_as_if_alone(dense, ONE_LONG, events)


@pytest.mark.slow
def test_a_request_that_memory_cannot_hold_fails_alone(dense, monkeypatch):
    refuse_caches(monkeypatch, lambda size: size.capacity > 256)
    long, *others = outcomes(dense, ONE_LONG, batch_size=4)
    assert isinstance(long, Failed) and isinstance(long.error, DeviceMemoryError)
    assert "no memory for a cache of 512 positions" in str(long.error)
    monkeypatch.undo()
    assert_as_if_alone(dense, ONE_LONG[1:], others)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["_queue", "take_out"])
def test_a_batch_that_runs_out_of_memory_starts_again_smaller(method, dense, monkeypatch):
    refusals = []
    usual = getattr(RunningBatch, method)

    def refusing(batch, *arguments):
        is_large = batch.size == (4, 512 if method == "_queue" else 256)
        if is_large and not refusals:
            refusals.append(batch.size)
            raise jax.errors.JaxRuntimeError(OUT_OF_MEMORY)
        return usual(batch, *arguments)

    if method == "take_out":
        leave_room_for(Size(4, 256), dense, monkeypatch)
    monkeypatch.setattr(RunningBatch, method, refusing)
    events = outcomes(dense, ONE_LONG, batch_size=4)
    assert refusals
    monkeypatch.undo()
    assert_as_if_alone(dense, ONE_LONG, events)


@pytest.mark.slow
def test_a_prompt_that_memory_cannot_hold_fails_alone_and_is_not_scored(
    dense, monkeypatch, tmp_path
):
    run = prefill.run

    def run_if_short(runtime, config, caches, spans, *more):
        if any(len(prompt) > usual_length for prompt, _, _ in spans):
            raise jax.errors.JaxRuntimeError(OUT_OF_MEMORY)
        return run(runtime, config, caches, spans, *more)

    usual_length, texts = len(job_of(dense, TEXT).prompt), [f"{TEXT} {TEXT}", TEXT]
    options = {"min_steps": 8, "max_steps": 8}
    monkeypatch.setattr(prefill, "run", run_if_short)
    spoken = dict(dense.speak_as_completed(texts, **options))
    assert isinstance(spoken[0], DeviceMemoryError) and len(spoken[1].frames)
    with pytest.raises(DeviceMemoryError, match="no memory for this request's prefill"):
        eval.run(
            dense, texts, grid={"cfg_scale": [1]}, judge=lambda *_: "", out=tmp_path, **options
        )
    assert len(list(tmp_path.rglob("*.wav"))) == 1


@pytest.mark.slow
def test_a_request_of_another_kind_waits_and_displaces_no_running_job(dense, monkeypatch):
    leave_room_for(Size(4, 512), dense, monkeypatch)
    monkeypatch.setattr(RunningBatch, "swap_out", lambda *_: pytest.fail("a running job was moved"))
    engine = dense.engine(8, online=True)
    for seed in range(4):
        engine.add(dense.request(**take(60, seed)))
    engine.step()
    engine.add(dense.request(**take(10, 0), cfg_scale=1.5))
    assert [type(event) for event in engine.events()] == [Finished] * 5


def test_the_warm_up_has_each_count_of_slots_at_each_capacity_that_it_fits(dense, monkeypatch):
    leave_room_for(Size(6, 2048), dense, monkeypatch)
    online = shapes.Shapes(dense._pipeline.runtime, batch_size=16, online=True)
    sizes = warm_up._batch_sizes(online, job_of(dense, TEXT), [512, 2048])
    assert sizes == [(1, 512), (4, 512), (6, 512), (16, 512), (1, 2048), (4, 2048), (6, 2048)]


def test_a_prefill_that_the_device_refuses_is_made_narrower(dense, monkeypatch):
    widths = []
    run = prefill.run

    def run_if_narrow(*arguments):
        widths.append(arguments[-1].slots)
        if widths[-1] > 2:
            raise jax.errors.JaxRuntimeError(OUT_OF_MEMORY)
        return run(*arguments)

    monkeypatch.setattr(prefill, "run", run_if_narrow)
    requests = [take(10, n) | {"text": f"Sentence {n}."} for n in range(8)]
    events = outcomes(dense, requests, batch_size=4)
    assert widths.count(4) == 1 and widths[-1] == 2
    assert_as_if_alone(dense, requests, events)


def test_a_batch_that_grows_holds_one_leaf_twice_and_no_more(dense, monkeypatch):
    job, size = job_of(dense, TEXT), Size(4, 512)
    batch = RunningBatch(dense._pipeline.runtime, job, max_slots=4)
    batch.resize(Size(4, 256))
    batch.insert(job, step.empty_cache(batch._cache_config, 1, 256))
    others = size_in_bytes(jax.live_arrays()) - size_in_bytes(batch._cache)
    held = []
    resize_leaf = resizing.resize_leaf

    def measured(*arguments):
        grown = resize_leaf(*arguments)
        held.append(size_in_bytes(jax.live_arrays()) - others)
        return grown

    monkeypatch.setattr(resizing, "resize_leaf", measured)
    batch.resize(size)
    largest_leaf = max(leaf.nbytes for leaf in jax.tree.leaves(batch._cache))
    assert size_in_bytes(batch._cache) < max(held) <= size_in_bytes(batch._cache) + largest_leaf / 2


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/", {"memory.max": 2**30}),
        ("0::/job/step", {"job/memory.max": 2**30, "job/step/memory.max": "max"}),
        ("4:memory:/job\n3:cpu:/job", {"memory/job/memory.limit_in_bytes": 2**30}),
    ],
)
def test_a_containers_limit_bounds_the_batch(membership, limits, tmp_path, monkeypatch):
    for name, text in (limits | {"cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "MEMBERSHIPS", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "container_limit", memory.container_limit.__wrapped__)
    assert memory.working_bytes(None, weight_bytes=2**29) == 2**28
    assert memory.spare_bytes(jax.devices()[0]) < 2**30
