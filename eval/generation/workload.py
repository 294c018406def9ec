"""What an evaluation will speak first, so that its programs compile while the model loads."""

from collections.abc import Iterator
from itertools import islice, product
from typing import Any

from audex_jax import TTS
from audex_jax.options.schema import KNOWN, NOT_SETTINGS, Options
from eval.generation.grid import GridLike, make_grid
from eval.generation.model import HELD_REQUESTS, EngineSystem
from eval.sets import SentenceSet


def first_requests(
    tts: TTS, sentences: SentenceSet, grid: GridLike, flags: dict[str, Any]
) -> Iterator[Options]:
    """The first group of requests that a command's `flags` lead to in an empty folder."""
    options = {name: flags[name] for name in (*KNOWN, *NOT_SETTINGS) if flags.get(name) is not None}
    model = EngineSystem(tts, options, sentences.language)
    cells = make_grid(lambda _: model, grid, flags["seeds"], options)
    spoken = product(cells.cells, cells.seeds, sentences.sentences)
    for cell, _, sentence in islice(spoken, HELD_REQUESTS):
        request = model.request(sentence, cell.settings)
        if sentence.ref_audio:
            request["ref_audio"] = sentence.ref_audio
        yield request
