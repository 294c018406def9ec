"""Reading in several threads, with few bytes in hand."""

import threading

import jax
import pytest

import audex_jax
from audex_jax.checkpoint import network
from audex_jax.checkpoint.loading import threads
from audex_jax.checkpoint.loading.threads import map_in_threads

PATIENCE = 60  # seconds; only a test that fails waits so long


@pytest.fixture(autouse=True)
def always_threaded(monkeypatch):
    monkeypatch.setattr(threads, "MIN_THREADED_BYTES", 0)


def test_no_more_than_a_share_of_the_work_is_in_hand():
    sizes = {"huge": 240} | dict.fromkeys(range(56), 10)  # so the limit is 100
    in_hand, peaks, lock = {}, [], threading.Lock()

    def take(key):
        with lock:
            in_hand[key] = sizes[key]
            peaks.append(sum(in_hand.values()))
        return key

    for key, result in map_in_threads(take, sizes):
        assert key == result
        with lock:
            del in_hand[key]
    assert len(peaks) == len(sizes) and peaks[0] == 240 and max(peaks[1:]) <= 100


def test_an_error_is_raised_and_the_rest_is_not_read():
    called = []

    def fail(key):
        called.append(key)
        raise OSError("damaged")

    with pytest.raises(OSError, match="damaged"):
        list(map_in_threads(fail, dict.fromkeys(range(32), 1)))
    assert len(called) <= 4


def test_parameters_are_read_side_by_side_onto_the_callers_default_device(monkeypatch):
    meeting, first_two, read = threading.Barrier(2), threading.Semaphore(2), network.read_whole

    def read_together(*arguments):
        if first_two.acquire(blocking=False):
            meeting.wait(PATIENCE)
        return read(*arguments)

    monkeypatch.setattr(threads, "WORK_SHARE", 1)
    monkeypatch.setattr(network, "read_whole", read_together)
    with jax.default_device(jax.devices()[1]):
        tts = audex_jax.load(dtype="float32")
    assert {leaf.device for leaf in jax.tree.leaves(tts.params)} == {jax.devices()[1]}
    threaded = tts.fingerprint()
    monkeypatch.setattr(threads, "MIN_THREADED_BYTES", float("inf"))
    assert threaded == audex_jax.load(dtype="float32").fingerprint()
