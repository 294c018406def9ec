"""Networks that turn frames into sound, and sound into frames."""

from collections.abc import Hashable
from typing import Any, Protocol

from jaxtyping import Array, Bool, Float, Int, PyTree, Shaped


class CodecConfig(Protocol):
    """The sizes that every codec's config gives."""

    @property
    def sample_rate(self) -> int: ...

    @property
    def lookahead(self) -> int:
        """How many later frames must be known before a frame's samples can be decoded."""

    @property
    def codebooks(self) -> int: ...

    @property
    def codebook_size(self) -> int | None:
        """The entries in a codebook, or None if a frame is a vector of `codebooks` floats."""

    @property
    def hop(self) -> int:
        """Samples for each frame."""


class Codec(Hashable, Protocol):
    """A Linen module that decodes a stream exactly. Whole decoding is `push` with `final` set.

    A class sets `tolerates_tf32` if that rounding keeps its audio within 50 dB of float32.
    """

    @property
    def config(self) -> CodecConfig: ...

    def init_state(self, slots: int, capacity: int) -> PyTree[Array]:
        """The state before any frame, with room for `capacity` frames if it needs room."""

    def push(
        self,
        state: Any,
        frames: Shaped[Array, "B T K"],
        n_valid: Int[Array, " B"],
        final: Bool[Array, " B"],
    ) -> tuple[Any, Float[Array, "B samples"], Int[Array, " B"]]:
        """Take more frames. Returns the next state, the finished samples, and their count."""

    def apply(self, *args: Any, **kwargs: Any) -> Any: ...
