"""The thinker's training rows, made on the fly from the lexicon and the duration rule."""

from functools import cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from audex_jax.families.audex import template
from scripts.nano import codes, corpus
from scripts.nano.lexicon import Lexicon, build_tokenizer, spoken_symbols

BATCH_TOKENS = 1_536
END, TEXT = codes.CODES, codes.CODES + 1  # the two classes that are not codes
WORDNET_SHARE, NULL_SHARE, NULL_WEIGHT, NULL_SMOOTHING = 0.42, 0.1, 0.5, 0.5

Spoken = list[tuple[int, codes.Phones]]  # a token's id, and what is said for it


class RowBatch(NamedTuple):
    ids: Int[np.ndarray, "B T"]
    target: Int[np.ndarray, "B T"]
    weight: Float[np.ndarray, "B T"]
    smoothing: Float[np.ndarray, "B T"]
    # The places of the token being spoken, of the last frame's token and of the following token.
    aims: Int[np.ndarray, "B T 3"]
    phones: Int[np.ndarray, " B"]


class Rows:
    def __init__(
        self, lexicon: Lexicon, usual: Int[np.ndarray, " symbols"], echo_share: float = 0
    ) -> None:
        """`echo_share` of the phrases repeat earlier words, which invites a skip or a loop."""
        self._lexicon, self._usual, self._echo_share = lexicon, usual, echo_share
        tokenizer = build_tokenizer(lexicon)
        self._ids = tokenizer.get_vocab()
        self._normalize = tokenizer.normalizer.normalize_str
        self._opening = tokenizer.encode(template.opening(template.SPEAK)).ids
        self._closing = tokenizer.encode(template.closing(template.SPEECH_START)).ids
        self._spoken = cache(self._speak_word)
        self._examples, self._definitions = corpus.sentences()

        covered, truths = lexicon.covered, corpus.pronunciations()
        pools = (
            (["a", "a", "i", *covered[:150]], 0.19),
            (covered[:3_000], 0.12),
            (covered, 0.29),
            ([word for word in covered if len(truths[word]) >= 8], 0.18),
            (lexicon.uncovered, 0.16),
            (list(spoken_symbols()), 0.06),
        )
        self._by_onset: dict[codes.Phones, list[str]] = {}
        for word in covered[:12_000]:
            self._by_onset.setdefault(truths[word][:2], []).append(word)
        self._pools = [words for words, _ in pools]
        self._pool_ends = np.cumsum([share for _, share in pools])[:-1]

    def batch(self, length: int, speedup: int, rng: np.random.Generator) -> RowBatch:
        rows = [self._row(length, speedup, rng) for _ in range(BATCH_TOKENS // length)]
        return RowBatch(*map(np.stack, zip(*rows, strict=True)))

    def _row(self, length: int, speedup: int, rng: np.random.Generator) -> RowBatch:
        text = self._text(length - len(self._opening) - len(self._closing), speedup, rng)
        first = len(self._opening)
        while True:
            if text[-1][0] == self._ids["."] and len(text) > 1 and rng.random() < 0.2:
                text = text[:-1]
            symbols, owners = self._phones(text, first)
            frames = -(-codes.durations(symbols, self._usual, rng) // speedup)
            start = first + len(text) + len(self._closing) - 1
            if start + frames.sum() + 1 <= length:
                break
            text = text[:-1]
        spelled = codes.spell(symbols, frames, np.diff(owners, append=-1) != 0)

        is_null = rng.random() < NULL_SHARE
        words = [self._ids[template.UNKNOWN] if is_null else token for token, _ in text]
        first_code = self._ids[template.SPEECH_CODE.format(0)]
        ids = np.concatenate([self._opening, words, self._closing, first_code + spelled])
        spoken = np.append(np.repeat(owners, frames), first + len(text))
        aims = np.stack([spoken, np.append(first - 1, spoken[:-1]), spoken + 1], axis=-1)

        def placed(values: np.ndarray, at: int = start) -> np.ndarray:
            padding = [(at, length - at - len(values))] + [(0, 0)] * (values.ndim - 1)
            return np.pad(values, padding).astype(
                np.int32 if values.dtype.kind == "i" else np.float32
            )

        return RowBatch(
            ids=placed(ids, at=0),
            target=placed(np.append(spelled, END)),
            weight=placed(np.full(len(spoken), NULL_WEIGHT if is_null else 1.0)),
            smoothing=placed(np.full(len(spoken), NULL_SMOOTHING * is_null)),
            aims=placed(aims),
            phones=np.array(len(symbols), np.int32),
        )

    def _phones(self, text: Spoken, first: int) -> tuple[codes.PerPhone, codes.PerPhone]:
        """The phones between the opening and closing pauses, and the place of each one's token."""
        pairs = [(codes.PAUSE, first - 1)]
        pairs += [(phone, first + at) for at, (_, phones) in enumerate(text) for phone in phones]
        if pairs[-1][0] != codes.PAUSE:
            pairs.append((codes.PAUSE, first + len(text)))
        symbols, owners = np.array(pairs).T
        return symbols, owners

    def _text(self, room: int, speedup: int, rng: np.random.Generator) -> Spoken:
        """Whole words that nearly fill `room` with their tokens and frames."""
        frames = np.ceil((self._usual + 0.25) / speedup) if speedup > 1 else self._usual + 0.25
        if rng.random() < 0.05:
            # People also ask for one word.
            room = int(rng.integers(min(room, 30), min(room, 120) + 1))
        text: Spoken = []
        stop, used = self._spoken("."), 4 + frames[codes.PAUSE]
        earlier: list[str] = []
        while True:
            phrase = self._phrase(rng)
            if self._echo_share and rng.random() < self._echo_share:
                phrase = self._echoing(phrase, earlier, rng)
            earlier += phrase
            for word in phrase:
                spoken = self._spoken(word)
                used += sum(1 + frames[list(phones)].sum() for _, phones in spoken)
                if used > room and text:
                    return text + stop * (text[-1][1] != (codes.PAUSE,))
                text += spoken

    def _phrase(self, rng: np.random.Generator) -> list[str]:
        if rng.random() < WORDNET_SHARE:
            source = self._examples if rng.random() < 0.7 else self._definitions
            words = self._normalize(source[rng.integers(len(source))] + ".").split()
            known = (self._lexicon.alignments, self._lexicon.tokens)
            return [word for word in words if any(word in table for table in known)]
        pools = np.searchsorted(self._pool_ends, rng.random(rng.integers(2, 9)))
        words = [self._pools[pool][rng.integers(len(self._pools[pool]))] for pool in pools]
        if rng.random() < 0.1:
            at = rng.integers(len(words))
            words[at:at] = [words[at]] * rng.choice((1, 1, 2, 3))
        if rng.random() < 0.15:
            words.insert(rng.integers(1, len(words)), ",")
        return [*words, "."]

    def _echoing(
        self, phrase: list[str], earlier: list[str], rng: np.random.Generator
    ) -> list[str]:
        """`phrase` with runs of nearby words, some ending in a word that only starts alike."""
        words, truths = phrase[:-1], corpus.pronunciations()
        for _ in range(rng.integers(1, 4)):
            nearby = [word for word in earlier[-20:] + words if word not in ".,"]
            if not nearby:
                break
            start = rng.integers(len(nearby))
            run = nearby[start : start + rng.choice((1, 1, 2, 2, 3, 4))]
            if rng.random() < 0.3 and (alike := self._by_onset.get(truths.get(run[-1], ())[:2])):
                run[-1] = alike[rng.integers(len(alike))]
            at = rng.integers(len(words) + 1)
            words[at:at] = run
        return words + phrase[-1:] * (rng.random() < 0.5)  # long sentences have no stops to count

    def _speak_word(self, word: str) -> Spoken:
        return [(self._ids[token], said) for token, said in self._lexicon.phones_by_token(word)]
