"""The settings of a fine-tuning run."""

from dataclasses import dataclass, fields
from typing import Any, ClassVar, Self

from audex_jax.api.tts import TTS
from audex_jax.checkpoint.saving.adapters import RANK, rank_in
from audex_jax.common.errors import InputError
from audex_jax.options.schema import MAX_COUNT, POSITIVE_COUNT, SCALARS, Number, Switch, suggestion

LORA_RATE, FULL_RATE, NULL_SHARE = 1e-3, 2e-5, 0.1
CHECKS: dict[str, Number | Switch] = {
    **dict.fromkeys(("steps", "batch_size", "accumulate", "save_every", "keep"), POSITIVE_COUNT),
    **dict.fromkeys(("full", "remat"), Switch()),
    "rank": RANK,
    "validation_samples": Number(int, 0, MAX_COUNT),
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
    keep: int = 2
    validation_samples: int = 8

    CHANGEABLE: ClassVar = ("remat", "save_every", "keep", "validation_samples")  # on resuming

    @classmethod
    def of(cls, given: dict[str, Any], tts: TTS | None = None, has_optimizer: bool = False) -> Self:
        """Without the model, this checks what it can."""
        is_guided = tts is None or tts.guidance is not None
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
        if has_optimizer and "learning_rate" in own:
            raise InputError("an optimizer has its own learning rate, so leave learning_rate out")
        kept = rank_in(tts.params["lm"]) if tts and not targets else 0
        if kept and own.get("rank", kept) != kept:
            raise InputError(f"the model's LoRA is trained further, and it has the rank {kept}")
        rate = FULL_RATE if own.get("full") else LORA_RATE
        defaults: dict[str, Any] = {"learning_rate": rate, "null_dropout": NULL_SHARE * is_guided}
        return cls(**defaults | own)
