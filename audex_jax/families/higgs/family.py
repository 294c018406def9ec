"""Higgs's config, tensor names, prompt and defaults."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from audex_jax.audio.frames import Frames
from audex_jax.audio.resampling import Samples
from audex_jax.checkpoint.architectures import llama
from audex_jax.checkpoint.formats.config_file import ConfigFile
from audex_jax.checkpoint.hub.repository import Repository
from audex_jax.checkpoint.names import Source
from audex_jax.checkpoint.network import Network, ints
from audex_jax.checkpoint.tensors import SINGLE_FILE, SafeTensors
from audex_jax.data.voices import Voice
from audex_jax.engine.jobs import Prompt
from audex_jax.families.abilities import SupportsBatchedEncoding, SupportsCloning, SupportsScoring
from audex_jax.families.base import Family, ModelConfig, Parts, read_piece_chars, read_tokenizer
from audex_jax.families.higgs import codec, tags
from audex_jax.families.inputs import Conditions, LoadNetwork
from audex_jax.options.schema import CLONING_DEFAULTS, SAMPLER_DEFAULTS, SPEECH_DEFAULTS, Options
from modeling.config import LMConfig
from modeling.models.codebook_lm import NO_CODE, CodebookLM
from modeling.sharding import whole_units
from sampling.heads.delay import DelayHead
from sampling.step import Rows

CONTEXT = 8_192
REFERENCE_ID = -100  # what upstream's prompt ids hold at each row of codes
MARKS = 2  # a codebook's beginning and end


@dataclass(frozen=True)
class Higgs(Family[ModelConfig], SupportsScoring, SupportsBatchedEncoding, SupportsCloning):
    """Boson's Higgs Audio v3: a code from each codebook at each step, in a delay pattern."""

    name = "higgs"
    earlier_pieces = 1

    @classmethod
    def recognises(cls, repository: Repository) -> bool:
        return repository.model_type == "higgs_multimodal_qwen3"

    @classmethod
    def open(cls, repository: Repository, parts: Parts) -> Self:
        file = repository.config()
        audio = file.section("audio_encoder_config")
        text = file.section("text_config")
        audio.choice("encoder_type", ("discrete",), "discrete")
        if not audio.flag("use_delay_pattern", True):
            audio.refuse("only checkpoints with use_delay_pattern are supported")
        # Early checkpoints leave theta out, and theirs is not the usual default.
        text = ConfigFile({"model_type": "qwen3", "rope_theta": 1e6} | text.fields, text.origin)
        is_tied = audio.flag("tie_word_embeddings", True)
        lm = LMConfig(llama.read_backbone(text), text.size("vocab_size"), is_tied)
        codebooks = audio.size("num_codebooks", low=2, high=64)
        decoder = codec.config_for(codebooks, audio.size("vocab_size", low=3) - MARKS)
        config = ModelConfig(lm, decoder, CONTEXT, read_piece_chars(repository))
        return cls(repository, config, read_tokenizer(repository, lm))

    def network(self, name: str) -> Network:
        lm = self.config.lm

        def tensors() -> SafeTensors:
            # The release's index leaves out the head, which is needed only if it is not tied.
            is_whole = not lm.tied_head and self.repository.has(SINGLE_FILE)
            return SafeTensors(self.repository, file=SINGLE_FILE if is_whole else None)

        if name == "codec":
            return codec.decoder_network(self.config.codec, tensors)
        if name == "encoder":
            return codec.encoder_network(self.config.codec, tensors)
        names = llama.backbone_names(lm.backbone, "body.") | {
            "embedding/weight": Source("tied.embedding.text_embedding.weight"),
            "codes/weight": Source("tied.embedding.modality_embeddings.0.embedding.weight"),
            "head/weight": Source("tied.head.modality_heads.0.weight"),
        }
        inputs = (ints(1, 1, self.config.codec.codebooks),)
        unused = (f"{codec.PREFIX}*", "tied.head.*")
        return Network(self.head.model, inputs, names, tensors, unused, whole_units(lm.backbone))

    @cached_property
    def head(self) -> DelayHead:
        decoder = self.config.codec
        assert decoder.codebook_size
        values = decoder.codebook_size + MARKS
        return DelayHead(CodebookLM(self.config.lm, decoder.codebooks, values))

    def defaults(self, overrides: Options) -> Options:
        published = {
            "temperature": 0.8,
            "top_k": 30,
            "top_p": 0.8,
            "max_steps": 2048,
            "ref_frames": None,
        }
        return SAMPLER_DEFAULTS | SPEECH_DEFAULTS | CLONING_DEFAULTS | published

    def validate(self, conditions: Conditions) -> None:
        for voice in conditions.voices:
            list(tags.with_tags(voice.text))  # which refuses an unknown tag

    def prompt(self, text: str, conditions: Conditions) -> Prompt:
        def text_rows(ids: list[int]) -> np.ndarray:
            width = ((0, 0), (0, self.config.codec.codebooks - 1))
            return np.pad(np.array(ids)[:, None], width, constant_values=NO_CODE)

        # With no reference, the first piece of a long text keeps the rest in one voice.
        voices = conditions.voices + conditions.earlier
        voice = voices[0] if voices else None
        encode = self.tokenizer.encode
        opening = [text_rows(encode("<|tts|>"))]
        if voice:
            transcript = ("<|ref_text|>", *tags.with_tags(voice.text)) if voice.text else ()
            opening += [
                text_rows(encode(*transcript, "<|ref_audio|>")),
                self.head.delayed(voice.frames),
            ]
        request = text_rows(encode("<|text|>", *tags.with_tags(text), "<|audio|>"))
        rows = np.concatenate([*opening, request]).astype(np.int32)
        ids = np.where(rows[:, -1] == NO_CODE, rows[:, 0], REFERENCE_ID)
        return Prompt(rows[None], ids, shared=len(rows) - len(request) if voice else 0)

    def frames(self, rows: Rows) -> Frames:
        return self.head.undelayed(rows)

    def rows_of(self, spoken: Voice, conditions: Conditions, ends: bool) -> Rows:
        return self.head.delayed(spoken.frames)  # its last frames share their rows with the end

    def split(self, text: str, language: str | None = None) -> list[str]:
        return tags.carried_over(super().split(text, language))

    def encode_many(self, clips: Sequence[Samples], load_network: LoadNetwork) -> list[Frames]:
        return codec.encode(clips, *load_network("encoder"))
