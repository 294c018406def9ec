"""Drama's prompt and defaults, over either of its layouts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self

import numpy as np

from audex_jax.audio.frames import Frames
from audex_jax.audio.resampling import Samples
from audex_jax.checkpoint.hub.repository import Repository, open_repository
from audex_jax.checkpoint.network import Network, floats, ints
from audex_jax.common.errors import InputError
from audex_jax.common.sizes import padded_to_multiple
from audex_jax.data.voices import Voice
from audex_jax.engine.jobs import Prompt
from audex_jax.families.abilities import (
    HasStructuredRows,
    SupportsBatchedEncoding,
    SupportsCloning,
    SupportsScoring,
    UnpackedRows,
)
from audex_jax.families.base import Family, Parts, read_piece_chars, read_tokenizer
from audex_jax.families.batching import apply_in_batches
from audex_jax.families.drama import text as texts
from audex_jax.families.drama.config import DramaConfig, read_lm
from audex_jax.families.drama.converted import MANIFEST, Converted
from audex_jax.families.drama.release import DramaRelease
from audex_jax.families.inputs import Conditions, LoadNetwork
from audex_jax.options.schema import CLONING_DEFAULTS, SAMPLER_DEFAULTS, SPEECH_DEFAULTS, Options
from audex_jax.text.tokenizer import Plain
from modeling.codecs.causal_dac import CausalDacDecoder, CausalDacEncoder
from modeling.models.depth_lm import DepthTransformerLM
from modeling.sharding import whole_units
from sampling.heads.depth import DepthHead, DepthRows

MAX_PROMPT_ROWS = 8_192
FRAME_BUCKET = 16
INSTRUCTION = "convert the provided text to speech"
END = "<|im_end|>\n"
REPLY = "<|im_start|>assistant\n<|voice|>"


@dataclass(frozen=True)
class Drama(
    Family[DramaConfig],
    SupportsScoring,
    SupportsBatchedEncoding,
    SupportsCloning,
    HasStructuredRows,
):
    """Fish Audio's Drama 3: a depth transformer samples each frame's codes."""

    name = "drama"
    parts = ("experts",)
    earlier_pieces = 2
    max_voices = 16
    max_reference_seconds = 60

    layout: DramaRelease | Converted

    @classmethod
    def recognises(cls, repository: Repository) -> bool:
        return repository.has(MANIFEST) or repository.model_type == "fish_omni"

    @classmethod
    def open(cls, repository: Repository, parts: Parts) -> Self:
        experts = None if parts.experts is None else open_repository(parts.experts)
        if experts and not repository.has(MANIFEST):
            raise InputError(
                f"experts is for a drama-rs conversion, and {repository.name} is the release"
            )
        layout = (
            Converted(repository, experts) if repository.has(MANIFEST) else DramaRelease(repository)
        )
        file = layout.file
        lm, depth = read_lm(file)
        tokenizer = read_tokenizer(repository, lm)
        semantic = tokenizer.id_range("<|semantic:{}|>", depth.values)
        tokenizer_ids = (semantic.start, tokenizer.id("<|im_end|>"))
        if tokenizer_ids != (depth.first_audio_token, file.size("eos_token_id", low=0)):
            file.refuse("the tokenizer has other ids for the semantic tokens or for <|im_end|>")
        codec = layout.codec_config()
        if codec.codebooks != depth.codebooks:
            file.refuse(f"num_codebooks is {depth.codebooks}, and the codec has {codec.codebooks}")
        context = file.section("text_config").size("max_position_embeddings", 32_768)
        config = DramaConfig(lm, codec, context, read_piece_chars(repository), depth)
        return cls(repository, config, tokenizer, layout)

    def network(self, name: str) -> Network:
        if name == "lm":
            return self._lm_network()
        return self._codec_network(is_decoder=name == "codec")

    def _lm_network(self) -> Network:
        lm, depth = self.config.lm, self.config.depth
        rows = ints(1, 2, 1 + depth.codebooks)
        names = self.layout.lm_names(lm, depth)
        tensors = partial(self.layout.lm_tensors, lm)
        unused = ("release/*",)
        return Network(self.head.model, (rows,), names, tensors, unused, whole_units(lm.backbone))

    def _codec_network(self, is_decoder: bool) -> Network:
        codec = self.config.codec
        module = CausalDacDecoder(codec) if is_decoder else CausalDacEncoder(codec)
        inputs = ints(1, 1, codec.codebooks) if is_decoder else floats(1, codec.hop)
        names = self.layout.codec_names(codec, is_decoder=is_decoder)
        # Its depths were read from these tensors, and the rest of them are the other half's.
        return Network(module, (inputs,), names, lambda: self.layout.codec_tensors, unused=("*",))

    @cached_property
    def head(self) -> DepthHead:
        model = DepthTransformerLM(self.config.lm, self.config.depth)
        codebook_size = self.config.codec.quantizer.codebook_size
        return DepthHead(model, self.tokenizer.id("<|im_end|>"), codebook_size)

    def defaults(self, overrides: Options) -> Options:
        published = {
            "temperature": 1.0,
            "top_p": 0.9,
            "top_k": 0,
            "codebook_top_k": 30,
            "max_steps": 1024,
            "repetition_aware_sampling": True,
            "repetition_aware_window": 16,
            "compact_sorted_multinomial": True,
            "ref_frames": None,
            "previous_takes": None,
        }
        return SAMPLER_DEFAULTS | SPEECH_DEFAULTS | CLONING_DEFAULTS | published

    def validate(self, conditions: Conditions) -> None:
        self._shared_rows(conditions)

    def prompt(self, text: str, conditions: Conditions) -> Prompt:
        shared = self._shared_rows(conditions)
        request = self._user_turn(text)
        # The first and the latest piece keep a long text in one voice, as far as they fit.
        quoted = list(conditions.earlier)
        del quoted[1:-1]
        exchanges = [self._exchange(piece) for piece in quoted]
        room = min(MAX_PROMPT_ROWS, self.config.max_context // 2) - len(shared) - len(request)
        while exchanges and sum(map(len, exchanges)) > room:
            exchanges.pop()
        rows = np.concatenate([shared, *exchanges, request])
        following = np.roll(rows, -1, axis=0)
        return Prompt(DepthRows(rows[None], following[None]), rows[:, 0], len(shared))

    def _shared_rows(self, conditions: Conditions) -> np.ndarray:
        """Return the system turn with its references, and then the previous takes."""
        instruction = INSTRUCTION
        if conditions.voices:
            instruction += " reference to the following:"
        system = [self._text("<|im_start|>system\n"), self._text(instruction)]
        for number, voice in enumerate(conditions.voices, 1):
            if not voice.text:
                raise InputError(f"{self.name} needs a ref_text for each reference clip")
            transcript = texts.tagged(voice.text, is_transcript=True)
            system += [
                self._text(f"\n\n[Reference {number}]\nText: ", *transcript, "\nSpeech: "),
                self._audio(voice.frames),
            ]
        takes = [self._exchange(take) for take in conditions.options.previous_takes or ()]
        return np.concatenate([*system, self._text(END), *takes])

    def frames(self, rows: DepthRows) -> Frames:
        return np.asarray(rows.current)[rows.current[:, 0] != self.head.eos, 1:]

    def unpack_rows(self, rows: DepthRows) -> UnpackedRows:
        return UnpackedRows(np.asarray(rows.current))

    def pack_rows(self, array: np.ndarray) -> DepthRows:
        return DepthRows(array, np.zeros_like(array))

    def rows_of(self, spoken: Voice, conditions: Conditions, ends: bool) -> DepthRows:
        rows = self._audio(spoken.frames)
        if ends:
            end_row = self._text(END)[:1]
            rows = np.concatenate([rows, end_row])
        return self.pack_rows(rows)

    def split(self, text: str, language: str | None = None) -> list[str]:
        return texts.split(text, self.config.piece_chars, language)

    def encode_many(self, clips: Sequence[Samples], load_network: LoadNetwork) -> list[Frames]:
        hop = self.config.codec.hop
        inputs = [(padded_to_multiple(samples, hop * FRAME_BUCKET),) for samples in clips]
        frames = apply_in_batches(*load_network("encoder"), inputs)
        return [
            clip_frames[: math.ceil(len(samples) / hop)]
            for clip_frames, samples in zip(frames, clips, strict=True)
        ]

    def _exchange(self, spoken: Voice) -> np.ndarray:
        """Return the user's turn with the text of `spoken`, and the assistant's with its frames."""
        parts = [self._user_turn(spoken.text), self._audio(spoken.frames), self._text(END)]
        return np.concatenate(parts)

    def _user_turn(self, text: str) -> np.ndarray:
        pieces = (["<|im_start|>user\n"], texts.tagged(text), [END], [REPLY])
        return np.concatenate([self._text(*piece) for piece in pieces])

    def _text(self, *parts: str | Plain) -> np.ndarray:
        """Return the rows of one part of the prompt. Fish's code tokenizes each part by itself."""
        ids = np.array(self.tokenizer.encode(*parts), np.int32)
        return np.pad(ids[:, None], ((0, 0), (0, self.config.depth.codebooks)))

    def _audio(self, frames: Frames) -> np.ndarray:
        tokens = frames[:, :1] + self.config.depth.first_audio_token
        return np.hstack([tokens, frames]).astype(np.int32)
