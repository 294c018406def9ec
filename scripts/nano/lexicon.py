"""The vocabulary: word pieces and whole words, each with the phones that it stands for."""

import math
import re
import string
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cache

from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers

from audex_jax.families.audex import template
from scripts.nano import corpus
from scripts.nano.codes import CODES, PAUSE, Phones
from scripts.nano.normalizer import build_normalizer

VOCAB_SIZE = 34_816  # 512 bytes a token, in the embedding and the head together
TEXT_TOKENS = VOCAB_SIZE - CODES
PIECES, ALWAYS_WHOLE, MAX_PHONES = 3_000, 2_000, 16
MARKERS = (
    *(template.UNKNOWN, "<s>", "</s>", "<|im_start|>", "<|im_end|>", "<think>", "</think>"),
    *(template.SYSTEM, template.SPEAK, template.ASSISTANT),
    *(template.SPEECH_START, template.SPEECH_END),
)
SMALL_NUMBERS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
)
TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
ORDINALS = {"one": "first", "two": "second", "three": "third", "five": "fifth"}
ORDINALS |= {"eight": "eighth", "nine": "ninth", "twelve": "twelfth"}
INITIALISMS = "ai api ceo cia cpu diy dna eu faq fbi gpu id iq ok ufo url usa usb vip"
ENDINGS = {
    "s": ("S", "Z", "IH0 Z", "AH0 Z"),
    "d": ("T", "D", "IH0 D", "AH0 D"),
}

Alignment = tuple[Phones, ...]  # the phones of each letter


@dataclass(frozen=True)
class Lexicon:
    tokens: dict[str, Phones]  # in the order of their ids; `##` marks a word's later pieces
    free_tokens: int  # this many leading tokens also learn a vector of their own
    covered: list[str]
    uncovered: list[str]
    alignments: dict[str, Alignment]

    def phones_by_token(self, word: str) -> list[tuple[str, Phones]]:
        """How `word` splits, and which of its true phones each token gives."""
        pieces = split(word, self.tokens)
        if word not in self.alignments or len(pieces) == 1:
            return [(piece, self.tokens[piece]) for piece in pieces]
        truth = corpus.pronunciations()[word]
        if said := said_rightly(pieces, self.tokens, truth):
            return list(zip(pieces, said, strict=True))
        letters = iter(self.alignments[word])
        return [(p, sum((next(letters) for _ in p.removeprefix("##")), ())) for p in pieces]


def split(word: str, tokens: dict[str, Phones]) -> list[str]:
    """WordPiece's rule: the longest known piece, again and again."""
    pieces: list[str] = []
    while word:
        mark = "##" if pieces else ""
        size = next(n for n in range(len(word), 0, -1) if mark + word[:n] in tokens)
        pieces.append(mark + word[:size])
        word = word[size:]
    return pieces


def said_rightly(
    pieces: list[str], tokens: dict[str, Phones], truth: Phones
) -> list[Phones] | None:
    """Each piece's phones, if together they say `truth`. A regular ending may take any form."""
    said = [tokens[piece] for piece in pieces]
    stem = sum(said[:-1], ())
    endings = [said[-1]]
    if re.fullmatch(r"##(e?[sd]|'s)", pieces[-1]):
        endings += map(corpus.parse_phones, ENDINGS[pieces[-1][-1]])
    return next(([*said[:-1], end] for end in endings if stem + end == truth), None)


def align(words: dict[str, Phones]) -> dict[str, Alignment]:
    """Give each letter none, one or two of its word's phones, by Viterbi counting."""
    counts: Counter[tuple[str, Phones]] = Counter()
    for word, phones in words.items():
        if len(word) == len(phones):
            counts.update(zip(word, ((phone,) for phone in phones), strict=True))
    for letter in string.ascii_lowercase + "'":
        counts[letter, ()] = 300

    @cache
    def cost(letter: str, phones: Phones) -> float:
        return -math.log(counts[letter, phones] + 0.1)

    def best(word: str, phones: Phones) -> Alignment | None:
        paths: dict[int, tuple[float, Alignment]] = {0: (0.0, ())}
        for letter in word:
            longer: dict[int, tuple[float, Alignment]] = {}
            for used, (total, path) in paths.items():
                for end in range(used, min(used + 2, len(phones)) + 1):
                    option = total + cost(letter, phones[used:end])
                    if end not in longer or option < longer[end][0]:
                        longer[end] = (option, (*path, phones[used:end]))
            paths = longer
        return paths[len(phones)][1] if len(phones) in paths else None

    for _ in range(2):
        found = {word: path for word, phones in words.items() if (path := best(word, phones))}
        counts = Counter(pair for w, path in found.items() for pair in zip(w, path, strict=True))
        cost.cache_clear()
    return found


def common_pieces(alignments: dict[str, Alignment], words: list[str]) -> dict[str, Phones]:
    """The commonest runs of one to five letters, each with its commonest pronunciation."""
    heard: defaultdict[str, Counter[Phones]] = defaultdict(Counter)
    for word in words:
        for start in range(len(word)):
            for end in range(start + 1, min(start + 5, len(word)) + 1):
                if phones := sum(alignments[word][start:end], ()):
                    heard["##" * (start > 0) + word[start:end]][phones] += 1
    letters = [mark + letter for mark in ("", "##") for letter in string.ascii_lowercase]
    ranked = sorted(heard, key=lambda piece: -heard[piece].total())
    kept = dict.fromkeys(letters + ranked[: PIECES - len(letters)])
    pieces = {piece: heard[piece].most_common(1)[0][0] for piece in kept}
    return pieces | {"##'": (), "##_": (), "##'s": corpus.parse_phones("Z")}


def spoken_symbols() -> dict[str, Phones]:
    """Tokens that the normalizer relies on: numbers below 100, ordinals, decades and letters."""
    words = corpus.pronunciations()

    def say(names: list[str]) -> Phones:
        return sum((words[name] for name in names), ())

    small, tens = SMALL_NUMBERS.split(), TENS.split()
    tokens = {"00": words["hundred"], "00s": words["hundreds"], "th": corpus.parse_phones("TH")}
    tokens |= {short: words[short] for short in ("mr", "etc")}  # too few letters to align
    for n in range(100):
        names = [small[n]] if n < 20 else [tens[n // 10 - 2]] + [small[n % 10]] * (n % 10 > 0)
        tokens[str(n)] = say(names)
        if n:
            ordinal = ORDINALS.get(names[-1], re.sub("y$", "ie", names[-1]) + "th")
            tokens[f"{n}{ordinal[-2:]}"] = say([*names[:-1], ordinal])
        if 0 < n < 10:
            tokens[f"0{n}"] = say(["oh", *names])
        if n and n % 10 == 0:
            tokens[f"{n}s"] = say(names) + corpus.parse_phones("Z")
    letters = {letter: words[letter] for letter in string.ascii_lowercase}
    letters["a"] = corpus.parse_phones("EY1")
    tokens |= {f"{letter}_": name for letter, name in letters.items()}
    return tokens | {w: sum((letters[letter] for letter in w), ()) for w in INITIALISMS.split()}


def build_lexicon() -> Lexicon:
    truths, symbols = corpus.pronunciations(), spoken_symbols()
    alignments = align({w: p for w, p in truths.items() if len(w) > 1 and w not in symbols})
    ranked = [word for word in corpus.ranked_words() if word in alignments]
    free: dict[str, Phones] = dict.fromkeys(MARKERS, ()) | {".": (PAUSE,), ",": (PAUSE,)}
    free |= common_pieces(alignments, ranked)
    base = free | symbols | {word: truths[word] for word in ["a", "i", *ranked[:ALWAYS_WHOLE]]}

    def covering(count: int) -> dict[str, Phones]:
        tokens = dict(base)
        for word in sorted(ranked[:count], key=len):
            is_wrong = not said_rightly(split(word, tokens), tokens, truths[word])
            if is_wrong and len(truths[word]) <= MAX_PHONES:
                tokens[word] = truths[word]
        return tokens

    count = len(ranked)
    while (excess := len(tokens := covering(count)) - TEXT_TOKENS) > 0:
        count -= excess
    is_covered = {w: bool(said_rightly(split(w, tokens), tokens, truths[w])) for w in alignments}
    return Lexicon(
        tokens=tokens,
        free_tokens=len(free),
        covered=[word for word in ranked if is_covered[word]],
        uncovered=[word for word in alignments if not is_covered[word]],
        alignments=alignments,
    )


def build_tokenizer(lexicon: Lexicon) -> Tokenizer:
    vocab = {token: index for index, token in enumerate(lexicon.tokens)}
    tokenizer = Tokenizer(
        models.WordPiece(vocab, unk_token=template.UNKNOWN, max_input_chars_per_word=1000)
    )
    tokenizer.normalizer = build_normalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    added = [*MARKERS, *map(template.SPEECH_CODE.format, range(CODES))]
    tokenizer.add_special_tokens([AddedToken(token, normalized=False) for token in added])
    return tokenizer
