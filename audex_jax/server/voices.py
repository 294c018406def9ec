"""The voices that a request can name: the operator's, uploaded ones, OpenAI's and the model's."""

import re
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from audex_jax.api.tts import TTS
from audex_jax.common.errors import InputError, located
from audex_jax.common.files import writing
from audex_jax.data.voices import Voice, VoiceName, load_voice
from audex_jax.options.schema import Options
from audex_jax.server.compat import OPENAI_VOICES
from audex_jax.server.refusals import RefusalError

DEFAULT_VOICE = "default"
NAME = re.compile(r"\w(?:[\w .-]{0,62}\w)?")
MAX_FILE_NAME = 240


def is_default(voice: Any) -> bool:
    return isinstance(voice, str) and voice.strip().lower() in ("", DEFAULT_VOICE)


def voices_in(folder: Path | None) -> dict[str, Voice]:
    files = sorted(folder.glob("[!.]*.json")) if folder else []
    if any(file.stem == DEFAULT_VOICE for file in files):
        raise InputError("the voice `default` is the model's own; rename default.json")
    return {file.stem: load_voice(file) for file in files}


class VoiceLibrary:
    """Uploads are kept in the folder `uploads` if there is one, and otherwise only in memory."""

    def __init__(
        self,
        tts: TTS,
        stored: Mapping[str, Voice],
        aliases: Mapping[str, str] | None = None,
        uploads: Path | None = None,
    ) -> None:
        self.stored, self._aliases = stored, aliases or {}
        self.uploaded = {unquote(name): voice for name, voice in voices_in(uploads).items()}
        self._tts, self._uploads, self._lock = tts, uploads, threading.Lock()
        if uploads:
            with writing(uploads):
                uploads.mkdir(parents=True, exist_ok=True)
        for name in (*self.stored, *self.uploaded, *self._aliases):
            with located(f"the voice {name}"):
                tts.request("Any text.", **self.options_for(name))

    @property
    def names(self) -> list[str]:
        return [DEFAULT_VOICE, *self.stored, *self.uploaded]

    def options_for(self, given: Any) -> Options:
        name = given.get("id") if isinstance(given, dict) else given
        if isinstance(name, str):
            name = self._aliases.get(name, name)
            if voice := self.stored.get(name) or self.uploaded.get(name):
                return {"speaker": voice}
            if is_default(name) or name in OPENAI_VOICES:
                return {}
            if len(name) < 100 and name.isprintable() and self._tts.has_voice(name):
                return {"speaker": VoiceName(name)}
        listed = ", ".join(self.names)
        raise RefusalError(f"there is no voice {name!r:.60}; use {listed:.300}", "voice")

    def check_new(self, name: Any, most: int) -> None:
        if not (isinstance(name, str) and NAME.fullmatch(name)) or len(quote(name)) > MAX_FILE_NAME:
            raise RefusalError(
                "a voice's name is up to 64 letters, digits, spaces, dots and dashes", "name"
            )
        taken = (*self.names, *self._aliases, *OPENAI_VOICES)
        if name.casefold() in map(str.casefold, taken):
            raise RefusalError(f"the name {name} is taken", "name", 409)
        if len(self.uploaded) >= most:
            raise RefusalError(f"there are {most} uploaded voices; delete one first", None, 409)

    def add(self, name: str, voice: Voice, most: int) -> None:
        self._tts.request("Any text.", speaker=voice)
        with self._lock:
            self.check_new(name, most)
            try:
                if file := self._file(name):
                    voice.save(file)
            except InputError as error:  # the fault is not the caller's, nor is the path theirs
                raise OSError(error) from None
            self.uploaded = self.uploaded | {name: voice}  # other threads may be listing the old

    def delete(self, name: str) -> None:
        with self._lock:
            if name not in self.uploaded:
                status = 403 if name in self.names else 404
                raise RefusalError(f"{name!r:.60} is not an uploaded voice", "name", status)
            if file := self._file(name):
                file.unlink(missing_ok=True)
            self.uploaded = {own: voice for own, voice in self.uploaded.items() if own != name}

    def _file(self, name: str) -> Path | None:
        return self._uploads and self._uploads / f"{quote(name, safe='')}.json"
