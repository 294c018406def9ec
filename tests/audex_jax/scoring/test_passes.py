"""Cutting examples into passes by their lengths and by the memory."""

import numpy as np
import pytest

import audex_jax
from audex_jax.scoring import passes, scores
from audex_jax.scoring.passes import in_passes, padded_length


def shapes(lengths, max_slots, fits=lambda _: True):
    planned = [p for p, _ in in_passes(lengths, max_slots, None, lambda p: p, fits)]
    assert sorted(index for p in planned for index in p.indices) == list(range(len(lengths)))
    assert all(lengths[index] <= p.length for p in planned for index in p.indices)
    return [(p.slots, p.length) for p in planned]


def test_a_length_is_padded_by_a_quarter_at_most():
    assert all(n <= padded_length(n) <= 1.25 * n for n in range(128, 9000))
    assert len({padded_length(n) for n in range(1, 2049)}) == 19


def test_a_take_that_runs_on_does_not_pad_the_others():
    assert shapes([150] * 7 + [2100], 8) == [(1, 2560), (8, 160)]
    assert shapes([150] * 7 + [200], 8) == [(8, 224)]


def test_a_pass_is_halved_until_it_fits():
    assert shapes([500] * 5, 6, lambda p: p.slots * p.length < 1100) == [(2, 512)] * 3
    assert shapes([500] * 2, 6, lambda p: False) == [(1, 512)] * 2


@pytest.mark.slow
def test_little_memory_gives_smaller_passes_and_the_same_numbers(dense, monkeypatch, compiles):
    texts, frames = ["Yes."] * 2, [np.arange(6)[:, None] * n for n in (1, 2)]
    slots, usual = [], scores._nll.__class__.__call__

    def note(program, *arguments):
        slots.append(len(arguments[-1].ends))
        return usual(program, *arguments)

    monkeypatch.setattr(scores._nll.__class__, "__call__", note)
    roomy = dense.score(texts, frames)
    assert sum("nll" in name for name in compiles) <= 1  # asking for its size compiles no more
    monkeypatch.setattr(passes, "working_bytes", lambda *_: 1000)
    np.testing.assert_allclose(dense.score(texts, frames), roomy, atol=1e-4)
    assert slots == [2, 1, 1]


@pytest.mark.ci_only
def test_little_memory_changes_no_loss_of_a_run(dense, monkeypatch, tmp_path, compiles):
    rows = [("Yes.", np.arange(6)[:, None] * n) for n in (1, 2)]
    settings = {"steps": 2, "rank": 1, "targets": "*/layer_1/*", "progress": False}
    roomy = audex_jax.finetune(dense, rows, tmp_path / "roomy", **settings).losses
    assert compiles.count("jit(compute_gradients)") == 1
    monkeypatch.setattr(passes, "working_bytes", lambda *_: 1000)
    tight = audex_jax.finetune(dense, rows, tmp_path / "tight", **settings).losses
    assert compiles.count("jit(compute_gradients)") == 3  # for two slots again, and then for one
    assert tight == pytest.approx(roomy, rel=1e-4)
