#!/usr/bin/env python3
"""Write a reference case's checkpoint: its files as they are, its weights from their seeds.

    materialize.py CASE_DIR OUT_DIR

Needs numpy and ml_dtypes, and torch for a
case that has a .pth, .pt or .bin file.
"""

import json
import shutil
import struct
import sys
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np

DTYPES = {
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "I64": np.int64,
    "I32": np.int32,
    "I8": np.int8,
    "U8": np.uint8,
    "BOOL": np.bool_,
}


def tensor(seed: int, name: str, spec: list, literals) -> np.ndarray:
    """The tensor for `[dtype, shape, mean, std]`, or for `[dtype, shape]` the stored literal."""
    dtype, shape, *moments = spec
    if not moments:
        return np.asarray(literals[name]).reshape(shape).astype(DTYPES[dtype])
    mean, std = moments
    # RandomState's stream is frozen across NumPy versions; Generator's is not.
    rng = np.random.RandomState(zlib.crc32(f"{seed}:{name}".encode()))
    values = np.asarray(mean + std * rng.standard_normal(shape), dtype=np.float32)
    return values.astype(DTYPES[dtype])


def write_safetensors(path: Path, specs: dict, make) -> None:
    header, offset = {"__metadata__": {"format": "pt"}}, 0
    for name, (dtype, shape, *_) in specs.items():
        size = int(np.prod(shape, dtype=np.int64)) * np.dtype(DTYPES[dtype]).itemsize
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, offset + size]}
        offset += size
    blob = json.dumps(header).encode()
    blob += b" " * (-len(blob) % 8)
    with path.open("wb") as out:
        out.write(struct.pack("<Q", len(blob)) + blob)
        for name, spec in specs.items():
            out.write(make(name, spec).tobytes())


def write_torch(path: Path, specs: dict, make, envelope: dict | None) -> None:
    import torch

    def to_torch(array: np.ndarray):
        if array.dtype == ml_dtypes.bfloat16:
            return torch.from_numpy(array.astype(np.float32)).to(torch.bfloat16)
        return torch.from_numpy(array.copy())

    state = {name: to_torch(make(name, spec)) for name, spec in specs.items()}
    if envelope:
        state = {key: state if value == "$tensors" else value for key, value in envelope.items()}
    torch.save(state, path)


def materialize(case: Path, out: Path) -> Path:
    manifest = json.loads((case / "weights.json").read_text())
    literals = np.load(case / "literals.npz") if (case / "literals.npz").exists() else {}
    for source in (case / "files").rglob("*"):
        if source.is_file():
            target = out / source.relative_to(case / "files")
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)

    def make(name: str, spec: list) -> np.ndarray:
        return tensor(manifest["seed"], name, spec, literals)

    for relative, specs in manifest["files"].items():
        path = out / relative
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".safetensors":
            write_safetensors(path, specs, make)
        else:
            write_torch(path, specs, make, manifest.get("envelopes", {}).get(relative))
    return out


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    print(materialize(Path(sys.argv[1]), Path(sys.argv[2])))
