"""From a text and its speech, audio or frames to examples for scoring and for training."""

import os
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from audex_jax.audio.clips import MAX_ENCODED_SECONDS, is_audio, read_clip
from audex_jax.audio.frames import checked_frames
from audex_jax.common.errors import InputError
from audex_jax.common.text_files import read_json
from audex_jax.data.voices import Voice
from audex_jax.families.base import Conditions, Family, Reference
from audex_jax.options.schema import Options, Switch, numeric, one_request_each
from audex_jax.scoring.examples import Example
from audex_jax.synthesis.pipeline import Pipeline
from audex_jax.synthesis.speech import Speech
from audex_jax.text.splitting import check_text


@dataclass(frozen=True)
class Recordings:
    pipeline: Pipeline
    for_training: bool = False

    @property
    def family(self) -> Family[Any]:
        return self.pipeline.family

    def example_groups(
        self, text: Any, frames: Any, audio: Any, options: Options
    ) -> list[list[Example]]:
        """For each text, from the arguments of `score`."""
        if (frames is None) == (audio is None):
            raise InputError("give either frames, which may be a Speech, or audio")
        spoken = audio if frames is None else frames
        if isinstance(text, str):
            return [self.examples(text, spoken, options)]
        requests = one_request_each(text, options)
        is_listed = isinstance(spoken, list | tuple | np.ndarray)
        if not requests or not is_listed or len(spoken) != len(requests):
            raise InputError(f"there are {len(requests)} texts, so give a list of as many to score")
        pairs = zip(requests, spoken, strict=True)
        return [self.examples(request.pop("text", None), own, request) for request, own in pairs]

    def examples(self, text: str, spoken: Any, options: Options) -> list[Example]:
        """One for each piece of `spoken`: a `Speech`, a `Voice`, audio or frames."""
        family, text, options = self.family, check_text(text), dict(options)
        ends, words, _ = (options.pop(name, None) for name in ("ends", "words", "logprobs"))
        if refused := [name for name in ("hooks", "state") if options.get(name) is not None]:
            raise InputError(
                f"scoring does not support {refused[0]}: it is one pass, with no steps"
            )
        if words is not None and not family.needs_words:
            raise InputError(f"{family.repository.name} does not support words")
        asked = {name: value for name, value in options.items() if value is not None}
        options = self.pipeline.options(options)
        branches = 1 + bool(family.guidance and family.head.logits_shape)
        given = Conditions(self.pipeline.voices.named_by(options), (), options, branches)
        if isinstance(spoken, Speech):
            examples = self._of_speech(text, spoken, given)
        else:
            is_whole = is_audio(spoken) or isinstance(spoken, Voice)
            ends = is_whole if ends is None else Switch().check("ends", ends)
            rows = family.rows_of(self._recording(text, spoken, words), given, ends)
            (piece,) = self._pieces(text, 1, options)
            examples = [Example(family.guided_prompt(piece, given), rows, ends)]
        if (length := max(map(len, examples))) > (most := family.config.max_context):
            raise InputError(
                f"the prompt and its speech have {length} tokens; max_context is {most}"
            )
        known = spoken.settings if isinstance(spoken, Speech) else {}
        settings = known | {
            name: value for name, value in numeric(options).items() if name in asked
        }
        seeds = ((options["seed"], piece) for piece in range(len(examples)))
        return [replace(own, seed=next(seeds), settings=settings) for own in examples]

    def _pieces(self, text: str, count: int, options: Options) -> list[str]:
        pieces = self.family.split(text, options.get("language")) if options["split"] else [text]
        if len(pieces) != count > 1:
            raise InputError(
                f"the speech has {count} pieces and this text {len(pieces)}; score each"
            )
        return pieces if len(pieces) == count else [text]

    def _of_speech(self, text: str, speech: Speech, given: Conditions) -> list[Example]:
        if "best_of" not in speech.settings:
            raise InputError("only speech can be scored, and this is a sound")
        family, examples = self.family, []
        texts = [piece.text for piece in speech.pieces]
        if len(texts) == 1 or text != speech.text:
            texts = self._pieces(
                text, len(texts), given.options | {"split": speech.settings["split"]}
            )
        for own, piece in zip(texts, speech.pieces, strict=True):
            if len(piece.frames):  # a rollout may stop at once
                checked_frames(piece.frames, family.config.codec, "the speech's frames")
            rows = family.unreported(piece.rows)
            if not np.array_equal(family.frames(rows), piece.frames):
                raise InputError(
                    "the speech was sampled from other tokens than this model's; give its frames"
                )
            ends = not piece.stop_reason.is_cut_off
            examples.append(Example(family.guided_prompt(own, given), rows, ends))
            given = replace(given, earlier=(*given.earlier, Voice(family.name, piece.frames, own)))
        return examples

    def _recording(self, text: str, spoken: Any, words: Any) -> Voice:
        family, codec = self.family, self.family.config.codec
        if isinstance(words, str | os.PathLike):
            words = read_json(words)
        if is_audio(spoken):
            clip = Reference(*read_clip(spoken, MAX_ENCODED_SECONDS), text, words)
            return family.recording(clip, self.pipeline.loaded)
        if isinstance(spoken, Voice):
            if spoken.family != family.name:
                raise InputError(f"the voice was made for {spoken.family}, not for {family.name}")
            return replace(spoken, frames=checked_frames(spoken.frames, codec))
        frames = checked_frames(spoken, codec)
        if not family.needs_words or not (self.for_training or words):
            return Voice(family.name, frames, text)
        # Training on bare frames would teach the model to leave its words out.
        samples = self.pipeline.decoder().decode(frames)
        clip = Reference(samples, codec.sample_rate, text, words, frames=frames)
        return family.recording(clip, self.pipeline.loaded)
