#!/usr/bin/env python3
"""Run reference cases through audex_jax's public API and compare with the expected outputs.

    conformance.py CASE_DIR... [--calls speak,decode] [--mesh data=2,model=2]

Exits 0 if every check holds. With --mesh, that many CPU devices are created.
"""

import argparse
import json
import math
import os
import sys
import tempfile
import traceback
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from materialize import materialize

MIN_SNR_DB = 50.0
MIN_ENCODE_AGREEMENT = 0.97  # a near-tie in one codebook changes every later codebook of its frame

Check = tuple[str, bool, str]


def compare(what: str, got, want: np.ndarray, agreement: float = 1.0) -> Check:
    """Integers must be equal, floats within MIN_SNR_DB."""
    got = np.asarray(got)
    if got.shape != want.shape:
        return what, False, f"shape {got.shape}, expected {want.shape}"
    if np.issubdtype(want.dtype, np.integer):
        share = float(np.mean(got == want)) if want.size else 1.0
        return what, share >= agreement, f"{share:.1%} equal"
    want = want.astype(np.float64)
    snr = 10 * np.log10((np.sum(want**2) + 1e-30) / (np.sum((got - want) ** 2) + 1e-30))
    return what, bool(snr >= MIN_SNR_DB), f"{snr:.0f} dB"


def resolve(value, case: Path, arrays):
    if isinstance(value, str) and value.startswith("file:"):
        return str(case / value.removeprefix("file:"))
    if isinstance(value, str) and value.startswith("array:"):
        return arrays[value.removeprefix("array:")]
    return value


def run_request(tts, request: dict, case: Path, arrays) -> Iterator[Check]:
    args = {key: resolve(value, case, arrays) for key, value in request["args"].items()}
    call = request["call"]

    def want(key: str) -> np.ndarray:
        return arrays[f"{request['name']}.{key}"]

    if call in ("speak", "sound"):
        text = args.pop("text")
        if call == "speak":
            args["split"] = False
        speech = getattr(tts, call)(text, **args)
        yield compare("prompt_ids", speech.prompt_ids, want("prompt_ids"))
        yield compare("frames", speech.frames, want("frames"))
        yield compare("audio", speech.audio, want("audio"))
        yield "stop_reason", speech.stop_reason == request["stop_reason"], str(speech.stop_reason)
        if call == "speak":
            yield compare("stream", np.concatenate(list(tts.stream(text, **args))), want("audio"))
    elif call == "decode":
        yield compare("audio", tts.decode(args["frames"]), want("audio"))
    elif call == "encode":
        frames = tts.encode(args.pop("audio"), **args)
        yield compare("frames", frames, want("frames"), MIN_ENCODE_AGREEMENT)
    elif call == "transcribe":
        transcript = tts.transcribe(args.pop("audio"), **args)
        yield compare("token_ids", transcript.token_ids, want("token_ids"))
    else:
        raise ValueError(f"unknown call {call!r}")


def run_case(
    case: Path, root: Path, calls: list[str] | None, mesh: dict[str, int] | None
) -> Iterator[Check]:
    """`root` holds the case's checkpoint, as `materialize` writes it."""
    import audex_jax

    spec = json.loads((case / "case.json").read_text())
    arrays = np.load(case / "expected.npz")
    codec = root / "codec" if (root / "codec").exists() else None
    tts = audex_jax.load(root / "model", codec=codec, dtype="float32", mesh=mesh)
    yield "sample_rate", tts.sample_rate == spec["sample_rate"], str(tts.sample_rate)
    for request in spec["requests"]:
        if calls is None or request["call"] in calls:
            for what, ok, detail in guarded(run_request(tts, request, case, arrays)):
                yield f"{request['name']} {what}", ok, detail


def guarded(checks: Iterator[Check]) -> Iterator[Check]:
    try:
        yield from checks
    except Exception as error:  # a crash is one failed check, and the other requests still run
        traceback.print_exc(limit=-3)
        yield "raised", False, repr(error)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="+", type=Path)
    parser.add_argument("--calls", type=lambda text: text.split(","))
    parser.add_argument("--mesh")
    options = parser.parse_args()

    mesh = None
    if options.mesh:
        mesh = {axis: int(n) for axis, n in (part.split("=") for part in options.mesh.split(","))}
        os.environ["JAX_NUM_CPU_DEVICES"] = str(math.prod(mesh.values()))

    results = []
    for case in options.cases:
        with tempfile.TemporaryDirectory() as folder:
            root, name = materialize(case, Path(folder)), f"{case.parent.name}/{case.name}"
            for what, ok, detail in guarded(run_case(case, root, options.calls, mesh)):
                print(f"{'ok  ' if ok else 'FAIL'} {name} {what}: {detail}", flush=True)
                results.append(ok)
    print(f"{sum(results)} of {len(results)} checks hold")
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
