"""A conversation as the user gives it, in the form of transformers' and OpenAI's messages."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from audex_jax.audio.clips import Audio, is_audio
from audex_jax.common.errors import InputError, located
from audex_jax.families.base import AudioEmbeddings, Turn
from audex_jax.text.splitting import check_unicode

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


def read_messages(messages: Any, hear: Callable[[Audio], AudioEmbeddings]) -> tuple[Turn, ...]:
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    if not isinstance(messages, Sequence) or not messages:
        raise InputError("messages should be a text, or a list of dicts with a role and content")
    turns = []
    for index, message in enumerate(messages):
        with located(f"message {index}"):
            turns.append(_turn(message, hear))
    if turns[-1].role != "user":
        raise InputError("the last message should be the user's")
    return tuple(turns)


def _turn(message: Any, hear: Callable[[Audio], AudioEmbeddings]) -> Turn:
    if not isinstance(message, Mapping) or not (role := ROLES.get(str(message.get("role")))):
        raise InputError("it should be a dict whose role is system, user or assistant")
    content = message.get("content")
    parts = [_part(own, hear) for own in (content if isinstance(content, list) else [content])]
    turn = Turn(role, tuple(own for own in parts if len(own)))
    if turn.has_audio and role != "user":
        raise InputError("only the user's messages may hold audio")
    if not turn.parts and role == "user":
        raise InputError("it is empty")
    return turn


def _part(part: Any, hear: Callable[[Audio], AudioEmbeddings]) -> str | AudioEmbeddings:
    if isinstance(part, Mapping) and "audio" in part and is_audio(part["audio"]):
        return hear(part["audio"])
    text = part.get("text") if isinstance(part, Mapping) else part
    if not isinstance(text, str):
        raise InputError('its content should be a text, or a list of texts and {"audio": clip}')
    return check_unicode(text).strip()
