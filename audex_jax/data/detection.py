"""Telling a text file's format and delimiter from its first lines."""

import re
from pathlib import Path

from audex_jax.common.errors import InputError
from audex_jax.data.columns import count_known_columns, match_columns
from audex_jax.data.corpora import is_kaldi_text
from audex_jax.data.tables import LIST_SEPARATOR

SAMPLED_ROWS = 1000  # from which the format and the layout are told
MAX_TITLE_ROWS = 10  # among which a header is looked for
# A word with a digit, an underscore or a hyphen in it, or a single character.
ID_PATTERN = r"(?:[^\s,;]*[\d_-][^\s,;]*|\w)"
# An id such as `utt0` or `0-0-0`, in which each number is written as 0, and what follows it.
NUMBERED_ID = re.compile(r"(?:[A-Za-z_]+|0[_-])[\w.-]*?0(?:\.\w+)?(?P<separator>[ ,;])")


def detect_format(
    sample: list[str], file: Path, suffix_format: str, text_column: str | None
) -> str:
    """The format of the file whose first lines are `sample`.

    The suffix is not enough, since a table or a list is often saved as `.txt`.
    """
    if suffix_format == "jsonl" or re.match(r'\s*\{\s*"', sample[0]):
        return "jsonl"
    if suffix_format in ("csv", "tsv", "lst"):
        return suffix_format
    if is_kaldi_text(file):
        return "kaldi"
    if all("\t" in line.strip() for line in sample):
        return "tsv"
    if text_column or _is_csv_header(sample[0]):
        return "csv"
    if all(re.match(rf"{ID_PATTERN} ?\|(?!>)", line) for line in sample):
        return "lst"
    _refuse_lines_that_start_with_ids(sample, file)
    return "lines"


def detect_delimiter(sample: list[str], usual: str, text_column: str | None) -> str:
    """The delimiter that reveals a header, or else that which follows every line's first field.

    Failing both it is the `usual` one of the file's format.
    """
    if delimiter := _find_header_delimiter(sample, usual, text_column):
        return delimiter
    if usual == "\t" and all("\t" in line for line in sample):
        return usual

    for delimiter, pattern in (("\t", re.compile("\t")), ("|", LIST_SEPARATOR)):
        split_lines = [pattern.split(line, maxsplit=1) for line in sample]
        if all(len(parts) == 2 and usual not in parts[0] for parts in split_lines):
            return delimiter

    # The first line may be a header that we do not know, so it need not start with an id.
    body = sample[1:] or sample
    for delimiter in ";,":
        follows_ids = all(re.match(rf"{ID_PATTERN}{delimiter}\S", line) for line in body)
        if follows_ids and delimiter in sample[0]:
            return delimiter
    return usual


def _is_csv_header(line: str) -> bool:
    """Whether `line` names a text column and at least one other column that we know."""
    for delimiter in ",;|":
        columns = match_columns(tuple(line.split(delimiter)))
        if "text" in columns and count_known_columns(columns) > 1:
            return True
    return False


def _refuse_lines_that_start_with_ids(sample: list[str], file: Path) -> None:
    """Ask for the format if all lines start alike but for their digits, as ids do."""
    openings = set()
    for line in sample:
        first_word_and_separator = re.findall(r"[^\s,;]*.?", line.strip())[0]
        openings.add(re.sub(r"\d+", "0", first_word_and_separator))
    if len(sample) < 2 or len(openings) > 1:
        return
    if match := NUMBERED_ID.fullmatch(openings.pop()):
        likely_format = "kaldi" if match["separator"] == " " else "csv"
        raise InputError(
            f"{file} looks like a table: are its lines ids with their texts, or sentences? "
            f"Give --format {likely_format} or --format lines"
        )


def _find_header_delimiter(sample: list[str], usual: str, text_column: str | None) -> str | None:
    """The delimiter that gives the widest header. In a tie, the `usual` one wins."""
    candidates = []
    for line in sample[:MAX_TITLE_ROWS]:
        for delimiter in ",;\t|":
            cells = tuple(line.split(delimiter))
            if "text" in match_columns(cells, text_column):
                candidates.append((len(cells), delimiter == usual, delimiter))
    if not candidates:
        return None
    _, _, best_delimiter = max(candidates)
    return best_delimiter
