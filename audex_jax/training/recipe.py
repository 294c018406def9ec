"""The settings of a fine-tuning run."""

from dataclasses import dataclass, fields
from typing import Any, Self

from audex_jax.common.errors import InputError
from audex_jax.options.schema import POSITIVE_COUNT, SCALARS, Number, Switch, suggestion

LORA_RATE, FULL_RATE, NULL_SHARE = 1e-3, 2e-5, 0.1
CHECKS: dict[str, Number | Switch] = {
    **dict.fromkeys(("steps", "batch_size", "accumulate", "save_every"), POSITIVE_COUNT),
    **dict.fromkeys(("full", "remat"), Switch()),
    "rank": Number(int, 1, 1024),
    "learning_rate": Number(float, 0, float("inf"), excludes_low=True),
    "null_dropout": Number(float, 0, 1),
    "seed": SCALARS["seed"],
}


@dataclass(frozen=True)
class Recipe:
    """`docs/finetuning.md` describes each."""

    steps: int = 1000
    full: bool = False
    rank: int = 16
    targets: tuple[str, ...] = ()
    learning_rate: float = LORA_RATE
    batch_size: int = 4
    accumulate: int = 1
    null_dropout: float = 0.0
    seed: int = 0
    remat: bool = False
    save_every: int = 100

    @classmethod
    def of(cls, given: dict[str, Any], is_guided: bool = True) -> Self:
        known = [field.name for field in fields(cls)]
        if unknown := [name for name in given if name not in known]:
            raise InputError(f"unknown option {unknown[0]}{suggestion(unknown[0], known)}")
        own: dict[str, Any] = {
            k: CHECKS[k].check(k, v) for k, v in given.items() if k in CHECKS and v is not None
        }
        if targets := given.get("targets"):
            own["targets"] = (targets,) if isinstance(targets, str) else tuple(map(str, targets))
        if own.get("full") and (for_lora := [name for name in ("rank", "targets") if name in own]):
            raise InputError(f"{for_lora[0]} is for LoRA, and cannot be given with full")
        if own.get("null_dropout") and not is_guided:
            raise InputError("null_dropout is for the families with guidance, Audex and Ming")
        rate = FULL_RATE if own.get("full") else LORA_RATE
        defaults: dict[str, Any] = {"learning_rate": rate, "null_dropout": NULL_SHARE * is_guided}
        return cls(**defaults | own)
