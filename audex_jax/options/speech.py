"""The options of one request, as a typed record."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from audex_jax.common.files import StrPath
from sampling.declarations import Group, Scope, option
from sampling.settings import Hooks, Settings


@dataclass(frozen=True, eq=False)
class SpeechOptions:
    """The options of a request, checked and completed with the model's defaults.

    Each field that `option` makes is an option of `speak`, and so is each field of `sampling`.
    """

    seed: int = option(
        int,
        default=0,
        high=2**64 - 1,
        scope=Scope.TOKENS | Scope.AUDIO,
        group=Group.SAMPLING,
        help="With the text and the other options, it decides the result.",
    )
    max_steps: int = option(
        int,
        default=2048,
        low=1,
        group=Group.LENGTH,
        help="The most decode steps for each piece of the text. A stop token counts as a step.",
    )
    max_steps_per_char: float = option(
        float,
        default=0.0,
        high=1000,
        scope=Scope.AUDIO,
        group=Group.LENGTH,
        help="Also limit a piece to 48 steps plus this many for each character. 0 is off.",
    )
    solver_steps: int = option(
        int,
        default=10,
        low=1,
        high=256,
        group=Group.ONE_FAMILY,
        help="For Ming, the solver's steps for each patch.",
    )
    retries: int = option(
        int,
        default=0,
        high=100,
        can_stream=False,
        scope=Scope.AUDIO,
        group=Group.TAKES,
        help="Speak a flagged piece again, up to this many times.",
    )
    best_of: int = option(
        int,
        default=1,
        low=1,
        high=256,
        can_stream=False,
        scope=Scope.SPEECH,
        group=Group.TAKES,
        help="Speak each piece this many times, and keep the best take.",
    )
    split: bool = option(
        bool,
        default=True,
        scope=Scope.AUDIO,
        group=Group.TAKES,
        help="Speak a long text in pieces.",
    )
    normalize_loudness: bool = option(
        bool,
        default=False,
        can_stream=False,
        group=Group.ONE_FAMILY,
        help="For OuteTTS, fade and level the audio as its authors do.",
    )
    language: str | None = option(
        None,
        default=None,
        scope=Scope.SPEECH,
        group=Group.TAKES,
        help="A code such as de or pt-BR, for where sentences end and how a take is judged.",
    )
    negative_prompt: str | None = option(
        None,
        default=None,
        is_per_text=True,
        is_in_presets=True,
        scope=Scope.GUIDANCE,
        group=Group.GUIDANCE,
        help="A text to guide against, in place of the unconditional branch.",
    )
    speaker: Any = option(
        None,
        default=None,
        is_per_text=True,
        is_in_presets=True,
        scope=Scope.CLONING,
        group=Group.VOICE,
        help="A voice, a voice file, or the name of a built-in voice.",
    )
    ref_audio: Any = option(
        None,
        default=None,
        is_per_text=True,
        scope=Scope.CLONING,
        group=Group.VOICE,
        help="A clip whose voice to clone.",
    )
    ref_text: str | list[str] | None = option(
        None,
        default=None,
        is_per_text=True,
        scope=Scope.CLONING,
        group=Group.VOICE,
        help="What is said in that clip.",
    )
    ref_frames: Any = option(
        None,
        default=None,
        group=Group.VOICE,
        help="The codec's frames for that clip, in place of its audio.",
    )
    ref_words: Any = option(
        None,
        default=None,
        group=Group.VOICE,
        help="For OuteTTS, the times of that clip's words.",
    )
    speaker_embedding: Any = option(
        None,
        default=None,
        is_in_presets=True,
        group=Group.VOICE,
        help="For Ming, an embedding of each speaker.",
    )
    instruction: str | Mapping[str, Any] | None = option(
        None,
        default=None,
        is_per_text=True,
        is_in_presets=True,
        group=Group.VOICE,
        help="For Ming, a style in words, or the fields of a caption.",
    )
    previous_takes: Any = option(
        None,
        default=None,
        group=Group.VOICE,
        help="For Drama, earlier speech to continue from.",
    )
    preset: StrPath | None = option(
        None,
        default=None,
        scope=Scope.REQUEST,
        group=Group.EXPERIMENTS,
        help="A sweep's preset, or its folder. Options that are given beside it win.",
    )
    hooks: Hooks | None = option(
        None,
        default=None,
        scope=Scope.REQUEST,
        group=Group.EXPERIMENTS,
        help="Pure functions that are traced into the decode step.",
    )
    state: Any = option(
        None,
        default=None,
        scope=Scope.REQUEST,
        group=Group.EXPERIMENTS,
        help="A saved or edited state to speak from.",
    )
    judge: Any = option(
        None,
        default=None,
        scope=Scope.REQUEST,
        group=Group.TAKES,
        help="The speech recogniser that compares takes.",
    )
    protocol: str | None = option(
        None,
        default=None,
        scope=Scope.REQUEST,
        group=Group.TAKES,
        help="The rules by which a take's error rate is counted. By default they are spoken.",
    )
    select: Any = option(
        None,
        default=None,
        is_in_presets=True,
        switched_off_by=("best_of", 1),
        scope=Scope.REQUEST,
        group=Group.TAKES,
        help="The metric that decides which take is the best, such as mos. By default it is cer.",
    )
    logprobs: bool = option(
        None,
        default=False,
        scope=Scope.REQUEST,
        group=Group.EXPERIMENTS,
        help="Record each step's log-probability.",
    )

    # The sampler's options, as arrays for one slot.
    sampling: Settings = field(default_factory=Settings)
    # Every scalar that is set, the hooks' extra args included, as `Speech.settings` shows them.
    scalars: Mapping[str, float] = field(default_factory=dict)
    # The names of the options that the model supports.
    supported: frozenset[str] = frozenset()
