"""What every family provides on the host. Its work on the device is a `sampling.step.Head`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from pathlib import PurePosixPath
from typing import Any, ClassVar, Generic, Self, TypeVar

from audex_jax.audio.frames import Frames
from audex_jax.checkpoint.hub.repository import Repository
from audex_jax.checkpoint.network import Network
from audex_jax.common.files import StrPath
from audex_jax.engine.jobs import Prompt
from audex_jax.families.inputs import Conditions
from audex_jax.options.schema import Options
from audex_jax.recognition.whisper import DEFAULT_WHISPER
from audex_jax.text.splitting import split_text
from audex_jax.text.tokenizer import PromptTokenizer
from modeling.codecs import CodecConfig
from modeling.config import LayerConfig, LMConfig
from sampling.scoring import ScoredHead
from sampling.step import Rows

PIECE_CHARS = 300  # about 20 s of speech, well within every family's step limit


@dataclass(frozen=True)
class Parts:
    """Where to find what is published apart from a model, if not in its usual place."""

    codec: StrPath | None = None
    experts: StrPath | None = None
    aligner: StrPath = DEFAULT_WHISPER  # times a clip's words, for a family that needs them


@dataclass(frozen=True)
class Guidance:
    """The values of `cfg_scale` that an evaluation compares."""

    unguided: float
    guided: float


@dataclass(frozen=True)
class ModelConfig:
    """The sizes of a speech model, which `TTS.config` shows."""

    lm: LMConfig
    codec: CodecConfig
    max_context: int
    piece_chars: int  # long text is cut into pieces of about this many characters

    def with_layers(self, change: Callable[[LayerConfig], LayerConfig]) -> Self:
        """Return a copy in which each layer of the backbone has been through `change`."""
        layers = tuple(map(change, self.lm.backbone.layers))
        backbone = replace(self.lm.backbone, layers=layers)
        return replace(self, lm=replace(self.lm, backbone=backbone))


Config = TypeVar("Config", bound=ModelConfig)


@dataclass(frozen=True)
class Family(ABC, Generic[Config]):
    """A checkpoint's configs and tokenizer. It holds no weights, and opening it reads none.

    This is all that speaking takes. Each further ability, such as cloning or listening, is a
    protocol in `audex_jax.families.abilities`.
    """

    name: ClassVar[str]
    parts: ClassVar[tuple[str, ...]] = ()  # which of `codec` and `experts` it takes in `Parts`
    guidance: ClassVar[Guidance | None] = None
    earlier_pieces: ClassVar[int] = 0  # how many pieces of a long text a later one's prompt quotes
    max_voices: ClassVar[int] = 1

    repository: Repository
    config: Config
    tokenizer: PromptTokenizer

    @classmethod
    @abstractmethod
    def recognises(cls, repository: Repository) -> bool:
        """Whether `repository` holds a model of this family."""

    @classmethod
    @abstractmethod
    def open(cls, repository: Repository, parts: Parts) -> Self:
        """Read the configs and the tokenizer."""

    @abstractmethod
    def network(self, name: str) -> Network:
        """Return the network `lm` or `codec`, or any other that the family loads by name."""

    @property
    @abstractmethod
    def head(self) -> ScoredHead:
        """What the family adds to the backbone on the device."""

    @abstractmethod
    def defaults(self, overrides: Options) -> Options:
        """Return a value for each option that it supports, to go with the user's `overrides`."""

    @abstractmethod
    def prompt(self, text: str, conditions: Conditions) -> Prompt:
        """Return the prompt for one piece of text."""

    @abstractmethod
    def frames(self, rows: Rows) -> Frames:
        """Return the complete frames in the rows sampled so far. More rows only ever add frames."""

    @property
    def frames_per_step(self) -> int:
        """The most frames that one step can give."""
        return 1

    @property
    def steps_per_frame(self) -> float:
        """How many steps a frame of speech takes, on average."""
        return 1 / self.frames_per_step

    def validate(self, conditions: Conditions) -> None:
        """Raise an `InputError` if `prompt` would refuse `conditions`, whatever the text."""
        return

    def split(self, text: str, language: str | None = None) -> list[str]:
        """Cut a long text into the pieces that are spoken one after another."""
        return split_text(text, self.config.piece_chars, language=language)


def build_prompt(family: Family[Any], text: str, conditions: Conditions) -> Prompt:
    """Return the family's prompt, with any negative prompt as its unconditional branch."""
    negative_prompt = conditions.options.negative_prompt
    if conditions.branches == 1 or negative_prompt is None:
        return family.prompt(text, conditions)
    one_branch = replace(conditions, branches=1)
    return family.prompt(text, one_branch).against(family.prompt(negative_prompt, one_branch))


def as_subclass(family: Family[Any], subclass: type[Family[Any]], **changes: Any) -> Family[Any]:
    """Return the same checkpoint as an instance of `subclass`, which does another task."""
    values = {field.name: getattr(family, field.name) for field in fields(family)}
    return subclass(**values | changes)


def read_tokenizer(repository: Repository, lm: LMConfig, folder: str = "") -> PromptTokenizer:
    path = repository.file(str(PurePosixPath(folder, "tokenizer.json")))
    return PromptTokenizer(path, lm.vocab_size, model_name=repository.name)


def read_piece_chars(repository: Repository, default: int = PIECE_CHARS) -> int:
    """Return the size of a piece of long text, which a checkpoint's top config may set."""
    if not repository.has("config.json"):
        return default
    return repository.config().section("audex_jax").size("piece_chars", default, low=16)
