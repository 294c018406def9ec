"""Knowing a user's reward again, by what it gives for some takes that the run keeps."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float

from audex_jax.common.errors import InputError
from audex_jax.common.files import check_format, read_bytes, reading, write_whole
from audex_jax.common.functions import revision_of
from audex_jax.common.hosts import is_leader
from audex_jax.synthesis.scorers import Scorer
from audex_jax.synthesis.speech import Speech
from audex_jax.training.corpus.records import from_bytes, to_bytes

FILE = "reward_trial.msgpack"
FORMAT = 1
MAX_TAKES = 16
TOLERANCE = 1e-3  # a reward may run a network, whose rounding depends on the device


def store_trial(
    folder: Path,
    scorers: Sequence[Scorer],
    takes: Sequence[Speech | None],
    scores: Float[np.ndarray, "takes scorers"],
) -> None:
    """Keep the first takes that the user's functions scored, unless the folder has some."""
    is_users = [scorer.function is not None for scorer in scorers]
    scored = np.flatnonzero(np.isfinite(scores[:, is_users]).any(axis=1))
    if len(scored) == 0 or not is_leader() or (folder / FILE).exists():
        return
    kept = scored[:: math.ceil(len(scored) / MAX_TAKES)]  # of several prompts
    content = {
        "format": FORMAT,
        "takes": [takes[index] for index in kept],
        "scores": scores[kept],
        "revisions": [revision_of(scorer.function) for scorer in scorers],
    }
    write_whole(folder / FILE, to_bytes(content))


def check_trial(folder: Path, scorers: Sequence[Scorer]) -> None:
    """Refuse to resume unless each of the user's functions scores the kept takes as it did."""
    file = folder / FILE
    if not file.exists():
        return
    with reading(file):
        stored = from_bytes(read_bytes(file))
    check_format(stored, FORMAT, file, "a reward's trial")
    columns = zip(scorers, stored["scores"].T, stored["revisions"], strict=True)
    for scorer, earlier_scores, earlier_revision in columns:
        if scorer.function is not None:
            _check_scorer(folder, scorer, stored["takes"], earlier_scores, earlier_revision)
    pairs = zip(stored["revisions"], scorers, strict=True)
    revisions = [earlier or revision_of(scorer.function) for earlier, scorer in pairs]
    if revisions != stored["revisions"]:  # a function that has gained one is held to it from now
        write_whole(file, to_bytes(stored | {"revisions": revisions}))


def _check_scorer(
    folder: Path,
    scorer: Scorer,
    takes: Sequence[Speech],
    earlier_scores: Float[np.ndarray, " takes"],
    earlier_revision: str | None,
) -> None:
    revision = revision_of(scorer.function)
    reason: str | None
    if revision and earlier_revision and revision != earlier_revision:
        reason = "has another revision; choose another folder"
    else:
        reason = _find_difference(scorer, takes, earlier_scores, has_revision=revision is not None)
    if reason:
        raise InputError(
            f"{folder} holds a run from other settings (different reward): {scorer.name} {reason}"
        )


def _find_difference(
    scorer: Scorer,
    takes: Sequence[Speech],
    earlier_scores: Float[np.ndarray, " takes"],
    *,
    has_revision: bool,
) -> str | None:
    """Why the scores show another function, or None if they do not."""
    scores = _score(scorer, takes)
    if _are_close(scores, earlier_scores):
        return None
    if _are_close(scores, _score(scorer, takes)):
        return "scores the run's first takes otherwise than it did; choose another folder"
    if has_revision:  # no trial can tell, so the user's word is taken
        return None
    return "gives scores that vary; if it is the same function, give it the attribute revision"


def _score(scorer: Scorer, takes: Sequence[Speech]) -> Float[np.ndarray, " takes"]:
    return np.array([scorer.score(take) for take in takes], float)  # None becomes NaN


def _are_close(scores: np.ndarray, others: np.ndarray) -> bool:
    """Whether they are equal, but for a rounding that is small beside the largest of them."""
    size = np.abs(others).max(where=np.isfinite(others), initial=0)
    return bool(np.allclose(scores, others, rtol=0, atol=TOLERANCE * size, equal_nan=True))
