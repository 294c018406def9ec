#!/usr/bin/env python3
"""Run reference cases through audex_jax's public API and compare with the expected outputs.

    conformance.py CASE_DIR... [--calls speak,decode] [--mesh data=2,model=2] [--standard-cases]

--calls keeps some of the requests, by what they call or by their names in `case.json`.

Exits 0 if every check holds, 1 if one fails, and 3 if the rest hold but some were skipped for want
of a library. With --mesh, that many CPU devices are created. With --standard-cases, a card runs the
kernels that passed `audex-jax doctor`, and spends no minutes on checking each tiny model's shapes.
"""

import argparse
import json
import math
import os
import sys
import tempfile
import traceback
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from materialize import materialize

MIN_SNR_DB = 50.0
MIN_ENCODE_AGREEMENT = 0.97  # a near-tie in one codebook changes every later codebook of its frame

SKIPPED_STATUS = 3
OUR_PACKAGES = ("audex_jax", "modeling", "sampling")
MARKS = {True: "ok  ", False: "FAIL", None: "skip"}

Check = tuple[str, bool | None, str]  # what, whether it holds (None if it was skipped), and detail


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
        file = case / value.removeprefix("file:")
        if file.suffix == ".wav" and not find_spec("av"):  # which is too large to carry to a card
            from scipy.io import wavfile

            rate, samples = wavfile.read(file)
            return samples, rate
        return str(file)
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
        if calls is None or request["call"] in calls or request["name"] in calls:
            for what, ok, detail in guarded(run_request(tts, request, case, arrays)):
                yield f"{request['name']} {what}", ok, detail


def guarded(checks: Iterator[Check]) -> Iterator[Check]:
    try:
        yield from checks
    except Exception as error:  # a crash is one failed check, and the other requests still run
        if library := missing_library(error):
            yield "skipped", None, f"needs {library}"
        else:
            traceback.print_exc(limit=-3)
            yield "raised", False, repr(error)


def missing_library(error: Exception) -> str | None:
    """The package that is not installed, if that is the error. A module of ours is never one."""
    if not isinstance(error, ModuleNotFoundError) or not error.name:
        return None
    return None if "." in error.name or error.name in OUR_PACKAGES else error.name


def written_and_run(case: Path, calls: list[str] | None, mesh: dict[str, int] | None):
    with tempfile.TemporaryDirectory() as folder:
        yield from run_case(case, materialize(case, Path(folder)), calls, mesh)


def use_standard_cases() -> None:
    from audex_jax.backend import catalogue, selection

    def cases_for(model):
        return [case for name in model.backend.kernels for case in catalogue.standard_cases(name)]

    selection.cases_for = cases_for


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="+", type=Path)
    parser.add_argument("--calls", type=lambda text: text.split(","))
    parser.add_argument("--mesh")
    parser.add_argument("--standard-cases", action="store_true")
    options = parser.parse_args()

    mesh = None
    if options.mesh:
        mesh = {axis: int(n) for axis, n in (part.split("=") for part in options.mesh.split(","))}
        os.environ["JAX_NUM_CPU_DEVICES"] = str(math.prod(mesh.values()))

    if options.standard_cases:
        use_standard_cases()

    results, reasons = [], []
    for case in options.cases:
        for what, ok, detail in guarded(written_and_run(case, options.calls, mesh)):
            print(f"{MARKS[ok]} {case.parent.name}/{case.name} {what}: {detail}", flush=True)
            if ok is None:
                reasons.append(detail)
            else:
                results.append(ok)
    skips = f"; {len(reasons)} skipped: {', '.join(sorted(set(reasons)))}" if reasons else ""
    print(f"{sum(results)} of {len(results)} checks hold{skips}")
    if not all(results) or not (results or reasons):
        return 1
    return SKIPPED_STATUS if reasons else 0


if __name__ == "__main__":
    sys.exit(main())
