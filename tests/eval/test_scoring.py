"""The protocols' arithmetic, the verdict and the gates."""

import json

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from simulating import summary_of
from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

from audex_jax.text.protocols import PROTOCOLS
from eval.analysis import gates
from eval.analysis.criteria import Rule
from eval.reports.pareto import front
from eval.sets import select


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


def cells_of(*edits):
    return summary_of(*edits).cells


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
    clear = summary_of([3] * 24, [0] * 24, [2] * 24).verdict
    assert (clear.is_decisive, clear.leader.label) == (True, "cfg 2")
    close = summary_of([3] * 24, [0] * 24, [1] + [0] * 23).verdict
    assert [cell.label for cell in close.rivals] == ["cfg 3"]
    assert "cannot tell" in str(close)


@pytest.mark.parametrize(
    ("sentences", "said"),
    [(24, "A difference of about 3.6 points would"), (5, "With fewer than 6 sentences, no")],
)
def test_an_open_verdict_says_what_could_have_been_shown(sentences, said):
    assert said in str(summary_of([0] * sentences, [1] + [0] * (sentences - 1)).verdict)


def test_a_verdict_warns_that_the_leader_is_flattered():
    for edits in ([2] * 24, [1] + [0] * 23):
        assert "flatters the leader's own figure" in str(summary_of([0] * 24, edits).verdict)


def test_a_guidance_gate_that_could_not_fail_is_skipped():
    assert gates.guidance_gate(cells_of([0] * 5, [50] * 5), False).status == "skipped"
    assert gates.guidance_gate(cells_of([0] * 6, [50] * 6), False).status == "fail"


def test_a_tie_names_no_lowest_cell():
    said = str(summary_of([0] * 24, [0] * 24, [2] * 24).verdict)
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
    assert (
        gates.rule_gate(cells_of([1] * 24, [2] * 24), Rule.parse(rule, ["cer", "wer"])).status
        == status
    )


def test_the_pareto_front():
    merits = np.array([[1, 1], [3, 0], [2, 2], [0, 2], [2, 2], [0, 3], [3, -1]], float)
    assert front(merits) == [1, 2, 4, 5]
