"""Tokenizing prompts so that the user's words can never become control tokens."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from tokenizers import Tokenizer

from audex_jax.common.errors import CheckpointError, InputError


@dataclass(frozen=True)
class Plain:
    """Text from the user. Whatever it spells, it is read as ordinary characters."""

    text: str


class PromptTokenizer:
    def __init__(
        self,
        path: Path,
        vocab_size: int | None = None,
        read: Callable[[str], Tokenizer] = Tokenizer.from_file,
    ) -> None:
        self._path = path
        try:
            self._full = read(str(path))
        except Exception as error:  # the library raises nothing more specific
            raise CheckpointError(f"{path} is not a usable tokenizer: {error}") from None
        self._full.no_truncation()
        self._full.no_padding()
        self._control_ids = frozenset(self._full.get_added_tokens_decoder())
        self._plain = Tokenizer(self._full.model)
        self._plain.normalizer = self._full.normalizer
        self._plain.pre_tokenizer = self._full.pre_tokenizer
        if vocab_size is not None:
            self.check_fits(vocab_size)

    def copy(self) -> Tokenizer:
        """The library's own tokenizer, which its owner may change."""
        return Tokenizer.from_str(self._full.to_str())

    def label(self, token: int) -> str:
        """The token as it reads, or as the vocabulary spells it if it is part of a character."""
        text = self._full.decode([token], skip_special_tokens=False)
        return text if text and "\ufffd" not in text else self._full.id_to_token(token) or ""

    def has(self, token: str) -> bool:
        return self._full.token_to_id(token) is not None

    def id(self, token: str) -> int:
        found = self._full.token_to_id(token)
        if found is None:
            raise CheckpointError(f"{self._path} has no token {token}")
        return found

    def id_range(self, pattern: str, count: int) -> range:
        """The ids of the tokens `pattern.format(0)` and onwards, which must be consecutive."""
        ids = range(first := self.id(pattern.format(0)), first + count)
        if any(self.id(pattern.format(n)) != expected for n, expected in enumerate(ids)):
            raise CheckpointError(
                f"{self._path}: the ids of {pattern.format('N')} are not in order"
            )
        return ids

    def check_fits(self, vocab_size: int) -> None:
        """An id past the embedding's end would be clamped without a word."""
        last = max(self._control_ids | {self._full.get_vocab_size(with_added_tokens=False) - 1})
        if last >= vocab_size:
            raise CheckpointError(f"{self._path} has id {last}, but vocab_size is {vocab_size}")

    def encode(self, *parts: str | Plain) -> list[int]:
        """The ids of the parts as one string, in which only the `str` parts hold control tokens."""
        items = [item for part in parts for item in self._around_controls(part)]
        ids: list[int] = []
        for is_text, run in groupby(items, key=lambda item: isinstance(item, str)):
            members = list(run)
            ids += self._encode_text("".join(map(str, members))) if is_text else map(int, members)
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return self._full.decode([i for i in ids if i not in self._control_ids])

    def _around_controls(self, part: str | Plain) -> Iterator[str | int]:
        if isinstance(part, Plain):
            yield part.text
            return
        encoding, done = self._full.encode(part, add_special_tokens=False), 0
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token in self._control_ids:
                yield from (part[done:start], token)
                done = end
        yield part[done:]

    def _encode_text(self, text: str) -> list[int]:
        ids = self._plain.encode(text, add_special_tokens=False).ids
        if not self._control_ids.isdisjoint(ids):
            raise InputError(f"this model's tokenizer cannot spell {text.strip()!r:.80}")
        return ids
