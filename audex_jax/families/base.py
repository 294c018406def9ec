"""What a family provides on the host. Its work on the device is a `sampling.step.Task`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Generic, NoReturn, Self, TypeVar

from audex_jax.audio.clips import Audio, Samples, read_clip
from audex_jax.audio.resampling import sinc_resample
from audex_jax.checkpoint.network import Network
from audex_jax.checkpoint.repository import Repository
from audex_jax.engine.decoding import Frames
from audex_jax.engine.jobs import Prompt
from audex_jax.engine.options import Options
from audex_jax.errors import InputError
from audex_jax.files import StrPath
from audex_jax.recognition.whisper import DEFAULT_WHISPER
from audex_jax.text.splitting import split_text
from audex_jax.text.tokenizer import PromptTokenizer
from audex_jax.voice import Voice
from modeling.codecs import CodecConfig
from modeling.config import LayerConfig, LMConfig
from modeling.weights import Params
from sampling.step import Rows, Task

# From a network's name to its module and parameters, which are loaded when first asked for.
Loaded = Callable[[str], tuple[Any, Params]]


@dataclass(frozen=True)
class Guidance:
    """The values of `cfg_scale` that an evaluation compares."""

    unguided: float
    guided: float


@dataclass(frozen=True)
class ModelConfig:
    lm: LMConfig
    codec: CodecConfig
    max_context: int
    piece_chars: int  # long text is cut into pieces of about this many characters

    def with_layers(self, change: Callable[[LayerConfig], LayerConfig]) -> Self:
        """A copy in which each layer of the backbone has been through `change`."""
        layers = tuple(map(change, self.lm.backbone.layers))
        return replace(self, lm=replace(self.lm, backbone=replace(self.lm.backbone, layers=layers)))


def read_piece_chars(repository: Repository, default: int) -> int:
    if not repository.has("config.json"):
        return default
    return repository.config().section("audex_jax").size("piece_chars", default, low=16)


Config = TypeVar("Config", bound=ModelConfig)


@dataclass(frozen=True)
class Family(ABC, Generic[Config]):
    """A checkpoint's configs and tokenizer. It holds no weights, and opening it reads none."""

    name: ClassVar[str]
    guidance: ClassVar[Guidance | None] = None
    codec_network: ClassVar[str] = "codec"
    max_clip_seconds: ClassVar[float] = 100
    max_reference_seconds: ClassVar[float] = 100

    repository: Repository
    config: Config
    tokenizer: PromptTokenizer
    # The Whisper that times a reference clip's words, for a family that needs them.
    aligner: StrPath = field(default=DEFAULT_WHISPER, kw_only=True)

    @classmethod
    @abstractmethod
    def recognises(cls, repository: Repository) -> bool: ...

    @classmethod
    @abstractmethod
    def open(cls, repository: Repository, codec_source: StrPath | None) -> Self: ...

    @abstractmethod
    def network(self, name: str) -> Network:
        """`lm`, `codec`, or any other network that the family asks `Loaded` for."""

    @property
    @abstractmethod
    def task(self) -> Task: ...

    @abstractmethod
    def defaults(self, given: Options) -> Options:
        """A value for every option that the family honours."""

    @abstractmethod
    def prompt(self, text: str, voice: Voice | None, lanes: int) -> Prompt: ...

    @abstractmethod
    def frames(self, rows: Rows) -> Frames:
        """The complete frames in the rows drawn so far. More rows only ever add frames."""

    def split(self, text: str) -> list[str]:
        return split_text(text, self.config.piece_chars)

    def voice_of_first_piece(self, text: str, frames: Frames) -> Voice | None:
        """A voice that keeps the rest of a long text like its first piece."""
        return None

    def finish(self, audio: Samples, options: Options) -> Samples:
        return audio

    def read_clip(self, audio: Audio, max_seconds: float) -> Samples:
        return read_clip(audio, self.config.codec.sample_rate, max_seconds, sinc_resample)

    def encode(self, samples: Samples, loaded: Loaded) -> Frames:
        self.lacks("a speech encoder, so it cannot turn audio into frames")

    def voice_from_clip(self, samples: Samples, text: str, words: Any, loaded: Loaded) -> Voice:
        return Voice(self.name, self.encode(samples, loaded), text)

    def for_sounds(self) -> "Family[Any]":
        self.lacks("a way to make sounds")

    def listening(self, audio: Audio, question: str | None, loaded: Loaded) -> tuple[Task, Prompt]:
        self.lacks("a way to listen")

    def words_of(self, reply: str) -> str:
        """The transcript within a reply to a request for one."""
        return reply

    def lacks(self, what: str) -> NoReturn:
        raise InputError(f"{self.repository.name} does not have {what}")
