"""Writing a repository's files, once for all rehearsals."""

import json
import shutil
from pathlib import Path

from filelock import FileLock

from scripts.rehearsal.layouts import RepositoryFiles
from scripts.rehearsal.weights import write_safetensors, write_torch


def write_repository(layout: RepositoryFiles, releases: Path) -> Path:
    """Write a repository's folder under `releases`, unless it is there, and return its path."""
    folder = releases / layout.hub_id
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            unfinished = Path(f"{folder}.unfinished")
            shutil.rmtree(unfinished, ignore_errors=True)
            _write_files(layout, unfinished)
            unfinished.rename(folder)
    return folder


def _write_files(layout: RepositoryFiles, folder: Path) -> None:
    for name in (*layout.documents, *layout.weights, *layout.placeholders):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    for name, document in layout.documents.items():
        content = document() if callable(document) else document
        (folder / name).write_text(json.dumps(content, ensure_ascii=False), "utf-8")
    for name, tensors in layout.weights.items():
        if name.endswith(".pth"):
            write_torch(folder / name, tensors, layout.torch_metadata)
        else:
            write_safetensors(folder / name, tensors)
    for name, size in layout.placeholders.items():
        with (folder / name).open("wb") as file:
            file.truncate(size)  # a hole, which takes no room on the disk
