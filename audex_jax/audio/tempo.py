"""Faster or slower speech at the same pitch, through FFmpeg's `atempo`."""

from contextlib import suppress
from typing import Any

import av
import numpy as np
from av.filter import Graph

from audex_jax.audio.resampling import Samples


class Tempo:
    """Stretches one clip, chunk by chunk."""

    def __init__(self, speed: float, rate: int) -> None:
        self._rate = rate
        self._graph = None if speed == 1 else _build_graph(speed, rate)

    def chunk(self, samples: Samples, is_last: bool = False) -> Samples:
        """Take the clip's next samples, and return the stretched ones that are ready."""
        if self._graph is None:
            return samples
        if len(samples):
            frame = av.AudioFrame.from_ndarray(np.array([samples], np.float32), "flt", "mono")
            frame.sample_rate = self._rate
            self._graph.push(frame)
        if is_last:
            self._graph.push(None)
        ready = [samples[:0]]
        with suppress(av.BlockingIOError, av.EOFError):
            while True:
                ready.append(self._graph.pull().to_ndarray()[0])
        return np.concatenate(ready)


def _build_graph(speed: float, rate: int) -> Any:
    graph = Graph()
    stages = [speed] if 0.5 <= speed <= 2 else [speed**0.5] * 2  # one filter's best range
    source = graph.add_abuffer(sample_rate=rate, format="flt", layout="mono")
    filters = [graph.add("atempo", str(stage)) for stage in stages]
    graph.link_nodes(source, *filters, graph.add("abuffersink")).configure()
    return graph
