"""What an evaluation will speak first, so that its programs compile while the model loads."""

from collections.abc import Iterable, Iterator
from itertools import islice, product

from audex_jax import TTS
from audex_jax.options.schema import Options
from eval.generation.grid import GridLike, build_grid
from eval.generation.model import MAX_QUEUED_REQUESTS, EngineSystem
from eval.sets import SentenceSet


def first_requests(
    tts: TTS,
    sentences: SentenceSet,
    grid: GridLike,
    seeds: int | Iterable[int] | None,
    options: Options,
) -> Iterator[Options]:
    """The first group of requests that these arguments lead to in an empty folder."""
    system = EngineSystem(tts, options, sentences.language)
    full_grid = build_grid(lambda _: system, grid, seeds, options)
    combinations = product(full_grid.cells, full_grid.seeds, sentences.sentences)
    for cell, _seed, sentence in islice(combinations, MAX_QUEUED_REQUESTS):
        arguments = system.speak_arguments(sentence, cell.settings)
        if sentence.ref_audio:
            arguments["ref_audio"] = sentence.ref_audio
        yield arguments
