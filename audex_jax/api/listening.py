"""The methods of `TTS` that listen and reply."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from audex_jax.api.speaking import Speaking
from audex_jax.audio.clips import Audio
from audex_jax.common.errors import InputError
from audex_jax.synthesis.chat import ChatRequest, Reply, TranscriptionRequest
from audex_jax.synthesis.messages import read_messages
from audex_jax.synthesis.speech import Transcript
from audex_jax.synthesis.streaming import ChatStream
from audex_jax.text.splitting import check_text

Messages = str | Sequence[Mapping[str, Any]]
Speak = bool | Mapping[str, Any]


class Listening(Speaking):
    def transcribe(
        self, audio: Audio, max_steps: int = 256, *, question: str | None = None, **options: Any
    ) -> Transcript:
        """Have Audex write down what is said in a clip.

        Args:
            audio: A path or `(array, sample_rate)`.
            max_steps: The most tokens in the reply.
            question: Something to ask about the clip instead.
            **options: Sampling options, as for `speak`. It is greedy by default.
        """
        options |= {"question": question, "max_steps": max_steps}
        return self.engine().run(self.transcription_request(audio, **options))

    def chat(self, messages: Messages, *, speak: Speak = False, **options: Any) -> Reply:
        """Have Audex answer the last message of a conversation.

        Args:
            messages: A text, or dicts with a `role` and `content`. Content is a text, or a list of
                texts and `{"audio": clip}`. A message with audio alone is transcribed first.
            speak: True to speak the answer too, or a dict of `speak`'s options for doing so.
            **options: Sampling options for the answer's text.
        """
        return self.engine().run(self.chat_request(messages, speak=speak, **options))

    def stream_chat(
        self, messages: Messages, *, speak: Speak = False, **options: Any
    ) -> ChatStream:
        """As `chat`, but yields the answer's text as it is written, and then its audio."""
        return ChatStream(self.chat_request(messages, speak=speak, stream=True, **options))

    def speech_to_speech(self, audio: Audio, *, speak: Speak = True, **options: Any) -> Reply:
        """Transcribe a spoken question, answer it, and speak the answer, as `chat` does.

        Args:
            audio: A path or `(array, sample_rate)`.
            speak: A dict of `speak`'s options for the answer's audio.
            **options: Sampling options for the answer's text.
        """
        return self.chat([{"role": "user", "content": [{"audio": audio}]}], speak=speak, **options)

    def transcription_request(
        self, audio: Audio, *, question: str | None = None, **options: Any
    ) -> TranscriptionRequest:
        """Check the arguments of `transcribe`, for `Engine.add`."""
        if question is not None:
            check_text(question, "question")
        heard = self._family.hear(audio, self._pipeline.loaded)
        return TranscriptionRequest(self._family, self._pipeline.runtime, heard, question, options)

    def chat_request(
        self, messages: Messages, *, speak: Speak = False, stream: bool = False, **options: Any
    ) -> ChatRequest:
        """Check the arguments of `chat`, or with `stream` of `stream_chat`, for `Engine.add`."""
        if not isinstance(speak, bool | Mapping):
            raise InputError(f"speak should be True, False or a dict, not {speak!r:.40}")
        family, speaking = self._family, None
        if speak is not False:
            guided: dict[str, Any] = {"cfg_scale": self.guidance.guided} if self.guidance else {}
            given = {} if speak is True else {k: v for k, v in speak.items() if v is not None}
            speaking = partial(self.request, stream=stream, **guided | given)
        turns = read_messages(messages, partial(family.hear, loaded=self._pipeline.loaded))
        return ChatRequest(family, self._pipeline.runtime, turns, options, speaking, stream)
