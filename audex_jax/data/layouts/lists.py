"""The layouts without a header, as templates of their lines. Plain lines are one of them."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import PureWindowsPath
from string import Formatter

from audex_jax.data.formats.delimited import USUAL_DELIMITERS
from audex_jax.data.layouts.speech import AUDIO_SUFFIX, LONG_ID, SYLLABLE
from audex_jax.data.layouts.tables import ADVICE, refuse_unknown_header
from audex_jax.data.records import ManifestRecord
from audex_jax.data.source import Source

Fields = dict[str, str]

JOINT = "\x1f"  # stands between a row's cells, whatever the file has there
ANYTHING = rf"[^{JOINT}]*?"
MIN_REPEATED_SHARE = 0.7  # of an LJSpeech text's words, since abbreviations are spelt out
MARKED_ID = r"(?=\S*[\d_/])\S+(?<![:。？！])|\w"  # for where a plain word could start a sentence
# What a template's field must look like, unless the user has named the layout.
FIELD_PATTERNS = {
    "id": r"\S*[^\s.?!:。？！]|\d+\.",
    "long_id": LONG_ID,
    "audio": rf"{ANYTHING}{AUDIO_SUFFIX}",
    "bare_path": rf"\S+{AUDIO_SUFFIX}",
    "ref_audio": rf"(?:{ANYTHING}{AUDIO_SUFFIX})?",
    "speaker": r"[A-Za-z_-]*\d+",
    "speaker_name": r"[\w .-]{0,31}\w",
    "language": r"(?i:[a-z]{2}|yue)",
    "pinyin": rf"{SYLLABLE}(?: {SYLLABLE})*",
}


@dataclass(frozen=True)
class ListForm:
    """A layout whose lines each fit one of its `templates`.

    In those a bar parts two cells, and `{id:long_id}` is a field with another's pattern.
    """

    name: str
    templates: tuple[str, ...]
    is_confirmed: Callable[[list[Fields]], bool] = lambda rows: True
    clean_text: Callable[[str], str] = str.strip

    def matches(self, source: Source) -> bool:
        """Whether it was named, or else fits half the rows. Any other row is then at fault."""
        if source.options.format in NAMES:
            return source.options.format == self.name
        parse = self._make_parser(source)
        rows = [fields for row in source.rows.head if (fields := parse(row.cells))]
        return 2 * len(rows) >= len(source.rows.head) and self.is_confirmed(rows)

    def read(self, source: Source) -> Iterator[ManifestRecord]:
        """Yield a record for each row, which has a fault if the row does not fit."""
        if source.options.format != self.name:
            refuse_unknown_header(source)
        parse = self._make_parser(source)
        for line, cells in source.rows.all:
            fields = parse(cells)
            fault = None if fields else f"{cells!r:.100} is not a row of {self.name}. {ADVICE}"
            yield ManifestRecord(source.origin(line), fields, fault=fault)

    def _make_parser(self, source: Source) -> Callable[[list[str]], Fields]:
        """A function from a row's cells to its fields, of which it has none if it does not fit."""
        field_patterns = {} if source.options.format == self.name else dict(FIELD_PATTERNS)
        is_table = source.is_sheet or source.kind in USUAL_DELIMITERS
        if field_patterns and not (is_table and source.delimiter in ("\t", "|")):
            field_patterns["id"] = MARKED_ID
        patterns = [_compile(template, field_patterns) for template in self.templates]

        def parse(cells: list[str]) -> Fields:
            for pattern in patterns:
                if match := pattern.fullmatch(JOINT.join(cells)):
                    fields = match.groupdict()
                    if "audio" in fields:
                        fields.setdefault("id", PureWindowsPath(fields["audio"]).stem)
                    return fields | {"text": self.clean_text(fields["text"])}
            return {}

        return parse


def _compile(template: str, field_patterns: dict[str, str]) -> re.Pattern[str]:
    pattern = ""
    for literal, name, kind, _ in Formatter().parse(template):
        pattern += re.escape(literal).replace(r"\|", JOINT).replace(r"\ ", r"\s+")
        if name is not None:
            label = f"P<{name}>" if name else ":"  # a field without a name is not read
            pattern += f"(?{label}{field_patterns.get(kind or name, ANYTHING)})"
    return re.compile(pattern)


def _are_several(rows: list[Fields]) -> bool:
    """One line alone could be a sentence about a file or a part number."""
    return len(rows) > 1


def _repeat_their_texts(rows: list[Fields]) -> bool:
    """Whether most words of the raw texts are in the normalised ones too."""
    pairs = [(row.get("raw_text", "").lower(), row["text"].lower()) for row in rows]
    are_repeated = [word in text for raw, text in pairs for word in re.findall(r"[^\W\d]+", raw)]
    return sum(are_repeated) > MIN_REPEATED_SHARE * len(are_repeated)


SEED_TTS = "{id}|{ref_text}|{ref_audio}|{text}"
LIST_FORMS = (
    ListForm("arctic", ('( {id} "{text}" )', '({id} "{text}")')),
    ListForm("aishell3", ("{id} {text:pinyin}",), clean_text=lambda t: "".join(t.split()[::2])),
    ListForm("fleurs", ("{id}|{audio}|{text}|{}|{}|{:speaker}|{}",)),
    ListForm("gpt-sovits", ("{audio}|{:speaker_name}|{language}|{text}",)),
    ListForm("vits", ("{audio}|{:speaker}|{text}",)),
    ListForm("styletts", ("{audio}|{text}|{:speaker}",)),
    ListForm("filelist", ("{audio}|{text}",)),
    ListForm("ljspeech", ("{id}|{raw_text}|{text}", "{id}|{text}"), _repeat_their_texts),
    ListForm("lst", ("{id}|{text}", "{id}|{text}|{ref_audio}", SEED_TTS, SEED_TTS + "|{audio}")),
    ListForm("path-text", ("{audio:bare_path} {text}",), _are_several),
    ListForm("id-text", ("{id:long_id} {text}", "{id:long_id}:{text}"), _are_several),
    ListForm("lines", ("{text}",)),
)
NAMES = tuple(form.name for form in LIST_FORMS)
