"""The voices that a request can name: the operator's, uploaded ones, OpenAI's and the model's."""

import re
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from audex_jax import TTS
from audex_jax.common.errors import InputError, located
from audex_jax.common.files import writing
from audex_jax.data.voices import Voice, VoiceName, load_voice
from audex_jax.options.schema import Options
from audex_jax.server.compat import OPENAI_VOICES
from audex_jax.server.refusals import RefusalError

DEFAULT_VOICE = "default"
UPLOAD_NAME = re.compile(r"\w(?:[\w .-]{0,62}\w)?")
MAX_FILE_NAME = 240


def is_default(voice: Any) -> bool:
    """Whether `voice` names the model's own voice."""
    return isinstance(voice, str) and voice.strip().lower() in ("", DEFAULT_VOICE)


def load_voices(folder: Path | None) -> dict[str, Voice]:
    """The voice files in `folder`, by their stems."""
    files = sorted(folder.glob("[!.]*.json")) if folder else []
    if any(file.stem == DEFAULT_VOICE for file in files):
        raise InputError("the voice `default` is the model's own; rename default.json")
    return {file.stem: load_voice(file) for file in files}


class VoiceLibrary:
    """A server's voices, by name.

    Args:
        tts: The model, which must accept each of them.
        stored: The operator's voices, which callers cannot delete.
        aliases: From other names, such as OpenAI's, to those of voices.
        uploads: The folder that keeps uploaded voices. Without one they are only in memory.
    """

    def __init__(
        self,
        tts: TTS,
        stored: Mapping[str, Voice],
        aliases: Mapping[str, str] | None = None,
        uploads: Path | None = None,
    ) -> None:
        self.stored = stored
        # This dict is replaced and never changed, since other threads may be listing it.
        self.uploaded = {unquote(stem): voice for stem, voice in load_voices(uploads).items()}
        self._tts = tts
        self._aliases = aliases or {}
        self._upload_folder = uploads
        self._lock = threading.Lock()
        if uploads:
            with writing(uploads):
                uploads.mkdir(parents=True, exist_ok=True)
        for name in (*self.stored, *self.uploaded, *self._aliases):
            with located(f"the voice {name}"):
                tts.check_options(**self.options_for(name))

    @property
    def names(self) -> list[str]:
        return [DEFAULT_VOICE, *self.stored, *self.uploaded]

    def options_for(self, requested: str | dict[str, Any]) -> Options:
        """The options of `speak` for a voice's name, or for OpenAI's `{"id": name}`."""
        name = requested.get("id") if isinstance(requested, dict) else requested
        if isinstance(name, str):
            name = self._aliases.get(name, name)
            if voice := self.stored.get(name) or self.uploaded.get(name):
                return {"speaker": voice}
            if is_default(name) or name in OPENAI_VOICES:
                return {}
            if len(name) < 100 and name.isprintable() and self._tts.has_voice(name):
                return {"speaker": VoiceName(name)}
        choices = ", ".join(self.names)
        raise RefusalError(f"there is no voice {name!r:.60}; use {choices:.300}", "voice")

    def check_can_add(self, name: str, max_uploads: int) -> None:
        """Refuse a name that is malformed or taken, and an upload past the limit."""
        if not UPLOAD_NAME.fullmatch(name) or len(quote(name)) > MAX_FILE_NAME:
            raise RefusalError(
                "a voice's name is up to 64 letters, digits, spaces, dots and dashes", "name"
            )
        taken = (*self.names, *self._aliases, *OPENAI_VOICES)
        if name.casefold() in map(str.casefold, taken):
            raise RefusalError(f"the name {name} is taken", "name", status=409)
        if len(self.uploaded) >= max_uploads:
            message = f"there are {max_uploads} uploaded voices; delete one first"
            raise RefusalError(message, status=409)

    def add(self, name: str, voice: Voice, max_uploads: int) -> None:
        """Keep an uploaded voice."""
        self._tts.check_options(speaker=voice)
        with self._lock:
            self.check_can_add(name, max_uploads)
            try:
                if file := self._upload_file(name):
                    voice.save(file)
            except InputError as error:  # the fault is not the caller's, nor is the path theirs
                raise OSError(error) from None
            self.uploaded = self.uploaded | {name: voice}

    def delete(self, name: str) -> None:
        """Remove an uploaded voice."""
        with self._lock:
            if name not in self.uploaded:
                status = 403 if name in self.names else 404
                raise RefusalError(f"{name!r:.60} is not an uploaded voice", "name", status=status)
            if file := self._upload_file(name):
                file.unlink(missing_ok=True)
            remaining = dict(self.uploaded)
            del remaining[name]
            self.uploaded = remaining

    def _upload_file(self, name: str) -> Path | None:
        if self._upload_folder is None:
            return None
        return self._upload_folder / f"{quote(name, safe='')}.json"
