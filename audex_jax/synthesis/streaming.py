"""Audio and text in chunks, each as soon as nothing can change it."""

from collections.abc import Generator, Iterator
from typing import Any, Self, TypeVar

from audex_jax.audio.resampling import Samples
from audex_jax.engine.loop import Chunk, Engine, EngineRequest, Failed, Finished, TextChunk
from audex_jax.synthesis.chat import Reply
from audex_jax.synthesis.speech import Speech

T = TypeVar("T")


class _Stream(Iterator[T]):
    """The chunks of one request, which an engine of its own generates as they are read."""

    def __init__(self, engine: Engine, request: EngineRequest, sample_rate: int) -> None:
        self.sample_rate = sample_rate
        # The generator must not refer to the stream, so that dropping that frees the engine.
        self._finished: list[Any] = []
        self._chunks = _generate_chunks(engine, request, self._finished)

    def __next__(self) -> T:
        return next(self._chunks)

    def close(self) -> None:
        """Stop generating and free the request's state."""
        self._chunks.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class SpeechStream(_Stream[Samples]):
    """Float32 chunks that add up to the whole audio. `speech` is set once they have all come."""

    @property
    def speech(self) -> Speech | None:
        return self._finished[0] if self._finished else None


class ChatStream(_Stream[str | Samples]):
    """Strings that add up to the answer, and then its audio. `reply` is set once all have come."""

    @property
    def reply(self) -> Reply | None:
        return self._finished[0] if self._finished else None


def _generate_chunks(
    engine: Engine, request: EngineRequest, finished: list[Any]
) -> Generator[Any, None, None]:
    """Yield a request's audio and text, and put its result in `finished`."""
    engine.add(request)
    while not finished:
        events = engine.step()
        finished += [event.result for event in events if isinstance(event, Finished)]
        for event in events:
            if isinstance(event, Failed):
                raise event.error
            if isinstance(event, Chunk):
                yield event.audio
            elif isinstance(event, TextChunk):
                yield event.text
