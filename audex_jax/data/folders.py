"""Finding the files that a path stands for: itself, a pattern's matches, or a folder's split."""

import glob
import re
from itertools import product
from pathlib import Path

from more_itertools import map_reduce

from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath

# The first of these that a folder has, at the least depth, is its manifest.
MANIFESTS = ("metadata.csv", "metadata.jsonl", "metadata.parquet", "text", "txt.done.data")
MANIFEST_PARTS = ("*supervisions*.json*", "*.parquet", "*.tar", "*.trans.txt")
DEPTHS = ("", "*/", "*/*/")
# What follows a split's name in the path of one of its files.
AFTER_SPLIT = re.compile(
    r"(/metadata\.\w+|/text|/txt\.done\.data|(/\d+){2}/[\d-]+\.trans\.txt"
    r"|([-_./]?\d+(-of-\d+.*)?)?\.(parquet|tar)|\.json[^/]*)$"
)


def find_sources(path: StrPath) -> list[Path]:
    """The manifests at `path`, in order. A folder that has none stands for itself."""
    root = Path(path).expanduser()
    if root.is_dir():
        return _choose_split(root, name="") or [root]
    if not root.exists() and re.search(r"[*?[{]", str(root)):
        return _expand_pattern(str(root))
    names_split = not root.exists() and not root.suffix and len(root.parts) > 1
    return (names_split and _choose_split(root.parent, root.name)) or [root]


def _expand_pattern(pattern: str) -> list[Path]:
    """The files that match a pattern such as `train-*.parquet` or `shard-{000..009}.tar`."""
    from braceexpand import braceexpand

    files: list[Path] = []
    for alternative in braceexpand(pattern, escape=False):
        matches = sorted(glob.glob(alternative, recursive=True))  # noqa: PTH207
        if not matches:
            raise InputError(f"no file matches {alternative}")
        files += map(Path, matches)
    return files


def _choose_split(folder: Path, name: str) -> list[Path]:
    """The files of the folder's split of this `name`, or without one, of its only split."""
    splits = map_reduce(_find_manifests(folder), lambda file: AFTER_SPLIT.sub("", file.as_posix()))
    chosen = [split for split in splits if not name or split.endswith((f"/{name}", f"_{name}"))]
    if splits and len(chosen) != 1:
        problem = "holds several splits" if chosen else f"has no split {name}"
        raise InputError(f"{folder} {problem}; name one of {', '.join(chosen or splits):.400}")
    return [file for split in chosen for file in splits[split]]


def _find_manifests(folder: Path) -> list[Path]:
    for depth, name in product(DEPTHS, MANIFESTS + MANIFEST_PARTS):
        visible = (file for file in folder.glob(depth + name) if not file.name.startswith("."))
        if files := sorted(filter(Path.is_file, visible)):
            return files
    return []
