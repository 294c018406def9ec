"""An evaluation from start to finish: plan, generate, score and summarise."""

import json
import math
import platform
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, product
from pathlib import Path
from typing import Any

import jax
from more_itertools import chunked
from tqdm import tqdm

import audex_jax
from audex_jax.audio.clips import Audio, read_clip
from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath
from audex_jax.common.functions import Function
from audex_jax.common.hosts import check_joined, is_leader, meet, watching
from audex_jax.common.provenance import installed
from audex_jax.metrics.similarity import Embed
from audex_jax.options.schema import Options
from audex_jax.recognition.whisper import DEFAULT_WHISPER
from audex_jax.synthesis.scorers import Listen
from eval.analysis.cells import CellLike, index_of
from eval.analysis.criteria import Rubric, build_rubric
from eval.analysis.gates import BUILT_IN_GATES
from eval.generation import hosts
from eval.generation.grid import GridLike
from eval.generation.plan import Plan, build_plan
from eval.generation.speaking import speak_missing
from eval.generation.systems import Item
from eval.names import digest, file_stem
from eval.records import Criteria, Evaluation, Run, Utterance
from eval.results import Results, load_results, summarise_into
from eval.scoring.judges import Judge, judge_for
from eval.scoring.metrics import MetricsLike, build_measures, needs_reference
from eval.scoring.scorer import copy_metric, prepare_scorers, score_utterances
from eval.sets import SentenceSet, select
from eval.storage.folder import open_store, validate_folder
from eval.storage.journal import StoredClip
from eval.storage.results_file import read_latest_evaluation
from eval.storage.reuse import StoredWork


def run(
    tts: audex_jax.TTS | Function | None,
    sentences: StrPath | Iterable[Any] = "en-24",
    *,
    grid: GridLike = None,
    seeds: int | Iterable[int] | None = None,
    out: StrPath | None = None,
    under: StrPath | None = None,
    judge: StrPath | audex_jax.Whisper | Listen = DEFAULT_WHISPER,
    protocol: str = "default",
    metrics: MetricsLike = None,
    gates: Iterable[str] | None = None,
    rank_by: str = "cer",
    language: str | None = None,
    limit: int | None = None,
    distinct: bool = False,
    references: bool = True,
    audio_dir: StrPath | None = None,
    similarity: StrPath | Embed | None = None,
    target_voice: Audio | None = None,
    baseline: CellLike | None = None,
    max_cer: float | str | None = None,
    require_gates: bool = False,
    reuse: bool = False,
    anchors: StrPath | None = None,
    strict: bool = False,
    batch_size: int | None = None,
    progress: bool = True,
    format: str | None = None,
    text_column: str | int | None = None,
    encoding: str | None = None,
    **options: Any,
) -> Results:
    """Speak a set of sentences, have a judge transcribe them, and report CER with error bars.

    Args:
        tts: The model, or another system as a function from a text to audio. It may be None if
            `grid` names the models, or to evaluate the files in `audio_dir`.
        sentences: The name of a set, a manifest, or a list of texts or of dicts.
        grid: From each axis to its values, or a list of cells. An axis is a numeric option, or has
            named values, as `{"hooks": {"none": None, "mine": hooks}}` does. By default the model
            speaks unguided and guided.
        seeds: How many seeds each cell gets, or which.
        out: The results folder, by default a temporary one. Only missing clips are spoken.
        under: A folder in which to name one after the settings, instead of `out`.
        judge: A Whisper or its name, `self`, or a function of `(samples, sample_rate)`.
        protocol: How texts are normalised and errors averaged; see `docs/evaluation.md`.
        metrics: Names such as `mos`, or `{name: function}` of `(samples, sample_rate, text)`.
        gates: Rules that every cell must keep, such as `mos>=3` or `cer_change.high<1%`.
        rank_by: The metric that says which cell is best. With a leading `-`, lower is better.
        language: Of the sentences, if the set does not say.
        limit: Take only the first so many sentences.
        distinct: Leave out sentences that repeat an earlier one.
        references: Whether to clone the reference clips that a manifest names.
        audio_dir: A folder from any system, with the file that each row names or its `ID.wav`.
        similarity: An ONNX speaker embedder or a function, to measure similarity without WavLM.
        target_voice: The clip to measure similarity with, in place of each sentence's reference.
        baseline: The cell that the others are compared with: its label, name or index, or a dict.
        max_cer: A CER that no cell may exceed, such as `10%`. Without an anchor it is 25%.
        require_gates: Make every gate decide the `exit_status`, as `eval.cer` does.
        reuse: Take stored work even if other code, kernels or devices made it.
        anchors: The file of CERs that the anchor gate compares with.
        strict: Fail the guidance gate whenever guided speech is worse than unguided.
        batch_size: The most requests that run at once.
        progress: Whether to show progress bars.
        format: Of a manifest that could mean two things, such as `ljspeech` or `lines`.
        text_column: The name of the column that holds the text, or its number from 1.
        encoding: Of a manifest that is not Unicode, such as `cp1250`.
        **options: Other options of `speak`, `hooks` among them, which stay fixed.
    """
    sentence_set = select(
        sentences,
        language=language,
        limit=limit,
        distinct=distinct,
        references=references,
        format=format,
        text_column=text_column,
        encoding=encoding,
    )
    folder = None if out is None else validate_folder(out, manifest=sentences)
    rubric = build_rubric(
        initial_criteria(require_gates),
        protocol=protocol,
        metrics=metrics,
        similarity=similarity,
        gates=gates,
        rank_by=rank_by,
        strict=strict,
        max_cer=max_cer,
        anchors=anchors,
    )
    return run_validated(
        tts,
        sentence_set,
        rubric,
        folder=folder,
        under=under,
        grid=grid,
        seeds=seeds,
        options=options,
        judge=judge,
        audio_dir=audio_dir,
        target_voice=target_voice,
        baseline=baseline,
        reuse=reuse,
        batch_size=batch_size,
        progress=progress,
    )


def initial_criteria(require_gates: bool) -> Criteria:
    """The criteria of a new evaluation, before its other arguments change them."""
    return Criteria(required_gates=list(BUILT_IN_GATES) if require_gates else [])


@watching()
def run_validated(
    tts: audex_jax.TTS | Function | None,
    sentences: SentenceSet,
    rubric: Rubric,
    *,
    folder: Path | None,
    under: StrPath | None,
    grid: GridLike,
    seeds: int | Iterable[int] | None,
    options: Options,
    judge: StrPath | audex_jax.Whisper | Listen,
    audio_dir: StrPath | None,
    target_voice: Audio | None,
    baseline: CellLike | None,
    reuse: bool,
    batch_size: int | None,
    progress: bool = True,
) -> Results:
    """Run an evaluation whose `sentences`, `rubric` and `folder` have been validated.

    Those need no model, so a command validates them before it loads one. The other arguments are
    those of `run`.
    """
    if folder is not None or under is not None:
        check_joined()
    resolved_judge = judge_for(judge, sentences.language, tts)
    plan = build_plan(
        tts,
        sentences,
        grid=grid,
        seeds=seeds,
        options=options,
        judge=resolved_judge,
        batch_size=batch_size,
        audio_dir=audio_dir,
    )
    if target_voice is not None:
        target_voice = read_clip(target_voice, math.inf)
    driver = Driver(plan, resolved_judge, rubric, target_voice, progress)
    driver.prepare()
    baseline_index = plan.grid.baseline if baseline is None else index_of(plan.cells, baseline)

    temporary = None
    if folder is None and under is not None:
        folder = Path(under) / driver.folder_name
    elif folder is None:
        temporary = _TemporaryFolder()
        folder = temporary.path
    folder = validate_folder(folder)  # files may have come into it while the models loaded

    hosts.check_agree(driver.folder_name)
    if not is_leader():
        hosts.speak_share(plan, folder, driver.speak_and_score)
        meet("written")
        return load_results(folder)
    with open_store(folder, reuse) as store:
        evaluation = driver.evaluate(store, baseline_index)
        results = summarise_into(store, evaluation, owner=temporary)
    meet("written")
    return results


class _TemporaryFolder:
    """A folder that is deleted once nothing refers to this object."""

    def __init__(self) -> None:
        if jax.process_count() > 1:
            raise InputError("on several hosts, give as `out` a folder that they share")
        self.path = Path(tempfile.mkdtemp(prefix="audex-eval-"))
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


@dataclass
class Driver:
    """Speaks and scores a plan."""

    plan: Plan
    judge: Judge
    rubric: Rubric
    target_voice: Audio | None
    progress: bool

    def prepare(self) -> None:
        """Load the voices, the metrics and the judge, and fail early on what would fail later."""
        for system in self.plan.systems:
            system.prepare(self.plan.sentences.sentences)
        if needs_reference(self.rubric.measures) and not self._has_references():
            raise InputError(
                "similarity needs reference clips: in the manifest, as ref_audio or as target_voice"
            )
        prepare_scorers(self.judge, self.rubric.measures)

    @cached_property
    def folder_name(self) -> str:
        """A name after the settings. Stored folders are found by it, so it cannot change."""
        plan = self.plan
        similarity = self.rubric.measures.get("similarity")
        identity: dict[str, Any] = {
            "model": vars(plan.model),
            "set": vars(plan.sentences.info),
            "judge": {"name": self.judge.info.name, "revision": self.judge.info.revision},
            "protocol": self.rubric.protocol,
            "similarity": similarity.description if similarity else None,
            "settings": [cell.settings for cell in plan.cells],
            "seeds": list(plan.grid.seeds),
        }
        if plan.cells[0].variants:
            identity["variants"] = [(cell.variants, vars(cell.system)) for cell in plan.cells]
        stem = file_stem(Path(plan.sentences.name).stem)
        settings_digest = digest(json.dumps(identity).encode())
        return f"{stem}-{settings_digest[:8]}"

    def evaluate(self, store: StoredWork, baseline: int) -> Evaluation:
        """Speak and score whatever the store does not hold yet, and gather it all in one record."""
        plan = self.plan
        hosts.gather_shares(store)
        runs = plan.assign_paths(store)
        earlier = read_latest_evaluation(store.folder)
        if earlier:
            self._add_built_in_metrics(earlier, store.folder)
        hosts.lead(plan, runs, store, self.speak_and_score)
        utterances = self.speak_and_score(store, list(chain(*runs)))

        measures = {name: measure.info for name, measure in self.rubric.measures.items()}
        if earlier:
            for name in sorted(earlier.measures.keys() - measures.keys()):
                copy_metric(store, name, earlier.utterances, utterances)
            measures = earlier.measures | measures

        clips = [store.clips[utterance.audio] for utterance in utterances]
        rtf, compile_seconds = _measure_speed(clips)
        return Evaluation(
            model=plan.model,
            set=plan.sentences.info,
            seeds=list(plan.grid.seeds),
            judge=self.judge.info,
            protocol=self.rubric.protocol,
            measures=measures,
            target_voice=store.put_reference(self.target_voice) if self.target_voice else None,
            versions=_read_versions(),
            device=f"{jax.device_count()} x {jax.devices()[0].device_kind}",
            rtf=rtf,
            compile_seconds=compile_seconds,
            baseline=baseline,
            criteria=self.rubric.criteria,
            cells=plan.cells,
            runs=_group_into_runs(plan, utterances),
        )

    def speak_and_score(self, store: StoredWork, items: Sequence[Item]) -> list[Utterance]:
        """The scored utterance of each item. Clips are scored while later ones are spoken."""
        utterances: dict[Item, Utterance] = {}
        reference_paths: dict[int, str] = {}  # by the id of the audio

        def store_reference(item: Item) -> str | None:
            reference = self.target_voice or item.system.reference(item.sentence)
            if not reference:
                return None
            if id(reference) not in reference_paths:
                reference_paths[id(reference)] = store.put_reference(reference)
            return reference_paths[id(reference)]

        def speak() -> Iterator[Utterance]:
            for item in speak_missing(store, items):
                utterance = _build_utterance(item, store.clips[item.path], store_reference(item))
                utterances[item] = utterance
                yield utterance

        spoken = tqdm(speak(), "speaking", total=len(items), unit="clip", disable=not self.progress)
        score_utterances(spoken, self.judge, self.rubric.measures, store, self.progress)
        return [utterances[item] for item in items]

    def _has_references(self) -> bool:
        if self.target_voice:
            return True
        pairs = product(self.plan.systems, self.plan.sentences.sentences)
        return any(system.reference(sentence) for system, sentence in pairs)

    def _add_built_in_metrics(self, earlier: Evaluation, folder: Path) -> None:
        """Go on measuring the built-in metrics that the folder has, against its target voice."""
        measures = self.rubric.measures
        if earlier.target_voice and not self.target_voice and not needs_reference(measures):
            self.target_voice = folder / earlier.target_voice
        built_in = {name: info.built_in for name, info in earlier.measures.items() if info.built_in}
        self.rubric = replace(self.rubric, measures=build_measures(built_in) | measures)


def _build_utterance(item: Item, clip: StoredClip, reference: str | None) -> Utterance:
    return Utterance(
        id=item.sentence.id,
        text=item.sentence.text,
        seed=clip.seed,
        audio=item.path,
        reference=reference,
        stop_reason=clip.stop_reason,
        flags=clip.flags,
        takes=clip.takes,
        error=clip.error,
        metrics={"seconds": clip.seconds},
        provenance={"audio": clip.provenance},
    )


def _group_into_runs(plan: Plan, utterances: list[Utterance]) -> list[Run]:
    """Split the utterances, which are in the plan's order, by cell and seed."""
    cells_and_seeds = product(range(len(plan.cells)), plan.grid.seeds)
    groups = chunked(utterances, len(plan.sentences.sentences))
    return [
        Run(cell=cell, seed=seed, utterances=group)
        for (cell, seed), group in zip(cells_and_seeds, groups, strict=True)
    ]


def _read_versions() -> dict[str, str]:
    libraries = installed(("jax", "jaxlib", "flax", "jiwer", "tokenizers"))
    return {"audex-jax": audex_jax.__version__, "python": platform.python_version(), **libraries}


def _measure_speed(clips: Sequence[StoredClip]) -> tuple[float | None, float | None]:
    """The real-time factor, and the seconds of compiling that it leaves out."""
    timings = [audex_jax.Timing(**clip.timing) for clip in clips if clip.timing]
    if not timings:
        return None, None
    timing = sum(timings, audex_jax.Timing())
    audio_seconds = sum(clip.seconds for clip in clips if clip.timing)
    return (timing.total - timing.compile) / audio_seconds, timing.compile
