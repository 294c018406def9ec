"""The worst utterances of an evaluation, with their errors marked, for its page."""

import base64
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from more_itertools import roundrobin, unique_everseen

from audex_jax.audio.clips import read_audio
from audex_jax.audio.writing import encode_audio
from audex_jax.text.protocols import protocol_named
from eval.analysis.cells import Cell
from eval.analysis.summary import Summary
from eval.records import Utterance

MAX_SHOWN = 20


class FaultyTake(NamedTuple):
    """An utterance that has an error or a flag, and where it comes from."""

    utterance: Utterance
    cell_label: str
    run_seed: int | None


@dataclass(frozen=True)
class ShownTake:
    """A faulty take with all that the page shows of it."""

    take: FaultyTake
    word_runs: list[tuple[str, str]]  # each is `same`, `missed` or `extra`, and then its words
    wav_base64: str


def worst_takes(summary: Summary, folder: Path) -> list[ShownTake]:
    """The takes to show, the worst first."""
    protocol = protocol_named(summary.evaluation.protocol)
    language = summary.evaluation.set.language
    shown = []
    for take in _choose_takes(summary.cells):
        reference = protocol.words(take.utterance.text, language)
        hypothesis = protocol.words(take.utterance.transcript, language)
        samples, rate = read_audio(folder / take.utterance.audio)
        wav_base64 = base64.b64encode(encode_audio(samples, rate)).decode()
        shown.append(ShownTake(take, list(_align_words(reference, hypothesis)), wav_base64))
    return shown


def _choose_takes(cells: list[Cell]) -> list[FaultyTake]:
    """Let the cells take turns, the worst cell first, so that a broken one cannot fill the list."""
    by_cell = [takes for takes in map(_faulty_takes, cells) if takes]
    by_cell.sort(key=lambda takes: _badness(takes[0]))
    in_turns = roundrobin(*reversed(by_cell))
    distinct = unique_everseen(
        in_turns, key=lambda take: (take.utterance.id, take.utterance.transcript)
    )
    return sorted(islice(distinct, MAX_SHOWN), key=_badness, reverse=True)


def _faulty_takes(cell: Cell) -> list[FaultyTake]:
    """The worst take of each sentence in a cell, the worst of them first."""
    label = cell.label
    takes = []
    for run in cell.runs:
        for utterance in run.utterances:
            if utterance.metrics["cer"] or utterance.flags:
                takes.append(FaultyTake(utterance, label, run.seed))
    takes.sort(key=_badness, reverse=True)
    one_per_sentence = unique_everseen(takes, key=lambda take: take.utterance.id)
    return list(islice(one_per_sentence, MAX_SHOWN))


def _badness(take: FaultyTake) -> tuple[float, bool]:
    return take.utterance.metrics["cer"], bool(take.utterance.flags)


def _align_words(reference: list[str], hypothesis: list[str]) -> Iterator[tuple[str, str]]:
    """Yield runs of words, each marked `same`, `missed` or `extra`."""
    import jiwer

    alignment = jiwer.process_words(" ".join(reference), " ".join(hypothesis)).alignments[0]
    for chunk in alignment:
        reference_words = " ".join(reference[chunk.ref_start_idx : chunk.ref_end_idx])
        hypothesis_words = " ".join(hypothesis[chunk.hyp_start_idx : chunk.hyp_end_idx])
        if chunk.type == "equal":
            yield "same", reference_words
        if chunk.type in ("substitute", "delete"):
            yield "missed", reference_words
        if chunk.type in ("substitute", "insert"):
            yield "extra", hypothesis_words
