"""The settings of a training run."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, Self

from audex_jax.api.tts import TTS
from audex_jax.checkpoint.saving.adapters import RANK, rank_in
from audex_jax.common.errors import InputError
from audex_jax.common.suggestions import suggestion
from audex_jax.options.bounds import POSITIVE_COUNT, Number, Switch
from audex_jax.options.schema import SCALARS
from sampling.declarations import MAX_COUNT

LORA_LEARNING_RATE = 1e-3
FULL_LEARNING_RATE = 2e-5
DEFAULT_NULL_DROPOUT = 0.1  # in a family with guidance

# What each setting but `targets` may be.
BOUNDS: dict[str, Number | Switch] = {
    "steps": POSITIVE_COUNT,
    "full": Switch(),
    "rank": RANK,
    "learning_rate": Number(float, 0, math.inf, excludes_low=True),
    "batch_size": POSITIVE_COUNT,
    "accumulate": POSITIVE_COUNT,
    "null_dropout": Number(float, 0, 1),
    "seed": SCALARS["seed"],
    "remat": Switch(),
    "save_every": POSITIVE_COUNT,
    "keep": POSITIVE_COUNT,
    "validation_samples": Number(int, 0, MAX_COUNT),
}
CHANGEABLE_ON_RESUMING = ("remat", "save_every", "keep", "validation_samples")


@dataclass(frozen=True)
class Recipe:
    """The settings that `finetune` and `posttrain` share. `docs/finetuning.md` describes each."""

    steps: int = 1000
    full: bool = False
    rank: int = 16
    targets: tuple[str, ...] = ()
    learning_rate: float = LORA_LEARNING_RATE
    batch_size: int = 4
    accumulate: int = 1
    null_dropout: float = 0.0
    seed: int = 0
    remat: bool = False
    save_every: int = 100
    keep: int = 2
    validation_samples: int = 8

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any], tts: TTS, *, has_optimizer: bool) -> Self:
        """Validate a user's `settings` for this model, and fill in the defaults."""
        values = validate_settings(settings)
        has_guidance = tts.guidance is not None
        if values.get("null_dropout") and not has_guidance:
            raise InputError("null_dropout is for the families with guidance, Audex and Ming")
        if has_optimizer and "learning_rate" in values:
            raise InputError("an optimizer has its own learning rate, so leave learning_rate out")
        if "rank" in values and "targets" not in values:
            existing_rank = rank_in(tts.params["lm"])
            if existing_rank and values["rank"] != existing_rank:
                raise InputError(
                    f"the model's LoRA is trained further, and it has the rank {existing_rank}"
                )

        if values.get("full"):
            values.setdefault("learning_rate", FULL_LEARNING_RATE)
        if has_guidance:
            values.setdefault("null_dropout", DEFAULT_NULL_DROPOUT)
        return cls(**values)

    @property
    def rows_per_step(self) -> int:
        return self.batch_size * self.accumulate

    @property
    def identity(self) -> dict[str, Any]:
        """The settings that decide the result, which a resumed run must repeat."""
        settings = asdict(self)
        return {name: settings[name] for name in settings if name not in CHANGEABLE_ON_RESUMING}


SETTING_NAMES = tuple(field.name for field in fields(Recipe))


def validate_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Check what can be checked without a model, and return the settings that are not None."""
    for name in settings:
        if name not in SETTING_NAMES:
            raise InputError(f"unknown option {name}{suggestion(name, SETTING_NAMES)}")

    values: dict[str, Any] = {}
    for name, value in settings.items():
        if name in BOUNDS and value is not None:
            values[name] = BOUNDS[name].check(name, value)
    if targets := settings.get("targets"):
        values["targets"] = (targets,) if isinstance(targets, str) else tuple(map(str, targets))

    for name in ("rank", "targets"):
        if name in values and values.get("full"):
            raise InputError(f"{name} is for LoRA, and cannot be given with full")
    return values
