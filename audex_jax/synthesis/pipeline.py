"""A family with its weights: it turns the arguments of a call into a request for the engine."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, Self

from audex_jax.audio.clips import Clip, read_audio
from audex_jax.backend.placement import Placement
from audex_jax.backend.selection import devices_of, kernels_in
from audex_jax.checkpoint.loading.weight_form import WeightForm, quantization_of
from audex_jax.checkpoint.saving.adapters import (
    Adapter,
    apply_lora,
    lora_in,
    replicated,
    without_lora,
)
from audex_jax.checkpoint.saving.fingerprints import Fingerprinter
from audex_jax.common.errors import InputError
from audex_jax.common.files import StrPath
from audex_jax.common.functions import name_of, revision_of
from audex_jax.common.hosts import spans_hosts
from audex_jax.common.provenance import PACKAGES, Provenance, library_versions
from audex_jax.common.timing import Timing, timed
from audex_jax.engine.codec import CodecRunner, takes_tf32
from audex_jax.engine.hooks import TracedHooks, trace_hooks
from audex_jax.engine.runtime import Runtime
from audex_jax.engine.specs import probe_settings, spec_for
from audex_jax.families.base import Conditions, Family, ModelConfig
from audex_jax.metrics.similarity import speaker_model
from audex_jax.options.deployment import Deployment
from audex_jax.options.presets import Preset, read_preset, without_preset
from audex_jax.options.schema import (
    NOT_SETTINGS,
    Options,
    Switch,
    checked,
    completed,
    extra_args_of,
)
from audex_jax.synthesis.cloning import VoiceEncoder, several
from audex_jax.synthesis.networks import OptionalNetworks
from audex_jax.synthesis.requests import SpeechRequest
from audex_jax.synthesis.scorers import Listen, Scorer, listener_for, scorer_for
from audex_jax.synthesis.state import State
from audex_jax.text.splitting import check_text
from modeling.weights import Params
from sampling.settings import Hooks


class Pipeline:
    def __init__(
        self,
        family: Family[Any],
        params: dict[str, Params],
        placement: Placement | None = None,
        deployment: Deployment | None = None,
        optional: OptionalNetworks | None = None,
    ) -> None:
        self.family, self.params, self.placement = family, params, placement or Placement()
        self.deployment, self.voices = deployment or Deployment(), VoiceEncoder(family, self.loaded)
        self._optional = optional or OptionalNetworks(self.placement.codec_device)
        self._codec, self._judges = family.network("codec").module, cache(listener_for)
        self._runtime = Runtime(params["lm"], self.placement, family.config.max_context)
        self._fingerprinter = Fingerprinter()
        self.adapter: Adapter | None = None  # the training run that `params` came from, if any

    @property
    def runtime(self) -> Runtime:
        self._runtime.params = self.params["lm"]  # the user may have put another tree there
        return self._runtime

    @cached_property
    def sounds(self) -> Family[Any]:
        return self.family.for_sounds()

    def loaded(self, name: str, family: Family[Any] | None = None) -> tuple[Any, Params]:
        if name == "codec":
            return self._codec, self.params["codec"]
        return self._optional.get(family or self.family, name)

    def decoder(self, family: Family[Any] | None = None) -> CodecRunner:
        module, params = self.loaded((family or self.family).codec_network, family)
        device = self.placement.codec_device or self.placement.backend
        tf32 = takes_tf32(module, device.platform, self.runtime.dtype)
        return CodecRunner(module, params, tf32, device.platform)

    def options(self, given: Mapping[str, Any], family: Family[Any] | None = None) -> Options:
        """The family's defaults, then the deploy config, then a preset, and then what is given."""
        family, given = family or self.family, without_preset(given)
        extra_args = extra_args_of(hooks := given.get("hooks"))
        own = {k: v for k, v in given.items() if k not in NOT_SETTINGS and k not in extra_args}
        is_deployed = self.deployment.is_for_sounds == (family is not self.family)
        options = self.deployment.options_among(family.defaults({})) if is_deployed else {}
        options = family.checked(options | checked(own))
        name, logits_shape = family.repository.name, family.head.logits_shape
        options = completed(options, family.defaults(options), name, logits_shape)
        if options.get("previous_takes") is not None:
            options["previous_takes"] = self.voices.takes(options["previous_takes"])
        if options.get("negative_prompt") is not None:
            check_text(options["negative_prompt"], "negative_prompt")
        if hooks and extra_args:
            values = {**hooks.extra_args, **{k: v for k, v in given.items() if v is not None}}
            options["extra_args"] = {k: kind.check(k, values[k]) for k, kind in extra_args.items()}
        if Switch().check("logprobs", given.get("logprobs") or False) and not logits_shape:
            raise InputError(f"{name} does not support logprobs: it samples no tokens")
        if not isinstance(state := given.get("state"), State | None):
            raise InputError(f"state should come from tts.state, not be a {type(state).__name__}")
        return options

    def request(
        self,
        text: Any,
        given: Mapping[str, Any],
        chunk_frames: tuple[int, int] | None = None,
        family: Family[Any] | None = None,
    ) -> SpeechRequest:
        if given.get("preset") is not None:
            self.check_speaks_as(read_preset(given["preset"]))
            given = without_preset(given)
        family, state = family or self.family, given.get("state")
        text, options = check_text(text), self.options(given, family)
        if state and state.model_fingerprint not in self.fingerprints():
            raise InputError("the state was made by a model with other weights or another config")
        spec = spec_for(family.head, options, given.get("hooks"))
        with timed("reference", setup := Timing()):
            conditions = Conditions(self.voices.named_by(options), (), options, spec.branches)
        runtime, decoder, selector = self.runtime, self.decoder(family), None
        if options.get("best_of", 1) > 1 and not chunk_frames:
            selector = self.scorer(given.get("select") or "cer", given, "select")
        needs_logprobs = bool(selector and selector.needs_logprobs)
        spec = replace(spec, records=bool(given.get("logprobs")) or needs_logprobs)
        config = runtime.decode_config(family.head, spec)
        return SpeechRequest(
            text, family, runtime, decoder, config, conditions, chunk_frames, state, selector, setup
        )

    def scorer(self, wanted: Any, given: Mapping[str, Any], what: str) -> Scorer:
        """From the name of a metric, or a function. `given` are the arguments of `speak`."""

        def listener() -> Listen:
            if callable(judge := given.get("judge")):
                return judge
            return self._judges(judge, self.options(given).get("language"))

        def reference() -> Clip | None:
            if given.get("ref_audio") is not None:
                return read_audio(several(given["ref_audio"])[0])
            voices, decoder = self.voices.named_by(self.options(given)), self.decoder()
            if not voices or not voices[0].frames.size:
                return None
            return decoder.decode(voices[0].frames), decoder.config.sample_rate

        scorer = scorer_for(wanted, what, listener, reference)
        if scorer.needs_logprobs and not self.family.head.logits_shape:
            raise InputError(f"{self.family.repository.name} has no logprob: it samples no tokens")
        return scorer

    def fingerprints(self, hooks: Hooks | None = None) -> list[str]:
        return self._fingerprints(None if hooks is None else self._traced(hooks).stored)

    def provenance(self, hooks: Hooks | None = None) -> Provenance:
        traced = None if hooks is None else self._traced(hooks)
        revisions = {
            f"callback {number} of the hooks ({name_of(callback)})": revision_of(callback)
            for number, callback in enumerate(traced.callbacks if traced else [], 1)
        }
        if type(self.family).__module__.partition(".")[0] not in PACKAGES:
            revisions[f"the family {self.family.name}"] = revision_of(self.family)
        versions = dict(library_versions())
        if self.family.needs_words:
            versions["aligner"] = str(self.family.aligner)
        return Provenance(
            name=self.family.repository.name,
            fingerprint=self._fingerprints([traced.program] if traced else None)[0],
            revisions=revisions,
            versions=versions,
            dtype=self.runtime.dtype,
            kernels=kernels_in(self.placement.backend),
            device=devices_of(self.placement.mesh)[0].device_kind,
            max_context=self.family.config.max_context,
        )

    def _traced(self, hooks: Hooks) -> TracedHooks:
        head, options = self.family.head, self.options({"hooks": hooks})
        branches = spec_for(head, options, hooks).branches
        return trace_hooks(head, hooks, branches, probe_settings(options))

    def _fingerprints(self, hooks_digests: list[str] | None) -> list[str]:
        configs = (self.family.with_published_context, self.family.config)
        return self._fingerprinter.of(self.params, configs, hooks_digests)

    def replaced(self, params: Mapping[str, Any], config: ModelConfig) -> Self:
        family, placement = self.family.with_config(config), self.placement
        storages = {
            "lm": self._storage,
            "codec": WeightForm(device=placement.codec_device),
        }
        trees = {
            name: family.network(name).adopted(tree, name, storages[name])
            for name, tree in (self.params | dict(params)).items()
        }
        optional = self._optional.for_another_config()
        return type(self)(family, trees, placement, self.deployment, optional)

    def with_adapter(self, adapter: StrPath | Params | None) -> Self:
        if adapter is None:
            published = self._with_weights(None) if self.family.base_adapter else self
            return published.with_adapter({})
        if isinstance(adapter, Mapping):
            params = apply_lora(without_lora(self.params["lm"]), adapter)
            return self.replaced({"lm": params}, self.family.config)
        trained, lora = Adapter(adapter, self.family.name), {}
        if not trained.is_full:
            trained.check_fits(self.family.network("lm").shapes)
            lora = replicated(trained.lora(), self.placement.mesh)
        trained_on = trained.weights.folder if trained.weights else None
        is_held = trained_on in (None, self.family.base_adapter)
        adapted = (self if is_held else self._with_weights(trained.weights)).with_adapter(lora)
        if adapted.family.base_adapter == trained_on:  # or the folder alone would not give these
            adapted.adapter = trained
        return adapted

    def _with_weights(self, trained: Adapter | None) -> Self:
        """With those of a full fine-tuning, or else the checkpoint's, held as this model's are."""
        network, converted = self.family.network("lm"), self.family.converted_weights
        quantize = self.placement.quantize
        if trained and converted:
            quantize = quantize or quantization_of(converted.forms)
        storage = replace(self._storage, dtype=self.runtime.dtype, quantize=quantize)
        weights = network.checked_weights(trained.store if trained else converted)
        params = self.params | {"lm": network.load(weights, storage)}
        family = replace(self.family, base_adapter=trained.folder if trained else None)
        return type(self)(family, params, self.placement, self.deployment, self._optional)

    def has_adapter_of(self, preset: Preset) -> bool:
        if preset.adapter is False:
            return not (self.family.base_adapter or lora_in(self.params["lm"]))
        digest = self.adapter.digest if self.adapter else None
        return preset.adapter is None or digest == preset.adapter_digest

    def check_speaks_as(self, preset: Preset) -> None:
        """Refuse a preset whose cell spoke with other weights than these."""
        if not self.has_adapter_of(preset):
            if self.adapter and str(self.adapter.folder) == preset.adapter:
                raise InputError(f"{preset.adapter} no longer holds the preset's adapter")
            raise InputError(
                "the preset's cell spoke with another adapter; "
                f"use tts.with_adapter({preset.adapter or None!r})"
            )
        if preset.weights and preset.weights not in self.fingerprints():
            raise InputError(
                "the preset's cell spoke with other weights than this model's; "
                "use the model that the sweep was given for that cell"
            )

    @property
    def _storage(self) -> WeightForm:
        own = self.placement
        return WeightForm(mesh=own.mesh, expert_layers=own.expert_layers, fsdp=own.fsdp)

    def check_writable(self) -> None:
        """A written model keeps the checkpoint's own config and codec files."""
        family = self.family
        if spans_hosts(self.placement.mesh):
            raise InputError("a model that spans hosts cannot be written; load it in one process")
        if family.with_published_context != (family.published_config or family.config):
            changed = "config"
        elif not family.network("codec").holds(self.params["codec"]):
            changed = "codec"
        else:
            return
        raise InputError(
            f"the {changed} was changed, and only the language model's weights can be written; "
            f"write those from a model with the original {changed}"
        )

    def release(self) -> None:
        self.voices.clear()
        self._judges.cache_clear()
        speaker_model.cache_clear()
        self._runtime.prefixes.clear()
