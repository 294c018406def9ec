"""Making sure that texts are speech, and share no structure that would be spoken with them.

Nothing here decides how a file is read. It only stops, and asks.
"""

from itertools import pairwise
from typing import NamedTuple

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
AUDIO_SUFFIX = rf"(?i:{'|'.join(map(regex.escape, SUFFIXES))})"
SYLLABLE = r"[\u3400-\u9fff]+ [a-z]+[1-5]"  # with its pinyin
CLOCK = r"\d+:\d\d(?::\d\d)?"
NOT_A_SPEAKER = r"^(?!(?i:speaker)[_ ]?\d+:|\[?S\d\b|<\|)"  # dialogue is speech
# How rich text, HTML, XML, PDF, SubStation's subtitles and Praat's TextGrids start.
MARKUP = ("{\\rtf", "<!doctype", "<html", "<?xml", "%pdf", "[script info", 'file type = "')
BREAK = r"(?:[\s,;:]|$)"


class Sign(NamedTuple):
    """A kind of structure, and what a text that has it looks like."""

    name: str
    pattern: str


# No sentence has these, so one line is enough.
SIGNS_IN_ANY = (
    Sign("times", rf"{CLOCK}[.,\d]* *--?>|^\W?{CLOCK}[.,]\d+[ ,–-]+{CLOCK}"),
    Sign("fields", rf"^(?:.*{AUDIO_SUFFIX}|(?=\S*[A-Za-z_]|\d{{3}})\S*\d\w*)(?:\t|{BAR})\S"),
)
SIGNS_IN_HALF = (
    Sign("bars or tabs", rf"(?:\t|{BAR})."),
    Sign("times", rf"^(?:[\[(]{CLOCK}[.,\d]*[\])]|{CLOCK}[.,\d]*$)"),
    Sign("a path", rf"^\S+{AUDIO_SUFFIX}(?:\s+\P{{Ll}}|[,;:]|$)"),
    Sign("an id", rf"{NOT_A_SPEAKER}\W*\w+_\w*\d\d"),
    Sign("pinyin", rf"{SYLLABLE} {SYLLABLE}"),
)
# A sentence may have these, so most lines must, and at least two.
SIGNS_IN_MOST = (
    Sign("times", r"^\W?(?:00?|\d+:\d\d):\d\d|^(?:\S+ ){0,3}\d+\.\d+\s+\d+\.\d+\s"),
    Sign("a path", rf"^(?:\S*[a-z][/\\]\S+[/\\.]\w+{BREAK})|{AUDIO_SUFFIX}\W?(?<!\.)$"),
    Sign("an id", rf"{NOT_A_SPEAKER}\S*?[\d_/]\S*?[\s,;]+\W*?(?:\p{{Lu}}\p{{Ll}}|[AI]\b)"),
    Sign("an id", rf"{NOT_A_SPEAKER}\W?(?:[a-z]+-?\d|\w+_\w|\w*\d[a-z]+\d|\S*(?<![\d,.:])0\d\d)"),
    Sign("an id", r"^(?!\d{4}-\d\d-\d\d\s|(?:\d{3}-){2}\d{4}\s)\d+(?:-\d+){2,}\s"),
    Sign("an id", r"^(?:- )?[a-z][a-z-]*(?:: | ?=|[ ,;]\p{Lu}.*[.?!]$)|[(\s,;]\w+[_-]\d{2,}\)?$"),
)
LABEL = Sign("a label", r"^[\d.]+$")  # if it follows an id or a path
LINE_NUMBER = regex.compile(rf"{NOT_A_SPEAKER}\S*?(?<!\d)(\d{{1,9}})(?:[.):、,;](?!\d)|\]?\s)")
ANY_SIGN = regex.compile("|".join(f"({sign.pattern})" for sign in SIGNS_IN_ANY))
# One or two words, or a name that a program gives a column.
COLUMN_NAME = regex.compile(r"#? ?\p{L}*(?:[ /_#-]+\(?\p{L}+\)?)?|(?i:col|column|v|field)? ?\d")


def find_fault(text: str, layout: str | None) -> str | None:
    """Why a text cannot be speech whatever the others are, or None. A `layout` could be named."""
    match = ANY_SIGN.search(text)
    return _describe(SIGNS_IN_ANY[match.lastindex - 1].name, text, layout) if match else None


def check_speech(texts: dict[int, str], source: Source, layout: str) -> None:
    """Refuse a file whose first `texts`, by their lines, share a structure or include a header."""
    if texts and source.rows.head[0].cells[0].lower().startswith(MARKUP):
        raise InputError(f"{source.path} holds markup; save it as plain text")
    _refuse_header(source)
    half = len(texts) / 2
    most = max(2, len(texts) // 2 + 1)
    weak_signs = SIGNS_IN_MOST if layout == "lines" else (*SIGNS_IN_MOST, LABEL)
    for signs, enough in ((SIGNS_IN_HALF, half), (weak_signs, most)):
        for name, pattern in signs:
            lines = [line for line, text in texts.items() if regex.search(pattern, text)]
            if lines and len(lines) >= enough:
                fault = _describe(name, texts[lines[0]], layout)
                raise InputError(f"{source.origin(lines[0])}: {fault}")

    matches = {line: match for line, text in texts.items() if (match := LINE_NUMBER.match(text))}
    counted = [
        line
        for (line, match), (_, following) in pairwise(matches.items())
        if int(following[1]) == int(match[1]) + 1
    ]
    if len(counted) + 1 >= most:
        fault = _describe("a number that counts the lines", texts[counted[0]], layout)
        raise InputError(f"{source.origin(counted[0])}: {fault}")


def _refuse_header(source: Source) -> None:
    """Ask about a row of bare names that has a text column's, or that heads a table of texts."""
    rows = source.rows.head
    are_names = [all(map(COLUMN_NAME.fullmatch, row.cells)) for row in rows]
    suspects = []
    if source.delimiter and rows and are_names[0] and 2 * sum(are_names[1:]) < len(rows) - 1:
        suspects.append(rows[0])
    for row in rows[:MAX_TITLE_ROWS]:
        names = tuple(regex.split("[,;]", ",".join(row.cells)))
        if "text" in match_columns(names) and all(map(COLUMN_NAME.fullmatch, names)):
            suspects.append(row)
    if suspects:
        line, cells = suspects[0]
        raise InputError(
            f"{source.origin(line)}: is {', '.join(cells)!r:.100} a header or a sentence? {ADVICE}"
        )


def _describe(sign: str, text: str, layout: str | None) -> str:
    fault = f"{text!r:.100} seems to hold {sign}, which would be spoken"
    if layout == "lines":
        return f"{fault}. {ADVICE}"
    return f"{fault}. If that is meant, give --format {layout}" if layout else fault
