"""An evaluation from start to finish: speak, listen, score, gate and report."""

import json
import math
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable
from functools import cache, partial
from pathlib import Path
from typing import Any

import jax

import audex_jax
from audex_jax.audio.clips import Audio, read_clip
from audex_jax.checkpoint.fingerprints import fingerprint_in
from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath, locked_folder, write_whole
from audex_jax.common.hosts import meet, watching
from audex_jax.metrics.similarity import Embed
from audex_jax.options.schema import Options, optional_count
from audex_jax.recognition.whisper import DEFAULT_WHISPER
from audex_jax.synthesis.scorers import Listen
from eval import hosts, layout
from eval.conclusion import Criteria, conclude
from eval.evaluation import Evaluation
from eval.grid import Grid, GridLike, Setting, make_grid
from eval.journal import Function, Journal, digest
from eval.judges import Judge, judge_for
from eval.measures import Measures, MetricsLike
from eval.results import Results, load_results
from eval.sets import SentenceSet, select
from eval.systems import AudioFolder, FunctionSystem, Model, System

Identity = dict[str, Any]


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
        anchors: The file of CERs that the anchor gate compares with.
        strict: Fail the guidance gate whenever guided speech is worse than unguided.
        batch_size: The most requests that run at once.
        progress: Whether to show progress bars.
        format: Of a manifest that could mean two things, such as `ljspeech` or `lines`.
        text_column: The name of the column that holds the text, or its number from 1.
        encoding: Of a manifest that is not Unicode, such as `cp1250`.
        **options: Other options of `speak`, `hooks` among them, which stay fixed.
    """
    chosen = select(
        sentences,
        language=language,
        limit=limit,
        distinct=distinct,
        references=references,
        format=format,
        text_column=text_column,
        encoding=encoding,
    )
    listener = judge_for(judge, chosen.language, tts)
    measures = Measures.of(listener, metrics, similarity)
    criteria = Criteria.of(measures.metrics, protocol, gates, rank_by, strict, anchors)
    base: System | None
    if audio_dir is None:
        system_for = _system_maker(tts, chosen, listener, optional_count("batch_size", batch_size))
        cells = make_grid(system_for, grid, seeds, options)
        base = None if tts is None else system_for(options)
        _check_voices_are_used(cells, chosen, base)
    elif tts is not None:
        raise InputError("give either a model from audex_jax.load, or None and audio_dir")
    elif grid or seeds or any(value is not None for value in options.values()):
        raise InputError("stored audio has no settings or seeds to choose")
    else:
        base = AudioFolder(audio_dir, chosen.sentences)
        cells = Grid((Setting(base, {}, {}),), (None,))
    target = None if target_voice is None else read_clip(target_voice, math.inf)
    evaluation = Evaluation(chosen, cells, measures, target, progress)
    evaluation.prepare()

    description = base.description if base else {"name": "several systems", "revision": None}
    identity = _identity(description, evaluation, protocol)
    place = partial(_place, out, under, chosen.name)
    if isinstance(base, Model):
        identity = _as_begun(identity, base.tts.fingerprints(options.get("hooks")), place)
    if (folder := place(identity)) is None and jax.process_count() > 1:
        raise InputError("on several hosts, give as `out` a folder that they share")
    temporary = None
    if folder is None:
        folder = (temporary := _TemporaryFolder()).path

    hosts.check_agree(identity)
    if jax.process_index() > 0:
        hosts.follow(evaluation, folder)
        meet("written")
        return load_results(folder)
    # A folder of audio may grow, so its files are compared one by one.
    model = {"name": description["name"]} if audio_dir is not None else identity["model"]
    with locked_folder(folder, "evaluation"):
        names = layout.Layout(folder, model, chosen.language, chosen.rows)
        with (journal := Journal(folder)).following(evaluation.functions):
            runs = evaluation.laid_out(names, journal, description)
            hosts.lead(evaluation, journal, runs)
            record = {name: identity[name] for name in ("model", "set", "seeds")}
            record |= measures.described({}) | evaluation.complete(journal, runs)
        record = conclude(record, criteria, folder)
        write_whole(folder / "sentences.lst", _seed_tts_list(chosen, names))
    meet("written")
    return Results(record, folder, temporary)


class _TemporaryFolder:
    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="audex-eval-"))
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


def _system_maker(
    tts: Any, chosen: SentenceSet, judge: Judge, batch_size: int | None
) -> Callable[[Options], System]:
    load, adapted = cache(audex_jax.load), cache(audex_jax.TTS.with_adapter)

    def system_for(given: Options) -> System:
        options = dict(given)
        model, adapter = options.pop("model", None) or tts, options.pop("adapter", None)
        if "model" in given and isinstance(model, str | os.PathLike):
            model = load(os.fspath(model))
        if isinstance(model, audex_jax.TTS):
            model = model if adapter is None else adapted(model, adapter)
            return Model(model, options, judge, chosen.language, batch_size)
        if not callable(model):
            raise InputError(
                "give either a model from audex_jax.load, a function, or None and audio_dir"
            )
        return FunctionSystem(model, options)

    return system_for


def _check_voices_are_used(grid: Grid, chosen: SentenceSet, base: System | None) -> None:
    def voice(system: System) -> list[int]:
        return [id(system.options.get(name)) for name in ("speaker", "ref_audio")]

    models = [cell.system for cell in grid.cells if isinstance(cell.system, Model)]
    is_swept = any(voice(own) != voice(base or models[0]) for own in models)
    if is_swept and any(sentence.ref_audio for sentence in chosen.sentences):
        raise InputError("the manifest's clips would replace the voices; --no-refs leaves them out")


def _identity(model: dict[str, Any], evaluation: Evaluation, protocol: str) -> Identity:
    """What names a folder under `under`. It is stored in those names, and so cannot change."""
    described, cells = evaluation.measures.described({}), evaluation.grid.cells
    identity = {
        "model": model,
        "set": evaluation.set.description,
        "judge": described["judge"],
        "protocol": protocol,
        "similarity": described["similarity"],
        "settings": [cell.settings for cell in cells],
        "seeds": list(evaluation.grid.seeds),
    }
    if cells[0].variants:
        identity["variants"] = [(cell.variants, cell.system.description) for cell in cells]
    return identity


def _place(
    out: StrPath | None, under: StrPath | None, name: str, identity: Identity
) -> Path | None:
    if out is not None or under is None:
        return None if out is None else Path(out).expanduser()
    stem = layout.file_stem(Path(name).stem)
    return Path(under).expanduser() / f"{stem}-{digest(json.dumps(identity).encode())[:8]}"


def _as_begun(
    identity: Identity, fingerprints: list[str], place: Callable[[Identity], Path | None]
) -> Identity:
    """`identity`, with an earlier version's fingerprint if there is work under that to resume."""
    for fingerprint in fingerprints:
        begun = identity | {"model": identity["model"] | {"fingerprint": fingerprint}}
        if (folder := place(begun)) and fingerprint_in(folder / layout.FILE, [fingerprint]):
            return begun
    return identity


def _seed_tts_list(chosen: SentenceSet, names: layout.Layout) -> str:
    """The list that seed-tts-eval's scorer takes, with the ids that the WAVs are named by."""
    lines = []
    for stem, row in zip(map(names.stem_of, chosen.rows), chosen.sentences, strict=True):
        clip = row.ref_audio
        reference = [row.ref_text or "", str(clip.resolve())] if isinstance(clip, Path) else []
        fields = (re.sub(r"[|\r\n]+", " ", field) for field in (stem, *reference, row.text))
        lines.append("|".join(fields) + "\n")
    return "".join(lines)
