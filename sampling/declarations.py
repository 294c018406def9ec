"""Dataclass fields that declare an option: its default, type, bounds and help.

The checks of `speak`, the commands' flags, the server's fields and the manual's table all follow
from these. The sampler's options are the fields of `sampling.settings.Settings`, and the others
are those of `audex_jax.options.speech.SpeechOptions`.
"""

from dataclasses import dataclass, field, fields
from enum import Flag, StrEnum, auto
from typing import Any

MAX_COUNT = 2**24


class Group(StrEnum):
    """The title under which `--help` and the manual list an option."""

    GUIDANCE = "Guidance"
    SAMPLING = "Sampling"
    LENGTH = "Length"
    TOKENS = "Finer control of tokens"
    ONE_FAMILY = "For one family"
    TAKES = "Long text and bad takes"
    VOICE = "Voice"
    EXPERIMENTS = "Presets and experiments"


class Scope(Flag):
    """Which models support an option."""

    LISTED = 0  # those whose `Family.defaults` names it
    TOKENS = auto()  # all that sample tokens
    AUDIO = auto()  # all that make audio
    SPEECH = auto()  # all that make speech
    GUIDANCE = auto()  # all that have guidance
    CLONING = auto()  # all that clone voices
    REQUEST = auto()  # all: it says how to run a request, so no family has a default for it


@dataclass(frozen=True)
class Declaration:
    """All that is known of an option, apart from its name."""

    default: Any
    kind: type | None  # float, int or bool, or None if the option is not a scalar
    group: Group
    help: str
    scope: Scope = Scope.LISTED
    low: float = 0
    high: float = MAX_COUNT
    excludes_low: bool = False
    # Another option, and the value at which that one leaves this one without effect.
    switched_off_by: tuple[str, float] | None = None
    can_stream: bool = True  # if not, a stream allows only the default
    is_per_text: bool = False  # in `speak_many`, a list has a value for each text, as for scalars
    is_in_presets: bool = False  # as scalars are


def option(kind: type | None, default: Any, group: Group, help: str, **details: Any) -> Any:
    """Return a dataclass field that holds an option. `details` are fields of `Declaration`."""
    declaration = Declaration(default, kind, group, help, **details)
    return field(default=default, metadata={"declaration": declaration})


def declarations_of(holder: type) -> dict[str, Declaration]:
    """Return the options that the fields of the dataclass `holder` declare, by name."""
    return {
        member.name: member.metadata["declaration"]
        for member in fields(holder)
        if "declaration" in member.metadata
    }
