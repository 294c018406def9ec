"""Turning rows into the examples that the model learns from."""

from collections.abc import Iterable, Sequence

from tqdm import tqdm

from audex_jax.api.tts import TTS
from audex_jax.common.caching import content_digest
from audex_jax.common.errors import located
from audex_jax.options.schema import Options
from audex_jax.scoring.examples import Example
from audex_jax.training.rows import TrainingRow


def build_examples(tts: TTS, row: TrainingRow, default_voice: Options) -> list[Example]:
    """An example for each piece of a row's speech. By default its end is learnt too."""
    with located(row.origin):
        options = {"ends": True} | row.resolve_options(default_voice, tts)
        return tts.examples(row.text, row.spoken, **options)


def digest_examples(examples: Iterable[Example]) -> str:
    """A digest of what the model sees of `examples`, by which a resumed run knows its data."""
    return content_digest([(example.rows, example.ends) for example in examples])[:16]


def with_progress_bar(rows: Sequence[TrainingRow], progress: bool) -> Iterable[TrainingRow]:
    """`rows`, with a bar that appears if preparing them takes more than a second."""
    return tqdm(rows, desc="preparing", unit="row", disable=not progress or not rows, delay=1)
