"""The commands that are rehearsed, and what each must and must not have done."""

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pooch
from huggingface_hub import snapshot_download

from audex_jax.audio.clips import read_audio
from audex_jax.families.outetts import speakers
from audex_jax.recognition.whisper import DEFAULT_WHISPER
from eval.reports import PAGE_FILE
from eval.results import load_results
from eval.sets import select
from scripts.rehearsal.hub import files_in, serving
from scripts.rehearsal.layouts import LAYOUTS
from scripts.rehearsal.measuring import MeasuredRun, cache_in, run_as_new_user
from scripts.rehearsal.writing import write_repository

# Random weights never stop by themselves. These give one to two seconds of audio.
MAX_STEPS = {"audex-2b": 50, "outetts-0.6b": 200, "ming-0.5b": 5}
SENTENCES = 2
AUDIO_FILE = "speech.wav"
GATE_FAILED = 1  # the status of an evaluation that has reached its report


class RehearsalError(Exception):
    """The product did not do what a user needs."""


@dataclass(frozen=True)
class Scenario:
    """A command that a new user would run on a release."""

    title: str
    alias: str
    command: tuple[str, ...]  # what follows `python -m`
    judge: str | None = None  # the hub id of its Whisper, if it evaluates


def speak_scenario(alias: str) -> Scenario:
    """`audex-jax speak`, of one sentence."""
    text = select("en-24").sentences[0].text
    command = ["audex_jax", "speak", text, "--model", alias, "-o", AUDIO_FILE]
    command += ["--max-steps", str(MAX_STEPS[alias])]
    if alias.startswith("outetts"):  # its authors advise always giving a speaker
        command += ["--speaker", speakers.NAME]
    return Scenario(f"speak, {alias}", alias, tuple(command))


def eval_scenario(alias: str, judge: str) -> Scenario:
    """`eval.cer`, on a few sentences."""
    command = ["eval.cer", "--model", alias, "--lang", "en-24", "--limit", str(SENTENCES)]
    command += ["--max-steps", str(MAX_STEPS[alias])]
    if judge != DEFAULT_WHISPER:
        command += ["--judge", judge]
    return Scenario(f"eval.cer, {alias}", alias, tuple(command), judge)


def rehearse(scenario: Scenario, folder: Path, is_small: bool) -> MeasuredRun:
    """Serve the release, run the command as a new user would, and check what it did."""
    layouts = LAYOUTS[scenario.alias](is_small)
    releases = folder / ("small" if is_small else "full")
    with serving() as hub:
        for layout in layouts:
            repository = write_repository(layout, releases)
            hub.publish(layout.hub_id, layout.commit, files_in(repository))
        if scenario.judge:
            judge = _fetch_judge(scenario.judge)
            hub.publish(scenario.judge, judge.name, files_in(judge))
        with tempfile.TemporaryDirectory(prefix="home-", dir=folder) as scratch:
            home = Path(scratch)
            if speakers.NAME in scenario.command:
                _supply_speaker(folder, home)
            run = run_as_new_user(scenario.command, home, hub.url)
            if run.refused_hosts:
                raise RehearsalError(f"it tried to reach {', '.join(sorted(run.refused_hosts))}")
            if scenario.judge:
                _check_report(run.status, home)
            else:
                _check_audio(run.status, home)
    for layout in layouts:
        if needless := hub.downloaded(layout.hub_id) & layout.unneeded:
            raise RehearsalError(f"it downloaded {', '.join(sorted(needless))} for nothing")
    return run


def _fetch_judge(hub_id: str) -> Path:
    """A real Whisper's folder, which is named after its commit."""
    return Path(snapshot_download(hub_id, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


def _supply_speaker(folder: Path, home: Path) -> None:
    """Put OuteTTS's speaker in the new user's cache, since it is not published on the hub."""
    package = pooch.retrieve(speakers.PACKAGE, speakers.SHA256, path=folder / "speakers")
    cache = cache_in(home) / "audex-jax"
    cache.mkdir(parents=True)
    shutil.copy(package, cache)


def _check_audio(status: int, home: Path) -> None:
    if status:
        raise RehearsalError(f"it ended with status {status}")
    samples, _ = read_audio(home / AUDIO_FILE)
    if not samples.any():
        raise RehearsalError("its audio is silent")


def _check_report(status: int, home: Path) -> None:
    pages = list(home.glob(f"results/*/{PAGE_FILE}"))
    if status not in (0, GATE_FAILED) or not pages:
        raise RehearsalError(f"it ended with status {status} and {len(pages)} reports")
    for utterance in load_results(pages[0].parent).evaluation.utterances:
        if utterance.error:
            raise RehearsalError(f"a sentence was not spoken: {utterance.error}")
