"""The vocabulary: word pieces and whole words, each with the phones that it stands for."""

import math
import re
import string
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers

from audex_jax.families.audex import template
from scripts.nano import corpus
from scripts.nano.codes import CODES, PAUSE, Phones
from scripts.nano.normalizer import build_normalizer

VOCAB_SIZE = 34_816  # 512 bytes a token, in the embedding and the head together
TEXT_TOKENS = VOCAB_SIZE - CODES
PIECES = 3_000
ALWAYS_WHOLE = 2_000  # so many of the commonest words are tokens, even if their pieces would do
MAX_PHONES = 16  # of one token
MARKERS = (
    template.UNKNOWN,
    "<s>",
    "</s>",
    "<|im_start|>",
    "<|im_end|>",
    "<think>",
    "</think>",
    template.SYSTEM,
    template.SPEAK,
    template.ASSISTANT,
    template.SPEECH_START,
    template.SPEECH_END,
)
SMALL_NUMBERS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
)
TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
ORDINALS = {
    "one": "first",
    "two": "second",
    "three": "third",
    "five": "fifth",
    "eight": "eighth",
    "nine": "ninth",
    "twelve": "twelfth",
}
INITIALISMS = "ai api ceo cia cpu diy dna eu faq fbi gpu id iq ok ufo url usa usb vip"
ENDINGS = {
    "s": ("S", "Z", "IH0 Z", "AH0 Z"),
    "d": ("T", "D", "IH0 D", "AH0 D"),
}

Alignment = tuple[Phones, ...]  # the phones of each letter
LetterCounts = Counter[tuple[str, Phones]]  # how often each letter stands for some phones


@dataclass(frozen=True)
class Lexicon:
    """The text tokens with their phones, and which words they pronounce correctly."""

    tokens: dict[str, Phones]  # in the order of their ids; `##` marks a word's later pieces
    free_tokens: int  # this many leading tokens also learn a vector of their own
    covered: list[str]  # words whose tokens give their true phones, commonest first
    uncovered: list[str]
    alignments: dict[str, Alignment]

    def phones_by_token(self, word: str) -> list[tuple[str, Phones]]:
        """How `word` splits, and which of its true phones each token gives."""
        pieces = split(word, self.tokens)
        if word not in self.alignments or len(pieces) == 1:
            return [(piece, self.tokens[piece]) for piece in pieces]
        true_phones = corpus.pronunciations()[word]
        if piece_phones := match_pronunciation(pieces, self.tokens, true_phones):
            return list(zip(pieces, piece_phones, strict=True))
        # Each piece gets the phones that are aligned with its letters.
        pairs = []
        start = 0
        for piece in pieces:
            end = start + len(piece.removeprefix("##"))
            pairs.append((piece, _join(self.alignments[word][start:end])))
            start = end
        return pairs


def _join(parts: Iterable[Phones]) -> Phones:
    return sum(parts, ())


def split(word: str, tokens: dict[str, Phones]) -> list[str]:
    """Split a word by WordPiece's rule: take the longest known piece, again and again."""
    pieces: list[str] = []
    while word:
        mark = "##" if pieces else ""
        size = max(size for size in range(1, len(word) + 1) if mark + word[:size] in tokens)
        pieces.append(mark + word[:size])
        word = word[size:]
    return pieces


def match_pronunciation(
    pieces: list[str], tokens: dict[str, Phones], true_phones: Phones
) -> list[Phones] | None:
    """Each piece's phones if together they make `true_phones`, and otherwise None.

    A regular ending may take any of its forms.
    """
    *stem, usual_ending = (tokens[piece] for piece in pieces)
    endings = [usual_ending]
    if re.fullmatch(r"##(e?[sd]|'s)", pieces[-1]):
        endings += map(corpus.parse_phones, ENDINGS[pieces[-1][-1]])
    for ending in endings:
        if _join(stem) + ending == true_phones:
            return [*stem, ending]
    return None


def align(words: dict[str, Phones]) -> dict[str, Alignment]:
    """Give each letter none, one or two of its word's phones, by Viterbi counting."""
    counts: LetterCounts = Counter()
    for word, phones in words.items():
        if len(word) == len(phones):
            counts.update(zip(word, ((phone,) for phone in phones), strict=True))
    for letter in string.ascii_lowercase + "'":
        counts[letter, ()] = 300

    for _ in range(2):
        alignments = _best_alignments(words, counts)
        counts = Counter()
        for word, alignment in alignments.items():
            counts.update(zip(word, alignment, strict=True))
    return alignments


def _best_alignments(words: dict[str, Phones], counts: LetterCounts) -> dict[str, Alignment]:
    """The likeliest alignment under `counts`, for each word that has one."""

    @cache
    def cost(letter: str, phones: Phones) -> float:
        return -math.log(counts[letter, phones] + 0.1)

    alignments = {}
    for word, phones in words.items():
        # For each number of phones used, the cheapest path through the letters so far.
        paths: dict[int, tuple[float, Alignment]] = {0: (0.0, ())}
        for letter in word:
            longer: dict[int, tuple[float, Alignment]] = {}
            for used, (total, path) in paths.items():
                for end in range(used, min(used + 2, len(phones)) + 1):
                    new_total = total + cost(letter, phones[used:end])
                    if end not in longer or new_total < longer[end][0]:
                        longer[end] = (new_total, (*path, phones[used:end]))
            paths = longer
        if len(phones) in paths:
            _, alignments[word] = paths[len(phones)]
    return alignments


def common_pieces(alignments: dict[str, Alignment], words: list[str]) -> dict[str, Phones]:
    """The commonest runs of one to five letters, each with its commonest pronunciation."""
    counts: defaultdict[str, Counter[Phones]] = defaultdict(Counter)
    for word in words:
        for start in range(len(word)):
            for end in range(start + 1, min(start + 5, len(word)) + 1):
                if phones := _join(alignments[word][start:end]):
                    mark = "##" if start > 0 else ""
                    counts[mark + word[start:end]][phones] += 1
    letters = [mark + letter for mark in ("", "##") for letter in string.ascii_lowercase]
    ranked = sorted(counts, key=lambda piece: -counts[piece].total())
    pieces = {}
    for piece in letters + ranked[: PIECES - len(letters)]:
        pieces[piece], _ = counts[piece].most_common(1)[0]
    return pieces | {"##'": (), "##_": (), "##'s": corpus.parse_phones("Z")}


def spoken_symbols() -> dict[str, Phones]:
    """Tokens that the normalizer relies on: numbers below 100, ordinals, decades and letters."""
    words = corpus.pronunciations()

    def say(names: list[str]) -> Phones:
        return _join(words[name] for name in names)

    tokens = {"00": words["hundred"], "00s": words["hundreds"], "th": corpus.parse_phones("TH")}
    tokens |= {short: words[short] for short in ("mr", "etc")}  # too few letters to align
    for number in range(100):
        names = _number_words(number)
        tokens[str(number)] = say(names)
        if number:
            ordinal = ORDINALS.get(names[-1], re.sub("y$", "ie", names[-1]) + "th")
            tokens[f"{number}{ordinal[-2:]}"] = say([*names[:-1], ordinal])
        if 0 < number < 10:
            tokens[f"0{number}"] = say(["oh", *names])
        if number and number % 10 == 0:
            tokens[f"{number}s"] = say(names) + corpus.parse_phones("Z")
    letters = {letter: words[letter] for letter in string.ascii_lowercase}
    letters["a"] = corpus.parse_phones("EY1")
    tokens |= {f"{letter}_": name for letter, name in letters.items()}
    for initialism in INITIALISMS.split():
        tokens[initialism] = _join(letters[letter] for letter in initialism)
    return tokens


def _number_words(number: int) -> list[str]:
    """The one or two words of a number below 100."""
    small_numbers = SMALL_NUMBERS.split()
    if number < 20:
        return [small_numbers[number]]
    tens, units = divmod(number, 10)
    words = [TENS.split()[tens - 2]]
    if units:
        words.append(small_numbers[units])
    return words


def build_lexicon() -> Lexicon:
    """Choose the tokens: common pieces and words, then words that their pieces mispronounce."""
    pronunciations = corpus.pronunciations()
    symbols = spoken_symbols()
    to_align = {
        word: phones
        for word, phones in pronunciations.items()
        if len(word) > 1 and word not in symbols
    }
    alignments = align(to_align)
    ranked = [word for word in corpus.ranked_words() if word in alignments]
    free: dict[str, Phones] = dict.fromkeys(MARKERS, ()) | {".": (PAUSE,), ",": (PAUSE,)}
    free |= common_pieces(alignments, ranked)
    whole_words = {word: pronunciations[word] for word in ["a", "i", *ranked[:ALWAYS_WHOLE]]}
    base = free | symbols | whole_words

    def is_covered(word: str, tokens: dict[str, Phones]) -> bool:
        return match_pronunciation(split(word, tokens), tokens, pronunciations[word]) is not None

    def tokens_covering(words: list[str]) -> dict[str, Phones]:
        tokens = dict(base)
        for word in sorted(words, key=len):
            if not is_covered(word, tokens) and len(pronunciations[word]) <= MAX_PHONES:
                tokens[word] = pronunciations[word]
        return tokens

    # Give up the rarest words until the tokens fit the vocabulary.
    count = len(ranked)
    tokens = tokens_covering(ranked)
    while len(tokens) > TEXT_TOKENS:
        count -= len(tokens) - TEXT_TOKENS
        tokens = tokens_covering(ranked[:count])
    return Lexicon(
        tokens=tokens,
        free_tokens=len(free),
        covered=[word for word in ranked if is_covered(word, tokens)],
        uncovered=[word for word in alignments if not is_covered(word, tokens)],
        alignments=alignments,
    )


def build_tokenizer(lexicon: Lexicon) -> Tokenizer:
    """Build a WordPiece tokenizer of the lexicon's tokens, followed by the speech codes."""
    vocab = {token: index for index, token in enumerate(lexicon.tokens)}
    tokenizer = Tokenizer(
        models.WordPiece(vocab, unk_token=template.UNKNOWN, max_input_chars_per_word=1000)
    )
    tokenizer.normalizer = build_normalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    added = [*MARKERS, *map(template.SPEECH_CODE.format, range(CODES))]
    tokenizer.add_special_tokens([AddedToken(token, normalized=False) for token in added])
    return tokenizer
