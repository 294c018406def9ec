"""A conversation as the user gives it, in the form of transformers' and OpenAI's messages."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from audex_jax.audio.clips import Audio, is_audio
from audex_jax.common.errors import InputError, located
from audex_jax.families.inputs import AudioEmbeddings, Turn
from audex_jax.text.splitting import check_unicode

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}

EmbedAudio = Callable[[Audio], AudioEmbeddings]


def read_messages(messages: Any, embed_audio: EmbedAudio) -> tuple[Turn, ...]:
    """Check a conversation, and return its turns with each clip embedded."""
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    if not isinstance(messages, Sequence) or not messages:
        raise InputError("messages should be a text, or a list of dicts with a role and content")
    turns = []
    for index, message in enumerate(messages):
        with located(f"message {index}"):
            turns.append(_read_turn(message, embed_audio))
    if turns[-1].role != "user":
        raise InputError("the last message should be the user's")
    return tuple(turns)


def _read_turn(message: Any, embed_audio: EmbedAudio) -> Turn:
    role = ROLES.get(str(message.get("role"))) if isinstance(message, Mapping) else None
    if role is None:
        raise InputError("it should be a dict whose role is system, user or assistant")
    content = message.get("content")
    items = content if isinstance(content, list) else [content]
    parts = [_read_part(item, embed_audio) for item in items]
    turn = Turn(role, tuple(part for part in parts if len(part)))
    if turn.has_audio and role != "user":
        raise InputError("only the user's messages may hold audio")
    if not turn.parts and role == "user":
        raise InputError("it is empty")
    return turn


def _read_part(part: Any, embed_audio: EmbedAudio) -> str | AudioEmbeddings:
    if isinstance(part, Mapping) and "audio" in part and is_audio(part["audio"]):
        return embed_audio(part["audio"])
    text = part.get("text") if isinstance(part, Mapping) else part
    if not isinstance(text, str):
        raise InputError('its content should be a text, or a list of texts and {"audio": clip}')
    return check_unicode(text).strip()
