"""A family with its weights: it turns the arguments of a call into a request for the engine."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, Self

from audex_jax.backend.placement import Placement
from audex_jax.checkpoint.fingerprints import Fingerprinter
from audex_jax.checkpoint.storage import Storage
from audex_jax.common.errors import InputError
from audex_jax.common.timing import Timing, timed
from audex_jax.engine.codec import Decoder, takes_tf32
from audex_jax.engine.hooks import hooks_digests
from audex_jax.engine.jobs import Job, Prompt
from audex_jax.engine.loop import Engine, TextRequest
from audex_jax.engine.runtime import Runtime
from audex_jax.engine.specs import settings_for, spec_for
from audex_jax.families.base import Conditions, Family, ModelConfig
from audex_jax.options.deployment import Deployment
from audex_jax.options.presets import read_preset
from audex_jax.options.schema import (
    NOT_SETTINGS,
    SAMPLER_DEFAULTS,
    Options,
    Switch,
    checked,
    completed,
)
from audex_jax.synthesis.cloning import Voices
from audex_jax.synthesis.networks import OptionalNetworks
from audex_jax.synthesis.requests import SpeechRequest
from audex_jax.synthesis.state import State
from audex_jax.synthesis.takes import listener_for
from audex_jax.text.splitting import check_text
from modeling.weights import Params
from sampling.settings import Hooks
from sampling.step import Head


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
        self.deployment, self.voices = deployment or Deployment(), Voices(family, self.loaded)
        self._optional = optional or OptionalNetworks(self.placement.codec_device)
        self._codec, self._judges = family.network("codec").module, cache(listener_for)
        self._runtime = Runtime(params["lm"], self.placement, family.config.max_context)
        self._fingerprinter = Fingerprinter()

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

    def decoder(self, family: Family[Any] | None = None) -> Decoder:
        module, params = self.loaded((family or self.family).codec_network, family)
        device = self.placement.codec_device or self.placement.backend
        return Decoder(module, params, takes_tf32(module, device.platform, self.runtime.dtype))

    def options(self, given: Mapping[str, Any], family: Family[Any] | None = None) -> Options:
        """The family's defaults, then the deploy config, then a preset, and then what is given."""
        family = family or self.family
        own = {name: value for name, value in given.items() if name not in NOT_SETTINGS}
        is_deployed = self.deployment.is_for_sounds == (family is not self.family)
        options = dict(self.deployment.options if is_deployed else {})
        options |= {} if given.get("preset") is None else read_preset(given["preset"])
        options = family.checked(options | checked(own))
        name, logits_shape = family.repository.name, family.head.logits_shape
        options = completed(options, family.defaults(options), name, logits_shape)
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
        family, state, judge = family or self.family, given.get("state"), given.get("judge")
        text, options = check_text(text), self.options(given, family)
        if state and state.model_fingerprint not in self.fingerprints():
            raise InputError("the state was made by a model with other weights or another config")
        spec = spec_for(family.head, options, given.get("hooks"))
        spec = replace(spec, records=bool(given.get("logprobs")))
        with timed("reference", setup := Timing()):
            conditions = Conditions(self.voices.named_by(options), (), options, spec.branches)
        listen = None
        if options.get("best_of", 1) > 1 and not chunk_frames:
            listen = judge if callable(judge) else self._judges(judge)
        runtime, decoder = self.runtime, self.decoder(family)
        config = runtime.decode_config(family.head, spec)
        return SpeechRequest(
            text, family, runtime, decoder, config, conditions, chunk_frames, state, listen, setup
        )

    def reply(self, head: Head, prompt: Prompt, what: str, given: Mapping[str, Any]) -> Job:
        """Generate text, greedily unless `given` says otherwise."""
        defaults = SAMPLER_DEFAULTS | {"temperature": 0.0, "max_steps": 256}
        options = completed(checked(given), defaults, what, head.logits_shape)
        config = self.runtime.decode_config(head, spec_for(head, options))
        return Engine(self.runtime).run(TextRequest([self.runtime.job(config, prompt, options)]))[0]

    def fingerprints(self, hooks: Hooks | None = None) -> list[str]:
        family, digests = self.family, None
        if hooks is not None:
            spec = spec_for(family.head, self.options({}), hooks)
            digests = hooks_digests(family.head, hooks, spec.branches, settings_for({}))
        configs = (family.with_published_context, family.config)
        return self._fingerprinter.of(self.params, configs, digests.stored if digests else None)

    def replaced(self, params: Mapping[str, Any], config: ModelConfig) -> Self:
        family, placement = self.family.with_config(config), self.placement
        storages = {
            "lm": Storage(mesh=placement.mesh, expert_layers=placement.expert_layers),
            "codec": Storage(device=placement.codec_device),
        }
        trees = {
            name: family.network(name).adopted(tree, name, storages[name])
            for name, tree in (self.params | dict(params)).items()
        }
        optional = self._optional.for_another_config()
        return type(self)(family, trees, placement, self.deployment, optional)

    def check_writable(self) -> None:
        """A written model keeps the checkpoint's own config and codec files."""
        family = self.family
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
        self._runtime.prefixes.clear()
