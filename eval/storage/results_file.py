"""Reading and writing `results.json`, and keeping the ones that it replaces."""

from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from audex_jax.common.errors import InputError
from audex_jax.common.files import check_format, read_bytes, write_json, write_whole, writing
from audex_jax.common.text_files import read_json
from audex_jax.options.presets import PRESET_FILE
from eval.records import Evaluation
from eval.storage.migrations import migrate_results

if TYPE_CHECKING:
    from pydantic import TypeAdapter

RESULTS_FORMAT = 1
RESULTS_FILE = "results.json"


@cache
def _adapter() -> "TypeAdapter[Evaluation]":
    from pydantic import TypeAdapter  # slow to import

    return TypeAdapter(Evaluation)


def to_json(evaluation: Evaluation) -> dict[str, Any]:
    content = _adapter().dump_python(evaluation, mode="json")
    criteria = content.pop("criteria")  # whose keys stand at the top
    return {"format": RESULTS_FORMAT} | content | criteria


def read_results(file: Path) -> tuple[Evaluation, dict[str, Any]]:
    """The evaluation in a file, and the file's content as it is stored."""
    content = read_json(file)
    check_format(content, RESULTS_FORMAT, file, "an evaluation's results")
    try:
        fields = migrate_results(content)
        return _adapter().validate_python(fields | {"criteria": fields}), content
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{file} is damaged: {' '.join(repr(error).split()):.200}") from None


def latest_in(folder: Path) -> Evaluation | None:
    """The evaluation that a folder holds, if it holds one that can be read."""
    with suppress(InputError):
        return read_results(folder / RESULTS_FILE)[0]
    return None


def earlier_files(folder: Path) -> dict[int, Path]:
    """The results that later ones replaced, by their numbers in order."""
    numbered = {file.suffixes[0][1:]: file for file in folder.glob("results.*.json")}
    return dict(sorted((int(n), file) for n, file in numbered.items() if n.isdecimal()))


def write_results(folder: Path, content: dict[str, Any]) -> None:
    """Replace the folder's results. Their preset goes with them, so that it cannot outlast them."""
    file, preset = folder / RESULTS_FILE, folder / PRESET_FILE
    if file.is_file() and not _has_same_scores(file, content):
        number = max(earlier_files(folder), default=0) + 1
        for replaced in filter(Path.is_file, (file, preset)):
            write_whole(replaced.with_suffix(f".{number}.json"), read_bytes(replaced))
    with writing(preset):
        preset.unlink(missing_ok=True)
    write_json(file, content)


def _has_same_scores(file: Path, content: dict[str, Any]) -> bool:
    with suppress(InputError, KeyError, TypeError):  # what is damaged is kept too
        earlier = read_json(file)
        return all(earlier[name] == content[name] for name in ("protocol", "runs"))
    return False
