"""An evaluation from start to finish: speak, listen, score, gate and report."""

import json
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import jax

import audex_jax
from audex_jax.checkpoint.fingerprints import fingerprint_in
from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath, write_json
from audex_jax.options.schema import optional_count
from audex_jax.recognition.whisper import DEFAULT_WHISPER
from audex_jax.synthesis.takes import Listen
from eval import gates, hosts, reports
from eval.evaluation import Evaluation
from eval.grid import Grid, make_grid
from eval.journal import IDENTITY_FILE, RESULTS_FILE, digest, file_stems, open_journal
from eval.judges import Embed, Similarity, judge_for
from eval.protocols import protocol_named
from eval.results import Results, load_results
from eval.sets import select
from eval.systems import AudioFolder, Model, System

Identity = dict[str, Any]


def run(
    tts: audex_jax.TTS | None,
    sentences: StrPath | Iterable[Any] = "en-24",
    *,
    grid: Mapping[str, Any] | None = None,
    seeds: int | Iterable[int] | None = None,
    out: StrPath | None = None,
    under: StrPath | None = None,
    judge: StrPath | audex_jax.Whisper | Listen = DEFAULT_WHISPER,
    protocol: str = "default",
    language: str | None = None,
    limit: int | None = None,
    distinct: bool = False,
    references: bool = True,
    audio_dir: StrPath | None = None,
    similarity: StrPath | Embed | None = None,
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
        tts: The model, or None to evaluate the files in `audio_dir`.
        sentences: The name of a set, a manifest, or a list of texts or of dicts.
        grid: From options to the values to sweep. By default the model speaks unguided and guided.
        seeds: How many seeds each cell gets, or which.
        out: The results folder. Work in it is resumed. By default it is a temporary one.
        under: A folder in which to name one after the settings, instead of `out`.
        judge: A Whisper or its name, `self`, or a function of `(samples, sample_rate)`.
        protocol: How texts are normalised and errors averaged; see `docs/evaluation.md`.
        language: Of the sentences, if the set does not say.
        limit: Take only the first so many sentences.
        distinct: Leave out sentences that repeat an earlier one.
        references: Whether to clone the reference clips that a manifest names.
        audio_dir: A folder with `ID.wav` for each sentence, from any system.
        similarity: An ONNX speaker embedder or a function, to measure speaker similarity.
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
    system: System
    if isinstance(tts, audex_jax.TTS) and audio_dir is None:
        hookless = {name: value for name, value in options.items() if name != "hooks"}
        cells = make_grid(tts, grid, seeds, hookless)
        batch_size = optional_count("batch_size", batch_size)
        system = Model(
            tts,
            chosen.sentences,
            options | {"judge": listener.hear_one, "language": chosen.language},
            batch_size,
        )
    elif tts is None and audio_dir is not None:
        if grid or seeds or any(value is not None for value in options.values()):
            raise InputError("stored audio has no settings or seeds to choose")
        system, cells = AudioFolder(audio_dir, chosen.sentences), Grid(({},), (None,))
    else:
        raise InputError("give either a model from audex_jax.load, or None and audio_dir")
    evaluation = Evaluation(
        system,
        chosen,
        cells,
        listener,
        protocol_named(protocol),
        None if similarity is None else Similarity(similarity),
        progress,
    )
    identity, anchors_file = evaluation.identity(), gates.anchors_file(anchors)
    anchor = gates.find_anchor(identity, anchors_file)
    place = partial(_place, out, under, chosen.name)
    if tts is not None:
        identity = _as_begun(identity, tts.fingerprints(options.get("hooks")), place)
    out = place(identity)
    if out is None and jax.process_count() > 1:
        raise InputError("on several hosts, give as `out` a folder that they share")
    folder = out or Path(tempfile.mkdtemp(prefix="audex-eval-"))

    evaluation.prepare()
    if jax.process_index() > 0:
        hosts.do_share(evaluation, folder, identity)
        hosts.meet("written")
        return load_results(folder)
    with open_journal(folder, identity) as journal:
        if jax.process_count() > 1:
            hosts.do_share(evaluation, folder, identity)
        hosts.gather(journal)
        results = Results(evaluation.complete(journal, identity), folder)
        _conclude(results, evaluation, anchor, strict)
    hosts.meet("written")
    if out is None:
        weakref.finalize(results, shutil.rmtree, folder, ignore_errors=True)
    return results


def _place(
    out: StrPath | None, under: StrPath | None, name: str, identity: Identity
) -> Path | None:
    if out is not None or under is None:
        return None if out is None else Path(out).expanduser()
    (stem,) = file_stems([Path(name).stem])
    return Path(under).expanduser() / f"{stem}-{digest(json.dumps(identity).encode())[:8]}"


def _as_begun(
    identity: Identity, fingerprints: list[str], place: Callable[[Identity], Path | None]
) -> Identity:
    """`identity`, with an earlier version's fingerprint if there is work under that to resume."""
    for fingerprint in fingerprints:
        begun = identity | {"model": identity["model"] | {"fingerprint": fingerprint}}
        if (folder := place(begun)) and fingerprint_in(folder / IDENTITY_FILE, [fingerprint]):
            return begun
    return identity


def _conclude(results: Results, evaluation: Evaluation, anchor: float | None, strict: bool) -> None:
    """Add the gates and the cells' figures to the record, and write it with its reports."""
    cells, is_upstream = results.cells, evaluation.protocol.is_strict
    checks = [
        gates.anchor_gate(cells, anchor),
        gates.guidance_gate(cells, evaluation.grid.unguided, strict or is_upstream),
        *[gates.audio_gate(cells)] * is_upstream,
    ]
    runs = results.record.pop("runs")  # the long part goes last
    results.record |= {
        "gates": list(map(asdict, checks)),
        "best": cells.index(results.best) if results.best else None,
        "verdict": str(results.verdict) if len(cells) > 1 else None,
        "cells": list(map(reports.figures, cells)),
        "runs": runs,
    }
    write_json(results.folder / RESULTS_FILE, results.record)
    reports.write_all(results.folder, results.record, cells, results.verdict, evaluation.set)
