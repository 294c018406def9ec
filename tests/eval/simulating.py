"""Evaluations made of given or drawn edit counts, with no audio."""

import numpy as np

from audex_jax.options.presets import Preset
from eval.analysis.statistics import Tally
from eval.analysis.summary import Summary
from eval.records import (
    CellInfo,
    Criteria,
    Evaluation,
    JudgeInfo,
    Run,
    SetInfo,
    SystemInfo,
    Utterance,
)

WORD = 5  # characters
MODEL = SystemInfo("model", "audex")


def run_of(edits, lengths=None, cell=0):
    utterances = []
    for number, (count, length) in enumerate(zip(edits, lengths or [50] * len(edits), strict=True)):
        metrics = {"cer": count / length, "char_edits": count, "chars": length}
        metrics |= {"wer": count / length, "word_edits": count / WORD, "words": length / WORD}
        empty = {
            "seed": 0,
            "audio": "",
            "stop_reason": None,
            "flags": [],
            "takes": [],
            "error": None,
        }
        utterances.append(Utterance(id=str(number), text=str(number), metrics=metrics, **empty))
    return Run(cell=cell, seed=0, utterances=utterances)


def summary_of(*edits, lengths=None, **criteria):
    """A cell for each list of edit counts. The first is unguided, and is the baseline."""
    cells = [
        CellInfo(
            coordinates={"cfg_scale": scale},
            variants={},
            settings={"cfg_scale": scale},
            system=MODEL,
            unguided=1,
            preset=Preset(),
        )
        for scale in range(1, len(edits) + 1)
    ]
    return Summary(
        Evaluation(
            model=MODEL,
            set=SetInfo("set", "en", len(edits[0]), "", ""),
            seeds=[0],
            judge=JudgeInfo("judge", None, "judge"),
            protocol="default",
            measures={},
            versions={},
            device="",
            rtf=None,
            compile_seconds=None,
            baseline=0,
            criteria=Criteria(**criteria),
            cells=cells,
            runs=[run_of(counts, lengths, cell) for cell, counts in enumerate(edits)],
        )
    )


class Corpus:
    """Sentences of 5 to 16 words, whose difficulties have a mean of 1 and a long tail."""

    def __init__(self, rng, sentences):
        self._rng = rng
        self.lengths = (WORD * rng.integers(5, 17, sentences)).tolist()
        self._difficulty = rng.gamma(1, 1, sentences)

    def edits(self, cer):
        """One take of each sentence. A wrong word costs one edit or more, and two on average."""
        wrong_words = self._rng.poisson(cer * self._difficulty * self.lengths / 2)
        further = self._rng.negative_binomial(np.maximum(wrong_words, 1), 0.5)
        return (wrong_words + further * (wrong_words > 0)).tolist()

    def tally(self, cer, seeds=1):
        return Tally.of(
            [run_of(self.edits(cer), self.lengths) for _ in range(seeds)], "cer", "pooled"
        )


def corpora(sentences, trials):
    rng = np.random.default_rng(0)
    return (Corpus(rng, sentences) for _ in range(trials))
