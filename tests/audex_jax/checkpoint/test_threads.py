"""Reading in several threads, with a bound on the bytes in flight."""

import threading

import jax
import pytest

import audex_jax
from audex_jax.checkpoint.loading import reader, threads
from audex_jax.checkpoint.loading.threads import map_in_threads

PATIENCE = 60  # seconds; only a test that fails waits so long


@pytest.fixture(autouse=True)
def always_threaded(monkeypatch):
    monkeypatch.setattr(threads, "MIN_THREADED_BYTES", 0)


def test_no_more_than_a_share_of_the_work_is_in_flight():
    sizes = {"huge": 240} | dict.fromkeys(range(56), 10)  # so the limit is 100
    in_flight = {}
    peaks = []
    lock = threading.Lock()

    def take(key):
        with lock:
            in_flight[key] = sizes[key]
            peaks.append(sum(in_flight.values()))
        return key

    for key, result in map_in_threads(take, sizes):
        assert key == result
        with lock:
            del in_flight[key]
    assert len(peaks) == len(sizes)
    assert peaks[0] == 240
    assert max(peaks[1:]) <= 100


def test_an_error_is_raised_and_the_rest_is_not_read():
    called = []

    def fail(key):
        called.append(key)
        raise OSError("damaged")

    with pytest.raises(OSError, match="damaged"):
        list(map_in_threads(fail, dict.fromkeys(range(32), 1)))
    assert len(called) <= 4


def test_parameters_are_read_side_by_side_onto_the_callers_default_device(monkeypatch):
    barrier = threading.Barrier(2)
    first_two = threading.Semaphore(2)
    read_parameter = reader.read_parameter

    def read_together(*arguments):
        if first_two.acquire(blocking=False):
            barrier.wait(PATIENCE)
        return read_parameter(*arguments)

    monkeypatch.setattr(threads, "WORK_SHARE", 1)
    monkeypatch.setattr(reader, "read_parameter", read_together)
    with jax.default_device(jax.devices()[1]):
        tts = audex_jax.load(dtype="float32")
    assert {leaf.device for leaf in jax.tree.leaves(tts.params)} == {jax.devices()[1]}
    threaded = tts.fingerprint()
    monkeypatch.setattr(threads, "MIN_THREADED_BYTES", float("inf"))
    assert threaded == audex_jax.load(dtype="float32").fingerprint()
