"""A voice from vllm-omni's upload form."""

import json
from typing import Any

import numpy as np

from audex_jax.data.voices import Voice
from audex_jax.server.clips import Inline
from audex_jax.server.protocol import fields_of
from audex_jax.server.refusals import RefusalError, typed
from audex_jax.server.service import Service

FIELDS = ("name", "audio_sample", "speaker_embedding", "ref_text", "ref_words")
UNUSED = ("consent", "speaker_description")


def upload(service: Service, form: dict[str, Any]) -> dict[str, Any]:
    fields = fields_of({name: own or None for name, own in form.items()}, FIELDS + UNUSED)
    name, limits = typed(fields, "name", str), service.limits
    service.voices.check_new(name, limits.uploaded_voices)
    if len(text := typed(fields, "ref_text", str, "")) > limits.text_characters:
        raise RefusalError(f"ref_text is over {limits.text_characters} characters", "ref_text")
    if ("audio_sample" in fields) == ("speaker_embedding" in fields):
        raise RefusalError("give either audio_sample or speaker_embedding", "audio_sample")
    if "audio_sample" in fields:
        clip = Inline(limits).clip(fields["audio_sample"], "audio_sample")
        voice = service.tts.voice(clip, text or None, _json_field(fields, "ref_words"))
    else:
        embedding, tts = _json_field(fields, "speaker_embedding"), service.tts
        tts.settings(speaker_embedding=embedding)  # which checks it
        latents = np.zeros((0, tts.config.codec.codebooks), np.float32)
        voice = Voice(tts.family, latents, embeddings=np.array(embedding, np.float32, ndmin=2))
    service.voices.add(name, voice, limits.uploaded_voices)
    return {"success": True, "voice": {"name": name, "ref_text": voice.text}}


def _json_field(fields: dict[str, Any], name: str) -> Any:
    """A list or an object. A string could be taken for a path."""
    if name not in fields:
        return None
    try:
        return typed({name: json.loads(fields[name])}, name, list | dict)
    except (ValueError, RecursionError) as error:
        raise RefusalError(f"{name} is not valid JSON: {error}", name) from None
