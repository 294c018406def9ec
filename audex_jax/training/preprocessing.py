"""Turning rows into the examples that the model learns from."""

from dataclasses import replace
from typing import NamedTuple

from audex_jax.api.tts import TTS
from audex_jax.common.errors import InputError
from audex_jax.options.schema import Options
from audex_jax.scoring.examples import Example
from audex_jax.training.rows import TrainingRow


class ExamplePair(NamedTuple):
    """Two takes of one text, as examples to learn from."""

    preferred: Example
    rejected: Example


def build_examples(tts: TTS, row: TrainingRow, default_voice: Options) -> list[Example]:
    """An example for each piece of a row's speech. By default its end is learnt too."""
    options = {"ends": True} | row.resolve_options(default_voice, tts)
    return tts.examples(row.text, row.spoken, **options)


def build_pair(tts: TTS, row: TrainingRow, default_voice: Options) -> ExamplePair:
    """The examples of a row's preferred and rejected takes."""
    examples = []
    for take in row.takes:
        example, *more_pieces = build_examples(tts, replace(row, spoken=take), default_voice)
        if more_pieces:
            raise InputError("a take of a pair must be one piece")
        # Both are scored raw, whatever temperature or guidance they were sampled with.
        examples.append(replace(example, settings={}))
    return ExamplePair(*examples)
