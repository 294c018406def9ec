"""A loaded speech model: the public API."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from audex_jax import scoring
from audex_jax.audio.clips import MAX_ENCODED_SECONDS, Audio, Samples, read_clip
from audex_jax.backend.selection import describe
from audex_jax.checkpoint.conversion import write_conversion
from audex_jax.checkpoint.export import export
from audex_jax.cloning import Voices
from audex_jax.deployment import Deployment
from audex_jax.engine.decoding import Decoding, Frames, as_decoded_on, checked_frames
from audex_jax.engine.jobs import Job, Prompt
from audex_jax.engine.options import (
    SAMPLER_DEFAULTS,
    SCALARS,
    Options,
    Switch,
    checked,
    completed,
    one_request_each,
    optional_count,
)
from audex_jax.engine.planning import plan_for
from audex_jax.engine.runtime import Placement, Runtime
from audex_jax.engine.scheduler import Scheduler, run_jobs
from audex_jax.engine.sizes import slots_for
from audex_jax.engine.timing import Timing, timed
from audex_jax.errors import AudexError, GenerationError, InputError
from audex_jax.examples import collated
from audex_jax.families.base import Conditions, Family, Guidance, ModelConfig, Reference
from audex_jax.files import StrPath, check_new_folder
from audex_jax.fingerprints import Fingerprinter, Fingerprints
from audex_jax.generation import Utterance, speak_all
from audex_jax.networks import OptionalNetworks
from audex_jax.presets import read_preset
from audex_jax.recordings import Recordings
from audex_jax.speech import Speech, Transcript
from audex_jax.state import State, load_state, state_after
from audex_jax.streaming import SpeechStream
from audex_jax.takes import listener_for
from audex_jax.text.splitting import check_text
from audex_jax.voice import Voice
from modeling.adapters import folded
from modeling.codecs import Codec
from modeling.weights import Params
from sampling.scoring import Batch, total_loss
from sampling.settings import Hooks
from sampling.step import Task

Request = str | Mapping[str, Any]


class TTS:
    """Made by `audex_jax.load`. The options of its methods are listed in `docs/api.md`."""

    def __init__(
        self,
        family: Family[Any],
        params: dict[str, Params],
        placement: Placement | None = None,
        deployment: Deployment | None = None,
        optional: OptionalNetworks | None = None,
    ) -> None:
        self._family, self._params, self._placement = family, params, placement or Placement()
        self._deployment = deployment or Deployment()
        self._optional = optional or OptionalNetworks(self._placement.codec_device)
        self._judges = cache(listener_for)
        self._codec = family.network("codec").module
        self._voices = Voices(family, self._loaded)
        self._fingerprinter = Fingerprinter()
        self._kept_runtime = Runtime(params["lm"], self._placement, family.config.max_context)

    @property
    def name(self) -> str:
        return self._family.repository.name

    @property
    def revision(self) -> str | None:
        return self._family.repository.revision

    @property
    def family(self) -> str:
        return self._family.name

    @property
    def config(self) -> ModelConfig:
        return self._family.config

    @property
    def params(self) -> dict[str, Params]:
        return self._params

    @property
    def dtype(self) -> str:
        return self._runtime.dtype

    @property
    def backend(self) -> str:
        """The devices and the kernels that run the language model, in words."""
        return describe(self._placement.backend, self._placement.mesh)

    @property
    def sample_rate(self) -> int:
        return self.config.codec.sample_rate

    @property
    def guidance(self) -> Guidance | None:
        """The unguided and guided values of `cfg_scale`, if the family has guidance."""
        return self._family.guidance

    @property
    def score_name(self) -> str:
        """What `score` returns: `log_probability`, or for Ming `flow_matching_loss`."""
        return self._family.score_name

    def speak(self, text: str, **options: Any) -> Speech:
        """Speak `text`. Long text is spoken in pieces, and all of it is spoken."""
        return self._run(self._utterance(self._family, text, options))

    def speak_many(
        self, texts: Iterable[Request], *, batch_size: int | None = None, **options: Any
    ) -> list[Speech]:
        """Speak texts, or dicts of `speak`'s arguments, in one batch.

        A numeric option may be a list with one value for each text.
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
        batch_size = optional_count("batch_size", batch_size) or self._deployment.batch_size
        utterances = {}
        for index, request in enumerate(one_request_each(texts, options)):
            text = request.pop("text", None)
            try:
                utterances[index] = self._utterance(self._family, text, request)
            except (InputError, GenerationError) as error:
                yield index, error
        yield from speak_all(Scheduler(self._runtime, batch_size), utterances)

    def stream(
        self,
        text: str,
        *,
        first_chunk_frames: int | None = None,
        chunk_frames: int | None = None,
        **options: Any,
    ) -> SpeechStream:
        """Float32 chunks that add up to `speak(text, ...).audio`, each as soon as it is settled."""
        usual = self._deployment
        first = optional_count("first_chunk_frames", first_chunk_frames) or usual.first_chunk_frames
        later = optional_count("chunk_frames", chunk_frames) or usual.chunk_frames
        utterance = self._utterance(self._family, text, options)
        utterance.check_streams()
        return SpeechStream(utterance, first, later)

    def sound(self, caption: str, **options: Any) -> Speech:
        """Make the sound that `caption` describes."""
        return self._run(self._utterance(self._sounds, check_text(caption, "caption"), options))

    def music(self, description: str, **options: Any) -> Speech:
        """Make music, described as on the family's page."""
        text = check_text(description, "description")
        return self._run(self._utterance(self._family.for_music(), text, options))

    def rewrite(self, text: str, max_steps: int = 200) -> str:
        """`text` with its formulas and symbols written out as they are said."""
        task, prompt = self._family.rewriting(check_text(text))
        job = self._reply(task, prompt, "rewrite", {"max_steps": max_steps})
        if job.stop_reason.is_cut_off:
            raise GenerationError(f"the rewritten text was cut off by {job.stop_reason}")
        _opens_the_mode, *tokens = job.rows.tolist()
        return self._family.tokenizer.decode(tokens)

    def decode(self, frames: Any) -> Samples:
        """The codec's audio for `[T, codebooks]` frames."""
        frames = checked_frames(frames, self.config.codec)
        return Decoding(*self._decoder(self._family)).push(frames, final=True)

    def encode(self, audio: Audio, noise: Any = None) -> Frames:
        """The codec's frames for a clip."""
        if noise is not None and not self._family.encoder_samples:
            raise InputError(f"{self.name} does not support noise: its encoder does not sample")
        samples = Reference(*read_clip(audio, MAX_ENCODED_SECONDS)).at_rate(self.sample_rate)
        return self._family.encode(samples, self._loaded, noise)

    def voice(self, audio: Audio, text: str | None = None, words: Any = None) -> Voice:
        """A voice to give as `speaker`, from a clip, its transcript and perhaps its word times."""
        given = {"ref_audio": audio, "ref_text": text, "ref_words": words}
        voices = self._voices.named_by(self._options(self._family, given))
        if len(voices) != 1:
            raise InputError("a voice is made from one clip")
        return voices[0]

    def transcribe(
        self, audio: Audio, max_steps: int = 256, *, question: str | None = None, **options: Any
    ) -> Transcript:
        """What is said in `audio`, or the answer to a `question` about it. Greedy by default."""
        if question is not None:
            check_text(question, "question")
        task, prompt = self._family.listening(audio, question, self._loaded)
        job = self._reply(task, prompt, "transcribe", options | {"max_steps": max_steps})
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
        """Each step's raw log-probability under `text`; for Ming, its flow-matching loss.

        `frames` may also be a `Speech`, a `Voice` or audio. Lists of both give a list.
        """
        size = optional_count("batch_size", batch_size) or scoring.DEFAULT_BATCH_SIZE
        groups = self._recordings().example_groups(text, frames, audio, options)
        examples = [example for group in groups for example in group]
        task, mesh = self._family.task, self._placement.mesh
        found = iter(scoring.surprises(task, self._params["lm"], examples, size, mesh))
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
        """What `score` takes, as the pytree of arrays that `loss` takes."""
        groups = self._recordings().example_groups(text, frames, audio, options)
        examples = [example for group in groups for example in group]
        mesh = self._placement.mesh
        return scoring.placed(collated(examples, slots_for(len(examples), mesh)), mesh)

    def loss(self, params: Params, batch: Batch, *, remat: bool = False) -> Float[Array, ""]:
        """The training loss per drawn row, as a pure function of `tts.params` or its `lm`."""
        lm = params.get("lm", params)
        return total_loss(self._family.task, lm, batch, remat) / batch.is_drawn.sum()

    def settings(self, **options: Any) -> Options:
        """Every numeric option as `speak` would resolve it. Refuses what `speak` would refuse."""
        resolved = self._options(self._family, options)
        return {name: value for name, value in resolved.items() if name in SCALARS}

    def state(self, text: str | None = None, **options: Any) -> State:
        """The state after `text`'s prompt or, with no text, after the part that all texts share."""
        utterance = self._utterance(self._family, text or "Any text.", options | {"split": False})
        job = utterance.next_jobs()[0]
        return state_after(self._runtime, job, self.fingerprint(), only_shared=text is None)

    def load_state(self, path: StrPath) -> State:
        return load_state(path, self._family.task, self._runtime, self._fingerprints())

    def replace(self, params: Any = None, config: ModelConfig | None = None) -> "TTS":
        """A changed model that shares all other weights. `params` holds `lm`, `codec` or both."""
        if not isinstance(config, type(self.config) | None):
            raise InputError("config should be like tts.config; change it with dataclasses.replace")
        if not isinstance(params, Mapping | None) or set(params or ()) - set(self._params):
            raise InputError(f"params should be a dict with the keys {' or '.join(self._params)}")
        family = dataclasses.replace(self._family, config=config or self.config)
        trees = self._params | dict(params or {})
        trees = {name: family.network(name).adopted(tree, name) for name, tree in trees.items()}
        optional = self._optional.for_another_config()
        return TTS(family, trees, self._placement, self._deployment, optional)

    def convert(self, folder: StrPath) -> Path:
        """Save the model as it is held, quantized or sharded, in a new folder that `load` opens."""
        family, mesh = self._family, self._placement.mesh
        lm = None if family.is_converted else family.network("lm")
        params, sizes = folded(self._params["lm"]), dict(mesh.shape) if mesh else None
        codec, experts = family.given_parts.codec, family.given_parts.experts
        return write_conversion(folder, family.repository, lm, params, codec, experts, sizes)

    def export(self, folder: StrPath, dtype: str = "auto") -> Path:
        """Write the language model, with any adapter merged, into a copy of its published files."""
        family = self._family
        self._check_export(folder)
        return export(folder, family.repository, family.network("lm"), self._params["lm"], dtype)

    def fingerprint(self, hooks: Hooks | None = None) -> str:
        """A digest of the weights, the config and any hooks: it differs when one of them does."""
        return self._fingerprints(hooks).current

    def release(self) -> None:
        """Free kept voices, kept states and this process's compiled programs. The weights stay."""
        self._voices.clear()
        self._runtime.prefixes.clear()
        jax.clear_caches()

    def __repr__(self) -> str:
        return f"TTS({self.name!r}, family={self.family}, dtype={self.dtype})"

    @property
    def _runtime(self) -> Runtime:
        self._kept_runtime.params = self._params["lm"]  # the user may have put another tree there
        return self._kept_runtime

    @cached_property
    def _sounds(self) -> Family[Any]:
        return self._family.for_sounds()

    def _fingerprints(self, hooks: Hooks | None = None) -> Fingerprints:
        if hooks is None:
            return self._fingerprinter.of(self._params, self.config)
        plan = plan_for(self._family.task, self.settings(), hooks)
        return self._fingerprinter.of(self._params, self.config, plan.hooks_digest)

    def _loaded(self, name: str, family: Family[Any] | None = None) -> tuple[Any, Params]:
        if name == "codec":
            return self._codec, self._params["codec"]
        return self._optional.get(family or self._family, name)

    def _decoder(self, family: Family[Any]) -> tuple[Codec, Params]:
        module, params = self._loaded(family.codec_network, family)
        device = self._placement.codec_device or self._placement.backend
        return as_decoded_on(device.platform, module, self.dtype), params

    def _reply(self, task: Task, prompt: Prompt, what: str, given: Mapping[str, Any]) -> Job:
        """Generate text, greedily unless `given` says otherwise."""
        defaults = SAMPLER_DEFAULTS | {"temperature": 0.0, "max_steps": 256}
        options = completed(checked(given), defaults, what, task.logits_shape)
        program = self._runtime.program(task, plan_for(task, options))
        return run_jobs(self._runtime, [self._runtime.job(program, prompt, options)])[0]

    def _options(self, family: Family[Any], given: Mapping[str, Any]) -> Options:
        given = dict(given)
        preset = given.pop("preset", None)
        is_deployed = self._deployment.is_for_sounds == (family is not self._family)
        options = dict(self._deployment.options if is_deployed else {})
        options |= {} if preset is None else read_preset(preset)
        options |= checked(given)
        options = family.checked(options)
        return completed(options, family.defaults(options), self.name, family.task.logits_shape)

    def _utterance(self, family: Family[Any], text: Any, given: Mapping[str, Any]) -> Utterance:
        given = dict(given)
        hooks, state, judge = (given.pop(name, None) for name in ("hooks", "state", "judge"))
        records = Switch().check("logprobs", given.pop("logprobs", None) or False)
        text, options = check_text(text), self._options(family, given)
        if not isinstance(state, State | None):
            raise InputError(f"state should come from tts.state, not be a {type(state).__name__}")
        if state and state.model_fingerprint != self.fingerprint():
            raise InputError("the state was made by a model with other weights or another config")
        if records and not family.task.logits_shape:
            raise InputError(f"{self.name} does not support logprobs: it draws no tokens")
        plan = dataclasses.replace(plan_for(family.task, options, hooks), records=records)
        program = self._runtime.program(family.task, plan)
        with timed("reference", setup := Timing()):
            conditions = Conditions(self._voices.named_by(options), (), options, program.plan.lanes)
        listen = None
        if options.get("best_of", 1) > 1:
            listen = judge if callable(judge) else self._judges(judge)
        codec = self._decoder(family)
        return Utterance(
            text, family, self._runtime, codec, program, conditions, state, listen, setup
        )

    def _recordings(self, for_training: bool = False) -> Recordings:
        resolve = partial(self._options, self._family)
        return Recordings(self._family, self._loaded, self._voices, resolve, for_training)

    def _check_export(self, folder: StrPath) -> None:
        if self._family.is_converted:
            raise InputError(
                f"{self.name} is converted; to export, load its source with the adapter"
            )
        check_new_folder(folder, outside=self._family.repository.folder)

    def _run(self, utterance: Utterance) -> Speech:
        ((_, outcome),) = speak_all(Scheduler(self._runtime), {0: utterance})
        if isinstance(outcome, AudexError):
            raise outcome
        return outcome
