"""Making sure that texts are speech, and share no structure that would be spoken with them.

Nothing here changes how a file is read. It only stops, and asks.
"""

from itertools import pairwise

import regex

from audex_jax.audio.clips import SUFFIXES
from audex_jax.common.errors import InputError
from audex_jax.data.columns import MAX_TITLE_ROWS, match_columns
from audex_jax.data.formats.delimited import BAR
from audex_jax.data.source import Source

ADVICE = (
    "Give --text-column with the name or the number of the text's field, or a --format: "
    "lines speaks each line whole, and id-text leaves out its first word"
)
END_LENGTH = 300  # structure is looked for at a text's ends, since a whole book may be one line
# How rich text, HTML, XML, PDF, SubStation's subtitles and Praat's TextGrids start.
MARKUP = ("{\\rtf", "<!doctype", "<html", "<?xml", "%pdf", "[script info", 'file type = "')
AUDIO_SUFFIX = rf"(?i:{'|'.join(map(regex.escape, SUFFIXES))})"
SYLLABLE = r"[\u3400-\u9fff]+ [a-z]+[1-5]"  # with its pinyin
CLOCK = r"\d+:\d\d(?::\d\d)?(?:[.,]\d+)?"
SPEAKER = r"(?i:speaker)[_ ]?\d+:|\[?S\d\b|<\|"  # dialogue is speech
# A word that holds a digit, an underscore, or an inner slash or dot.
CODE = r"(?>[!-~]*?(?:[\d_]|\w[/\\.]\w))[!-~]*?(?:[\s,;]|$)"
# Such as `1,000`, `10:30`, `2nd` or `MP3`, where no new sentence starts after it.
QUANTITY = (
    r"\W?(?:(?!0[\d:])\d[\d.,:/-]{0,9}\p{L}{0,3}|\p{Lu}+-?\d{1,4})\W?"
    r"(?:$| ++(?!\W*\p{Lu}(?!\p{Lu}\b)))"
)

# No sentence has these, so one line is enough.
NEVER_SPEECH = regex.compile(
    rf"\d:\d\d[.,\d]* *--?>|^\W?{CLOCK}(?<=[.,]\d+)[ ,–-]+{CLOCK}"
    rf"|(?:\t|{BAR})(?<=(?:{AUDIO_SUFFIX}|^(?=\S*[A-Za-z_]|\d{{3}})\S*\d\w*).)\S"
)
# A sentence seldom has these, so half the lines are enough.
SELDOM_SPEECH = {
    "bars or tabs": rf"(?:\t|{BAR}).",
    "times": rf"^[\[(]?{CLOCK}(?:[\])]|$)|^(?:\S+ ){{0,3}}\d+\.\d+ +\d+\.\d+ ",
    "an id or a path": rf"^(?!{SPEAKER})(?:\W*\w+_\w*\d\d|\S+{AUDIO_SUFFIX}\b(?! +\p{{Ll}}))",
    "pinyin": rf"{SYLLABLE} {SYLLABLE}",
}
# A sentence may well have these, so most lines must, and at least two.
SHARED_STRUCTURE = {
    "an id, a path or a time": rf"^(?!{SPEAKER}|{QUANTITY}){CODE}",
    "a key": r"^(?:- )?[a-z][a-z-]*(?:: | ?=|[ ,;]\p{Lu}.*[.?!]$)",
    "an id or a path at its end": rf"(?:[(\s,;]\w+[_-]\d\d+|{AUDIO_SUFFIX})[)\"]?$",
}
LINE_NUMBER = regex.compile(rf"(?!{SPEAKER})\S*?(?<!\d)(\d{{1,9}})(?:[.):、,;](?!\d)|\]?\s)")
# One or two words, or a name that a program gives a column.
COLUMN_NAME = regex.compile(r"#? ?\p{L}*(?:[ /_#-]+\(?\p{L}+\)?)?|(?i:col|column|v|field)? ?\d")


def find_fault(text: str, layout: str | None) -> str | None:
    """Why a text cannot be speech, or None. The user could insist on any `layout` that is given."""
    return (
        _describe("fields or times", text, layout)
        if NEVER_SPEECH.search(text[:END_LENGTH])
        else None
    )


def check_speech(texts: dict[int, str], source: Source, layout: str) -> None:
    """Refuse a file whose first `texts`, by their lines, share a structure or include a header."""

    def refuse(sign: str, lines: list[int], enough: float) -> None:
        if lines and len(lines) >= enough:
            fault = _describe(sign, texts[lines[0]], layout)
            raise InputError(f"{source.origin(lines[0])}: {fault}")

    _refuse_markup_and_headers(source)
    ends = {
        line: text[:END_LENGTH] + text[END_LENGTH:][-END_LENGTH:] for line, text in texts.items()
    }
    most = max(2, len(texts) // 2 + 1)
    labels = {} if layout == "lines" else {"a label": r"^[\d.]+$"}
    for signs, enough in ((SELDOM_SPEECH, len(texts) / 2), (SHARED_STRUCTURE | labels, most)):
        for sign, pattern in signs.items():
            refuse(sign, [line for line in ends if regex.search(pattern, ends[line])], enough)

    numbers = {line: int(match[1]) for line in ends if (match := LINE_NUMBER.match(ends[line]))}
    counted = [line for line, below in pairwise(numbers) if numbers[below] == numbers[line] + 1]
    refuse("a running number", counted, most - 1)


def _refuse_markup_and_headers(source: Source) -> None:
    """Ask about a row of bare names if one is a text column's, or if it heads a table of texts."""
    rows = source.rows.head
    if rows and rows[0].cells[0].lower().startswith(MARKUP):
        raise InputError(f"{source.path} holds markup; save it as plain text")
    num_rows_of_names = sum(all(map(COLUMN_NAME.fullmatch, row.cells)) for row in rows[1:])
    heads_texts = source.delimiter is not None and 2 * num_rows_of_names < len(rows) - 1
    for index, (line, cells) in enumerate(rows[:MAX_TITLE_ROWS]):
        names = tuple(cells if source.delimiter else regex.split("[,;]", cells[0]))
        is_suspect = "text" in match_columns(names) or (index == 0 and heads_texts)
        if is_suspect and all(map(COLUMN_NAME.fullmatch, names)):
            question = f"is {', '.join(cells)!r:.100} a header or a sentence?"
            raise InputError(f"{source.origin(line)}: {question} {ADVICE}")


def _describe(sign: str, text: str, layout: str | None) -> str:
    fault = f"{text!r:.100} seems to hold {sign}, which would be spoken"
    if layout == "lines":
        return f"{fault}. {ADVICE}"
    return f"{fault}. If that is meant, give --format {layout}" if layout else fault
