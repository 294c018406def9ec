"""The sentences to evaluate on: a set that ships with the package, a manifest, or a list."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from audex_jax.audio.clips import Audio, read_audio
from audex_jax.common.caching import content_digest
from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath, read_bytes
from audex_jax.common.languages import language_code
from audex_jax.data.manifests import Sentence, read_manifest
from audex_jax.data.records import ManifestOptions
from audex_jax.options.schema import optional_count
from eval.names import digest, key_of
from eval.records import SetInfo

BUILT_IN = ("en-24", "en-hard", "zh-24")
SEED_LIMIT = 2**31  # which every library takes, and a spreadsheet shows whole


class SentenceIdentity(NamedTuple):
    """All that identifies a sentence."""

    id: str
    text: str
    clip: str | None  # a digest of its reference clip
    clip_text: str | None
    repeat: int  # how many earlier rows have the same text

    @property
    def key(self) -> str:
        """A digest of what decides its audio, a hyphen, and a digest of its id."""
        content = (self.text, self.clip, self.clip_text)
        content_key = key_of(*content, self.repeat) if self.repeat else key_of(*content)
        return f"{content_key}-{key_of(self.id)}"

    def seed_in(self, run_seed: int) -> int:
        """Its seed in every cell. The intervals need sentences to be drawn independently."""
        return int(key_of(run_seed, self.text, self.repeat), 16) % SEED_LIMIT


@dataclass(frozen=True)
class SentenceSet:
    name: str
    language: str
    sentences: tuple[Sentence, ...]

    @cached_property
    def rows(self) -> list[SentenceIdentity]:
        file_digest = cache(lambda path: digest(read_bytes(path)))

        def clip_digest(clip: Audio | None) -> str | None:
            if isinstance(clip, Path):
                return file_digest(clip)
            return content_digest(read_audio(clip)) if clip else None

        rows, seen = [], Counter[str]()
        for sentence in self.sentences:
            clip, repeat = clip_digest(sentence.ref_audio), seen[sentence.text]
            rows.append(
                SentenceIdentity(sentence.id, sentence.text, clip, sentence.ref_text, repeat)
            )
            seen[sentence.text] += 1
        return rows

    @property
    def info(self) -> SetInfo:
        return SetInfo(self.name, self.language, len(self.rows), *digests_of(self.rows))


def digests_of(rows: Sequence[SentenceIdentity]) -> tuple[str, str]:
    """A digest of the texts, and one of the ids and clips."""
    texts = [row.text for row in rows]
    others = [(row.id, row.clip, row.clip_text) for row in rows]
    return digest(json.dumps(texts).encode()), digest(json.dumps(others).encode())


def select(
    source: StrPath | Iterable[Any],
    *,
    language: str | None = None,
    limit: int | None = None,
    distinct: bool = False,
    references: bool = True,
    **reading: Any,
) -> SentenceSet:
    """`distinct` keeps the first row of each text, and `limit` then keeps the first rows."""
    name, language = "sentences", language and language_code(language)
    limit, how = optional_count("limit", limit), ManifestOptions(**reading)
    read = partial(read_manifest, references=references, distinct=distinct, limit=limit)
    if isinstance(source, str) and source in BUILT_IN:
        name, rows = source, read(Path(__file__).with_name(f"{source}.txt"))
        rows = [replace(row, origin=f"{source}, sentence {row.id}") for row in rows]
    elif isinstance(source, str | os.PathLike):
        if not Path(source).suffix and not Path(source).expanduser().exists():
            raise InputError(f"{source} is not a file or one of the sets {', '.join(BUILT_IN)}")
        name, rows = Path(source).name or "sentences", read(source, how)
    else:
        rows = read(source, how)
    return SentenceSet(name, language or _language_of(rows), tuple(rows))


def _language_of(rows: list[Sentence]) -> str:
    """Chinese is plain from its script. Any other language but English has to be named."""
    text = "".join(row.text for row in rows)
    han, latin = len(re.findall("[\u4e00-\u9fff]", text)), len(re.findall("[A-Za-z]", text))
    others = sum(character.isalpha() and character > "\u036f" for character in text) - han
    if 4 * others > han + latin:
        raise InputError("the sentences are neither English nor Chinese; give their --language")
    return "zh" if 3 * han > latin else "en"
