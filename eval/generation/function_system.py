"""A system that is not one of our models, but a user's function."""

import inspect
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from audex_jax import Speech, StopReason
from audex_jax.audio.clips import Audio, read_audio
from audex_jax.audio.levels import is_clipped
from audex_jax.common.caching import content_digest
from audex_jax.common.errors import located
from audex_jax.common.functions import Function, name_of, revision_of
from audex_jax.common.provenance import Provenance
from audex_jax.options.schema import SCALARS, Options
from audex_jax.synthesis.cloning import as_list
from audex_jax.synthesis.takes import flags_of
from eval.generation.systems import Item, SpokenClip, System
from eval.records import SystemInfo
from eval.scoring.judges import provenance_of
from eval.storage.journal import StoredClip, as_wav
from sampling.settings import keywords_of


class FunctionSystem(System):
    """A function from a text to audio.

    It is passed those options, `seed` among them, for which it has a parameter.
    """

    def __init__(self, function: Function, options: Options) -> None:
        super().__init__(keywords_of(function, options))
        self._function = function
        self._provenance = provenance_of(function)
        _text, *parameters = inspect.signature(function).parameters
        self.extra_args = [name for name in parameters if name not in SCALARS]

    @property
    def info(self) -> SystemInfo:
        return SystemInfo(name_of(self._function))

    def provenance(self, settings: Options) -> Provenance:
        revisions = dict(self._provenance.revisions)
        for name, content in self._option_contents.items():
            if content is None:  # an object, which like a function is known only by its revision
                subject = f"{self._provenance.name} with its {name}"
                revisions[subject] = revision_of(self.options[name])
        return replace(self._provenance, revisions=revisions)

    def settings(self, numbers: Options) -> Options:
        settings: Options = {
            name: value for name, value in self.options.items() if isinstance(value, int | float)
        }
        for name, value in keywords_of(self._function, numbers).items():
            settings[name] = value.item() if isinstance(value, np.generic) else value
        return settings

    def why_unused(self, option: str, settings: Options) -> str | None:
        if keywords_of(self._function, {option: None}):
            return None
        return f"{self.info.name} has no such parameter"

    def other_inputs(self, settings: Options) -> list[Any]:
        return [self._option_contents]

    def record(self, items: Sequence[Item]) -> Iterator[SpokenClip]:
        for item in items:
            sentence = item.sentence
            options = self.options | item.settings
            if sentence.ref_audio:
                options |= {"ref_audio": sentence.ref_audio, "ref_text": sentence.ref_text}
            audio = self._function(sentence.text, **keywords_of(self._function, options))
            if isinstance(audio, Speech):
                audio = (audio.audio, audio.sample_rate)
            with located(f"what {self.info.name} returned for {sentence.origin}"):
                spoken = clip_from_audio(item, audio)
            yield spoken

    @cached_property
    def _option_contents(self) -> dict[str, str | None]:
        return {name: _option_as_text(name, value) for name, value in self.options.items()}


def clip_from_audio(item: Item, audio: Audio) -> SpokenClip:
    """The clip to store for audio that another system made."""
    samples, rate = read_audio(audio)
    flags = list(flags_of(samples, rate, item.sentence.text, StopReason.EOS))
    if is_clipped(samples):  # it may be one wild take, so it is scored rather than refused
        flags.append("clipped")
    clip = StoredClip(seconds=len(samples) / rate, flags=flags)
    return SpokenClip(item, as_wav(audio), clip)


def _option_as_text(name: str, value: Any) -> str | None:
    """An option's value as text, or None for an object, whose content cannot be known."""

    def encode_array_or_path(item: Any) -> str:
        return content_digest(item) if hasattr(item, "dtype") else os.fspath(item)

    if name == "ref_audio":
        return content_digest([read_audio(clip) for clip in as_list(value)])
    try:
        return json.dumps(value, default=encode_array_or_path)
    except (TypeError, ValueError):
        return None
