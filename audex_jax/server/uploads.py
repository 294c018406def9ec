"""A voice from vllm-omni's upload form."""

from typing import Any

import numpy as np

from audex_jax import TTS, Voice
from audex_jax.server.bodies import FormFields
from audex_jax.server.clips import ClipReader
from audex_jax.server.refusals import RefusalError
from audex_jax.server.schemas import VoiceUploadForm
from audex_jax.server.service import Service


def upload_voice(service: Service, fields: FormFields) -> dict[str, Any]:
    """Answer `POST /v1/audio/voices`."""
    limits = service.limits
    form = VoiceUploadForm.parse_form(fields, limits)
    service.voices.check_can_add(form.name, limits.uploaded_voices)
    if (form.audio_sample is None) == (form.speaker_embedding is None):
        raise RefusalError("give either audio_sample or speaker_embedding", "audio_sample")
    if form.audio_sample is not None:
        clip = ClipReader(limits).read_clip(form.audio_sample, "audio_sample")
        voice = service.tts.voice(clip, form.ref_text or None, form.ref_words)
    else:
        voice = _voice_from_embedding(service.tts, form.speaker_embedding)
    service.voices.add(form.name, voice, limits.uploaded_voices)
    return {"success": True, "voice": {"name": form.name, "ref_text": voice.text}}


def _voice_from_embedding(tts: TTS, embedding: Any) -> Voice:
    tts.check_options(speaker_embedding=embedding)
    no_frames = np.zeros((0, tts.config.codec.codebooks), np.float32)
    return Voice(tts.family, no_frames, embeddings=np.array(embedding, np.float32, ndmin=2))
