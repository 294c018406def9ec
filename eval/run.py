"""An evaluation from start to finish: plan, generate, score and summarise."""

import json
import math
import platform
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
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
from audex_jax.common.hosts import is_leader, meet, watching
from audex_jax.common.provenance import installed
from audex_jax.metrics.similarity import Embed
from audex_jax.recognition.whisper import DEFAULT_WHISPER
from audex_jax.synthesis.scorers import Listen
from eval.analysis.cells import CellLike, index_of
from eval.analysis.criteria import updated_criteria
from eval.analysis.gates import BUILT_IN_GATES
from eval.generation import hosts
from eval.generation.grid import GridLike
from eval.generation.plan import Plan, make_plan
from eval.generation.speaking import as_stored
from eval.generation.systems import Item
from eval.names import digest, file_stem
from eval.records import Criteria, Evaluation, Run, Utterance
from eval.results import Results, load_results, summarise_into
from eval.scoring.judges import Judge, judge_for
from eval.scoring.metrics import Measure, MetricsLike, measures_for, needs_reference
from eval.scoring.protocols import protocol_named
from eval.scoring.scorer import copy_values, score
from eval.sets import select
from eval.storage.folder import check_may_write, opened
from eval.storage.journal import StoredClip
from eval.storage.results_file import latest_in
from eval.storage.reuse import StoredWork


@watching()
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
        out: The results folder, by default a temporary one. Only the clips it lacks are spoken.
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
        audio_dir: A folder with `ID.wav` for each sentence, from any system.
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
    if out is not None:
        check_may_write(Path(out).expanduser(), sentences)
    protocol_named(protocol)
    measures = measures_for(metrics, similarity)
    criteria = updated_criteria(
        Criteria(required_gates=list(BUILT_IN_GATES) if require_gates else []),
        measures,
        gates=gates,
        rank_by=rank_by,
        strict=strict,
        max_cer=max_cer,
        anchors=anchors,
    )
    listener = judge_for(judge, sentence_set.language, tts)
    plan = make_plan(
        tts,
        sentence_set,
        grid,
        seeds,
        options,
        judge=listener,
        batch_size=batch_size,
        audio_dir=audio_dir,
    )
    target = None if target_voice is None else read_clip(target_voice, math.inf)
    driver = Driver(plan, listener, protocol, measures, target, progress)
    driver.prepare()
    baseline_index = plan.grid.baseline if baseline is None else index_of(plan.cells, baseline)

    folder, owner = _choose_folder(out, under, driver.folder_name)
    check_may_write(folder)
    hosts.check_agree(driver.folder_name)
    if not is_leader():
        hosts.follow(plan, folder, driver.speak_and_score)
        meet("written")
        return load_results(folder)
    with opened(folder, reuse) as store:
        results = summarise_into(store, driver.evaluate(store, criteria, baseline_index), owner)
    meet("written")
    return results


def _choose_folder(out: StrPath | None, under: StrPath | None, name: str) -> tuple[Path, object]:
    """The results folder, and for a temporary one the object that keeps it alive."""
    if out is not None:
        return Path(out).expanduser(), None
    if under is not None:
        return Path(under).expanduser() / name, None
    if jax.process_count() > 1:
        raise InputError("on several hosts, give as `out` a folder that they share")
    temporary = _TemporaryFolder()
    return temporary.path, temporary


class _TemporaryFolder:
    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="audex-eval-"))
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


@dataclass
class Driver:
    """Speaks and scores a plan."""

    plan: Plan
    judge: Judge
    protocol: str
    measures: dict[str, Measure]
    target_voice: Audio | None
    progress: bool

    def prepare(self) -> None:
        """Fail now on whatever would fail later."""
        systems, sentences = self.plan.systems, self.plan.sentences.sentences
        for system in systems:
            system.prepare(sentences)
        references = (system.reference(row) for system, row in product(systems, sentences))
        if needs_reference(self.measures) and not (self.target_voice or any(references)):
            raise InputError(
                "similarity needs reference clips: in the manifest, as ref_audio or as target_voice"
            )
        for measure in self.measures.values():
            measure.metric.prepare()
        self.judge.prepare()

    @cached_property
    def folder_name(self) -> str:
        """A name after the settings. Stored folders are found by it, so it cannot change."""
        plan, similarity = self.plan, self.measures.get("similarity")
        identity: dict[str, Any] = {
            "model": vars(plan.model),
            "set": vars(plan.sentences.info),
            "judge": {"name": self.judge.info.name, "revision": self.judge.info.revision},
            "protocol": self.protocol,
            "similarity": similarity and similarity.description,
            "settings": [cell.settings for cell in plan.cells],
            "seeds": list(plan.grid.seeds),
        }
        if plan.cells[0].variants:
            identity["variants"] = [(cell.variants, vars(cell.system)) for cell in plan.cells]
        stem = file_stem(Path(plan.sentences.name).stem)
        return f"{stem}-{digest(json.dumps(identity).encode())[:8]}"

    def evaluate(self, store: StoredWork, criteria: Criteria, baseline: int) -> Evaluation:
        """Do whatever the store lacks."""
        plan, seeds = self.plan, list(self.plan.grid.seeds)
        hosts.gather(store)
        runs = plan.laid_out(store)
        earlier = latest_in(store.folder)
        if earlier:
            self._keep_built_in_metrics(earlier, store.folder)
        hosts.lead(plan, runs, store, self.speak_and_score)
        utterances = self.speak_and_score(store, list(chain(*runs)))
        measures = {name: measure.info for name, measure in self.measures.items()}
        if earlier:
            for name in sorted(earlier.measures.keys() - measures):
                copy_values(store, name, earlier.utterances, utterances)
            measures = earlier.measures | measures

        rtf, compile_seconds = _speed([store.clips[utterance.audio] for utterance in utterances])
        places = product(range(len(plan.cells)), seeds)
        by_run = zip(places, chunked(utterances, len(runs[0])), strict=True)
        return Evaluation(
            model=plan.model,
            set=plan.sentences.info,
            seeds=seeds,
            judge=self.judge.info,
            protocol=self.protocol,
            measures=measures,
            target_voice=store.put_reference(self.target_voice) if self.target_voice else None,
            versions=_versions(),
            device=f"{jax.device_count()} x {jax.devices()[0].device_kind}",
            rtf=rtf,
            compile_seconds=compile_seconds,
            baseline=baseline,
            criteria=criteria,
            cells=plan.cells,
            runs=[Run(cell=cell, seed=seed, utterances=spoken) for (cell, seed), spoken in by_run],
        )

    def _keep_built_in_metrics(self, earlier: Evaluation, folder: Path) -> None:
        if earlier.target_voice and not (self.target_voice or needs_reference(self.measures)):
            self.target_voice = folder / earlier.target_voice
        built_in = {name: info.built_in for name, info in earlier.measures.items() if info.built_in}
        self.measures = measures_for(built_in, None) | self.measures

    def speak_and_score(self, store: StoredWork, items: Sequence[Item]) -> list[Utterance]:
        utterances, references = {}, {}  # the paths of reference clips, by their ids

        def as_spoken() -> Iterator[Utterance]:
            for item in as_stored(store, items):
                voice = self.target_voice or item.system.reference(item.sentence)
                if voice and id(voice) not in references:
                    references[id(voice)] = store.put_reference(voice)
                utterances[item] = _utterance(
                    item, store.clips[item.path], references.get(id(voice))
                )
                yield utterances[item]

        spoken = tqdm(as_spoken(), "speaking", len(items), unit="clip", disable=not self.progress)
        score(spoken, self.judge, self.measures, store, self.progress)
        return [utterances[item] for item in items]


def _utterance(item: Item, clip: StoredClip, reference: str | None) -> Utterance:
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


def _versions() -> dict[str, str]:
    libraries = installed(("jax", "jaxlib", "flax", "jiwer", "tokenizers"))
    return {"audex-jax": audex_jax.__version__, "python": platform.python_version(), **libraries}


def _speed(clips: Sequence[StoredClip]) -> tuple[float | None, float | None]:
    """The real-time factor, and the seconds of compiling that it leaves out."""
    timings = [audex_jax.Timing(**clip.timing) for clip in clips if clip.timing]
    if not timings:
        return None, None
    timing, seconds = sum(timings, audex_jax.Timing()), sum(c.seconds for c in clips if c.timing)
    return (timing.total - timing.compile) / seconds, timing.compile
