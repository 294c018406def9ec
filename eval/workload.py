"""What an evaluation will speak first, so that its programs compile while the model loads."""

from collections.abc import Iterator
from itertools import islice, product
from typing import Any

from audex_jax import TTS
from audex_jax.options.schema import KNOWN, NOT_SETTINGS, Options
from eval.grid import GridLike, make_grid
from eval.judges import judge_for
from eval.sets import SentenceSet
from eval.systems import HELD_REQUESTS, Item, Model


def first_requests(
    tts: TTS, chosen: SentenceSet, grid: GridLike, flags: dict[str, Any]
) -> Iterator[Options]:
    """The first group of requests that a command's `flags` lead to in an empty folder."""
    judge = judge_for(flags["judge"], chosen.language, tts)
    options = {name: flags[name] for name in (*KNOWN, *NOT_SETTINGS) if name in flags}

    def model_for(fixed: Options) -> Model:
        return Model(tts, fixed, judge, chosen.language, flags["batch_size"])

    cells = make_grid(model_for, grid, flags["seeds"], options)
    spoken = product(cells.cells, cells.seeds, chosen.sentences)
    for (model, settings, _), seed, sentence in islice(spoken, HELD_REQUESTS):
        assert isinstance(model, Model)
        request = model.request(Item(model, sentence, settings | {"seed": seed}, path=""))
        if sentence.ref_audio:
            request["ref_audio"] = sentence.ref_audio
        yield request
