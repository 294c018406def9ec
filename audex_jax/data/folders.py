"""Finding the files that a path stands for: itself, a pattern's matches, or a folder's split."""

import glob
import re
from pathlib import Path

from more_itertools import map_reduce

from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath

# The first of these that a folder has is its manifest.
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
    if root.exists():
        return [root]
    if re.search(r"[*?[{]", str(root)):
        return _expand_pattern(str(root))
    if len(root.parts) > 1:  # its last part may name a split
        return _choose_split(root.parent, root.name) or [root]
    return [root]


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
    splits = _find_splits(folder)
    endings = (f"/{name}", f"supervisions_{name}") if name else ""
    chosen = [split for split in splits if split.endswith(endings)]
    if len(chosen) > 1 or (splits and not chosen and "." not in name):
        problem = "holds several splits" if chosen else f"has no split {name}"
        raise InputError(f"{folder} {problem}; name one of {', '.join(chosen or splits):.400}")
    return [file for split in chosen for file in splits[split]]


def _find_splits(folder: Path) -> dict[str, list[Path]]:
    """The manifests at the least depth that has any, by the path that names their split."""
    splits: dict[str, list[Path]] = {}
    for depth in DEPTHS:
        for name in MANIFESTS + MANIFEST_PARTS:
            files = sorted(file for file in folder.glob(depth + name) if _is_visible_file(file))
            found = map_reduce(files, lambda file: AFTER_SPLIT.sub("", file.as_posix()))
            splits = dict(found) | splits  # a split has only its first kind of manifest
            if splits and not depth:
                break
        if splits:
            break
    return splits


def _is_visible_file(path: Path) -> bool:
    return path.is_file() and not path.name.startswith(".")
