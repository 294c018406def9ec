"""Cutting long text into pieces that a model can speak, at the most natural places."""

import re
from bisect import bisect
from itertools import accumulate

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


def has_words(text: str) -> bool:
    return any(character.isalnum() for character in re.sub(r"<\|\w+:\w+\|>", "", text))


def check_unicode(text: str, what: str = "text") -> str:
    if re.search("[\ud800-\udfff]", text):
        raise InputError(f"the {what} is not valid Unicode")
    return text


def check_text(text: object, what: str = "text") -> str:
    if not isinstance(text, str):
        raise InputError(f"the {what} should be a string, not {type(text).__name__}")
    if not has_words(check_unicode(text, what)):
        raise InputError(f"the {what} is blank: it has no letter or digit")
    return text


def without_markup(text: str) -> str:
    """The words that are spoken, without tags, cues and speakers' labels."""
    return " ".join(re.sub(r"<[^<>]*>|\[[^\[\]]*\]|speaker_\d+:", " ", text).split())


def spoken_size(text: str) -> int:
    """A length in English characters. A digit or a syllabic sign takes longer to say."""
    return len(text) + 3 * len(re.findall(rf"[\d{DENSE}]", text))


def split_text(
    text: str, size: int, keep_whole: re.Pattern[str] | None = None, language: str | None = None
) -> list[str]:
    """Pieces of about `size` at most, which together hold every character but outer spaces."""
    if spoken_size(text) <= size:
        return [text]
    levels, pieces, start = _cut_points(text, keep_whole, language), list[str](), 0
    sizes = list(accumulate(map(spoken_size, text), initial=0))
    while start < len(text):
        reach = bisect(sizes, sizes[start] + size) - 1
        reach = regex.match(r"\s*", text, pos=reach).end()  # type: ignore[union-attr]
        fitting = (level[bisect(level, reach) - 1] for level in levels)
        end = next((at for at in fitting if at > start), 0) or levels[-1][bisect(levels[-1], start)]
        can_stand = not pieces or (has_words(text[start:end]) and has_words(pieces[-1]))
        pieces.append(text[start:end] if can_stand else pieces.pop() + text[start:end])
        start = end
    return [piece.strip() for piece in pieces]


def finished_sentences(text: str, language: str | None, clauses: bool = False) -> list[str]:
    """Of a text that is still being written. The last item is what may yet go on."""
    levels, parts, start = _cut_points(text, None, language), [], 0
    for end in sorted({*levels[0], *levels[1] * clauses} - {len(text)}):
        if has_words(text[start:end]):
            parts.append(text[start:end])
            start = end
    return [*parts, text[start:]]


def with_speakers(pieces: list[str], tag: re.Pattern[str]) -> list[str]:
    """Each piece opening with the tag of whoever was speaking, and none ending in a tag."""
    latest, tagged = "", []
    for piece in pieces:
        opening = "" if tag.match(piece.lstrip()) else latest
        latest = [latest, *tag.findall(piece)][-1]
        tagged.append(re.sub(rf"\s*(?:{tag.pattern})\s*\Z", "", opening + piece))
    return [piece for piece in tagged if piece]


def _cut_points(text: str, whole: re.Pattern[str] | None, language: str | None) -> list[list[int]]:
    """Between sentences, clauses, words, the phrases of an unspaced script, and graphemes."""
    import budoux
    import sentencex

    def ends(pattern: str, within: str = text) -> set[int]:
        return {match.end() for match in regex.finditer(pattern, within)}

    plain = regex.sub(QUOTES, " ", text).replace("…", "!")  # sentencex never cuts a quotation
    codes = [language] if language else COMMON_LANGUAGES if ends(r"[^\P{L}A-Za-z]") else ["en"]
    stops = ends(r"\p{Terminal_Punctuation}", plain) - ends(r"(?m)^ *\d{1,2}\.")
    for found in (sentencex.get_sentence_boundaries(code, plain) for code in codes):
        stops &= {own["start_index"] + len(own["text"].rstrip()) for own in found}
    stops |= ends(ENGLISH_STOP, plain) if codes == ["en"] else set()
    sentences = {gap.end() for at in stops if (gap := regex.match(GAP, text, pos=at))}

    # A full stop that ends no sentence is that of an abbreviation or of an ordinal.
    barred = {own.end() for own in re.finditer(r"(?<=\w\.)\s+", text) if own.start() not in stops}
    barred.update(*(range(m.start() + 1, m.end()) for m in whole.finditer(text)) if whole else ())
    model = next((name for script, name in PHRASE_MODELS.items() if ends(script)), None)
    phrases = getattr(budoux, f"load_default_{model}_parser")().parse(text) if model else []
    levels = [sentences | ends(r"\n[^\S\n]*\n\s*"), ends(CLAUSE), ends(r"[^\S\u00a0\u202f]+")]
    levels += [ends(TOKEN) & set(accumulate(map(len, phrases))), ends(TOKEN)]
    return [sorted(level & ends(r"\X") - barred | {0, len(text)}) for level in levels]
