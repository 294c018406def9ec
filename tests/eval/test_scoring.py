"""The protocols' arithmetic, the intervals and the gates."""

import json

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

from eval import gates
from eval.reports.pareto import front
from eval.scoring.protocols import PROTOCOLS
from eval.sets import select
from eval.statistics import Tally, difference, estimate
from eval.summary import Summary, verdict_on


@pytest.mark.parametrize(
    ("protocol", "language", "text", "heard", "edits"),
    [
        ("default", "en", "One by one, they left.", "one by one they left", (0, 20, 0, 5)),
        ("default", "en", "It’s a well-known café", "It's a well known cafe", (1, 22, 1, 6)),
        ("default", "en", "Hmm.", "", (3, 3, 1, 1)),
        ("default", "hi", "कि", "की", (1, 2, 1, 1)),
        ("default", "zh", "你好，学生。", "你好學生", (0, 4, 0, 4)),
        ("audex", "en", "One by one, they left.", "one by one they left", (1, 21, 0, 5)),
        ("seed-tts-eval", "en", "It's well-known, Sam.", "it's well known sam", (1, 18, 2, 3)),
        ("seed-tts-eval", "en", "Fifty.", "50", (5, 5, 1, 1)),
        ("seed-tts-eval", "zh", "你好，学生。", "您好學生", (1, 4, 1, 4)),
        ("whisper", "en", "Fifty colours (really).", "50 colors", (0, 9, 0, 2)),
        ("whisper", "en", "Hmm.", "a b", (0, 0, 0, 0)),
    ],
)
def test_edits(protocol, language, text, heard, edits):
    metrics = PROTOCOLS[protocol].metrics(text, heard, language)
    assert tuple(metrics[name] for name in ("char_edits", "chars", "word_edits", "words")) == edits
    assert metrics["cer"] == edits[0] / max(edits[1], 1)


@pytest.mark.slow
def test_whispers_normaliser_equals_transformers():
    with open(hf_hub_download("openai/whisper-tiny", "normalizer.json")) as spellings:  # noqa: PTH123
        peer = EnglishTextNormalizer(json.load(spellings))
    texts = [
        "Oh no",
        "John's book",
        "it’s",
        "one two three",
        "1, 2, 3",
        "3:30 pm",
        "a < b and c > d",
        "Hmm.",
    ]
    for text in [*texts, *(row.text for row in select("en-hard").sentences)]:
        assert PROTOCOLS["whisper"].normalise(text, "en") == peer(text).strip()


def run_of(edits, cell=0, cfg_scale=1.0, sizes=None):
    pairs = zip(edits, sizes or [50] * len(edits), strict=True)
    metrics = [
        {"char_edits": e, "chars": n, "cer": e / n, "word_edits": e, "words": n, "wer": e / n}
        for e, n in pairs
    ]
    return {
        "cell": cell,
        "settings": {"cfg_scale": cfg_scale},
        "utterances": [{"metrics": m} for m in metrics],
    }


def cells_of(*edits):
    runs = [run_of(own, cell, 1.0 + cell) for cell, own in enumerate(edits)]
    return Summary(
        {"runs": runs, "baseline": 0, "averaging": "pooled", "model": {"family": "audex"}}
    ).cells


def test_pooled_and_mean_rates():
    runs = [run_of([1, 0], sizes=[2, 98])]
    assert [Tally.of(runs, "cer", averaging).rate for averaging in ("pooled", "mean")] == [
        0.01,
        0.25,
    ]


def test_intervals_cover_the_truth_about_as_often_as_they_say():
    rng = np.random.default_rng(0)
    tallies = (
        Tally(rng.binomial(50, 0.05, (1, 60)).astype(float), np.full((1, 60), 50.0))
        for _ in range(200)
    )
    assert 0.89 < np.mean([low <= 0.05 <= high for _, low, high in map(estimate, tallies)]) < 0.99


def test_pairing_sees_a_small_steady_change_that_separate_intervals_hide():
    hard = np.random.default_rng(0).integers(0, 30, 24)
    before, after = cells_of(hard, hard + 1)
    assert after.cer.low < before.cer.high
    assert difference(after.tally, before.tally) == pytest.approx((0.02, 0.02, 0.02))


def test_one_bad_seed_does_not_make_a_finding():
    steady = Tally(np.zeros((3, 24)), np.full((3, 24), 50.0))
    assert (
        difference(Tally(steady.totals + np.array([[0], [0], [5]]), steady.sizes), steady).low == 0
    )


@pytest.mark.parametrize(
    ("guided", "strict", "status"),
    [
        ([1] + [0] * 23, False, "pass"),
        ([1] + [0] * 23, True, "fail"),
        ([0] * 24, True, "pass"),
        ([2, 0] * 12, False, "fail"),
    ],
)
def test_one_character_decides_the_guidance_gate_only_when_strict(guided, strict, status):
    assert gates.guidance_gate(cells_of([0] * 24, guided), strict).status == status


@pytest.mark.parametrize(("anchor", "status"), [(0.04, "pass"), (0.039, "fail"), (None, "skipped")])
def test_the_anchor_gate_allows_two_points_in_the_worst_cell(anchor, status):
    assert gates.anchor_gate(cells_of([0] * 4, [3] * 4), anchor).status == status


def test_a_best_cell_must_beat_every_other():
    clear = verdict_on(cells_of([3] * 24, [0] * 24, [2] * 24))
    assert (clear.is_decisive, clear.leader.label) == (True, "cfg 2")
    close = verdict_on(cells_of([3] * 24, [0] * 24, [1] + [0] * 23))
    assert [cell.label for cell in close.rivals] == ["cfg 3"]
    assert "cannot tell" in str(close)


def test_a_tie_names_no_lowest_cell():
    said = str(verdict_on(cells_of([0] * 24, [0] * 24, [2] * 24)))
    assert "These tie at CER 0.00%: cfg 1; cfg 2." in said
    assert "Lowest" not in said


@pytest.mark.parametrize(
    ("rule", "status"),
    [
        ("cer<=4%", "pass"),
        ("cer < 0.04", "fail"),
        ("cer>=.02", "pass"),
        ("cer_change.high<=2%", "pass"),
        ("wer_change.low<0", "fail"),
    ],
)
def test_every_cell_must_keep_a_rule(rule, status):
    assert gates.Rule.parse(rule, ["cer", "wer"]).gate(cells_of([1] * 4, [2] * 4)).status == status


def test_the_pareto_front():
    merits = np.array([[1, 1], [3, 0], [2, 2], [0, 2], [2, 2], [0, 3], [3, -1]], float)
    assert front(merits) == [1, 2, 4, 5]
