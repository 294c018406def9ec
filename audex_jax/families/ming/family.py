"""Ming's modes, voices and defaults."""

import math
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar, Self

import numpy as np

from audex_jax.audio import speaker_embedding
from audex_jax.audio.clips import Samples
from audex_jax.audio.frames import Frames
from audex_jax.audio.resampling import resample
from audex_jax.backend.programs import apply_module
from audex_jax.checkpoint.hub.repository import Repository
from audex_jax.checkpoint.network import Network
from audex_jax.checkpoint.tensors import SafeTensors
from audex_jax.common.errors import InputError
from audex_jax.common.sizes import padded_to_multiple
from audex_jax.data.voices import Voice, is_name
from audex_jax.engine.jobs import Prompt
from audex_jax.families.base import (
    Conditions,
    Family,
    Guidance,
    Loaded,
    ModelConfig,
    Parts,
    Reference,
    TextPrompt,
    read_piece_chars,
)
from audex_jax.families.ming import networks, prompts
from audex_jax.families.ming.caption import caption
from audex_jax.families.ming.config import read_flow, read_lm, read_vae
from audex_jax.families.ming.vocabulary import read_either_tokenizer
from audex_jax.options.schema import (
    AUDIO_DEFAULTS,
    CLONING_DEFAULTS,
    GUIDANCE_DEFAULTS,
    SPEECH_DEFAULTS,
    Options,
)
from audex_jax.text.splitting import with_speakers
from modeling.codecs.spectral_vae import SpectralVaeConfig
from modeling.models.flow_lm import FlowConfig, FlowLM, FlowRows, NotText
from sampling.heads.flow import FlowHead
from sampling.heads.token import TokenHead

SPEAKER_ENCODER = "campplus.onnx"
LATENT_BUCKET = 32
DIALOGUE_TAG = re.compile(r"speaker_\d+:")
FLOW_DEFAULTS: Options = {
    "cfg_scale": 2.0,
    "sigma": 0.25,
    "temperature": 0.0,
    "solver_steps": 10,
    "noise": None,
    "max_steps": 200,
    "min_steps": 4,
    "stop_threshold": 0.5,
    "cfg_time_start": None,
    "cfg_time_end": None,
    **GUIDANCE_DEFAULTS,
}


@dataclass(frozen=True)
class MingConfig(ModelConfig):
    codec: SpectralVaeConfig
    flow: FlowConfig


@dataclass(frozen=True)
class Ming(Family[MingConfig]):
    name = "ming"
    guidance = Guidance(unguided=0.0, guided=2.0)
    score_name = "flow_matching_loss"
    max_voices, earlier_pieces = 8, 1
    has_named_voices = encoder_samples = True
    max_reference_seconds = 60

    @classmethod
    def recognises(cls, repository: Repository) -> bool:
        return repository.model_type in ("dense", "bailingmm")

    @classmethod
    def open(cls, repository: Repository, parts: Parts) -> Self:
        file = repository.config()
        lm, vae = read_lm(file), read_vae(file)
        flow = read_flow(file, vae.latent_width)
        context = file.section("llm_config").size("max_position_embeddings", 32_768)
        config = MingConfig(lm, vae, context, read_piece_chars(repository), flow)
        return cls(repository, config, read_either_tokenizer(repository, lm))

    def network(self, name: str) -> Network:
        tensors = partial(SafeTensors, self.repository)
        if name == "codec":
            return networks.decoder_network(self.config.codec, tensors)
        if name == "encoder":
            return networks.encoder_network(self.config.codec, tensors)
        is_stacked = self.repository.config().section("llm_config").flag("use_grouped_gemm")
        return networks.lm_network(self.head.model, is_stacked, tensors)

    @cached_property
    def head(self) -> FlowHead:
        return FlowHead(FlowLM(self.config.lm, self.config.flow))

    @property
    def frames_per_step(self) -> int:
        return self.config.flow.patch

    def defaults(self, given: Options) -> Options:
        own = dict.fromkeys(("ref_frames", "speaker_embedding", "instruction"))
        return SPEECH_DEFAULTS | FLOW_DEFAULTS | CLONING_DEFAULTS | own

    def checked(self, given: Options) -> Options:
        flow, given = self.config.flow, dict(given)
        if (embedding := given.get("speaker_embedding")) is not None:
            given["speaker_embedding"] = _floats(embedding, "speaker_embedding", flow.speaker_width)
        if "noise" in given:
            given["noise"] = noise = _floats(given["noise"], "noise", flow.patch, flow.latent_width)
            if given.setdefault("max_steps", len(noise)) > len(noise):
                raise InputError(f"noise has {len(noise)} steps, fewer than max_steps")
        return given

    def prompt(self, text: str, given: Conditions) -> Prompt:
        speaker, instruction = given.options.get("speaker"), given.options.get("instruction")
        name = speaker if isinstance(speaker, str) and is_name(speaker) else None
        slots = self._embeddings(given)
        # With nothing to fix the voice, the first piece of a long text does so for the rest.
        voices = given.voices or (() if slots or name else given.earlier[:1])
        is_captioned = bool(name or instruction)
        if is_captioned and not slots and not given.voices:
            slots = [None]
        return self._build(
            prompts.SPEAK,
            text,
            slots=slots,
            reference=self._joined([voice for voice in voices if voice.frames.size]),
            caption=caption(instruction, name) if is_captioned else None,
        )

    def frames(self, rows: FlowRows) -> Frames:
        return np.reshape(rows.patch, (-1, self.config.flow.latent_width))

    def reported(self, rows: FlowRows) -> dict[str, Any]:
        return {"rows": rows.patch, "stop_probabilities": rows.stop_probability}

    def unreported(self, rows: Any) -> FlowRows:
        count = len(rows)
        speakers = np.zeros((count, self.config.flow.speaker_width))
        return FlowRows(np.full(count, NotText.PATCH), rows, speakers, np.zeros(count))

    def rows_of(self, spoken: Voice, given: Conditions, ends: bool) -> FlowRows:
        if len(spoken.frames) % (patch := self.frames_per_step):
            raise InputError(
                f"latents come in patches of {patch}, and there are {len(spoken.frames)}"
            )
        return self.unreported(spoken.frames.reshape(-1, patch, spoken.frames.shape[1]))

    def recording(self, clip: Reference, loaded: Loaded) -> Voice:
        vae = self.config.codec
        samples = padded_to_multiple(
            resample(clip.samples, clip.rate, vae.sample_rate, "sinc"),
            vae.hop * self.frames_per_step,
        )
        return Voice(self.name, self.encode(samples, loaded), clip.text)

    def split(self, text: str, language: str | None = None) -> list[str]:
        pieces = super().split(text, language)
        if len(pieces) == 1:
            return pieces
        # A piece touches the transcript before it, with no space added.
        return [" " * piece[0].isascii() + piece for piece in with_speakers(pieces, DIALOGUE_TAG)]

    def encode(self, samples: Samples, loaded: Loaded, noise: Any = None) -> Frames:
        vae = self.config.codec
        count = math.ceil(len(samples) / vae.hop)
        if noise is not None and len(noise := _floats(noise, "noise", vae.latent_width)) != count:
            raise InputError(f"noise has {len(noise)} frames, and the clip has {count}")
        audio = padded_to_multiple(samples, vae.hop * LATENT_BUCKET)[None]
        positions = np.array([math.ceil(len(samples) / vae.stride)], np.int32)
        moments = apply_module(*loaded("encoder"), audio, positions)
        mean, deviation = (np.asarray(moment)[0, :count] for moment in moments)
        return mean if noise is None else mean + deviation * noise

    def voices_from(self, references: Sequence[Reference], loaded: Loaded) -> tuple[Voice, ...]:
        """One voice for all the clips: an embedding of each, and the latents of them joined."""
        vae, text, embeddings = self.config.codec, "".join(r.text for r in references), None
        if not references[0].has_embedding:
            if self.repository.offers(SPEAKER_ENCODER):
                rate = speaker_embedding.SAMPLE_RATE
                embeddings = np.stack(
                    [
                        self._embedder(resample(r.samples, r.rate, rate, "sinc"), rate)
                        for r in references
                    ]
                )
            elif text:
                warnings.warn(
                    f"{self.repository.name} has no {SPEAKER_ENCODER}: cloning from latents alone",
                    stacklevel=2,
                )
            else:
                self.lacks(
                    f"{SPEAKER_ENCODER}, so a clip needs its ref_text or a speaker_embedding"
                )
        latents = np.zeros((0, vae.latent_width), np.float32)
        if text:
            samples = np.concatenate(
                [resample(r.samples, r.rate, vae.sample_rate, "sinc") for r in references]
            )
            latents = self.recording(Reference(samples, vae.sample_rate), loaded).frames
        return (Voice(self.name, latents, text, embeddings=embeddings),)

    def for_sounds(self) -> Family[Any]:
        return self.turned_to(MingSounds)

    def for_music(self) -> Family[Any]:
        return self.turned_to(MingMusic)

    def rewriting(self, text: str) -> TextPrompt:
        if not self.config.lm.tied_head:
            self.lacks("a text mode")
        ids = self._build(prompts.SPEAK, text).ids[:-1].astype(np.int32)
        head = TokenHead(self.config.lm, (self.tokenizer.id("<text_eos>"),))
        return TextPrompt(head, Prompt(ids[None], ids))

    @cached_property
    def _embedder(self) -> speaker_embedding.OnnxEmbedder:
        return speaker_embedding.OnnxEmbedder(self.repository.file(SPEAKER_ENCODER))

    def _build(self, head: str, text: str, **conditions: Any) -> Prompt:
        frame = prompts.QWEN if self.config.lm.tied_head else prompts.BAILING
        return prompts.build(self.tokenizer, frame, self.config.flow, head, text, **conditions)

    def _embeddings(self, given: Conditions) -> list[Any]:
        """One for each speaker: those given as an option, or else the voices' own."""
        if (chosen := given.options.get("speaker_embedding")) is not None:
            return list(chosen)
        width = self.config.flow.speaker_width
        stored = (voice.embeddings for voice in given.voices if voice.embeddings is not None)
        return [row for rows in stored for row in _floats(rows, "the speaker's embedding", width)]

    def _joined(self, voices: Sequence[Voice]) -> tuple[str, np.ndarray] | None:
        if not voices:
            return None
        patch = self.frames_per_step
        if any(not voice.text or len(voice.frames) % patch for voice in voices):
            raise InputError(f"reference latents need a ref_text, and come in patches of {patch}")
        transcript = "".join(voice.text for voice in voices)
        return transcript, np.concatenate([voice.frames for voice in voices])


@dataclass(frozen=True)
class MingSounds(Ming):
    own_defaults: ClassVar[Options] = {"cfg_scale": 4.5, "sigma": 0.3, "temperature": 2.5}

    def defaults(self, given: Options) -> Options:
        return AUDIO_DEFAULTS | FLOW_DEFAULTS | self.own_defaults

    def prompt(self, text: str, given: Conditions) -> Prompt:
        return self._build(prompts.SOUND, text)


@dataclass(frozen=True)
class MingMusic(MingSounds):
    own_defaults: ClassVar[Options] = {"max_steps": 400}

    def prompt(self, text: str, given: Conditions) -> Prompt:
        if missing := [field for field in prompts.MUSIC_FIELDS if field not in text]:
            raise InputError(
                f"the description has no {missing[0]!r}; write it like "
                "'Genre: 迪斯科. Mood: 快乐. Instrument: 架子鼓. Theme: 生日. Duration: 10s.'"
            )
        return self._build(prompts.MUSIC, f" {text.strip()}")


def _floats(value: Any, what: str, *shape: int) -> np.ndarray:
    """`value` as finite floats of shape `[N, *shape]`. A lone item counts as a list of one."""
    try:
        array = np.array(value, np.float32, ndmin=1 + len(shape))
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"{what} should be an array of numbers") from None
    if array.shape[1:] != shape or not array.size or not np.isfinite(array).all():
        raise InputError(
            f"{what} should be finite, of shape {['N', *shape]}, not {list(array.shape)}"
        )
    return array
