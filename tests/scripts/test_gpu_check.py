"""The command for a real card: how it resumes, and that it needs few libraries."""

import json
import subprocess
import sys
from functools import partial

import conformance
import numpy as np
import pytest
from helpers import REFERENCE, ROOT, run_command

from audex_jax.audio.clips import read_audio
from scripts.gpu import check

# What the package depends on and a GPU image lacks, apart from `more_itertools`.
ABSENT = (
    "av budoux cn2an fastapi ftfy jiwer kaldi_native_fbank librosa opencc pooch pydantic "
    "pyloudnorm python_calamine sentencex soundfile soxr speechmos tensorboardX text_to_num "
    "uvicorn whisper_normalizer zhon"
)
IMPORTS = "scripts.gpu.check, scripts.gpu.speed, audex_jax.cli, audex_jax.backend.checking"


@pytest.fixture
def parts(monkeypatch):
    """An empty list, which takes the place of the check's parts on an imagined H100."""
    listed = []
    monkeypatch.setattr(check, "all_parts", lambda layers: listed)
    monkeypatch.setattr(check, "run_in_new_process", lambda function: ("H100", 3e12))
    return listed


def test_it_goes_on_with_what_failed_or_had_no_time(parts, capsys, tmp_path):
    ran = tmp_path / "ran"  # each part that runs adds its name
    rows = [{"model": "m", "kernels": "on", "RTF at 1": 0.125}]

    def part(name, code):
        return check.CheckPart(name, ("-c", f"print('{name}', file=open(r'{ran}', 'a')); {code}"))

    parts += [
        part("kernels", "print('  router  faster: 2')"),
        part("conformance/a", "exit('too far')"),
        part("speed/m", f"print({json.dumps(rows)!r})"),
    ]
    run = partial(run_command, check.gpu_check, capsys, out=tmp_path)
    assert run(minutes=0).status == 1 and not ran.exists()
    assert run().status == 1 and "too far" in (tmp_path / "report.md").read_text()
    parts[1] = part("conformance/a", "pass")
    assert run().status == 0 and "0.125" in (tmp_path / "report.md").read_text()
    assert ran.read_text().split() == ["kernels", "conformance/a", "speed/m", "conformance/a"]
    parts[0] = part("kernels", "print('  router  failed: wrong')")
    assert run("kernels", again=True).status == 1


def test_an_unknown_part_is_refused_with_the_names_of_all(parts, capsys, tmp_path):
    parts.append(check.CheckPart("kernels", ("-c", "pass")))
    status, _, error = run_command(check.gpu_check, capsys, "kernels", "sped", out=tmp_path)
    assert status == 2 and "there is no part 'sped'; there are kernels" in error


@pytest.mark.parametrize(
    ("name", "code", "reason"),
    [
        ("conformance/a", "print('1 skipped: needs ftfy'); exit(3)", "needs ftfy"),
        ("kernels", "print('GPU kernels   not in use: this is an A100')", "this is an A100"),
    ],
)
def test_what_could_not_run_is_skipped_and_not_passed(name, code, reason, parts, capsys, tmp_path):
    parts.append(check.CheckPart(name, ("-c", code)))
    status, out, _ = run_command(check.gpu_check, capsys, out=tmp_path)
    [row] = [line for line in out.splitlines() if line.startswith(f"| {name}")]
    assert status == check.SKIPPED_STATUS == conformance.SKIPPED_STATUS
    assert "| skipped" in row and reason in row


@pytest.mark.parametrize(
    ("module", "status", "line"),
    [
        ("absent_library", 3, "1 of 1 checks hold; 1 skipped: needs absent_library"),
        ("audex_jax.absent_module", 1, "1 of 2 checks hold"),
    ],
)
def test_conformance_skips_only_for_want_of_a_library(module, status, line, monkeypatch, capsys):
    def run_case(*_):
        yield "sample_rate", True, ""
        __import__(module)

    monkeypatch.setattr(conformance, "written_and_run", run_case)
    monkeypatch.setattr(sys, "argv", ["conformance.py", "family/case"])
    assert conformance.main() == status
    assert capsys.readouterr().out.splitlines()[-1] == line


def test_conformance_reads_the_same_samples_without_pyav(monkeypatch):
    monkeypatch.setattr(conformance, "find_spec", lambda name: None)
    files = sorted(REFERENCE.glob("*/*/*.wav"))
    assert files
    for file in files:
        samples, rate = conformance.resolve(f"file:{file.name}", file.parent, None)
        np.testing.assert_equal(read_audio((samples, rate)), read_audio(file))


@pytest.mark.slow
def test_its_imports_need_no_library_for_audio_or_text():
    hide = f"import sys; sys.modules.update(dict.fromkeys({ABSENT!r}.split()))"
    command = [sys.executable, "-c", f"{hide}; import {IMPORTS}"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
