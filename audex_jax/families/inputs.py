"""What a family makes its prompts from: voices, clips and conversations."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Float

from audex_jax.audio.frames import Frames
from audex_jax.audio.resampling import Samples
from audex_jax.data.voices import Voice
from audex_jax.options.speech import SpeechOptions
from modeling.weights import Params

# Returns the module and the parameters of a network by its name, and loads them on first use.
LoadNetwork = Callable[[str], tuple[Any, Params]]
AudioEmbeddings = Float[np.ndarray, "T D"]  # what stands for a clip in a prompt


@dataclass(frozen=True)
class Conditions:
    """What a prompt for speech holds besides its text."""

    voices: tuple[Voice, ...] = ()
    earlier: tuple[Voice, ...] = ()  # the pieces of this text that have been spoken
    options: SpeechOptions = field(default_factory=SpeechOptions)
    branches: int = 1


@dataclass(frozen=True)
class Reference:
    """A clip to clone or to score, at its own rate, and what the user says about it."""

    samples: Samples
    rate: int
    text: str = ""
    words: Any = None
    has_embedding: bool = False  # the user gave one, so none need be computed
    frames: Frames | None = None  # if the clip was decoded from these


@dataclass(frozen=True)
class Turn:
    """One message of a conversation."""

    role: str
    parts: tuple[str | AudioEmbeddings, ...]

    @property
    def has_audio(self) -> bool:
        return not all(isinstance(part, str) for part in self.parts)

    @property
    def is_only_audio(self) -> bool:
        return self.has_audio and not any(isinstance(part, str) for part in self.parts)
