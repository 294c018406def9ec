"""Seeded simulations that hold the intervals and the tests to the figures in the manual."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from simulating import corpora, run_of, summary_of

from eval.analysis.comparison import compare_evaluations
from eval.analysis.statistics import Tally, differences, estimates
from eval.analysis.summary import Summary

ci_only = pytest.mark.ci_only
RARE, DENSE = 0.0067, 0.1


def test_pooled_and_mean_rates():
    runs = [run_of([1, 0], lengths=[2, 98])]
    assert [Tally.of(runs, "cer", how).rate for how in ("pooled", "mean")] == [0.01, 0.25]


@pytest.mark.parametrize(
    ("sentences", "seeds", "cer"),
    [
        (24, 1, 0.002),
        (24, 1, RARE),
        (24, 1, DENSE),
        pytest.param(24, 5, RARE, marks=ci_only),
        pytest.param(24, 5, DENSE, marks=ci_only),
        pytest.param(100, 1, RARE, marks=ci_only),
        pytest.param(100, 1, DENSE, marks=ci_only),
    ],
)
def test_an_interval_covers_the_true_cer(sentences, seeds, cer):
    found = estimates([corpus.tally(cer, seeds) for corpus in corpora(sentences, 1000)])
    assert np.mean([low <= cer <= high for _, low, high in found]) >= 0.9
    assert min(high - low for _, low, high in found) > 0
    if cer == DENSE:  # and it is not wide for nothing
        spread = np.std([estimate.value for estimate in found])
        assert np.mean([high - low for _, low, high in found]) < 1.3 * 2 * 1.96 * spread


@pytest.mark.parametrize("edits", [[0], [0] * 24, [0] * 1000, [3] * 24, [50] * 24, [75] * 24])
def test_an_error_rates_interval_never_has_zero_width(edits):
    first, second = summary_of(edits, edits).cells
    for _, low, high in (first.cer, first.wer, second.cer_change):
        assert low < high
    assert 0 <= first.cer.low <= first.cer.value <= first.cer.high


@ci_only
@pytest.mark.parametrize(
    ("sentences", "cer", "cells"),
    [
        *((sentences, DENSE, 2) for sentences in (2, 5, 6, 8, 24)),
        (24, RARE, 2),
        (100, RARE, 2),
        (8, DENSE, 8),
        (24, DENSE, 8),
        (24, RARE, 8),
    ],
)
def test_equal_cells_are_seldom_found_to_differ(sentences, cer, cells):
    findings = []
    for corpus in corpora(sentences, 1000):
        baseline, *others = (corpus.tally(cer) for _ in range(cells))
        found = differences([(baseline, other) for other in others])
        assert all(gap.is_significant == (not gap.low <= 0 <= gap.high) for gap in found)
        findings.append(any(gap.is_significant for gap in found))
    assert np.mean(findings) <= 0.06


@ci_only
def test_one_of_many_equal_cells_is_seldom_named_best():
    summaries = (
        summary_of(*(corpus.edits(DENSE) for _ in range(4)), lengths=corpus.lengths)
        for corpus in corpora(24, 200)
    )
    assert np.mean([summary.best is not None for summary in summaries]) <= 0.06


@ci_only
@pytest.mark.parametrize(
    ("seeds", "cer", "improved"),
    [(5, DENSE, 0.075), (1, DENSE, 0.06), (5, RARE, 0.002), (1, RARE, 0)],
)
def test_the_power_is_within_a_tenth_of_a_paired_t_tests(seeds, cer, improved):
    pairs = [
        (corpus.tally(cer, seeds), corpus.tally(improved, seeds)) for corpus in corpora(24, 500)
    ]
    ours = sum(differences([pair])[0].is_significant for pair in pairs)
    by_t = sum(
        stats.ttest_rel(first.totals, second.totals).pvalue < 0.05 for first, second in pairs
    )
    assert ours >= 0.9 * by_t > 50


@ci_only
def test_equal_evaluations_with_unequal_numbers_of_seeds_are_seldom_found_to_differ():
    findings = []
    for corpus in corpora(24, 200):
        one = summary_of(corpus.edits(0.002), lengths=corpus.lengths)
        runs = [replace(run_of(corpus.edits(0.002), corpus.lengths), seed=n) for n in range(20)]
        many = Summary(replace(one.evaluation, runs=runs))
        findings.append(compare_evaluations(one, many)[0].differences["cer"].is_significant)
    assert np.mean(findings) <= 0.06


@ci_only
@pytest.mark.parametrize(
    ("cer", "seeds"), [(0.002, 1), (RARE, 1), (RARE, 5), (DENSE, 1), (DENSE, 5)]
)
def test_a_difference_of_the_stated_size_is_usually_shown(cer, seeds):
    def gap(corpus, other_cer):
        return differences([(corpus.tally(cer, seeds), corpus.tally(other_cer, seeds))])[0]

    size = np.mean([gap(corpus, cer).detectable for corpus in corpora(24, 100)])
    shown = np.mean([gap(corpus, cer + size).is_significant for corpus in corpora(24, 300)])
    assert 0.65 < shown < 0.97


def test_pairing_sees_a_small_steady_change_that_separate_intervals_hide():
    hard = np.random.default_rng(0).integers(0, 30, 24)
    before, after = summary_of(hard, hard + 1).cells
    assert after.cer.low < before.cer.high
    assert after.cer_change == pytest.approx((0.02, 0.02, 0.02))
    assert after.p_values["cer"] < 0.001


def test_a_p_value_grows_with_the_number_of_cells():
    rng = np.random.default_rng(0)
    baseline, *equal = rng.poisson(5, (12, 24))
    worse = baseline + np.tile([2, -1, 1, 0, 2, -1], 4)
    alone, among = (summary_of(baseline, worse, *more).cells[1] for more in ([], equal))
    assert alone.p_values["cer"] == pytest.approx(stats.ttest_rel(baseline, worse).pvalue, abs=0.01)
    assert 3 * alone.p_values["cer"] < among.p_values["cer"]


def test_sentences_that_lack_a_value_in_one_cell_stay_out_of_the_difference():
    whole = Tally(np.array([100.0, 100, 900]), np.ones(3))
    partial = Tally(np.array([110.0, 110, 0]), np.array([1.0, 1, 0]))
    unrelated = Tally(np.array([0.0, 0, 5]), np.array([0.0, 0, 1]))
    found = differences([(whole, partial), (partial, unrelated)])
    assert (found[0].value, found[1]) == (10, None)
