"""A loaded speech model: the public API."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float

from audex_jax.audio.clips import MAX_ENCODED_SECONDS, Audio, Samples, read_clip
from audex_jax.audio.frames import Frames, checked_frames
from audex_jax.audio.resampling import resample
from audex_jax.backend.selection import describe
from audex_jax.checkpoint.conversion import write_conversion
from audex_jax.checkpoint.export import export
from audex_jax.common.errors import AudexError, GenerationError, InputError
from audex_jax.common.files import StrPath, check_new_folder
from audex_jax.common.sizes import slots_for
from audex_jax.data.voices import Voice
from audex_jax.engine.loop import Engine, Failed, Finished
from audex_jax.engine.specs import spec_for
from audex_jax.families.base import Guidance, ModelConfig
from audex_jax.options.schema import (
    SCALARS,
    Options,
    one_request_each,
    optional_count,
)
from audex_jax.scoring import scores as scoring
from audex_jax.scoring.examples import Example, collated
from audex_jax.scoring.recordings import Recordings
from audex_jax.synthesis.pipeline import Pipeline
from audex_jax.synthesis.requests import SpeechRequest
from audex_jax.synthesis.speech import Speech, Transcript
from audex_jax.synthesis.state import State, load_state, state_after
from audex_jax.synthesis.streaming import SpeechStream
from audex_jax.text.splitting import check_text
from modeling.adapters import folded
from modeling.weights import Params
from sampling.scoring import Batch, total_loss
from sampling.settings import Hooks

Request = str | Mapping[str, Any]


class TTS:
    """A speech model, made by `audex_jax.load`."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._family = pipeline, pipeline.family

    @property
    def name(self) -> str:
        """The alias, hub id or folder that it was loaded from."""
        return self._family.repository.name

    @property
    def revision(self) -> str | None:
        """The commit on the hub, if it came from there."""
        return self._family.repository.revision

    @property
    def folder(self) -> Path:
        """Where its files are."""
        return self._family.repository.folder

    @property
    def family(self) -> str:
        """Such as `audex` or `higgs`."""
        return self._family.name

    @property
    def config(self) -> ModelConfig:
        """A frozen dataclass with `lm`, `codec`, `max_context` and `piece_chars`."""
        return self._family.config

    @property
    def params(self) -> dict[str, Params]:
        """The weights, as two Flax trees under `lm` and `codec`."""
        return self._pipeline.params

    @property
    def dtype(self) -> str:
        """Of the language model's matrices."""
        return self._pipeline.runtime.dtype

    @property
    def mesh(self) -> Mesh | None:
        """The devices that the language model is sharded over, if it is."""
        return self._pipeline.placement.mesh

    @property
    def backend(self) -> str:
        """The devices and the kernels that run the language model, in words."""
        return describe(self._pipeline.placement.backend, self.mesh)

    @property
    def batch_size(self) -> int | None:
        """The default batch size, if a deploy config sets one."""
        return self._pipeline.deployment.batch_size

    @property
    def sample_rate(self) -> int:
        """Of the audio that it makes, in hertz."""
        return self.config.codec.sample_rate

    @property
    def guidance(self) -> Guidance | None:
        """The unguided and guided values of `cfg_scale`, if the family has guidance."""
        return self._family.guidance

    @property
    def score_name(self) -> str:
        """What `score` returns: `log_probability`, or for Ming `flow_matching_loss`."""
        return self._family.score_name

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
        return self.engine().run(self._pipeline.request(text, options))

    def speak_many(
        self, texts: Iterable[Request], *, batch_size: int | None = None, **options: Any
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
        self, texts: Iterable[Request], *, batch_size: int | None = None, **options: Any
    ) -> Iterator[tuple[int, Speech | AudexError]]:
        """As `speak_many`, but yields each index with its speech, or with its error, when known."""
        engine, indices = self.engine(batch_size), {}
        for index, given in enumerate(one_request_each(texts, options)):
            try:
                indices[engine.add(self._pipeline.request(given.pop("text", None), given))] = index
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
        return SpeechStream(self.request(text, stream=True, **sizes, **options))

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
        head, prompt = self._family.rewriting(check_text(text))
        job = self._pipeline.reply(head, prompt, "rewrite", {"max_steps": max_steps})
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
        if question is not None:
            check_text(question, "question")
        head, prompt = self._family.listening(audio, question, self._pipeline.loaded)
        job = self._pipeline.reply(head, prompt, "transcribe", options | {"max_steps": max_steps})
        reply = self._family.tokenizer.decode(job.rows.token.tolist()).strip()
        text = reply if question else self._family.words_of(reply)
        return Transcript(text, job.rows.token, reply, job.stop_reason)

    def score(
        self,
        text: str | Iterable[Request],
        frames: Any = None,
        *,
        audio: Any = None,
        batch_size: int | None = None,
        **options: Any,
    ) -> Any:
        """Each step's log-probability by teacher forcing; for Ming, its flow-matching loss.

        Args:
            text: What was said. A list of texts, with a list of what to score, gives a list.
            frames: A `Speech`, a `Voice`, or an array of shape `[T, codebooks]`.
            audio: A clip to encode and score instead.
            batch_size: How many share a forward pass; 8 by default.
            **options: Those of `speak` that shape the prompt, and `ends` and `words`.
        """
        size = optional_count("batch_size", batch_size) or scoring.DEFAULT_BATCH_SIZE
        groups = Recordings(self._pipeline).example_groups(text, frames, audio, options)
        examples, head = [example for group in groups for example in group], self._family.head
        found = iter(scoring.step_losses(head, self.params["lm"], examples, size, self.mesh))
        sign = -1 if self.score_name == "log_probability" else 1
        scores = [sign * np.concatenate([next(found) for _ in group]) for group in groups]
        return scores[0] if isinstance(text, str) else scores

    def batch(
        self,
        text: str | Iterable[Request],
        frames: Any = None,
        *,
        audio: Any = None,
        **options: Any,
    ) -> Batch:
        """The arguments of `score`, as the pytree of arrays that `loss` takes."""
        groups = Recordings(self._pipeline).example_groups(text, frames, audio, options)
        examples = [example for group in groups for example in group]
        return scoring.placed(collated(examples, slots_for(len(examples), self.mesh)), self.mesh)

    def examples(self, text: str, spoken: Any, **options: Any) -> list[Example]:
        """What `finetune` learns from a text and its speech, audio or frames, piece by piece."""
        return Recordings(self._pipeline, for_training=True).examples(text, spoken, options)

    def loss(
        self, params: Params, batch: Batch, *, remat: bool = False, reduction: str = "mean"
    ) -> Float[Array, ""]:
        """The training loss, as a pure function that `jax.grad` and `jax.jit` accept.

        Args:
            params: `tts.params`, or its `lm`.
            batch: From `tts.batch`.
            remat: Recompute each layer in the backward pass, to save memory.
            reduction: `mean` or `sum`, over the steps of speech.
        """
        if reduction not in ("mean", "sum"):
            raise InputError(f"reduction should be mean or sum, not {reduction!r:.40}")
        total = total_loss(self._family.head, params.get("lm", params), batch, remat)
        return total / batch.loss_mask.sum() if reduction == "mean" else total

    def settings(self, **options: Any) -> Options:
        """Every numeric option, as `speak` would resolve it given these `options`."""
        resolved = self._pipeline.options(options)
        spec_for(self._family.head, resolved, options.get("hooks"))  # refuses unsuitable hooks
        return {name: value for name, value in resolved.items() if name in SCALARS}

    def state(self, text: str | None = None, **options: Any) -> State:
        """The KV caches and recurrent state after a prompt, to edit, save or speak from.

        Args:
            text: Without one, the state is that after the part which all texts share.
            **options: As for `speak`.
        """
        request = self._pipeline.request(text or "Any text.", options | {"split": False})
        job, runtime = next(request.rounds())[0], self._pipeline.runtime
        return state_after(runtime, job, self.fingerprint(), only_shared=text is None)

    def load_state(self, path: StrPath) -> State:
        """Read the file that `State.save` wrote at `path`. It must come from this model."""
        return load_state(path, self._family.head, self._pipeline.runtime, self.fingerprints())

    def replace(self, params: Any = None, config: ModelConfig | None = None) -> "TTS":
        """A changed model on the same devices, which shares all other weights.

        Args:
            params: A dict with a new `lm`, a new `codec` or both.
            config: `tts.config`, changed with `dataclasses.replace`.
        """
        if not isinstance(config, type(self.config) | None):
            raise InputError("config should be like tts.config; change it with dataclasses.replace")
        if not isinstance(params, Mapping | None) or set(params or ()) - set(self.params):
            raise InputError(f"params should be a dict with the keys {' or '.join(self.params)}")
        return TTS(self._pipeline.replaced(params or {}, config or self.config))

    def convert(self, folder: StrPath) -> Path:
        """Save the model as it is held, quantized or sharded, in a new `folder` for `load`."""
        family, sizes = self._family, dict(self.mesh.shape) if self.mesh else None
        self._pipeline.check_writable()
        lm, params = (
            None if family.is_converted else family.network("lm"),
            folded(self.params["lm"]),
        )
        codec, experts = family.given_parts.codec, family.given_parts.experts
        return write_conversion(folder, family.repository, lm, params, codec, experts, sizes)

    def export(self, folder: StrPath, dtype: str = "auto") -> Path:
        """Write the language model, with any adapter merged, into a copy of its published files.

        Args:
            folder: A new folder.
            dtype: `auto` keeps each tensor's published type, and `float32` widens it.
        """
        self.check_export(folder)
        lm = self._family.network("lm")
        return export(folder, self._family.repository, lm, self.params["lm"], dtype)

    def check_export(self, folder: StrPath) -> None:
        """Raise now, before a long run, if `export` would refuse `folder` or this model."""
        if self._family.is_converted:
            raise InputError(
                f"{self.name} is converted; to export, load its source with the adapter"
            )
        check_new_folder(folder, outside=self.folder)
        self._pipeline.check_writable()

    def fingerprint(self, hooks: Hooks | None = None) -> str:
        """A digest of the weights, the config and any `hooks`: it differs when one of them does."""
        return self.fingerprints(hooks)[0]

    def fingerprints(self, hooks: Hooks | None = None) -> list[str]:
        """`fingerprint`, and then those under which earlier versions may have stored its work."""
        return self._pipeline.fingerprints(hooks)

    def release(self) -> None:
        """Free kept voices, prefixes and judges, and the compiled programs. The weights stay."""
        self._pipeline.release()
        jax.clear_caches()

    def __repr__(self) -> str:
        return f"TTS({self.name!r}, family={self.family}, dtype={self.dtype})"
