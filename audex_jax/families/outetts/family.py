"""OuteTTS's layout, prompt and defaults."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from typing import Self

import numpy as np
from more_itertools import ilen, longest_common_prefix

from audex_jax.audio.frames import Frames
from audex_jax.audio.loudness import faded, levelled
from audex_jax.audio.resampling import Samples
from audex_jax.checkpoint.architectures import Architecture, read_architecture
from audex_jax.checkpoint.formats.torch_file import TorchFile
from audex_jax.checkpoint.hub.repository import Repository
from audex_jax.checkpoint.network import Network
from audex_jax.checkpoint.tensors import SafeTensors
from audex_jax.common.errors import CheckpointError, InputError
from audex_jax.common.files import StrPath
from audex_jax.data.voices import Voice, Word
from audex_jax.engine.jobs import Prompt
from audex_jax.families.abilities import (
    SupportsBatchedEncoding,
    SupportsBuiltInVoices,
    SupportsCloning,
    SupportsPostprocessing,
    SupportsScoring,
    SupportsWordTimes,
)
from audex_jax.families.base import Family, ModelConfig, Parts, read_piece_chars, read_tokenizer
from audex_jax.families.inputs import Conditions, LoadNetwork, Reference
from audex_jax.families.outetts import codec, profiles, speakers
from audex_jax.families.outetts.text import join_after, normalise
from audex_jax.options.schema import CLONING_DEFAULTS, SAMPLER_DEFAULTS, SPEECH_DEFAULTS, Options
from audex_jax.options.speech import SpeechOptions
from audex_jax.recognition.whisper import Whisper, load_whisper
from audex_jax.text.tokenizer import Plain
from sampling.heads.token import TokenHead
from sampling.step import Rows

CONTEXT = 8_192  # the config's own figure is far beyond what the model can use
PIECE_CHARS = 180  # about the authors' 30 words
ADVISED_SECONDS = 15

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OuteTTS(
    Family[ModelConfig],
    SupportsScoring,
    SupportsBatchedEncoding,
    SupportsCloning,
    SupportsBuiltInVoices,
    SupportsWordTimes,
    SupportsPostprocessing,
):
    """OuteAI's OuteTTS 1.0: each word's text and features, and then two tokens for each frame."""

    name = "outetts"
    parts = ("codec",)
    max_reference_seconds = 20

    architecture: Architecture
    dac: TorchFile
    codes: tuple[range, ...]  # each codebook's token ids
    aligner: StrPath

    @classmethod
    def recognises(cls, repository: Repository) -> bool:
        # Nothing in the config says OuteTTS, so the tokenizer has to.
        if not repository.has("tokenizer.json"):
            return False
        vocabulary = repository.file("tokenizer.json").read_bytes()
        if b"<|c1_0|>" in vocabulary and b"<|word_start|>" in vocabulary:
            return True
        if b"<|text_start|>" in vocabulary and b"<|audio_start|>" in vocabulary:
            raise CheckpointError(
                f"{repository.name} looks like OuteTTS 0.1 to 0.3; only 1.0 is supported"
            )
        return False

    @classmethod
    def open(cls, repository: Repository, parts: Parts) -> Self:
        architecture = read_architecture(repository.config())
        tokenizer = read_tokenizer(repository, architecture.config)
        dac = codec.open_file(parts.codec)
        decoder = codec.read_config(dac)

        def ids_of(pattern: str) -> range:
            # The vocabulary has one more code than the codebook has rows.
            size = decoder.codebook_size
            has_spare = tokenizer.has(pattern.format(size))
            return tokenizer.id_range(pattern, size + 1 if has_spare else size)

        codes = (ids_of("<|c1_{}|>"), ids_of("<|c2_{}|>"))
        piece_chars = read_piece_chars(repository, PIECE_CHARS)
        config = ModelConfig(architecture.config, decoder, CONTEXT, piece_chars)
        return cls(repository, config, tokenizer, architecture, dac, codes, parts.aligner)

    def network(self, name: str) -> Network:
        if name == "codec":
            return codec.decoder_network(self.config.codec, self.dac)
        if name == "encoder":
            return codec.encoder_network(self.config.codec, self.dac)
        architecture = replace(self.architecture, config=self.config.lm)
        return architecture.network(lambda: SafeTensors(self.repository))

    @cached_property
    def head(self) -> TokenHead:
        eos = self.tokenizer.id("<|im_end|>")
        audio_end = self.tokenizer.id("<|audio_end|>")
        codes = range(min(ids.start for ids in self.codes), max(ids.stop for ids in self.codes))
        return TokenHead(
            self.config.lm, (eos,), (audio_end,), min_steps_masks_eos=False, codes=codes
        )

    def defaults(self, overrides: Options) -> Options:
        published = {
            "temperature": 0.4,
            "top_k": 40,
            "top_p": 0.9,
            "min_p": 0.05,
            "max_steps": 4096,
            "repetition_penalty": 1.1,
            "repetition_window": 64,
            "normalize_loudness": False,
            "ref_words": None,
        }
        return SAMPLER_DEFAULTS | SPEECH_DEFAULTS | CLONING_DEFAULTS | published

    def has_voice(self, name: str) -> bool:
        return name in speakers.PUBLISHED

    def built_in_voices(self, name: str) -> tuple[Voice, ...]:
        return (speakers.PUBLISHED[name](),)

    def validate(self, conditions: Conditions) -> None:
        for voice in conditions.voices:
            self._validate_voice(voice)

    def prompt(self, text: str, conditions: Conditions) -> Prompt:
        voice = conditions.voices[0] if conditions.voices else None
        transcript = voice.text.strip() if voice else ""
        separator = join_after(transcript)
        opening: list[str | Plain] = ["<|im_start|>\n<|text_start|>", Plain(transcript)]
        parts = [*opening, Plain(separator + normalise(text)), "<|text_end|>\n<|audio_start|>\n"]
        if voice:
            parts += [*self._words(voice, closing_mark=separator.strip()), "<|word_start|>"]
        ids = self.tokenizer.encode(*parts)
        # The speaker's codes come after the new text, so only its transcript can be shared.
        # Its last token is left out, as that one may merge with what follows.
        opening_ids = self.tokenizer.encode(*opening)[:-1] if transcript else []
        shared = ilen(longest_common_prefix([ids, opening_ids]))
        rows = np.array([ids], np.int32)
        return Prompt(rows, rows[0], shared)

    def frames(self, rows: Rows) -> Frames:
        columns = [rows[(rows >= ids.start) & (rows < ids.stop)] - ids.start for ids in self.codes]
        count = min(map(len, columns))
        frames = np.stack([column[:count] for column in columns], axis=1)
        # Dropping a frame whole, rather than its one spare code, keeps the codebooks in step.
        return frames[(frames < (self.config.codec.codebook_size or 0)).all(axis=1)]

    def rows_of(self, spoken: Voice, conditions: Conditions, ends: bool) -> Rows:
        if spoken.words:
            ids = self.tokenizer.encode(*self._words(spoken, closing_mark=""))
            if conditions.voices:  # the prompt has already begun the first word
                ids = ids[1:]
        else:
            ids = np.ravel(spoken.frames + [book.start for book in self.codes]).tolist()
        ending = self.head.audio_end if ends else ()
        return np.array([*ids, *ending], np.int32)

    def encode_recordings(
        self, clips: Sequence[Reference], load_network: LoadNetwork
    ) -> list[Voice]:
        normalised = [replace(clip, text=normalise(clip.text)) for clip in clips]
        return self._profiles(normalised, load_network)

    @property
    def steps_per_frame(self) -> float:
        return 2.5  # a code from each codebook, and a share of its word's text and features

    def split(self, text: str, language: str | None = None) -> list[str]:
        # Normalising deletes line breaks, which would fuse the words around them.
        return [" ".join(piece.split()) for piece in super().split(text, language)]

    def postprocess(self, audio: Samples, options: SpeechOptions) -> Samples:
        rate = self.config.codec.sample_rate
        return levelled(faded(audio, rate), rate) if options.normalize_loudness else audio

    def encode_many(self, clips: Sequence[Samples], load_network: LoadNetwork) -> list[Frames]:
        return codec.encode(clips, *load_network("encoder"))

    def encode_voices(
        self, references: Sequence[Reference], load_network: LoadNetwork
    ) -> tuple[Voice, ...]:
        (clip,) = references
        seconds = len(clip.samples) / clip.rate
        if seconds > ADVISED_SECONDS:
            log.warning("The clip lasts %.1f s; OuteTTS clones best from about 10 s", seconds)
        (voice,) = self._profiles([clip], load_network)
        self._validate_voice(voice)
        return (voice,)

    def _profiles(self, clips: Sequence[Reference], load_network: LoadNetwork) -> list[Voice]:
        recordings = [self.at_codec_rate(clip) for clip in clips]
        word_times = list(map(self._word_times, clips, recordings))
        unencoded = [recordings[index] for index, clip in enumerate(clips) if clip.frames is None]
        encode_many = partial(self.encode_many, load_network=load_network)
        new_frames = iter(profiles.encoded(unencoded, encode_many) if unencoded else ())

        voices = []
        for clip, samples, (text, timed) in zip(clips, recordings, word_times, strict=True):
            frames = next(new_frames) if clip.frames is None else clip.frames
            voices.append(profiles.make_profile(samples, text, timed, frames))
        return voices

    def _word_times(
        self, clip: Reference, samples: Samples
    ) -> tuple[str, list[profiles.TimedWord]]:
        """Return a clip's transcript and its words' times, from the user or from the aligner."""
        if clip.words is None:
            return profiles.aligned_times(self._whisper, samples, clip.text)
        return profiles.parse_word_times(clip.words, clip.text, len(samples) / codec.SAMPLE_RATE)

    @cached_property
    def _whisper(self) -> Whisper:
        whisper = load_whisper(self.aligner)
        log.warning("Timing the clip's words with %s", whisper.download_notice())
        return whisper

    def _validate_voice(self, voice: Voice) -> None:
        if not voice.words:
            raise InputError("the speaker has no words; make it again from the clip")
        for word in voice.words:
            for token in _feature_tokens(word):
                if not self.tokenizer.has(token):
                    raise InputError(
                        f"the speaker's word {word.text!r:.40} is out of range at {token}"
                    )

    def _words(self, voice: Voice, closing_mark: str) -> Iterator[str | Plain]:
        """Yield each word's text, features and codes. The last word gets the `closing_mark`."""
        self._validate_voice(voice)
        frames = iter(voice.frames.tolist())
        for number, word in enumerate(voice.words, 1):
            is_last = number == len(voice.words)
            features = "".join(_feature_tokens(word))
            codes = "".join(f"<|c1_{c1}|><|c2_{c2}|>" for c1, c2 in islice(frames, word.frames))
            yield "<|word_start|>"
            yield Plain(word.text + closing_mark if is_last else word.text)
            yield f"<|features|>{features}<|code|>{codes}<|word_end|>\n"


def _feature_tokens(word: Word) -> list[str]:
    return [
        f"<|t_{word.seconds:.2f}|>",
        f"<|energy_{word.energy}|>",
        f"<|spectral_centroid_{word.spectral_centroid}|>",
        f"<|pitch_{word.pitch}|>",
    ]
