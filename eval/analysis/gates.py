"""The checks that pass or fail an evaluation."""

from collections import defaultdict
from collections.abc import Sequence

from audex_jax.text.protocols import protocol_named
from eval.analysis.anchors import anchor_for
from eval.analysis.cells import Cell
from eval.analysis.criteria import RELATIONS, Rule
from eval.analysis.formatting import describe_p_value, format_change
from eval.analysis.statistics import FEWEST_SENTENCES, Difference, differences
from eval.records import Evaluation, Gate

BUILT_IN_GATES = ("anchor", "guidance", "audio", "ceiling")
ANCHOR_MARGIN = 0.02
DEFAULT_MAX_CER = 0.25  # upstream's worst figure is 7.3%
DECIMALS = 12  # values are compared to this many, so that rounding errors decide no gate


def check_gates(evaluation: Evaluation, cells: Sequence[Cell]) -> list[Gate]:
    """Check every gate that applies. Any gates in `evaluation` are those from before rescoring."""
    criteria = evaluation.criteria
    protocol = protocol_named(evaluation.protocol)
    anchor = anchor_for(evaluation)
    anchored = [cell for cell in cells if cell.system.name == evaluation.model.name]

    gates = []
    if anchor is None and _has_failed_anchor(evaluation):
        reason = "it failed before it was rescored, and this judge and protocol have no anchor"
        gates.append(Gate("anchor", "fail", reason))
    else:
        gates.append(anchor_gate(anchored, anchor))
    gates.append(guidance_gate(cells, strict=criteria.strict or protocol.is_strict))
    if protocol.is_strict:
        gates.append(audio_gate(cells))
    for rule in criteria.rules:
        gates.append(rule_gate(cells, Rule.parse(rule, evaluation.metrics)))

    unanchored = [cell for cell in cells if cell not in anchored]
    if criteria.max_cer is not None:
        gates.append(ceiling_gate(cells, criteria.max_cer))
    elif anchor is None or anchor > DEFAULT_MAX_CER:
        gates.append(ceiling_gate(cells, DEFAULT_MAX_CER))
    elif unanchored:
        gates.append(ceiling_gate(unanchored, DEFAULT_MAX_CER))
    return gates


def anchor_gate(cells: Sequence[Cell], anchor: float | None) -> Gate:
    """Fail if a cell's CER is more than `ANCHOR_MARGIN` above the anchor."""
    if anchor is None or not cells:
        reason = "no anchor for this model, set, judge and protocol; --record-anchor sets one"
        return Gate("anchor", "skipped", reason)
    return _limit_gate("anchor", cells, anchor + ANCHOR_MARGIN, f"2 points above {anchor:.2%}")


def ceiling_gate(cells: Sequence[Cell], max_cer: float) -> Gate:
    """Fail if a cell's CER is above `max_cer`."""
    return _limit_gate("ceiling", cells, max_cer, f"the {max_cer:.2%} of --max-cer")


def guidance_gate(cells: Sequence[Cell], strict: bool) -> Gate:
    """Fail if a guided cell is significantly worse than unguided, or with `strict` worse at all."""
    if all(cell.unguided is None for cell in cells):
        return Gate("guidance", "skipped", "this system has no guidance")
    gaps = _gaps_from_unguided(cells)
    if not gaps:
        return Gate("guidance", "skipped", "it needs an unguided and a guided setting")

    def is_worse(gap: Difference) -> bool:
        if strict:
            return round(gap.value, DECIMALS) > 0
        return gap.low > 0

    worst = max(gaps, key=lambda cell: (is_worse(gaps[cell]), gaps[cell].value))
    gap = gaps[worst]
    if not strict and gap.detectable is None:
        return Gate("guidance", "skipped", f"its test needs {FEWEST_SENTENCES} sentences")
    test = "strict" if strict else describe_p_value(gap.p_value)
    reason = f"guided ({worst.label}) less unguided is {format_change('cer', gap.estimate)}, {test}"
    return Gate("guidance", "fail" if is_worse(gap) else "pass", reason)


def audio_gate(cells: Sequence[Cell]) -> Gate:
    """Fail if any utterance has no audio."""
    seconds = [utterance.metrics["seconds"] for cell in cells for utterance in cell.utterances]
    empty = seconds.count(0)
    return Gate("audio", "fail" if empty else "pass", f"{empty} utterances have no audio")


def rule_gate(cells: Sequence[Cell], rule: Rule) -> Gate:
    """Fail if a cell breaks a user's rule, or has no value for it."""
    values = {}  # by label
    for cell in cells:
        if rule.is_change and cell.is_baseline:
            continue
        estimates = cell.changes if rule.is_change else cell.metrics
        if rule.metric not in estimates:
            return Gate(rule.text, "fail", f"{cell.label} has no {rule.metric}")
        values[cell.label] = round(getattr(estimates[rule.metric], rule.end), DECIMALS)
    if not values:
        return Gate(rule.text, "skipped", "a change needs more than one cell")

    worst_of = max if "<" in rule.relation else min
    worst_label = worst_of(values, key=lambda label: values[label])
    worst_value = values[worst_label]
    passes = RELATIONS[rule.relation](worst_value, round(rule.bound, DECIMALS))
    reason = f"the worst is {worst_value:.4g} ({worst_label})"
    return Gate(rule.text, "pass" if passes else "fail", reason)


def _has_failed_anchor(evaluation: Evaluation) -> bool:
    return any(gate.name == "anchor" and gate.status == "fail" for gate in evaluation.gates)


def _limit_gate(name: str, cells: Sequence[Cell], limit: float, limit_in_words: str) -> Gate:
    worst = max(cells, key=lambda cell: cell.cer.value)
    if not worst.tallies["cer"].sizes.any():
        return Gate(name, "fail", "the protocol leaves nothing of any sentence to score")
    passes = round(worst.cer.value - limit, DECIMALS) <= 0
    relation = "at most" if passes else "more than"
    reason = f"{worst.cer.value:.2%} ({worst.label}) is {relation} {limit_in_words}"
    return Gate(name, "pass" if passes else "fail", reason)


def _gaps_from_unguided(cells: Sequence[Cell]) -> dict[Cell, Difference]:
    """Each guided cell's CER less that of the most similar unguided cell with its speaker."""
    unguided_by_speaker = defaultdict(list)
    for cell in cells:
        if cell.unguided is not None and not cell.is_guided:
            unguided_by_speaker[_speaker_key(cell)].append(cell)

    pairs = {}
    for cell in cells:
        candidates = unguided_by_speaker[_speaker_key(cell)]
        if cell.is_guided and candidates:
            unguided = _most_similar(cell, candidates)
            pairs[cell] = (unguided.tallies["cer"], cell.tallies["cer"])
    gaps = differences(list(pairs.values()))
    return {cell: gap for cell, gap in zip(pairs, gaps, strict=True) if gap}


def _speaker_key(cell: Cell) -> str:
    """A key for a cell's model and voice. A negative prompt is part of guidance, not of a voice."""
    voice = (cell.system.voice or {}) | {"negative_prompt": None}
    return repr((cell.system.fingerprint, sorted(voice.items())))


def _most_similar(cell: Cell, candidates: Sequence[Cell]) -> Cell:
    """The candidate that shares the most settings with `cell`, and then the most variants."""

    def similarity(candidate: Cell) -> tuple[int, int]:
        shared_settings = candidate.settings.items() & cell.settings.items()
        shared_variants = candidate.variants.items() & cell.variants.items()
        return len(shared_settings), len(shared_variants)

    return max(candidates, key=similarity)
