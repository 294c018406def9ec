"""Checking the arguments that say how cells are ranked and gated."""

import operator
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, Self

from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath
from audex_jax.metrics import ERROR_RATES, SYNONYMS, direction_of
from eval.analysis.anchors import anchors_file, read_anchors
from eval.records import Criteria

BOUND = r"\s*(?P<bound>[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d\d?)?)\s*(?P<percent>%?)\s*"
RULE = re.compile(
    r"\s*(?P<name>[^<>=]+?)(?P<change>_change)?(?:\.(?P<end>low|high))?\s*(?P<relation>[<>]=?)"
    + BOUND
)
RELATIONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


@dataclass(frozen=True)
class Rule:
    """A user's gate, such as `mos>=3` or `cer_change.high<1%`. Every cell must keep it."""

    text: str
    metric: str
    is_change: bool
    end: str
    relation: str
    bound: float

    @classmethod
    def parse(cls, text: Any, metrics: Collection[str]) -> Self:
        if not isinstance(text, str) or not (parts := RULE.fullmatch(text)):
            raise InputError(f"a gate should be like mos>=3 or cer_change<1%, not {text!r:.60}")
        name, is_change = parts["name"], bool(parts["change"])
        if is_change and f"{name}_change" in metrics:
            name, is_change = f"{name}_change", False
        if name not in metrics:
            raise InputError(f"the gate {text} needs {name} among the metrics")
        end = parts["end"] or "value"
        return cls(text.strip(), name, is_change, end, parts["relation"], _bound(parts))


def updated_criteria(
    earlier: Criteria,
    metrics: Collection[str],
    *,
    gates: str | Iterable[str] | None,
    rank_by: str | None,
    strict: bool | None,
    max_cer: float | str | None,
    anchors: StrPath | None,
) -> Criteria:
    """`earlier`, with those of the arguments of `eval.run` that are not None."""
    known = [*ERROR_RATES, *metrics]
    rank_by = rank_by or earlier.rank_by
    if rank_by not in known:
        rank_by = SYNONYMS.get(rank_by, rank_by)
    if not isinstance(rank_by, str) or direction_of(rank_by)[0] not in known:
        raise InputError(f"rank_by should be one of {', '.join(known)}, not {rank_by!r:.40}")
    rules = [gates] if isinstance(gates, str) else gates
    from_file = read_anchors(anchors_file(anchors))
    if anchors is None:
        all_anchors, required_gates = earlier.anchors + from_file, earlier.required_gates
    else:
        all_anchors, required_gates = (
            from_file + earlier.anchors,
            ["anchor", *earlier.required_gates],
        )
    return Criteria(
        rank_by=rank_by,
        strict=earlier.strict if strict is None else bool(strict),
        rules=earlier.rules if rules is None else [Rule.parse(rule, known).text for rule in rules],
        max_cer=earlier.max_cer if max_cer is None else parse_max_cer(max_cer),
        anchors=list(dict.fromkeys(all_anchors)),
        required_gates=list(dict.fromkeys(required_gates)),
    )


def parse_max_cer(value: float | str) -> float:
    """A bare 25 is refused: read as 2,500%, it would make a gate that cannot fail."""
    parts = re.fullmatch(BOUND, str(value))
    if not parts or _bound(parts) < 0 or (_bound(parts) > 1 and not parts["percent"]):
        raise InputError(f"max_cer should be like '25%' or 0.25, not {value!r:.40}")
    return _bound(parts)


def _bound(parts: re.Match[str]) -> float:
    return float(parts["bound"]) / (100 if parts["percent"] else 1)
