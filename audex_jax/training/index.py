"""What is known of each row without reading it: its length, and which rows it must stay with."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Int, Shaped

from audex_jax.options.schema import VOICE_OPTIONS
from audex_jax.text.error_rates import normalise
from audex_jax.training.rows import TrainingRow

ENTRY_DTYPE = np.dtype(
    [("length", "<i4"), ("text", "<u8"), ("clip", "<u8"), ("last_clip", "<u8"), ("has_voice", "?")]
)
KEY_FIELDS = ("text", "clip", "last_clip")


class IndexEntry(NamedTuple):
    """One row's fields, in the order of `ENTRY_DTYPE`."""

    length: int  # in tokens, or for a bare text in characters
    text: int  # a key that equal texts share
    clip: int  # one that equal clips share
    last_clip: int  # that of a pair's rejected take, or else the same again
    has_voice: bool


def text_key(text: str) -> int:
    """A number that texts share if they differ only in case, spaces and punctuation."""
    return _key_of(normalise(text).replace(" ", ""))


def index_entry(row: TrainingRow, length: int, clip_digests: Sequence[str] = ()) -> IndexEntry:
    text = text_key(row.text)
    clips = [_key_of(digest) for digest in clip_digests] or [text]
    has_voice = any(row.options.get(name) is not None for name in VOICE_OPTIONS)
    return IndexEntry(length, text, clips[0], clips[-1], has_voice)


def _key_of(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


@dataclass(frozen=True)
class RowIndex:
    """The entries of a set of rows, and their groups.

    Rows are in one group if a chain of equal texts or equal clips joins them.
    """

    entries: Shaped[np.ndarray, " rows"]  # of `ENTRY_DTYPE`
    grouped_rows: Int[np.ndarray, " rows"]  # the rows' numbers, one group after another
    group_starts: Int[np.ndarray, " groups+1"]  # in `grouped_rows`, and then its length
    # The longest row with a voice and the longest without, on which a run tries its options.
    longest_rows: Int[np.ndarray, " kinds"]

    @classmethod
    def of(cls, entries: Sequence[IndexEntry] | np.ndarray) -> Self:
        array = np.array(entries, ENTRY_DTYPE)
        groups = _label_groups(array)
        grouped_rows = np.argsort(groups, kind="stable")
        group_starts = np.concatenate([[0], np.cumsum(np.bincount(groups))])
        longest_rows = [
            np.argmax(np.where(array["has_voice"] == has_voice, array["length"], -1))
            for has_voice in np.unique(array["has_voice"])
        ]
        return cls(array, grouped_rows, group_starts, np.array(longest_rows))


def _label_groups(entries: Shaped[np.ndarray, " rows"]) -> Int[np.ndarray, " rows"]:
    """Each row's group. They are numbered by the keys of their texts, and so in no real order."""
    from scipy.sparse import coo_array, csgraph  # slow to import

    # Texts and clips are the nodes of a graph, and each row joins its text to its clips.
    _, texts = np.unique(entries["text"], return_inverse=True)
    _, clips = np.unique(np.append(entries["clip"], entries["last_clip"]), return_inverse=True)
    clips += texts.max() + 1
    size = clips.max() + 1
    graph = coo_array((np.ones(len(clips)), (np.tile(texts, 2), clips)), shape=(size, size))
    _, group_of_node = csgraph.connected_components(graph, directed=False)
    return group_of_node[texts]
