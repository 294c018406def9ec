"""Turning the record of a run that an earlier release began into today's form.

Format 1 knew a run by digests that today's code no longer makes: of all its examples, of its
functions' source, and of its optimiser's program. They are checked here, and then dropped.
What nothing of today's can stand in for yet is kept under `migrated`, and checked at each resume.
A key that a record lacks takes the value of the run that resumes it.
"""

import hashlib
import inspect
import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from audex_jax.api.tts import TTS
from audex_jax.common.caching import content_digest
from audex_jax.common.errors import located
from audex_jax.common.files import check_resumable
from audex_jax.common.functions import name_of
from audex_jax.options.schema import VOICE_OPTIONS, Options, scalars_in
from audex_jax.training import reward_trial
from audex_jax.training.corpus.folder import Corpus
from audex_jax.training.data import RowSource
from audex_jax.training.datasets import RunData
from audex_jax.training.dpo import DIFFUSION_DPO_BETA
from audex_jax.training.index import text_key
from audex_jax.training.preprocessing import build_examples, build_pair
from audex_jax.training.recipe import Recipe
from audex_jax.training.rows import TrainingRow

FORMER_VALIDATION_SHARE = 0.05
FORMER_DPO_BETA = 0.1
# Rollouts once took the family's defaults for these.
FORMER_FILTERS = (
    "top_k",
    "top_p",
    "min_p",
    "codebook_top_k",
    "repetition_penalty",
    "repetition_aware_sampling",
)

log = logging.getLogger(__name__)


class RunArguments(NamedTuple):
    """What the call that is to resume a run was given."""

    tts: TTS
    recipe: Recipe
    data: RunData
    options: Options  # of `speak`
    functions: Mapping[str, Any]  # the `loss`, or the `reward` and the `judge`


def upgrade_run_record(
    stored: Mapping[str, Any], folder: Path, arguments: RunArguments
) -> dict[str, Any]:
    """The content of a `training.json` in today's format. It raises if that is of another run."""
    record = dict(stored)
    # Earlier releases may have given the same weights another fingerprint.
    fingerprint, *former_fingerprints = arguments.tts.fingerprints()
    if record.get("weights") in former_fingerprints:
        record["weights"] = fingerprint
    if record["format"] == 1:
        _upgrade_format_1(record, folder, arguments)
    elif migrated := record.get("migrated"):
        _check_migrated(migrated, folder, arguments)
    return record


def _upgrade_format_1(record: dict[str, Any], folder: Path, arguments: RunArguments) -> None:
    tts = arguments.tts
    for name in ("method", "loss", "optimizer"):  # the first release had no choice of these
        record.setdefault(name, None)
    if record["method"] == "grpo":
        record |= {"loss_type": "dapo", "scale_rewards": "group"}
    is_diffusion_dpo = record["method"] == "dpo" and not tts.supports("logprobs")
    if is_diffusion_dpo and record["beta"] == FORMER_DPO_BETA:
        record["beta"] = DIFFUSION_DPO_BETA

    train, validation = _former_splits(arguments)
    former_identity = _former_identity(record, arguments, train, validation)
    check_resumable(folder, record, former_identity, "a run")
    record["loss"] = record["loss"] and "custom"
    record["migrated"] = {"validation": arguments.data.share}
    record["migrated"] |= {name: record[name] for name in ("reward", "judge") if name in record}
    for name in former_identity.keys() - {"loss"}:
        record.pop(name, None)

    if record["optimizer"] is not None:
        record["optimizer"] = "custom"
        log.warning("%s is too old to tell whether its optimizer is the same", folder)
    if arguments.data.validation is None:  # so that no row that was learnt is validated on
        record["held_out_texts"] = sorted({text_key(row.text) for row in validation})


def _check_migrated(migrated: Mapping[str, Any], folder: Path, arguments: RunArguments) -> None:
    """Refuse another share to hold out, and another reward until the run has a trial of it."""
    identity = {"validation": arguments.data.share}
    if "reward" in migrated and not (folder / reward_trial.FILE).exists():
        identity |= {name: _describe(arguments.functions.get(name)) for name in ("reward", "judge")}
    check_resumable(folder, migrated, identity, "a run")


def _former_splits(arguments: RunArguments) -> tuple[list[TrainingRow], list[TrainingRow]]:
    data = arguments.data
    rows = _read_rows(data.train)
    if data.validation is not None:
        return rows, _read_rows(data.validation)
    share = FORMER_VALIDATION_SHARE if data.share is None else data.share
    shuffled = np.random.default_rng(arguments.recipe.seed).permutation(len(rows))
    held_out = set(shuffled[: math.floor(share * len(rows))])
    train = [row for index, row in enumerate(rows) if index not in held_out]
    return train, [rows[index] for index in sorted(held_out)]


def _read_rows(data: Corpus | RowSource) -> list[TrainingRow]:
    if isinstance(data, Corpus):
        return [data[number] for number in range(len(data))]
    rows = []
    for unparsed in data:
        with located(unparsed.origin):
            rows.append(unparsed.parse())
    return rows


def _former_identity(
    record: Mapping[str, Any],
    arguments: RunArguments,
    train: Sequence[TrainingRow],
    validation: Sequence[TrainingRow],
) -> dict[str, Any]:
    """Those parts of this call's identity that format 1 wrote otherwise."""
    tts, recipe, data, options, functions = arguments
    identity = {name: _describe(function) for name, function in functions.items()}
    if "reward" not in functions:
        voice = {name: options[name] for name in VOICE_OPTIONS if name in options}
        identity["data"] = _digest_examples(tts, train, voice, data.kind)
        identity["validation"] = _digest_examples(tts, validation, voice, data.kind)
        return identity

    digest = hashlib.sha256()
    for row in (*train, *validation[: recipe.validation_samples]):
        request = tts.request(row.text, **options | row.resolve_voice(options, tts))
        digest.update(content_digest(request.first_prompt.rows).encode())
    identity["data"] = digest.hexdigest()[:16]
    identity["sampling"] = scalars_in(options)
    for name, default in tts.settings().items():
        if name in FORMER_FILTERS and record.get("sampling", {}).get(name) == default:
            identity["sampling"][name] = default
    return identity


def _digest_examples(tts: TTS, rows: Iterable[TrainingRow], voice: Options, kind: str) -> str:
    build = build_pair if kind == "pairs" else build_examples
    examples = [example for row in rows for example in build(tts, row, voice)]
    return content_digest([(example.rows, example.ends) for example in examples])[:16]


def _describe(function: Any) -> Any:
    """A loss, a reward or a judge, with a function as its name and a digest of its source."""
    if isinstance(function, Mapping):
        return [[_describe(term), weight] for term, weight in function.items()]
    if hasattr(function, "transcribe") and not callable(function):
        return name_of(function)
    if not callable(function):
        return None if function is None else str(function)
    try:
        source = inspect.getsource(function)
    except (OSError, TypeError):
        source = ""
    return f"{name_of(function)} {content_digest(np.frombuffer(source.encode(), np.uint8))[:16]}"
