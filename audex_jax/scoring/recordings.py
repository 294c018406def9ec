"""From a text and its speech, audio or frames to examples for scoring and for training."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from audex_jax.audio.clips import MAX_ENCODED_SECONDS, is_audio, read_clip
from audex_jax.audio.frames import checked_frames
from audex_jax.common.errors import InputError
from audex_jax.common.text_files import read_json
from audex_jax.data.voices import Voice
from audex_jax.families.abilities import (
    SupportsBatchedEncoding,
    SupportsEncoding,
    SupportsScoring,
    SupportsWordTimes,
    pack_rows,
    require,
)
from audex_jax.families.base import Family, build_prompt
from audex_jax.families.inputs import Conditions, Reference
from audex_jax.options.bounds import Switch
from audex_jax.options.schema import Options
from audex_jax.options.validation import arguments_per_text
from audex_jax.scoring.examples import Example
from audex_jax.synthesis.pipeline import Pipeline
from audex_jax.synthesis.speech import Speech
from audex_jax.text.splitting import check_text


class Recording(NamedTuple):
    """A text, with its audio, its frames or a `Voice`."""

    text: str
    spoken: Any
    words: Any = None  # their times, for a family that needs them


@dataclass(frozen=True)
class ExampleBuilder:
    """Builds the examples that a model is scored or trained on."""

    pipeline: Pipeline
    for_training: bool = False

    @property
    def family(self) -> Family[Any]:
        return self.pipeline.family

    def examples_per_text(
        self, text: Any, frames: Any, audio: Any, arguments: Options
    ) -> list[list[Example]]:
        """Return the examples of each text, from the arguments of `score`."""
        if (frames is None) == (audio is None):
            raise InputError("give either frames, which may be a Speech, or audio")
        spoken = audio if frames is None else frames
        if isinstance(text, str):
            return [self.examples(text, spoken, arguments)]
        requests = arguments_per_text(text, arguments)
        is_list = isinstance(spoken, list | tuple | np.ndarray)
        if not requests or not is_list or len(spoken) != len(requests):
            raise InputError(f"there are {len(requests)} texts, so give a list of as many to score")
        groups = []
        for request, recording in zip(requests, spoken, strict=True):
            request_text = request.pop("text", None)
            groups.append(self.examples(request_text, recording, request))
        return groups

    def examples(self, text: str, spoken: Any, arguments: Options) -> list[Example]:
        """Return an example for each piece of `spoken`: a `Speech`, a `Voice`, audio or frames."""
        text = check_text(text)
        arguments = {name: value for name, value in arguments.items() if value is not None}
        ends = arguments.pop("ends", None)
        words = arguments.pop("words", None)
        arguments.pop("logprobs", None)  # so that the options of `speak` can be passed as they are
        for name in ("hooks", "state"):
            if name in arguments:
                raise InputError(f"scoring does not support {name}: it is one pass, with no steps")
        self._check_takes_words(words)

        conditions = self._conditions(arguments)
        options = conditions.options
        settings = {name: value for name, value in options.scalars.items() if name in arguments}
        if isinstance(spoken, Speech):
            examples = self._speech_examples(text, spoken, conditions)
            settings = spoken.settings | settings
        else:
            examples = [self._recording_example(text, spoken, conditions, words, ends)]

        length = max(map(len, examples))
        max_context = self.family.config.max_context
        if length > max_context:
            raise InputError(
                f"the prompt and its speech have {length} tokens; max_context is {max_context}"
            )
        return [
            replace(example, seed=(options.seed, piece), settings=settings)
            for piece, example in enumerate(examples)
        ]

    def encode(self, recordings: Sequence[Recording]) -> list[Voice]:
        """Return each recording as a `Voice`. Clips of like length are encoded together."""
        references = [self._as_reference(recording) for recording in recordings]
        clips = [clip for clip in references if isinstance(clip, Reference)]
        encoded = []
        if clips:
            encoder = require(self.family, SupportsEncoding)
            encoded = encoder.encode_recordings(clips, self.pipeline.load_network)
        new_voices = iter(encoded)
        return [next(new_voices) if isinstance(item, Reference) else item for item in references]

    def load_encoder(self) -> None:
        """Load what encodes audio, or raise an `InputError` if the model has no such thing."""
        if isinstance(require(self.family, SupportsEncoding), SupportsBatchedEncoding):
            self.pipeline.load_network("encoder")

    def _conditions(self, arguments: Options) -> Conditions:
        options = self.pipeline.options(arguments)
        # Both branches are built whatever the scale, since `logprobs` can apply any.
        has_guided_logits = self.family.guidance is not None and self.pipeline.samples_tokens
        voices = self.pipeline.voices.voices_for(options)
        return Conditions(voices, options=options, branches=2 if has_guided_logits else 1)

    def _check_takes_words(self, words: Any) -> None:
        if words is not None and not isinstance(self.family, SupportsWordTimes):
            raise InputError(f"{self.pipeline.name} does not support words")

    def _piece_texts(self, text: str, count: int, split: bool, language: str | None) -> list[str]:
        """Return the texts of `count` pieces. Speech in one piece takes any text whole."""
        texts = self.family.split(text, language) if split else [text]
        if len(texts) == count:
            return texts
        if count == 1:
            return [text]
        raise InputError(f"the speech has {count} pieces and this text {len(texts)}; score each")

    def _speech_examples(self, text: str, speech: Speech, conditions: Conditions) -> list[Example]:
        if speech.is_sound:
            raise InputError("only speech can be scored, and this is a sound")
        family = self.family
        options = conditions.options
        # Training drops conditions through the second branch, which must stay unconditional.
        if options.negative_prompt is None and not self.for_training:
            options = replace(options, negative_prompt=speech.negative_prompt)
        texts = [piece.text for piece in speech.pieces]
        if len(texts) == 1 or text != speech.text:
            texts = self._piece_texts(text, len(texts), speech.settings["split"], options.language)

        examples = []
        earlier: list[Voice] = []
        for piece_text, piece in zip(texts, speech.pieces, strict=True):
            if len(piece.frames):  # a rollout may stop at once
                checked_frames(piece.frames, family.config.codec, "the speech's frames")
            rows = pack_rows(family, piece.rows)
            if not np.array_equal(family.frames(rows), piece.frames):
                raise InputError(
                    "the speech was sampled from other tokens than this model's; give its frames"
                )
            piece_conditions = replace(conditions, options=options, earlier=tuple(earlier))
            prompt = build_prompt(family, piece_text, piece_conditions)
            examples.append(Example(prompt, rows, ends=not piece.stop_reason.is_cut_off))
            earlier.append(Voice(family.name, piece.frames, piece_text))
        return examples

    def _recording_example(
        self, text: str, spoken: Any, conditions: Conditions, words: Any, ends: Any
    ) -> Example:
        if ends is None:  # bare frames may have been cut anywhere
            ends = is_audio(spoken) or isinstance(spoken, Voice)
        ends = Switch().check("ends", ends)
        (recording,) = self.encode([Recording(text, spoken, words)])
        rows = require(self.family, SupportsScoring).rows_of(recording, conditions, ends)
        options = conditions.options
        (piece_text,) = self._piece_texts(text, 1, options.split, options.language)
        return Example(build_prompt(self.family, piece_text, conditions), rows, ends)

    def _as_reference(self, recording: Recording) -> Voice | Reference:
        """Return a recording as a `Voice` if that takes no encoder, and otherwise as a clip."""
        text, spoken, words = recording
        family = self.family
        codec = family.config.codec
        self._check_takes_words(words)
        if isinstance(words, str | os.PathLike):
            words = read_json(words)
        if is_audio(spoken):
            samples, rate = read_clip(spoken, MAX_ENCODED_SECONDS)
            return Reference(samples, rate, text, words)
        if isinstance(spoken, Voice):
            if spoken.family != family.name:
                raise InputError(f"the voice was made for {spoken.family}, not for {family.name}")
            return replace(spoken, frames=checked_frames(spoken.frames, codec))
        frames = checked_frames(spoken, codec)
        if (self.for_training or words) and isinstance(family, SupportsWordTimes):
            # Training on bare frames would teach the model to leave its words out.
            samples = self.pipeline.decoder().decode(frames)
            return Reference(samples, codec.sample_rate, text, words, frames=frames)
        return Voice(family.name, frames, text)
