"""Known speech as the model would have drawn it, for scoring and for training."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from audex_jax.audio.clips import MAX_ENCODED_SECONDS, read_clip
from audex_jax.engine.decoding import Decoding, checked_frames
from audex_jax.engine.jobs import Prompt
from audex_jax.engine.planning import bucket
from audex_jax.engine.runtime import padded
from audex_jax.errors import InputError
from audex_jax.families.base import Conditions, Family, Loaded, Reference
from audex_jax.files import read_json
from audex_jax.speech import Speech
from audex_jax.voice import Voice
from sampling.scoring import Batch
from sampling.step import Rows

MIN_LENGTH = 64


@dataclass(frozen=True)
class Example:
    prompt: Prompt
    drawn: Rows  # arrays of shape [steps, ...]
    ends: bool
    seed: tuple[int, ...] = (0,)  # of Ming's noise
    is_null: bool = False

    @property
    def steps(self) -> int:
        return len(jax.tree.leaves(self.drawn)[0])

    def __len__(self) -> int:
        return len(self.prompt) + self.steps

    @property
    def rows(self) -> Rows:
        lane = -1 if self.is_null else 0
        return jax.tree.map(
            lambda asked, drawn: np.concatenate([asked[lane], drawn.astype(asked.dtype)]),
            self.prompt.rows,
            self.drawn,
        )


def is_audio(value: Any) -> bool:
    is_pair = isinstance(value, tuple | list) and len(value) == 2
    return isinstance(value, str | os.PathLike) or (
        is_pair and np.isscalar(value[0]) != np.isscalar(value[1])
    )


def examples_of(
    family: Family[Any],
    loaded: Loaded,
    text: str,
    spoken: Any,
    given: Conditions,
    ends: bool | None,
    words: Any,
    for_training: bool,
) -> list[Example]:
    """One for each piece of `spoken`: a `Speech`, a `Voice`, audio or frames.

    Unless `ends` says otherwise, audio and voices are complete and frames are not.
    """
    if isinstance(spoken, Speech):
        examples = _from_speech(family, text, spoken, given)
    else:
        if ends is None:
            ends = is_audio(spoken) or isinstance(spoken, Voice)
        rows = family.rows_of(
            _recording(family, loaded, text, spoken, words, for_training), given, ends
        )
        (piece,) = _pieces(family, text, 1, given.options["split"])
        examples = [Example(family.prompt(piece, given), rows, ends)]
    if (length := max(map(len, examples))) > family.config.max_context:
        raise InputError(
            f"the prompt and its speech have {length} tokens, "
            f"over max_context ({family.config.max_context})"
        )
    return [replace(own, seed=(given.options["seed"], n)) for n, own in enumerate(examples)]


def collated(
    examples: Sequence[Example], size: int | None = None, length: int | None = None
) -> Batch:
    """Padded to `length`, and to `size` with slots in which nothing was drawn."""
    length = length or bucket(max(map(len, examples)), MIN_LENGTH)
    slots = [*examples, *[examples[0]] * ((size or 0) - len(examples))]
    places = np.arange(length)
    is_drawn = np.array([(places >= len(own.prompt)) & (places < len(own)) for own in slots])
    is_drawn[len(examples) :] = False
    fields: dict[str, Any] = {
        "rows": jax.tree.map(
            lambda *rows: np.stack([padded(own, length) for own in rows]),
            *(own.rows for own in slots),
        ),
        "is_drawn": is_drawn,
        "ends": np.array([own.ends for own in slots]),
        "is_null": np.array([own.is_null for own in slots]),
        "seed": np.array([np.random.SeedSequence(own.seed).generate_state(2) for own in slots]),
    }
    return Batch(**fields)


def _pieces(family: Family[Any], text: str, count: int, splits: bool) -> list[str]:
    pieces = family.split(text) if splits else [text]
    if len(pieces) != count and count > 1:
        raise InputError(
            f"the speech has {count} pieces, and this text {len(pieces)}; score each of its pieces"
        )
    return pieces if len(pieces) == count else [text]


def _from_speech(
    family: Family[Any], text: str, speech: Speech, given: Conditions
) -> list[Example]:
    if "best_of" not in speech.settings:
        raise InputError("only speech can be scored, and this is a sound")
    texts, examples = _pieces(family, text, len(speech.pieces), speech.settings["split"]), []
    for own, piece in zip(texts, speech.pieces, strict=True):
        checked_frames(piece.frames, family.config.codec, "the speech's frames")
        rows = family.unreported(piece.rows)
        if not np.array_equal(family.frames(rows), piece.frames):
            raise InputError("the speech was drawn by a model with other tokens; give its frames")
        examples.append(Example(family.prompt(own, given), rows, not piece.stop_reason.is_cut_off))
        given = replace(given, earlier=(*given.earlier, Voice(family.name, piece.frames, own)))
    return examples


def _recording(
    family: Family[Any], loaded: Loaded, text: str, spoken: Any, words: Any, for_training: bool
) -> Voice:
    if isinstance(words, str | os.PathLike):
        words = read_json(words)
    if is_audio(spoken):
        return family.recording(
            Reference(*read_clip(spoken, MAX_ENCODED_SECONDS), text, words), loaded
        )
    if not isinstance(spoken, Voice):
        frames = checked_frames(spoken, family.config.codec)
        if not family.needs_words or not (for_training or words):
            return Voice(family.name, frames, text)
        # Training on bare frames would teach the model to leave its words out.
        samples = Decoding(*loaded("codec")).push(frames, final=True)
        return family.recording(
            Reference(samples, family.config.codec.sample_rate, text, words, frames=frames), loaded
        )
    if spoken.family != family.name:
        raise InputError(f"the voice was made for {spoken.family}, not for {family.name}")
    return replace(spoken, frames=checked_frames(spoken.frames, family.config.codec))
