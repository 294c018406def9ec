"""Audio in chunks, each as soon as its frames are settled."""

from collections.abc import Generator, Iterator
from typing import Self

from audex_jax.audio.clips import Samples
from audex_jax.engine.loop import Chunk, Engine, Failed, Finished
from audex_jax.synthesis.requests import SpeechRequest
from audex_jax.synthesis.speech import Speech


class SpeechStream(Iterator[Samples]):
    """Float32 chunks that add up to the whole audio. `speech` is set once they have all come."""

    def __init__(self, request: SpeechRequest) -> None:
        self.sample_rate = request.decoder.config.sample_rate
        self._finished: list[Speech] = []
        self._chunks = _chunks(request, self._finished)

    @property
    def speech(self) -> Speech | None:
        return self._finished[0] if self._finished else None

    def __next__(self) -> Samples:
        return next(self._chunks)

    def close(self) -> None:
        """Stop generating and free the request's state."""
        self._chunks.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _chunks(request: SpeechRequest, finished: list[Speech]) -> Generator[Samples, None, None]:
    engine = Engine(request.runtime)
    engine.add(request)
    while not finished:
        events = engine.step()
        finished += [event.result for event in events if isinstance(event, Finished)]
        for event in events:
            if isinstance(event, Failed):
                raise event.error
            if isinstance(event, Chunk):
                yield event.audio
