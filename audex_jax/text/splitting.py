"""Cutting long text into pieces that a model can speak, at the most natural places."""

import re
from bisect import bisect
from itertools import accumulate
from typing import NamedTuple

import regex

from audex_jax.common.errors import InputError
from audex_jax.common.languages import COMMON_LANGUAGES, DENSE, PHRASE_MODELS, UNSPACED

CLOSERS = r"""["'\p{Pe}\p{Pf}\p{Pi}]*+"""
QUOTES = r"""[\p{Ps}\p{Pe}\p{Pi}\p{Pf}"'`](?!(?<=\w['’])\w)"""
# From a sentence's last mark to where the next one starts.
GAP = rf"{CLOSERS}\s++(?![a-z])|(?<=[^\0-\x7f…]|[{UNSPACED}].)[\p{{Pe}}\p{{Pf}}]*+(?!{CLOSERS}\s)"
CLAUSE = rf"[,;:.!?—–،؛]{CLOSERS}\s+|[，、；：]\s*|(?<=[{UNSPACED}])[,;:]|\n\s*"
TOKEN = r"<\|[^|<>]{1,60}\|>|\d[\d.,:/]{0,30}\d|[A-Za-z]{1,30}|[เ-ไເ-ໄ]?\X"
# sentencex takes "it." and "ill." for abbreviations.
ENGLISH_STOP = r"(?<=(?<![\w.])[a-z]{2,}(?<!\b(?:vs|cf|al|mrs?|ms|dr|st)))\.(?=\s+\p{Lu})"


class _CutPoints(NamedTuple):
    """The sorted places at which a text may be cut, from the most natural kind to the least."""

    sentences: list[int]
    clauses: list[int]
    words: list[int]
    phrases: list[int]  # of a script without spaces
    tokens: list[int]  # graphemes, apart from tags, numbers and runs of Latin letters


def has_words(text: str) -> bool:
    """Whether the text has a letter or a digit outside its tags."""
    return any(character.isalnum() for character in re.sub(r"<\|\w+:\w+\|>", "", text))


def check_unicode(text: str, what: str = "text") -> str:
    """Return `text`, or raise if it holds a lone surrogate."""
    if re.search("[\ud800-\udfff]", text):
        raise InputError(f"the {what} is not valid Unicode")
    return text


def check_text(text: object, what: str = "text") -> str:
    """Return `text`, or raise unless it is a string with something to speak."""
    if not isinstance(text, str):
        raise InputError(f"the {what} should be a string, not {type(text).__name__}")
    if not has_words(check_unicode(text, what)):
        raise InputError(f"the {what} is blank: it has no letter or digit")
    return text


def without_markup(text: str) -> str:
    """Return the words that are spoken, without tags, cues and speakers' labels."""
    return " ".join(re.sub(r"<[^<>]*>|\[[^\[\]]*\]|speaker_\d+:", " ", text).split())


def spoken_size(text: str) -> int:
    """Return the length in English characters. A digit or a syllabic sign takes longer to say."""
    return len(text) + 3 * len(re.findall(rf"[\d{DENSE}]", text))


def split_text(
    text: str, size: int, keep_whole: re.Pattern[str] | None = None, language: str | None = None
) -> list[str]:
    """Cut text into pieces of about `size` at most. Only spaces at their ends are lost."""
    if spoken_size(text) <= size:
        return [text]
    cuts = _find_cut_points(text, keep_whole, language)
    size_before = list(accumulate(map(spoken_size, text), initial=0))
    pieces: list[str] = []
    start = 0
    while start < len(text):
        limit = bisect(size_before, size_before[start] + size) - 1
        limit = regex.match(r"\s*", text, pos=limit).end()  # type: ignore[union-attr]
        end = _best_cut(cuts, start, limit)
        piece = text[start:end]
        if pieces and not (has_words(piece) and has_words(pieces[-1])):
            pieces[-1] += piece  # one without words cannot be spoken alone
        else:
            pieces.append(piece)
        start = end
    return [piece.strip() for piece in pieces]


def finished_sentences(text: str, language: str | None, clauses: bool = False) -> list[str]:
    """Split a text that is still being written. The last item is what may yet go on."""
    cuts = _find_cut_points(text, None, language)
    ends = set(cuts.sentences)
    if clauses:
        ends.update(cuts.clauses)
    ends.discard(len(text))

    finished = []
    start = 0
    for end in sorted(ends):
        if has_words(text[start:end]):
            finished.append(text[start:end])
            start = end
    return [*finished, text[start:]]


def with_speakers(pieces: list[str], tag: re.Pattern[str]) -> list[str]:
    """Open each piece with the tag of whoever was speaking, and let none end in a tag."""
    speaker = ""
    tagged = []
    for piece in pieces:
        opening = "" if tag.match(piece.lstrip()) else speaker
        tagged.append(re.sub(rf"\s*(?:{tag.pattern})\s*\Z", "", opening + piece))
        if speakers := tag.findall(piece):
            speaker = speakers[-1]
    return [piece for piece in tagged if piece]


def _best_cut(cuts: _CutPoints, start: int, limit: int) -> int:
    """Return the last cut up to `limit` of the most natural kind, or else the first one past it."""
    for places in cuts:
        last = places[bisect(places, limit) - 1]
        if last > start:
            return last
    return cuts.tokens[bisect(cuts.tokens, start)]


def _find_cut_points(
    text: str, keep_whole: re.Pattern[str] | None, language: str | None
) -> _CutPoints:
    stops = _find_sentence_stops(text, language)
    gaps = (regex.match(GAP, text, pos=stop) for stop in stops)
    sentence_starts = {gap.end() for gap in gaps if gap}
    paragraph_starts = _match_ends(r"\n[^\S\n]*\n\s*", text)
    token_ends = _match_ends(TOKEN, text)

    allowed = _match_ends(r"\X", text)  # never inside a grapheme
    for space in re.finditer(r"(?<=\w\.)\s+", text):
        if space.start() not in stops:  # so the full stop is an abbreviation's or an ordinal's
            allowed.discard(space.end())
    if keep_whole:
        for match in keep_whole.finditer(text):
            allowed.difference_update(range(match.start() + 1, match.end()))

    def cuts_at(places: set[int]) -> list[int]:
        return sorted((places & allowed) | {0, len(text)})

    return _CutPoints(
        sentences=cuts_at(sentence_starts | paragraph_starts),
        clauses=cuts_at(_match_ends(CLAUSE, text)),
        words=cuts_at(_match_ends(r"[^\S\u00a0\u202f]+", text)),
        phrases=cuts_at(token_ends & _find_phrase_ends(text)),
        tokens=cuts_at(token_ends),
    )


def _find_sentence_stops(text: str, language: str | None) -> set[int]:
    """Return the place after each mark that ends a sentence in every language that it may be in."""
    import sentencex

    if language:
        languages = [language]
    elif regex.search(r"[^\P{L}A-Za-z]", text):  # a letter that English lacks
        languages = list(COMMON_LANGUAGES)
    else:
        languages = ["en"]

    unquoted = regex.sub(QUOTES, " ", text).replace("…", "!")  # sentencex never cuts a quotation
    list_numbers = _match_ends(r"(?m)^ *\d{1,2}\.", text)
    stops = _match_ends(r"\p{Terminal_Punctuation}", unquoted) - list_numbers
    for code in languages:
        sentences = sentencex.get_sentence_boundaries(code, unquoted)
        stops &= {found["start_index"] + len(found["text"].rstrip()) for found in sentences}
    if languages == ["en"]:
        stops |= _match_ends(ENGLISH_STOP, unquoted)
    return stops


def _find_phrase_ends(text: str) -> set[int]:
    """Return where phrases end, if the text has a script without spaces that budoux knows."""
    import budoux

    for script, model in PHRASE_MODELS.items():
        if regex.search(script, text):
            parser = getattr(budoux, f"load_default_{model}_parser")()
            return set(accumulate(map(len, parser.parse(text))))
    return set()


def _match_ends(pattern: str, text: str) -> set[int]:
    return {match.end() for match in regex.finditer(pattern, text)}
