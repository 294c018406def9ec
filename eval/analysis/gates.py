"""The checks that pass or fail an evaluation."""

from collections import defaultdict
from collections.abc import Sequence

from eval.analysis.anchors import anchor_for
from eval.analysis.cells import Cell
from eval.analysis.criteria import RELATIONS, Rule
from eval.analysis.statistics import FEWEST_SENTENCES, differences
from eval.analysis.summary import Summary, p_in_words
from eval.records import Gate
from eval.scoring.protocols import protocol_named

BUILT_IN_GATES = ("anchor", "guidance", "audio", "ceiling")
ANCHOR_MARGIN = 0.02
DEFAULT_MAX_CER = 0.25  # upstream's worst figure is 7.3%


def check_gates(summary: Summary) -> list[Gate]:
    evaluation, cells = summary.evaluation, summary.cells
    criteria, protocol = evaluation.criteria, protocol_named(evaluation.protocol)
    anchor = anchor_for(evaluation)
    anchored = [cell for cell in cells if cell.system.name == evaluation.model.name]
    gates = [
        anchor_gate(anchored, anchor),
        guidance_gate(cells, criteria.strict or protocol.is_strict),
    ]
    if anchor is None and evaluation.gates and evaluation.gates[0].status == "fail":
        reason = "it failed before it was rescored, and this judge and protocol have no anchor"
        gates[0] = Gate("anchor", "fail", reason)
    if protocol.is_strict:
        gates.append(audio_gate(cells))
    gates += [rule_gate(cells, Rule.parse(rule, summary.metrics)) for rule in criteria.rules]
    if criteria.max_cer is not None:
        gates.append(ceiling_gate(cells, criteria.max_cer))
    elif anchor is None or anchor > DEFAULT_MAX_CER:
        gates.append(ceiling_gate(cells, DEFAULT_MAX_CER))
    elif unanchored := [cell for cell in cells if cell not in anchored]:
        gates.append(ceiling_gate(unanchored, DEFAULT_MAX_CER))
    return gates


def anchor_gate(cells: Sequence[Cell], anchor: float | None) -> Gate:
    if anchor is None or not cells:
        reason = "no anchor for this model, set, judge and protocol; --record-anchor sets one"
        return Gate("anchor", "skipped", reason)
    return _limit_gate("anchor", cells, anchor + ANCHOR_MARGIN, f"2 points above {anchor:.2%}")


def ceiling_gate(cells: Sequence[Cell], max_cer: float) -> Gate:
    return _limit_gate("ceiling", cells, max_cer, f"the {max_cer:.2%} of --max-cer")


def _limit_gate(name: str, cells: Sequence[Cell], limit: float, limit_in_words: str) -> Gate:
    worst = max(cells, key=lambda cell: cell.cer.value)
    if not worst.tallies["cer"].sizes.any():
        return Gate(name, "fail", "the protocol leaves nothing of any sentence to score")
    passes = round(worst.cer.value - limit, 12) <= 0
    relation = "at most" if passes else "more than"
    reason = f"{worst.cer.value:.2%} ({worst.label}) is {relation} {limit_in_words}"
    return Gate(name, "pass" if passes else "fail", reason)


def guidance_gate(cells: Sequence[Cell], strict: bool) -> Gate:
    if all(cell.unguided is None for cell in cells):
        return Gate("guidance", "skipped", "this system has no guidance")
    twins = _unguided_twins(cells)
    found = differences(
        [(twin.tallies["cer"], cell.tallies["cer"]) for cell, twin in twins.items()]
    )
    gaps = {cell: gap for cell, gap in zip(twins, found, strict=True) if gap}
    if not gaps:
        return Gate("guidance", "skipped", "it needs an unguided and a guided setting")
    worst = max(gaps, key=lambda cell: (strict or gaps[cell].low > 0, gaps[cell].value))
    gap = gaps[worst]
    if not strict and gap.detectable is None:
        return Gate("guidance", "skipped", f"its test needs {FEWEST_SENTENCES} sentences")
    is_worse = round(gap.value, 12) > 0 if strict else gap.low > 0
    test = "strict" if strict else p_in_words(gap.p_value)
    reason = f"guided ({worst.label}) less unguided is {gap.estimate.percent('+')} points, {test}"
    return Gate("guidance", "fail" if is_worse else "pass", reason)


def _unguided_twins(cells: Sequence[Cell]) -> dict[Cell, Cell]:
    """For each guided cell, the unguided one of the same model and voice that is most like it."""

    def speaker_of(cell: Cell) -> str:
        voice = (cell.system.voice or {}) | {"negative_prompt": None}
        return repr((cell.system.fingerprint, sorted(voice.items())))

    unguided = defaultdict(list)
    for cell in cells:
        if cell.unguided is not None and not cell.is_guided:
            unguided[speaker_of(cell)].append(cell)

    def twin_of(cell: Cell) -> Cell:
        return max(
            unguided[speaker_of(cell)],
            key=lambda other: (
                len(other.settings.items() & cell.settings.items()),
                len(other.variants.items() & cell.variants.items()),
            ),
        )

    return {cell: twin_of(cell) for cell in cells if cell.is_guided and unguided[speaker_of(cell)]}


def audio_gate(cells: Sequence[Cell]) -> Gate:
    empty = sum(not take.metrics["seconds"] for cell in cells for take in cell.utterances)
    return Gate("audio", "fail" if empty else "pass", f"{empty} utterances have no audio")


def rule_gate(cells: Sequence[Cell], rule: Rule) -> Gate:
    values = {}
    for cell in cells:
        if rule.is_change and cell.is_baseline:
            continue
        estimate = (cell.changes if rule.is_change else cell.metrics).get(rule.metric)
        if estimate is None:
            return Gate(rule.text, "fail", f"{cell.label} has no {rule.metric}")
        values[cell.label] = round(getattr(estimate, rule.end), 12)
    if not values:
        return Gate(rule.text, "skipped", "a change needs more than one cell")
    worst = (max if "<" in rule.relation else min)(values, key=values.__getitem__)
    passes = RELATIONS[rule.relation](values[worst], round(rule.bound, 12))
    reason = f"the worst is {values[worst]:.4g} ({worst})"
    return Gate(rule.text, "pass" if passes else "fail", reason)
