"""A run's rows, split into a train set and a validation set that share no text and no clip."""

import logging
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Int

from audex_jax.common.caching import content_digest
from audex_jax.training.index import KEY_FIELDS, RowIndex
from audex_jax.training.rows import TrainingRow

DEFAULT_VALIDATION_SHARE = 0.05
MAX_DEFAULT_VALIDATION_ROWS = 500  # so that a validation takes no longer in a larger corpus
SPLITS_TRIED = 32

log = logging.getLogger(__name__)


class Rows(Protocol):
    """Rows that can be read in any order: a prepared corpus, or prompts in memory."""

    digest: str

    @property
    def index(self) -> RowIndex: ...

    def __len__(self) -> int: ...

    def __getitem__(self, number: int) -> TrainingRow: ...


@dataclass(frozen=True)
class Subset:
    """Some of `rows`. It copies nothing, so making one takes no longer in a larger corpus."""

    rows: Rows
    parts: tuple[Int[np.ndarray, " _"], ...]  # the rows' numbers, in one or more runs

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def __getitem__(self, position: int) -> TrainingRow:
        return self.rows[self.row_number(position)]

    def __iter__(self) -> Iterator[TrainingRow]:
        return (self[position] for position in range(len(self)))

    def row_number(self, position: int) -> int:
        for part in self.parts:
            if position < len(part):
                return int(part[position])
            position -= len(part)
        raise IndexError(position)

    def length_at(self, position: int) -> int:
        """The length of a row, from the index."""
        return int(self.rows.index.entries["length"][self.row_number(position)])

    def sample(self, count: int) -> list[TrainingRow]:
        """Up to `count` rows, evenly spread, since the rows of one text lie side by side."""
        count = min(count, len(self))
        return [self[index * len(self) // count] for index in range(count)]


class Splits(NamedTuple):
    """The rows to learn from, and those to validate on."""

    train: Subset
    validation: Subset

    @property
    def identity(self) -> dict[str, str]:
        """Digests by which a resumed run knows its data and their split."""
        validation = self.validation.rows.digest
        if self.validation.rows is self.train.rows:
            validation = content_digest(self.validation.parts)[:16]
        return {"data": self.train.rows.digest, "validation": validation}

    def longest_rows(self) -> list[TrainingRow]:
        """The rows on which to try a run's options, since if these fit then all do."""
        sets = {id(subset.rows): subset.rows for subset in self}.values()
        return [rows[number] for rows in sets for number in rows.index.longest_rows.tolist()]


def split_by_share(rows: Rows, share: float | None, seed: int) -> Splits:
    """Hold out whole groups, up to `share` of the rows. With None it is the default share."""
    if share is None:
        count = min(math.floor(DEFAULT_VALIDATION_SHARE * len(rows)), MAX_DEFAULT_VALIDATION_ROWS)
    else:
        count = math.floor(share * len(rows))
    start, end = _choose_span(rows.index.group_starts, count, seed)
    if count > 0 and start == end:
        log.warning("No row is held out, since too many rows share a text or a clip")
    grouped = rows.index.grouped_rows
    return Splits(
        train=Subset(rows, (grouped[:start], grouped[end:])),
        validation=Subset(rows, (grouped[start:end],)),
    )


def _choose_span(
    group_starts: Int[np.ndarray, " groups+1"], count: int, seed: int
) -> tuple[int, int]:
    """The start and the end of a random run of whole groups, which has up to `count` rows."""
    rng = np.random.default_rng(seed)
    spans = []
    # A large group may cut a run short, so the fullest of several is taken.
    for group in rng.integers(len(group_starts) - 1, size=SPLITS_TRIED):
        start = group_starts[group]
        end = group_starts[np.searchsorted(group_starts, start + count, side="right") - 1]
        spans.append((int(start), int(end)))
    return max(spans, key=lambda span: span[1] - span[0])


def split_by_texts(rows: Rows, text_keys: Collection[int]) -> Splits:
    """Hold out the rows whose texts have these keys."""
    is_held_out = np.isin(rows.index.entries["text"], np.array(list(text_keys), np.uint64))
    return Splits(
        train=Subset(rows, (np.flatnonzero(~is_held_out),)),
        validation=Subset(rows, (np.flatnonzero(is_held_out),)),
    )


def split_as_given(train: Rows, validation: Rows) -> Splits:
    """Keep the user's own two sets, and say so if they overlap."""
    is_shared = np.zeros(len(validation), bool)
    for field, train_field in product(KEY_FIELDS, repeat=2):
        is_shared |= np.isin(validation.index.entries[field], train.index.entries[train_field])
    if is_shared.any():
        message = "%d of the %d validation rows share a text or a clip with a training row"
        log.warning(message, is_shared.sum(), len(validation))
    return Splits(
        train=Subset(train, (train.index.grouped_rows,)),
        validation=Subset(validation, (validation.index.grouped_rows,)),
    )
