"""Drama's prompt and defaults, over either of its layouts."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from audex_jax.audio.clips import Samples
from audex_jax.checkpoint.network import Network, example
from audex_jax.checkpoint.repository import Repository, open_repository
from audex_jax.engine.decoding import Frames
from audex_jax.engine.jobs import Prompt
from audex_jax.engine.options import SAMPLER_DEFAULTS, SPEECH_DEFAULTS, Options
from audex_jax.engine.programs import apply_module
from audex_jax.engine.runtime import padded
from audex_jax.errors import InputError
from audex_jax.families.base import Conditions, Family, Loaded, Parts, read_piece_chars
from audex_jax.families.drama import text as texts
from audex_jax.families.drama.config import DramaConfig, read_lm
from audex_jax.families.drama.converted import MANIFEST, Converted
from audex_jax.families.drama.release import Release
from audex_jax.text.tokenizer import Plain, PromptTokenizer
from audex_jax.voice import Voice
from modeling.codecs.causal_dac import CausalDacDecoder, CausalDacEncoder
from modeling.sharding import whole_units
from modeling.tower import TowerLM
from sampling.tower_task import TowerRows, TowerTask

MAX_PROMPT_ROWS, PIECE_CHARS, FRAME_BUCKET = 8_192, 300, 16
INSTRUCTION = "convert the provided text to speech"
END, REPLY = "<|im_end|>\n", "<|im_start|>assistant\n<|voice|>"


@dataclass(frozen=True)
class Drama(Family[DramaConfig]):
    name = "drama"
    parts = ("experts",)
    max_voices = 16
    max_reference_seconds = 60

    layout: Release | Converted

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
        layout = Converted(repository, experts) if repository.has(MANIFEST) else Release(repository)
        file, (lm, tower) = layout.file, read_lm(layout.file)
        tokenizer = PromptTokenizer(repository.file("tokenizer.json"), lm.vocab_size)
        found = (
            tokenizer.id_range("<|semantic:{}|>", tower.values).start,
            tokenizer.id("<|im_end|>"),
        )
        if found != (tower.first_audio_token, file.size("eos_token_id", low=0)):
            file.refuse("the tokenizer has other ids for the semantic tokens or for <|im_end|>")
        codec = layout.codec_config()
        if codec.codebooks != tower.codebooks:
            file.refuse(f"num_codebooks is {tower.codebooks}, and the codec has {codec.codebooks}")
        context = file.section("text_config").size("max_position_embeddings", 32_768)
        config = DramaConfig(lm, codec, context, read_piece_chars(repository, PIECE_CHARS), tower)
        return cls(repository, config, tokenizer, layout)

    def network(self, name: str) -> Network:
        lm, tower, codec, layout = self.config.lm, self.config.tower, self.config.codec, self.layout
        if name == "lm":
            names, rows, units = (
                layout.lm_names(lm, tower),
                example(1, 2, 1 + tower.codebooks),
                whole_units(lm.backbone),
            )
            return Network(
                self.task.model,
                (rows,),
                names,
                lambda: layout.lm_tensors(lm),
                ("release/*",),
                units,
            )
        is_decoder = name == "codec"
        module = CausalDacDecoder(codec) if is_decoder else CausalDacEncoder(codec)
        given = (
            example(1, 1, codec.codebooks)
            if is_decoder
            else example(1, codec.hop, dtype=jnp.float32)
        )
        # Its depths were read from these tensors, and the rest of them are the other half's.
        return Network(
            module,
            (given,),
            layout.codec_names(codec, is_decoder=is_decoder),
            lambda: layout.codec_tensors,
            ("*",),
        )

    @cached_property
    def task(self) -> TowerTask:
        model, size = (
            TowerLM(self.config.lm, self.config.tower),
            self.config.codec.quantizer.codebook_size,
        )
        return TowerTask(model, self.tokenizer.id("<|im_end|>"), size)

    def defaults(self, given: Options) -> Options:
        return {
            **SAMPLER_DEFAULTS,
            **SPEECH_DEFAULTS,
            **{
                "temperature": 1.0,
                "top_p": 0.9,
                "top_k": 0,
                "codebook_top_k": 30,
                "max_steps": 1024,
            },
            **{
                "repetition_aware_sampling": True,
                "repetition_aware_window": 16,
                "compact_sorted_multinomial": True,
            },
            **dict.fromkeys(("speaker", "ref_audio", "ref_text", "ref_frames")),
        }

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
        shared = np.concatenate([*system, self._text(END)])

        # The first and the latest piece keep a long text in one voice, as far as they fit.
        earlier = (*given.earlier[:1], *given.earlier[1:][-1:])
        turns = [
            np.concatenate([self._asking(turn.text), self._audio(turn.frames), self._text(END)])
            for turn in earlier
        ]
        request = self._asking(text)
        room = min(MAX_PROMPT_ROWS, self.config.max_context // 2) - len(shared) - len(request)
        while turns and sum(map(len, turns)) > room:
            turns.pop()
        rows = np.concatenate([shared, *turns, request])
        return Prompt(
            TowerRows(rows[None], np.roll(rows, -1, axis=0)[None]), rows[:, 0], len(shared)
        )

    def frames(self, rows: TowerRows) -> Frames:
        return np.asarray(rows.own)[rows.own[:, 0] != self.task.eos, 1:]

    def reported(self, rows: TowerRows) -> dict[str, Any]:
        return {"rows": rows.own}

    def unreported(self, rows: Any) -> TowerRows:
        return TowerRows(rows, np.zeros_like(rows))

    def rows_of(self, spoken: Voice, given: Conditions, ends: bool) -> TowerRows:
        return self.unreported(np.concatenate([self._audio(spoken.frames), self._text(END)[:ends]]))

    def split(self, text: str) -> list[str]:
        return texts.split(text, self.config.piece_chars)

    def encode(self, samples: Samples, loaded: Loaded, noise: Any = None) -> Frames:
        count = math.ceil(len(samples) / (hop := self.config.codec.hop))
        audio = padded(samples, hop * FRAME_BUCKET * math.ceil(count / FRAME_BUCKET))
        return np.asarray(apply_module(*loaded("encoder"), audio[None]))[0, :count]

    def _asking(self, text: str) -> np.ndarray:
        pieces = (
            self._text("<|im_start|>user\n"),
            self._text(*texts.tagged(text)),
            self._text(END),
            self._text(REPLY),
        )
        return np.concatenate(pieces)

    def _text(self, *parts: str | Plain) -> np.ndarray:
        """Rows for one piece of the prompt. Pieces are tokenized apart, as Fish's code does."""
        ids = np.array(self.tokenizer.encode(*parts), np.int32)
        return np.pad(ids[:, None], ((0, 0), (0, self.config.tower.codebooks)))

    def _audio(self, frames: Frames) -> np.ndarray:
        return np.hstack([frames[:, :1] + self.config.tower.first_audio_token, frames]).astype(
            np.int32
        )
