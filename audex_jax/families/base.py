"""What a family provides on the host. Its work on the device is a `sampling.step.Head`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar, Generic, NoReturn, Self, TypeVar

import numpy as np
from jaxtyping import Float

from audex_jax.audio.clips import Audio, Samples
from audex_jax.audio.frames import Frames
from audex_jax.audio.resampling import resample
from audex_jax.checkpoint.formats.orbax_params import OrbaxParams
from audex_jax.checkpoint.hub.repository import Repository
from audex_jax.checkpoint.network import Network
from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath
from audex_jax.data.voices import Voice
from audex_jax.engine.jobs import Prompt
from audex_jax.options.schema import Options
from audex_jax.recognition.whisper import DEFAULT_WHISPER
from audex_jax.text.splitting import split_text
from audex_jax.text.tokenizer import PromptTokenizer
from modeling.codecs import CodecConfig
from modeling.config import LayerConfig, LMConfig
from modeling.weights import Params
from sampling.scoring import ScoredHead
from sampling.step import Head, Rows

PIECE_CHARS = 300  # about 20 s of speech, well within every family's step limit

# From a network's name to its module and parameters, which are loaded when first asked for.
Loaded = Callable[[str], tuple[Any, Params]]
AudioEmbeddings = Float[
    np.ndarray, "T D"
]  # a clip, as the embeddings that stand for it in a prompt


@dataclass(frozen=True)
class Parts:
    """Where to find what is published apart from a model, if not in its usual place."""

    codec: StrPath | None = None
    experts: StrPath | None = None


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


def read_tokenizer(repository: Repository, lm: LMConfig, folder: str = "") -> PromptTokenizer:
    path = repository.file(str(PurePosixPath(folder, "tokenizer.json")))
    return PromptTokenizer(path, lm.vocab_size)


def read_piece_chars(repository: Repository, default: int = PIECE_CHARS) -> int:
    if not repository.has("config.json"):
        return default
    return repository.config().section("audex_jax").size("piece_chars", default, low=16)


@dataclass(frozen=True)
class Reference:
    """A clip to clone, at its own rate, and what the user says about it."""

    samples: Samples
    rate: int
    text: str = ""
    words: Any = None
    has_embedding: bool = False  # the user gave one, so none need be computed
    frames: Frames | None = None  # if the clip was decoded from these


@dataclass(frozen=True)
class Conditions:
    """What a prompt holds besides its text."""

    voices: tuple[Voice, ...] = ()
    earlier: tuple[Voice, ...] = ()  # the pieces of this text that have been spoken
    options: Options = field(default_factory=dict)
    branches: int = 1


@dataclass(frozen=True)
class Turn:
    """One message of a conversation."""

    role: str
    parts: tuple[str | AudioEmbeddings, ...]

    @property
    def has_audio(self) -> bool:
        return not all(isinstance(part, str) for part in self.parts)

    @property
    def is_spoken(self) -> bool:
        return self.has_audio and not any(isinstance(part, str) for part in self.parts)


@dataclass(frozen=True)
class TextPrompt:
    """A prompt that is answered in text, with the sampling options that suit it."""

    head: Head
    prompt: Prompt
    defaults: Options = field(default_factory=dict)
    reasoning_end: int | None = None  # the token before the answer, if the model reasons first


Config = TypeVar("Config", bound=ModelConfig)


@dataclass(frozen=True)
class Family(ABC, Generic[Config]):
    """A checkpoint's configs and tokenizer. It holds no weights, and opening it reads none."""

    name: ClassVar[str]
    parts: ClassVar[tuple[str, ...]] = ()  # the fields of `Parts` that it takes
    guidance: ClassVar[Guidance | None] = None
    codec_network: ClassVar[str] = "codec"
    max_voices: ClassVar[int] = 1
    earlier_pieces: ClassVar[int] = 0  # how many pieces of a long text a later one's prompt quotes
    has_named_voices: ClassVar[bool] = False
    published_voices: ClassVar[Mapping[str, Callable[[], Voice]]] = {}  # fetched when first named
    score_name: ClassVar[str] = "log_probability"
    needs_words: ClassVar[bool] = False  # it speaks each word's text before its frames
    encoder_samples: ClassVar[bool] = False  # whether `encode` takes noise
    max_reference_seconds: ClassVar[float] = 100

    repository: Repository
    config: Config
    tokenizer: PromptTokenizer
    # The Whisper that times a reference clip's words, for a family that needs them.
    aligner: StrPath = field(default=DEFAULT_WHISPER, kw_only=True)
    given_parts: Parts = field(default=Parts(), kw_only=True)
    # The language model of a converted checkpoint, whose other files lack it.
    converted_weights: OrbaxParams | None = field(default=None, kw_only=True)
    base_adapter: Path | None = field(default=None, kw_only=True)  # if its weights replace them
    published_config: Config | None = field(default=None, kw_only=True)  # if `config` was replaced

    @classmethod
    @abstractmethod
    def recognises(cls, repository: Repository) -> bool: ...

    @classmethod
    @abstractmethod
    def open(cls, repository: Repository, parts: Parts) -> Self: ...

    @abstractmethod
    def network(self, name: str) -> Network:
        """`lm`, `codec`, or any other network that the family asks `Loaded` for."""

    @property
    @abstractmethod
    def head(self) -> ScoredHead: ...

    @abstractmethod
    def defaults(self, given: Options) -> Options:
        """A value for every option that the family honours."""

    @abstractmethod
    def prompt(self, text: str, given: Conditions) -> Prompt: ...

    @abstractmethod
    def frames(self, rows: Rows) -> Frames:
        """The complete frames in the rows sampled so far. More rows only ever add frames."""

    def guided_prompt(self, text: str, given: Conditions) -> Prompt:
        """`prompt`, with any negative prompt in place of the unconditional branch."""
        if given.branches == 1 or (negative := given.options.get("negative_prompt")) is None:
            return self.prompt(text, given)
        alone = replace(given, branches=1)
        return self.prompt(text, alone).against(self.prompt(negative, alone))

    def with_config(self, config: Config) -> Self:
        return replace(self, config=config, published_config=self.published_config or self.config)

    @property
    def with_published_context(self) -> Config:
        """`config` without a user's `max_context`, which is a limit and no part of the model."""
        return replace(self.config, max_context=(self.published_config or self.config).max_context)

    @property
    def frames_per_step(self) -> int:
        """The most that one step can give."""
        return 1

    def checked(self, given: Options) -> Options:
        """`given`, with the options that only this family knows the form of put in that form."""
        return given

    def reported(self, rows: Rows) -> dict[str, Any]:
        """The fields of a `Speech` that come from the rows."""
        return {"rows": rows}

    def unreported(self, rows: Any) -> Rows:
        """The reverse of `reported`, from a `Speech`'s rows."""
        return rows

    def rows_of(self, spoken: Voice, given: Conditions, ends: bool) -> Rows:
        """The rows that would give these frames and then, if it `ends`, stop."""
        self.lacks("a way to score frames")

    def recording(self, clip: Reference, loaded: Loaded) -> Voice:
        """A clip that is to be scored or learnt, as `rows_of` takes it."""
        samples = resample(clip.samples, clip.rate, self.config.codec.sample_rate, "sinc")
        return Voice(self.name, self.encode(samples, loaded), clip.text)

    def split(self, text: str, language: str | None = None) -> list[str]:
        return split_text(text, self.config.piece_chars, language=language)

    def finish(self, audio: Samples, options: Options) -> Samples:
        return audio

    def encode(self, samples: Samples, loaded: Loaded, noise: Any = None) -> Frames:
        self.lacks("a speech encoder, so it cannot turn audio into frames")

    def voices_from(self, references: Sequence[Reference], loaded: Loaded) -> tuple[Voice, ...]:
        return tuple(self.recording(reference, loaded) for reference in references)

    def for_sounds(self) -> "Family[Any]":
        self.lacks("a way to make sounds")

    def for_music(self) -> "Family[Any]":
        self.lacks("a way to make music")

    def hear(self, audio: Audio, loaded: Loaded) -> AudioEmbeddings:
        self.lacks("a way to listen")

    def listening(self, heard: AudioEmbeddings, question: str | None) -> TextPrompt:
        self.lacks("a way to listen")

    def conversation(self, turns: tuple[Turn, ...]) -> TextPrompt:
        self.lacks("a way to chat")

    def rewriting(self, text: str) -> TextPrompt:
        self.lacks("a text mode")

    def words_of(self, reply: str) -> str:
        """The transcript within a reply to a request for one."""
        return reply

    def turned_to(self, kind: type["Family[Any]"], **changes: Any) -> "Family[Any]":
        """The same files as a subclass that does another task."""
        return kind(**{own.name: getattr(self, own.name) for own in fields(self)} | changes)

    def lacks(self, what: str) -> NoReturn:
        raise InputError(f"{self.repository.name} does not have {what}")
