"""The methods of `TTS` that generate, and those of its codec."""

from collections.abc import Iterable, Iterator
from typing import Any, Self

from audex_jax.api.base import Model, SpeakArguments
from audex_jax.audio.clips import MAX_ENCODED_SECONDS, Audio, Samples, read_clip
from audex_jax.audio.frames import Frames, checked_frames
from audex_jax.audio.resampling import resample
from audex_jax.common.errors import AudexError, GenerationError, InputError
from audex_jax.common.files import StrPath
from audex_jax.data.voices import Voice
from audex_jax.engine.loop import Engine, Failed, Finished, TextRequest
from audex_jax.engine.specs import spec_for
from audex_jax.options.presets import read_preset
from audex_jax.options.schema import (
    Options,
    numeric,
    one_request_each,
    optional_count,
)
from audex_jax.synthesis.chat import text_job
from audex_jax.synthesis.requests import SpeechRequest
from audex_jax.synthesis.speech import Speech
from audex_jax.synthesis.state import State, load_state, state_after
from audex_jax.synthesis.streaming import SpeechStream
from audex_jax.text.splitting import check_text


class Speaking(Model):
    def speak(
        self,
        text: str,
        *,
        cfg_scale: float | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        max_steps: int | None = None,
        speaker: Voice | StrPath | None = None,
        ref_audio: Audio | list[Audio] | None = None,
        ref_text: str | list[str] | None = None,
        language: str | None = None,
        **options: Any,
    ) -> Speech:
        """Speak a text. An option that is None takes the family's default, which `settings` shows.

        Args:
            text: What to say. A long text is spoken in pieces, which are joined.
            cfg_scale: The strength of classifier-free guidance. 1 is none; for Ming, 0 is.
            temperature: 0 is greedy.
            top_k: Sample among so many of the likeliest tokens. 0 is off.
            top_p: Sample among the likeliest tokens that hold this much probability. 1 is off.
            seed: With the text and the other options, it decides the result. It is 0 by default.
            max_steps: The most decode steps for each piece.
            speaker: A `Voice`, or a voice file.
            ref_audio: A clip whose voice to clone, as a path or `(array, sample_rate)`.
            ref_text: What is said in that clip.
            language: A code such as `de`, which says where a long text's sentences end.
            **options: The others in `docs/api.md`, such as `best_of`, `hooks` and `logprobs`.

        Raises:
            InputError: An option is out of range, or this family does not support it.
            GenerationError: The model gave no audio, or gave NaN.
        """
        options |= {"cfg_scale": cfg_scale, "temperature": temperature, "seed": seed}
        options |= {"top_k": top_k, "top_p": top_p, "max_steps": max_steps, "language": language}
        options |= {"speaker": speaker, "ref_audio": ref_audio, "ref_text": ref_text}
        model = self.for_preset(options.get("preset"))
        return model.engine().run(model._pipeline.request(text, options))  # noqa: SLF001

    def speak_many(
        self, texts: Iterable[SpeakArguments], *, batch_size: int | None = None, **options: Any
    ) -> list[Speech]:
        """Speak several texts by continuous batching, and return them in order.

        Args:
            texts: Strings, or dicts of `speak`'s arguments.
            batch_size: The most that run at once. By default it is what fits memory.
            **options: As for `speak`. A numeric one may be a list with a value for each text.
        """
        speeches = {}
        for index, outcome in self.speak_as_completed(texts, batch_size=batch_size, **options):
            if isinstance(outcome, AudexError):
                raise type(outcome)(f"request {index}: {outcome}")
            speeches[index] = outcome
        return [speeches[index] for index in sorted(speeches)]

    def speak_as_completed(
        self, texts: Iterable[SpeakArguments], *, batch_size: int | None = None, **options: Any
    ) -> Iterator[tuple[int, Speech | AudexError]]:
        """As `speak_many`, but yields each index with its speech, or with its error, when known."""
        model = self.for_preset(options.get("preset"))
        engine, pipeline, indices = model.engine(batch_size), model._pipeline, {}  # noqa: SLF001
        for index, given in enumerate(one_request_each(texts, options)):
            try:
                indices[engine.add(pipeline.request(given.pop("text", None), given))] = index
            except (InputError, GenerationError) as error:
                yield index, error
        for event in engine.events():
            if isinstance(event, Finished):
                yield indices[event.request_id], event.result
            elif isinstance(event, Failed):
                if not isinstance(event.error, AudexError):
                    raise event.error
                yield indices[event.request_id], event.error

    def stream(
        self,
        text: str,
        *,
        first_chunk_frames: int | None = None,
        chunk_frames: int | None = None,
        **options: Any,
    ) -> SpeechStream:
        """Speak a text as float32 chunks that add up to `speak`'s audio.

        Args:
            text: What to say.
            first_chunk_frames: The codec frames in the first chunk; 1 by default.
            chunk_frames: Those in each later chunk; 25 by default.
            **options: As for `speak`, except those that need the whole audio.
        """
        sizes = {"first_chunk_frames": first_chunk_frames, "chunk_frames": chunk_frames}
        model = self.for_preset(options.get("preset"))
        return SpeechStream(model.request(text, stream=True, **sizes, **options))

    def for_preset(self, preset: StrPath | None) -> Self:
        """The model with the adapter that `preset` spoke with. `speak` does this at each call."""
        if preset is None:
            return self
        contents, pipeline = read_preset(preset), self._pipeline
        if not pipeline.has_adapter_of(contents):
            pipeline = pipeline.with_adapter(None).with_adapter(contents.adapter or None)
        pipeline.check_speaks_as(contents)
        return self if pipeline is self._pipeline else type(self)(pipeline)

    def request(self, text: str, *, stream: bool = False, **options: Any) -> SpeechRequest:
        """Check the arguments of `speak`, or with `stream` those of `stream`, for `Engine.add`."""
        if not stream:
            return self._pipeline.request(text, options)
        first, later = (
            optional_count(name, options.pop(name, None))
            or getattr(self._pipeline.deployment, name)
            for name in ("first_chunk_frames", "chunk_frames")
        )
        return self._pipeline.request(text, options, (first, later))

    def engine(self, batch_size: int | None = None, *, online: bool = False) -> Engine:
        """A new generation loop, which requests may join and leave between its steps.

        Args:
            batch_size: The most that run at once. By default it is what fits memory.
            online: Favour latency, as a server does: take short blocks of steps, start requests
                in order of arrival, and keep to the few shapes that `Engine.warm_up` compiles.
        """
        size = optional_count("batch_size", batch_size) or self.batch_size
        return Engine(self._pipeline.runtime, size, online)

    def sound(self, caption: str, **options: Any) -> Speech:
        """Make the sound that `caption` describes, with Audex or Ming, as `speak` would."""
        family, text = self._pipeline.sounds, check_text(caption, "caption")
        return self.engine().run(self._pipeline.request(text, options, family=family))

    def music(self, description: str, **options: Any) -> Speech:
        """Make music with Ming, from a `description` in the form that `docs/ming.md` shows."""
        text, family = check_text(description, "description"), self._family.for_music()
        return self.engine().run(self._pipeline.request(text, options, family=family))

    def rewrite(self, text: str, max_steps: int = 200) -> str:
        """Have Ming write out the formulas and symbols in `text`, in at most `max_steps` tokens."""
        asked = self._family.rewriting(check_text(text))
        job = text_job(self._pipeline.runtime, asked, "rewrite", {"max_steps": max_steps})
        self.engine().run(TextRequest([job]))
        if job.stop_reason.is_cut_off:
            raise GenerationError(f"the rewritten text was cut off by {job.stop_reason}")
        _opens_the_mode, *tokens = job.rows.tolist()
        return self._family.tokenizer.decode(tokens)

    def decode(self, frames: Any) -> Samples:
        """The codec's audio for `frames`, an array of shape `[T, codebooks]`."""
        return self._pipeline.decoder().decode(checked_frames(frames, self.config.codec))

    def encode(self, audio: Audio, noise: Any = None) -> Frames:
        """The codec's frames for a clip.

        Args:
            audio: A path or `(array, sample_rate)`, of at most 100 s.
            noise: For Ming's VAE, the standard normal values that its latents are sampled with.
        """
        if noise is not None and not self._family.encoder_samples:
            raise InputError(f"{self.name} does not support noise: its encoder does not sample")
        samples = resample(*read_clip(audio, MAX_ENCODED_SECONDS), self.sample_rate, "sinc")
        return self._family.encode(samples, self._pipeline.loaded, noise)

    def voice(self, audio: Audio, text: str | None = None, words: Any = None) -> Voice:
        """Encode a clip once, as a voice to give as `speaker` or to save.

        Args:
            audio: A path or `(array, sample_rate)`.
            text: What is said in it.
            words: For OuteTTS, each word's times. Whisper finds them otherwise.
        """
        given = {"ref_audio": audio, "ref_text": text, "ref_words": words}
        voices = self._pipeline.voices.named_by(self._pipeline.options(given))
        if len(voices) != 1:
            raise InputError("a voice is made from one clip")
        return voices[0]

    def check_options(self, *, stream: bool = False, **options: Any) -> None:
        """Raise the `InputError` that `speak` or `stream` would raise for these options."""
        self.request("Any text.", stream=stream, **options)

    def settings(self, **options: Any) -> Options:
        """Every numeric option, as `speak` would resolve it given these `options`."""
        resolved = self._pipeline.options(options)
        spec_for(self._family.head, resolved, options.get("hooks"))  # refuses unsuitable hooks
        return numeric(resolved)

    def state(self, text: str | None = None, **options: Any) -> State:
        """The KV caches and recurrent state after a prompt, to edit, save or speak from.

        Args:
            text: Without one, the state is that after the part which all texts share.
            **options: As for `speak`.
        """
        request = self._pipeline.request(text or "Any text.", options | {"split": False})
        job, runtime = next(request.rounds())[0], self._pipeline.runtime
        return state_after(runtime, job, self._pipeline.fingerprints()[0], only_shared=text is None)

    def load_state(self, path: StrPath) -> State:
        """Read the file that `State.save` wrote at `path`. It must come from this model."""
        pipeline = self._pipeline
        return load_state(path, self._family.head, pipeline.runtime, pipeline.fingerprints())
