"""Drama's prompt and defaults, over either of its layouts."""

import math
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from audex_jax.audio.clips import Samples
from audex_jax.audio.frames import Frames
from audex_jax.backend.programs import apply_module
from audex_jax.checkpoint.hub.repository import Repository, open_repository
from audex_jax.checkpoint.network import Network, floats, ints
from audex_jax.common.errors import InputError
from audex_jax.common.sizes import padded_to_multiple
from audex_jax.data.voices import Voice
from audex_jax.engine.jobs import Prompt
from audex_jax.families.base import (
    Conditions,
    Family,
    Loaded,
    Parts,
    read_piece_chars,
    read_tokenizer,
)
from audex_jax.families.drama import text as texts
from audex_jax.families.drama.config import DramaConfig, read_lm
from audex_jax.families.drama.converted import MANIFEST, Converted
from audex_jax.families.drama.release import DramaRelease
from audex_jax.options.schema import CLONING_DEFAULTS, SAMPLER_DEFAULTS, SPEECH_DEFAULTS, Options
from audex_jax.text.tokenizer import Plain
from modeling.codecs.causal_dac import CausalDacDecoder, CausalDacEncoder
from modeling.models.depth_lm import DepthTransformerLM
from modeling.sharding import whole_units
from sampling.heads.depth import DepthHead, DepthRows

MAX_PROMPT_ROWS, FRAME_BUCKET = 8_192, 16
INSTRUCTION = "convert the provided text to speech"
END, REPLY = "<|im_end|>\n", "<|im_start|>assistant\n<|voice|>"


@dataclass(frozen=True)
class Drama(Family[DramaConfig]):
    name = "drama"
    parts = ("experts",)
    max_voices, earlier_pieces = 16, 2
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
        file, (lm, depth) = layout.file, read_lm(layout.file)
        tokenizer = read_tokenizer(repository, lm)
        semantic = tokenizer.id_range("<|semantic:{}|>", depth.values)
        found = (semantic.start, tokenizer.id("<|im_end|>"))
        if found != (depth.first_audio_token, file.size("eos_token_id", low=0)):
            file.refuse("the tokenizer has other ids for the semantic tokens or for <|im_end|>")
        codec = layout.codec_config()
        if codec.codebooks != depth.codebooks:
            file.refuse(f"num_codebooks is {depth.codebooks}, and the codec has {codec.codebooks}")
        context = file.section("text_config").size("max_position_embeddings", 32_768)
        config = DramaConfig(lm, codec, context, read_piece_chars(repository), depth)
        return cls(repository, config, tokenizer, layout)

    def network(self, name: str) -> Network:
        lm, depth, codec, layout = self.config.lm, self.config.depth, self.config.codec, self.layout
        if name == "lm":
            names, rows = layout.lm_names(lm, depth), ints(1, 2, 1 + depth.codebooks)
            tensors, units = partial(layout.lm_tensors, lm), whole_units(lm.backbone)
            return Network(self.head.model, (rows,), names, tensors, ("release/*",), units)
        is_decoder = name == "codec"
        module = CausalDacDecoder(codec) if is_decoder else CausalDacEncoder(codec)
        given = ints(1, 1, codec.codebooks) if is_decoder else floats(1, codec.hop)
        names = layout.codec_names(codec, is_decoder=is_decoder)
        # Its depths were read from these tensors, and the rest of them are the other half's.
        return Network(module, (given,), names, lambda: layout.codec_tensors, unused=("*",))

    @cached_property
    def head(self) -> DepthHead:
        model = DepthTransformerLM(self.config.lm, self.config.depth)
        codebook_size = self.config.codec.quantizer.codebook_size
        return DepthHead(model, self.tokenizer.id("<|im_end|>"), codebook_size)

    def defaults(self, given: Options) -> Options:
        own = {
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
        return SAMPLER_DEFAULTS | SPEECH_DEFAULTS | CLONING_DEFAULTS | own

    def prompt(self, text: str, given: Conditions) -> Prompt:
        system = [
            self._text("<|im_start|>system\n"),
            self._text(INSTRUCTION + " reference to the following:" * bool(given.voices)),
        ]
        for number, voice in enumerate(given.voices, 1):
            if not voice.text:
                raise InputError(f"{self.name} needs a ref_text for each reference clip")
            transcript = texts.tagged(voice.text, is_transcript=True)
            system += [
                self._text(f"\n\n[Reference {number}]\nText: ", *transcript, "\nSpeech: "),
                self._audio(voice.frames),
            ]
        takes = map(self._turn, given.options.get("previous_takes") or ())
        shared = np.concatenate([*system, self._text(END), *takes])

        # The first and the latest piece keep a long text in one voice, as far as they fit.
        earlier = (*given.earlier[:1], *given.earlier[1:][-1:])
        turns, request = list(map(self._turn, earlier)), self._asking(text)
        room = min(MAX_PROMPT_ROWS, self.config.max_context // 2) - len(shared) - len(request)
        while turns and sum(map(len, turns)) > room:
            turns.pop()
        rows = np.concatenate([shared, *turns, request])
        following = np.roll(rows, -1, axis=0)
        return Prompt(DepthRows(rows[None], following[None]), rows[:, 0], len(shared))

    def frames(self, rows: DepthRows) -> Frames:
        return np.asarray(rows.own)[rows.own[:, 0] != self.head.eos, 1:]

    def reported(self, rows: DepthRows) -> dict[str, Any]:
        return {"rows": rows.own}

    def unreported(self, rows: Any) -> DepthRows:
        return DepthRows(rows, np.zeros_like(rows))

    def rows_of(self, spoken: Voice, given: Conditions, ends: bool) -> DepthRows:
        return self.unreported(np.concatenate([self._audio(spoken.frames), self._text(END)[:ends]]))

    def split(self, text: str, language: str | None = None) -> list[str]:
        return texts.split(text, self.config.piece_chars, language)

    def encode(self, samples: Samples, loaded: Loaded, noise: Any = None) -> Frames:
        hop = self.config.codec.hop
        audio = padded_to_multiple(samples, hop * FRAME_BUCKET)[None]
        frames = apply_module(*loaded("encoder"), audio)
        return np.asarray(frames)[0, : math.ceil(len(samples) / hop)]

    def _turn(self, spoken: Voice) -> np.ndarray:
        parts = [self._asking(spoken.text), self._audio(spoken.frames), self._text(END)]
        return np.concatenate(parts)

    def _asking(self, text: str) -> np.ndarray:
        pieces = (["<|im_start|>user\n"], texts.tagged(text), [END], [REPLY])
        return np.concatenate([self._text(*piece) for piece in pieces])

    def _text(self, *parts: str | Plain) -> np.ndarray:
        """Rows for one piece of the prompt. Pieces are tokenized apart, as Fish's code does."""
        ids = np.array(self.tokenizer.encode(*parts), np.int32)
        return np.pad(ids[:, None], ((0, 0), (0, self.config.depth.codebooks)))

    def _audio(self, frames: Frames) -> np.ndarray:
        tokens = frames[:, :1] + self.config.depth.first_audio_token
        return np.hstack([tokens, frames]).astype(np.int32)
