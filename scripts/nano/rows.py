"""The thinker's training rows, made on the fly from the lexicon and the duration rule."""

from functools import cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from audex_jax.families.audex import template
from scripts.nano import codes, corpus
from scripts.nano.lexicon import Lexicon, build_tokenizer, spoken_symbols

BATCH_TOKENS = 1_536
# The two classes that are not codes.
END = codes.CODES
TEXT = codes.CODES + 1
WORDNET_SHARE = 0.42  # of the phrases. The rest are random words
# Rows whose text is blanked teach the unconditional branch of guidance.
NULL_SHARE = 0.1
NULL_WEIGHT = 0.5
NULL_SMOOTHING = 0.5

Spoken = list[tuple[int, codes.Phones]]  # a token's id, and what is said for it


class RowBatch(NamedTuple):
    """Training rows. `target`, `weight` and `smoothing` belong to each position's prediction."""

    ids: Int[np.ndarray, "B T"]
    target: Int[np.ndarray, "B T"]
    weight: Float[np.ndarray, "B T"]
    smoothing: Float[np.ndarray, "B T"]
    # The places of the token being spoken, of the previous frame's token and of the next token.
    attention_targets: Int[np.ndarray, "B T 3"]
    phones: Int[np.ndarray, " B"]  # how many each row says


class RowSampler:
    """Draws random texts, and the codes that say them.

    `echo_share` of the phrases repeat earlier words, which invites a skip or a loop.
    """

    def __init__(
        self, lexicon: Lexicon, usual: Int[np.ndarray, " symbols"], echo_share: float = 0
    ) -> None:
        self._lexicon = lexicon
        self._usual = usual
        self._echo_share = echo_share
        tokenizer = build_tokenizer(lexicon)
        self._ids = tokenizer.get_vocab()
        self._normalize = tokenizer.normalizer.normalize_str
        self._opening = tokenizer.encode(template.opening(template.SPEAK)).ids
        self._closing = tokenizer.encode(template.closing(template.SPEECH_START)).ids
        self._spoken = cache(self._speak_word)
        self._examples, self._definitions = corpus.sentences()

        covered = lexicon.covered
        pronunciations = corpus.pronunciations()
        pools = (  # of words, each with its share of the draws
            (["a", "a", "i", *covered[:150]], 0.19),
            (covered[:3_000], 0.12),
            (covered, 0.29),
            ([word for word in covered if len(pronunciations[word]) >= 8], 0.18),
            (lexicon.uncovered, 0.16),
            (list(spoken_symbols()), 0.06),
        )
        self._by_onset: dict[codes.Phones, list[str]] = {}
        for word in covered[:12_000]:
            self._by_onset.setdefault(pronunciations[word][:2], []).append(word)
        self._pools = [words for words, _ in pools]
        self._pool_ends = np.cumsum([share for _, share in pools])[:-1]

    def batch(self, length: int, speedup: int, rng: np.random.Generator) -> RowBatch:
        """Draw rows of `length` tokens, spoken `speedup` times as fast as usual."""
        rows = [self._draw_row(length, speedup, rng) for _ in range(BATCH_TOKENS // length)]
        return RowBatch(*map(np.stack, zip(*rows, strict=True)))

    def _draw_row(self, length: int, speedup: int, rng: np.random.Generator) -> RowBatch:
        """Draw one row: a prompt with its text, and then the codes that say it."""
        text = self._draw_text(length - len(self._opening) - len(self._closing), speedup, rng)
        text_start = len(self._opening)
        while True:  # drop tokens from the end until the speech fits
            last_token, _ = text[-1]
            if last_token == self._ids["."] and len(text) > 1 and rng.random() < 0.2:
                text = text[:-1]
            symbols, token_places = self._phones(text, text_start)
            frames = codes.draw_durations(symbols, self._usual, rng)
            frames = -(-frames // speedup)  # rounded up
            first_target = text_start + len(text) + len(self._closing) - 1
            if first_target + frames.sum() + 1 <= length:
                break
            text = text[:-1]
        ends_token = np.diff(token_places, append=-1) != 0
        frame_codes = codes.to_codes(symbols, frames, ends_token)

        is_null = rng.random() < NULL_SHARE
        words = [self._ids[template.UNKNOWN] if is_null else token for token, _ in text]
        first_code = self._ids[template.SPEECH_CODE.format(0)]
        ids = np.concatenate([self._opening, words, self._closing, first_code + frame_codes])
        targets = np.append(frame_codes, END)
        current = np.append(np.repeat(token_places, frames), text_start + len(text))
        previous = np.append(text_start - 1, current[:-1])
        attention_targets = np.stack([current, previous, current + 1], axis=-1)

        def pad_row(values: np.ndarray, start: int = first_target) -> np.ndarray:
            padding = [(start, length - start - len(values))] + [(0, 0)] * (values.ndim - 1)
            dtype = np.int32 if values.dtype.kind == "i" else np.float32
            return np.pad(values, padding).astype(dtype)

        return RowBatch(
            ids=pad_row(ids, start=0),
            target=pad_row(targets),
            weight=pad_row(np.full(len(targets), NULL_WEIGHT if is_null else 1.0)),
            smoothing=pad_row(np.full(len(targets), NULL_SMOOTHING if is_null else 0.0)),
            attention_targets=pad_row(attention_targets),
            phones=np.array(len(symbols), np.int32),
        )

    def _phones(self, text: Spoken, first: int) -> tuple[codes.PerPhone, codes.PerPhone]:
        """The phones between the opening and closing pauses, and the place of each one's token."""
        pairs = [(codes.PAUSE, first - 1)]
        for place, (_, phones) in enumerate(text, start=first):
            pairs += [(phone, place) for phone in phones]
        if pairs[-1][0] != codes.PAUSE:
            pairs.append((codes.PAUSE, first + len(text)))
        symbols, token_places = np.array(pairs).T
        return symbols, token_places

    def _draw_text(self, room: int, speedup: int, rng: np.random.Generator) -> Spoken:
        """Draw whole words that nearly fill `room` with their tokens and frames."""
        frames = self._usual + 0.25
        if speedup > 1:
            frames = np.ceil(frames / speedup)
        if rng.random() < 0.05:
            # People also ask for one word.
            room = int(rng.integers(min(room, 30), min(room, 120) + 1))
        text: Spoken = []
        used = 4 + frames[codes.PAUSE]
        earlier: list[str] = []
        while True:
            phrase = self._draw_phrase(rng)
            if self._echo_share and rng.random() < self._echo_share:
                phrase = self._add_echoes(phrase, earlier, rng)
            earlier += phrase
            for word in phrase:
                spoken = self._spoken(word)
                used += sum(1 + frames[list(phones)].sum() for _, phones in spoken)
                if used > room and text:
                    _, last_phones = text[-1]
                    ends_in_pause = last_phones == (codes.PAUSE,)
                    return text if ends_in_pause else text + self._spoken(".")
                text += spoken

    def _draw_phrase(self, rng: np.random.Generator) -> list[str]:
        """Draw a sentence from WordNet, or a few random words with a full stop."""
        if rng.random() < WORDNET_SHARE:
            source = self._examples if rng.random() < 0.7 else self._definitions
            words = self._normalize(source[rng.integers(len(source))] + ".").split()
            lexicon = self._lexicon
            return [word for word in words if word in lexicon.alignments or word in lexicon.tokens]
        pool_indices = np.searchsorted(self._pool_ends, rng.random(rng.integers(2, 9)))
        pools = [self._pools[index] for index in pool_indices]
        words = [pool[rng.integers(len(pool))] for pool in pools]
        if rng.random() < 0.1:  # repeat a word
            place = rng.integers(len(words))
            words[place:place] = [words[place]] * rng.choice((1, 1, 2, 3))
        if rng.random() < 0.15:
            words.insert(rng.integers(1, len(words)), ",")
        return [*words, "."]

    def _add_echoes(
        self, phrase: list[str], earlier: list[str], rng: np.random.Generator
    ) -> list[str]:
        """Insert runs of nearby words into `phrase`. Some end in a word that only starts alike."""
        words = phrase[:-1]
        pronunciations = corpus.pronunciations()
        for _ in range(rng.integers(1, 4)):
            nearby = [word for word in earlier[-20:] + words if word not in ".,"]
            if not nearby:
                break
            start = rng.integers(len(nearby))
            run = nearby[start : start + rng.choice((1, 1, 2, 2, 3, 4))]
            onset = pronunciations.get(run[-1], ())[:2]
            alike = self._by_onset.get(onset)
            if rng.random() < 0.3 and alike:
                run[-1] = alike[rng.integers(len(alike))]
            place = rng.integers(len(words) + 1)
            words[place:place] = run
        if rng.random() < 0.5:  # long sentences have no stops to count
            words += phrase[-1:]
        return words

    def _speak_word(self, word: str) -> Spoken:
        return [(self._ids[token], phones) for token, phones in self._lexicon.phones_by_token(word)]
