"""Finding the files that a path stands for: itself, a pattern's matches, or a folder's split."""

import glob
import re
from collections import defaultdict
from pathlib import Path

from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath

# The first of these that a folder has is its manifest.
MANIFEST_NAMES = (
    "metadata.csv",
    "metadata.jsonl",
    "metadata.parquet",
    "text",
    "txt.done.data",
    "*supervisions*.json*",
    "*.parquet",
    "*.tar",
    "*.trans.txt",
)
MAX_DEPTH = 3
# What follows a split's name in the path of one of its files.
AFTER_SPLIT = re.compile(
    r"(/metadata\.\w+|/text|/txt\.done\.data|(/\d+){2}/[\d-]+\.trans\.txt"
    r"|([-_./]?\d+(-of-\d+.*)?)?\.(parquet|tar)|\.json[^/]*)$"
)


def find_sources(path: StrPath) -> list[Path]:
    """The manifests at `path`, in order. A folder that has none stands for itself."""
    root = Path(path).expanduser()
    if root.is_dir():
        return _choose_split(root, name=None) or [root]
    if root.exists():
        return [root]
    if re.search(r"[*?[{]", str(root)):
        return _expand_pattern(str(root))
    could_be_split = len(root.parts) > 1 and root.parent.is_dir() and not _has_suffix(root)
    return (could_be_split and _choose_split(root.parent, root.name)) or [root]


def _has_suffix(path: Path) -> bool:
    return re.fullmatch(r"\.[A-Za-z]{2,4}|\.jsonl|\.parquet", path.suffix) is not None


def _expand_pattern(pattern: str) -> list[Path]:
    """The files that match a pattern such as `train-*.parquet` or `shard-{000..009}.tar`."""
    from braceexpand import braceexpand

    files = []
    for alternative in braceexpand(pattern, escape=False):
        matches = sorted(glob.glob(alternative, recursive=True))  # noqa: PTH207
        if not matches:
            raise InputError(f"no file matches {alternative}")
        files += map(Path, matches)
    return files


def _choose_split(folder: Path, name: str | None) -> list[Path]:
    """The files of the folder's split of this `name`, or of its only one."""
    splits = _find_splits(folder)
    endings = "" if name is None else (f"/{name}", f"_{name}")
    chosen = [split for split in splits if split.endswith(endings)]
    if len(chosen) == 1 or not splits:
        return [file for split in chosen for file in splits[split]]
    problem = "holds several splits" if chosen else f"has no split {name}"
    raise InputError(f"{folder} {problem}; name one of {', '.join(chosen or splits):.400}")


def _find_splits(folder: Path) -> dict[str, list[Path]]:
    """The nearest manifests in a folder, by the path that names their split."""
    splits = defaultdict(list)
    for depth in range(MAX_DEPTH):
        for name in MANIFEST_NAMES:
            for file in sorted(folder.glob("*/" * depth + name)):
                if file.is_file() and not file.name.startswith("."):
                    splits[AFTER_SPLIT.sub("", file.as_posix())].append(file)
            if splits:
                return splits
    return splits
