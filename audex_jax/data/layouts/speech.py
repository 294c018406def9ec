"""Making sure that texts are speech, and share no structure that would be spoken with them.

Nothing here changes how a file is read. It only stops, and asks.
"""

from collections.abc import Iterator
from itertools import pairwise

import regex
from more_itertools import spy

from audex_jax.audio.clips import SUFFIXES
from audex_jax.common.errors import InputError
from audex_jax.data.formats.delimited import BAR
from audex_jax.data.records import ManifestRecord

SAMPLED_ROWS = 100
END_LENGTH = 300  # structure is looked for at a text's ends, since a whole book may be one line
AUDIO_SUFFIX = rf"(?i:{'|'.join(map(regex.escape, SUFFIXES))})"
SYLLABLE = r"[\u3400-\u9fff]+ [a-z]+[1-5]"  # with its pinyin
CLOCK = r"\d+:\d\d(?::\d\d)?(?:[.,]\d+)?"
SPEAKER = r"\[?(?:(?i:speaker|person)[_ ]?\d+|S\d)[:\]]|<\|"  # dialogue is speech
# An id that no word is like, such as `p225_001` or `LJ001-0001`.
LONG_ID = r"(?=[\w./-]*_)(?=[\w./-]*\d{3})[\w./-]+|(?=(?:[A-Za-z-]*\d){6})[A-Za-z][A-Za-z0-9-]+"
# A word that holds a digit, an underscore, or an inner slash or dot.
CODE = r"(?>[!-~]*?(?:[\d_]|[a-z][/\\.]\w))[!-~]*?(?:[\s,;]|$)"
# Such as `1,000`, `10:30`, `2nd` or `MP3`.
QUANTITY = r"\W?(?:(?!0[\d:]|\d{5})\d[\d.,:/-]{0,9}\p{L}{0,3}|\p{Lu}+-?\d{1,4})\W?"
# A capital that is not that of `PM` or of a month.
NEW_SENTENCE = r"\W*(?!\p{Lu}{2}\b|(?:Jan|Feb|Mar|Apr|May|Ju[nl]|Aug|Sep|Oct|Nov|Dec)\w* \d)\p{Lu}"

# No sentence has these, so one text is enough: a span of time, a field, or a mark of prosody.
NEVER_SPEECH = regex.compile(
    rf"(?:^\W?[\d:.,]*s?|\d[.,]\d{{3}}) *--?> *\d+[:.]\d|^\W?{CLOCK}(?<=[.,]\d+)[ ,–-]+{CLOCK}"
    r"|\p{Han}#[1-4]\W"
    rf"|(?:\t|{BAR})(?<=(?:{AUDIO_SUFFIX}|^(?=\S*[A-Za-z_]|\d{{3}})\S*\d\w*).)\S"
)
# A sentence seldom has these, so a quarter of the texts are enough.
SELDOM_SPEECH = {
    "another field": rf"(?:\t|{BAR}|[。？！],).",
    "a time": rf"[\[(]{CLOCK}[\])]|(?:^|  ){CLOCK}$",
    "two times": r"^\d+ \d{5,} ",
    "an id": rf"^\W*(?:{LONG_ID})(?!\w)",
    "a path": rf"^\S+{AUDIO_SUFFIX}\b(?:(?<=/\S+)|(?! +\p{{Ll}}))",
    "pinyin": rf"{SYLLABLE} {SYLLABLE}",
}
# A sentence may well have these, so most texts must, and at least two.
SHARED_STRUCTURE = {
    "an id, a path or a time": rf"^(?!{SPEAKER}|{QUANTITY}(?:$| ++(?!{NEW_SENTENCE}))){CODE}",
    "two times": r"^(?:\S+ ){0,3}\W?\d+\.\d+s?[ -]+\d+\.\d+",
    "a key": r"^(?:- \w+: |(?:id|text|audio) ?[:=]|[a-z-]+[ ,;]\p{Lu}\p{Ll}.*[.?!]$)",
    "an id or a path at its end": rf'(?:\w_\w*\d|\([a-z][\w-]*\d\)|{AUDIO_SUFFIX})[)"]?$',
}
LINE_NUMBER = regex.compile(rf"(?!{SPEAKER})\S*?(?<!\d)(\d{{1,9}})(?:[.):、,;](?!\d)|\]?\s)")
MIN_SORTED_NUMBERS = 5  # for numbers with gaps to be taken for ids


def check_speech(
    records: Iterator[ManifestRecord], layout: str, *, is_named: bool
) -> Iterator[ManifestRecord]:
    """Yield `records`, with a fault for each text that cannot be speech.

    Unless the `layout` was named, refuse them all if the first texts share a structure.
    """
    sample, records = spy(records, SAMPLED_ROWS)
    texts = {record.origin: str(record.fields["text"]) for record in sample if not record.fault}
    if not is_named and (structure := _find_structure(texts, allows_labels=layout == "lines")):
        sign, origin = structure
        raise InputError(f"{origin}: {_describe(sign, texts[origin], layout)}")
    for record in records:
        text = str(record.fields.get("text"))
        if NEVER_SPEECH.search(text[:END_LENGTH]):
            fault = _describe("fields, times or marks", text, layout=None)
            record = record._replace(fields={}, fault=fault)
        yield record


def _find_structure(texts: dict[str, str], *, allows_labels: bool) -> tuple[str, str] | None:
    """What the `texts` share that is not speech, with the origin of the first that has it."""
    ends = {at: text[:END_LENGTH] + text[END_LENGTH:][-END_LENGTH:] for at, text in texts.items()}
    few = max(min(2, len(texts) / 2), len(texts) / 4)
    most = max(2, len(texts) // 2 + 1)
    labels = {} if allows_labels else {"a label": r"^(?:[\d.]+$|[a-z]+$|\d{3}\b)"}
    for signs, enough in ((SELDOM_SPEECH, few), (SHARED_STRUCTURE | labels, most)):
        for sign, pattern in signs.items():
            origins = [origin for origin, text in ends.items() if regex.search(pattern, text)]
            if origins and len(origins) >= enough:
                return sign, origins[0]

    numbers = {at: int(match[1]) for at, text in ends.items() if (match := LINE_NUMBER.match(text))}
    steps = [following - number for number, following in pairwise(numbers.values())]
    are_sorted = len(numbers) >= max(most, MIN_SORTED_NUMBERS) and min(steps) > 0
    if are_sorted or steps.count(1) + 1 >= most:
        return "a running number", next(iter(numbers))
    return None


def _describe(sign: str, text: str, layout: str | None) -> str:
    advice = f"Remove that, or give --format {layout or 'lines'} to speak it"
    if layout == "lines":
        advice += ". --format id-text drops a line's first word, and --text-column picks a field"
    return f"{text.strip()!r:.100} seems to hold {sign}. {advice}"
