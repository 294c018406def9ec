"""Ming's modes, voices and defaults."""

import math
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from audex_jax.audio import speaker_embedding
from audex_jax.audio.frames import Frames
from audex_jax.audio.resampling import Samples, resample
from audex_jax.checkpoint.hub.repository import Repository
from audex_jax.checkpoint.network import Network
from audex_jax.checkpoint.tensors import SafeTensors
from audex_jax.common.errors import InputError
from audex_jax.common.sizes import padded_to_multiple
from audex_jax.data.voices import Voice, is_name
from audex_jax.engine.jobs import Prompt
from audex_jax.families.abilities import (
    HasStructuredRows,
    SupportsArrayOptions,
    SupportsBatchedEncoding,
    SupportsBuiltInVoices,
    SupportsCloning,
    SupportsEncoderNoise,
    SupportsMusic,
    SupportsRewriting,
    SupportsScoring,
    SupportsSounds,
    TextPrompt,
    UnpackedRows,
    missing,
)
from audex_jax.families.base import (
    Family,
    Guidance,
    ModelConfig,
    Parts,
    as_subclass,
    read_piece_chars,
)
from audex_jax.families.batching import apply_in_batches
from audex_jax.families.inputs import Conditions, LoadNetwork, Reference
from audex_jax.families.ming import networks, prompts
from audex_jax.families.ming.caption import caption
from audex_jax.families.ming.config import read_flow, read_lm, read_vae
from audex_jax.families.ming.vocabulary import read_either_tokenizer
from audex_jax.options.schema import (
    CLONING_DEFAULTS,
    GUIDANCE_DEFAULTS,
    SOUND_DEFAULTS,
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
    """A model's sizes, with those of its flow-matching head."""

    codec: SpectralVaeConfig
    flow: FlowConfig


@dataclass(frozen=True)
class Ming(
    Family[MingConfig],
    SupportsScoring,
    SupportsBatchedEncoding,
    SupportsCloning,
    SupportsEncoderNoise,
    SupportsBuiltInVoices,
    SupportsArrayOptions,
    HasStructuredRows,
    SupportsSounds,
    SupportsMusic,
    SupportsRewriting,
):
    """inclusionAI's Ming-omni-tts: a patch of continuous latents at each step, by flow matching."""

    name = "ming"
    guidance = Guidance(unguided=0.0, guided=2.0)
    earlier_pieces = 1
    max_voices = 8
    max_reference_seconds = 60

    @classmethod
    def recognises(cls, repository: Repository) -> bool:
        return repository.model_type in ("dense", "bailingmm")

    @classmethod
    def open(cls, repository: Repository, parts: Parts) -> Self:
        file = repository.config()
        lm = read_lm(file)
        vae = read_vae(file)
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

    def defaults(self, overrides: Options) -> Options:
        voice_options = dict.fromkeys(("ref_frames", "speaker_embedding", "instruction"))
        return SPEECH_DEFAULTS | FLOW_DEFAULTS | CLONING_DEFAULTS | voice_options

    def parse_array_options(self, overrides: Options) -> Options:
        flow = self.config.flow
        parsed = dict(overrides)
        if "speaker_embedding" in parsed:
            embedding = parsed["speaker_embedding"]
            parsed["speaker_embedding"] = _floats(
                embedding, "speaker_embedding", flow.speaker_width
            )
        if "noise" in parsed:
            noise = _floats(parsed["noise"], "noise", flow.patch, flow.latent_width)
            parsed["noise"] = noise
            parsed.setdefault("max_steps", len(noise))
            if parsed["max_steps"] > len(noise):
                raise InputError(f"noise has {len(noise)} steps, fewer than max_steps")
        return parsed

    def has_voice(self, name: str) -> bool:
        return True  # no list of them is published

    def built_in_voices(self, name: str) -> tuple[Voice, ...]:
        return ()  # the name goes into the caption

    def validate(self, conditions: Conditions) -> None:
        self._embeddings(conditions)
        self._reference(conditions.voices)
        _caption_of(conditions)

    def prompt(self, text: str, conditions: Conditions) -> Prompt:
        slots = self._embeddings(conditions)
        voices = conditions.voices
        if not (voices or slots or _voice_name(conditions)):
            # With nothing to fix the voice, the first piece of a long text does so for the rest.
            voices = conditions.earlier[:1]
        description = _caption_of(conditions)
        if description and not slots and not conditions.voices:
            slots = [None]
        return self._build(
            prompts.SPEAK, text, slots=slots, reference=self._reference(voices), caption=description
        )

    def frames(self, rows: FlowRows) -> Frames:
        return np.reshape(rows.patch, (-1, self.config.flow.latent_width))

    def unpack_rows(self, rows: FlowRows) -> UnpackedRows:
        return UnpackedRows(np.asarray(rows.patch), np.asarray(rows.stop_probability))

    def pack_rows(self, array: np.ndarray) -> FlowRows:
        steps = len(array)
        speakers = np.zeros((steps, self.config.flow.speaker_width))
        return FlowRows(np.full(steps, NotText.PATCH), array, speakers, np.zeros(steps))

    def rows_of(self, spoken: Voice, conditions: Conditions, ends: bool) -> FlowRows:
        patch = self.frames_per_step
        count, width = spoken.frames.shape
        if count % patch:
            raise InputError(f"latents come in patches of {patch}, and there are {count}")
        return self.pack_rows(spoken.frames.reshape(-1, patch, width))

    def split(self, text: str, language: str | None = None) -> list[str]:
        pieces = super().split(text, language)
        if len(pieces) == 1:
            return pieces
        # The prompt puts a piece right after the transcript before it, with no space added.
        pieces = list(with_speakers(pieces, DIALOGUE_TAG))
        return [f" {piece}" if piece[0].isascii() else piece for piece in pieces]

    def encode_many(self, clips: Sequence[Samples], load_network: LoadNetwork) -> list[Frames]:
        return [mean for mean, _ in self._posteriors(clips, load_network)]

    def encode_with_noise(self, samples: Samples, load_network: LoadNetwork, noise: Any) -> Frames:
        noise = _floats(noise, "noise", self.config.codec.latent_width)
        count = math.ceil(len(samples) / self.config.codec.hop)
        if len(noise) != count:
            raise InputError(f"noise has {len(noise)} frames, and the clip has {count}")
        ((mean, deviation),) = self._posteriors([samples], load_network)
        return mean + deviation * noise

    def at_codec_rate(self, clip: Reference) -> Samples:
        patch_samples = self.config.codec.hop * self.frames_per_step
        return padded_to_multiple(super().at_codec_rate(clip), patch_samples)

    def encode_voices(
        self, references: Sequence[Reference], load_network: LoadNetwork
    ) -> tuple[Voice, ...]:
        """Return one voice for all the clips: an embedding of each, and their joined latents."""
        vae = self.config.codec
        transcript = "".join(clip.text for clip in references)
        embeddings = None if references[0].has_embedding else self._embed_speakers(references)
        latents = np.zeros((0, vae.latent_width), np.float32)
        if transcript:
            clips = [
                resample(clip.samples, clip.rate, vae.sample_rate, "sinc") for clip in references
            ]
            joined = Reference(np.concatenate(clips), vae.sample_rate)
            latents = self.encode(self.at_codec_rate(joined), load_network)
        return (Voice(self.name, latents, transcript, embeddings=embeddings),)

    def for_sounds(self) -> Family[Any]:
        return as_subclass(self, MingSounds)

    def for_music(self) -> Family[Any]:
        return as_subclass(self, MingMusic)

    def rewrite_prompt(self, text: str) -> TextPrompt:
        if not self.config.lm.tied_head:
            raise missing(self, "a text mode")
        ids = self._build(prompts.SPEAK, text).ids[:-1].astype(np.int32)  # without <audio>
        head = TokenHead(self.config.lm, (self.tokenizer.id("<text_eos>"),))
        return TextPrompt(head, Prompt(ids[None], ids))

    def _posteriors(
        self, clips: Sequence[Samples], load_network: LoadNetwork
    ) -> list[tuple[Frames, Frames]]:
        """Return the mean and the standard deviation of the latents of each clip's frames."""
        vae = self.config.codec
        inputs = []
        for samples in clips:
            positions = math.ceil(len(samples) / vae.stride)
            inputs.append((padded_to_multiple(samples, vae.hop * LATENT_BUCKET), positions))
        outputs = apply_in_batches(*load_network("encoder"), inputs)

        posteriors = []
        for samples, (mean, deviation) in zip(clips, outputs, strict=True):
            count = math.ceil(len(samples) / vae.hop)
            posteriors.append((mean[:count], deviation[:count]))
        return posteriors

    def _embed_speakers(self, references: Sequence[Reference]) -> np.ndarray | None:
        """Return an embedding of each clip, or None if the latents alone have to do."""
        if self.repository.offers(SPEAKER_ENCODER):
            rate = speaker_embedding.SAMPLE_RATE
            clips = [resample(clip.samples, clip.rate, rate, "sinc") for clip in references]
            return np.stack([self._embedder(samples, rate) for samples in clips])
        if not any(clip.text for clip in references):
            raise missing(
                self, f"{SPEAKER_ENCODER}, so a clip needs its ref_text or a speaker_embedding"
            )
        warnings.warn(
            f"{self.repository.name} has no {SPEAKER_ENCODER}: cloning from latents alone",
            stacklevel=2,
        )
        return None

    @cached_property
    def _embedder(self) -> speaker_embedding.OnnxEmbedder:
        return speaker_embedding.OnnxEmbedder(self.repository.file(SPEAKER_ENCODER))

    def _build(self, instruction: str, text: str, **conditions: Any) -> Prompt:
        chat_format = prompts.QWEN if self.config.lm.tied_head else prompts.BAILING
        flow = self.config.flow
        return prompts.build(self.tokenizer, chat_format, flow, instruction, text, **conditions)

    def _embeddings(self, conditions: Conditions) -> list[Any]:
        """Return an embedding for each speaker: those of the option, or else the voices'."""
        if conditions.options.speaker_embedding is not None:
            return list(conditions.options.speaker_embedding)
        width = self.config.flow.speaker_width
        embeddings: list[Any] = []
        for voice in conditions.voices:
            if voice.embeddings is not None:
                embeddings.extend(_floats(voice.embeddings, "the speaker's embedding", width))
        return embeddings

    def _reference(self, voices: Sequence[Voice]) -> tuple[str, np.ndarray] | None:
        """Return the joined transcripts and latents of those `voices` that have latents."""
        voices = [voice for voice in voices if voice.frames.size]
        if not voices:
            return None
        patch = self.frames_per_step
        if any(not voice.text or len(voice.frames) % patch for voice in voices):
            raise InputError(f"reference latents need a ref_text, and come in patches of {patch}")
        transcript = "".join(voice.text for voice in voices)
        return transcript, np.concatenate([voice.frames for voice in voices])


@dataclass(frozen=True)
class MingSounds(Ming):
    """The same model, asked for a sound."""

    def defaults(self, overrides: Options) -> Options:
        published = {"cfg_scale": 4.5, "sigma": 0.3, "temperature": 2.5}
        return SOUND_DEFAULTS | FLOW_DEFAULTS | published

    def prompt(self, text: str, conditions: Conditions) -> Prompt:
        return self._build(prompts.SOUND, text)


@dataclass(frozen=True)
class MingMusic(Ming):
    """The same model, asked for music."""

    def defaults(self, overrides: Options) -> Options:
        return SOUND_DEFAULTS | FLOW_DEFAULTS | {"max_steps": 400}

    def prompt(self, text: str, conditions: Conditions) -> Prompt:
        if absent := [field for field in prompts.MUSIC_FIELDS if field not in text]:
            raise InputError(
                f"the description has no {absent[0]!r}; write it like "
                "'Genre: 迪斯科. Mood: 快乐. Instrument: 架子鼓. Theme: 生日. Duration: 10s.'"
            )
        return self._build(prompts.MUSIC, f" {text.strip()}")


def _voice_name(conditions: Conditions) -> str | None:
    speaker = conditions.options.speaker
    return speaker if is_name(speaker) else None


def _caption_of(conditions: Conditions) -> str | None:
    instruction = conditions.options.instruction
    voice_name = _voice_name(conditions)
    return caption(instruction, voice_name) if instruction or voice_name else None


def _floats(value: Any, what: str, *shape: int) -> np.ndarray:
    """Return `value` as finite floats of shape `[N, *shape]`. A lone item is a list of one."""
    try:
        array = np.array(value, np.float32, ndmin=1 + len(shape))
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"{what} should be an array of numbers") from None
    if array.shape[1:] != shape or not array.size or not np.isfinite(array).all():
        raise InputError(
            f"{what} should be finite, of shape {['N', *shape]}, not {list(array.shape)}"
        )
    return array
