"""A backbone alone, as a text model: how it is checked and timed on real weights."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from audex_jax.backend.programs import apply_module
from audex_jax.common.errors import InputError
from audex_jax.common.sizes import padded
from audex_jax.common.timing import Timing
from audex_jax.engine.jobs import Prompt
from audex_jax.engine.loop import Engine, TextRequest
from audex_jax.engine.runtime import Runtime, chunks, prefill_capacity
from audex_jax.engine.specs import spec_for
from audex_jax.options.resolving import resolve_options
from audex_jax.options.schema import SAMPLER_DEFAULTS, Options
from audex_jax.options.speech import SpeechOptions
from audex_jax.options.validation import validate_options
from modeling.backbone import LanguageModel
from modeling.config import LMConfig
from modeling.ops.dispatch import using
from modeling.weights import Params
from sampling.heads.token import TokenHead
from sampling.settings import SamplerSpec
from sampling.step import empty_cache


class LM:
    """A text model, made by `audex_jax.load_lm`. Its `timing` is that of the latest generation."""

    def __init__(self, head: TokenHead, runtime: Runtime) -> None:
        self._head = head
        self._runtime = runtime
        self.timing = Timing()

    @property
    def config(self) -> LMConfig:
        return self._head.lm

    @property
    def params(self) -> Params:
        return self._runtime.params

    def logits(self, ids: Any) -> Float[np.ndarray, "T vocab"]:
        """Return the logits after each of `ids`."""
        ids = self._as_ids(ids)
        module = LanguageModel(self.config)
        config = self._runtime.decode_config(self._head, SamplerSpec())
        state = empty_cache(config, 1, prefill_capacity(len(ids))).backbone
        parts = []
        for first, last, size in chunks(0, len(ids)):
            chunk = padded(ids[first:last], size)[None]
            n_valid = np.array([last - first], np.int32)
            with using(config.backend):
                logits, state = apply_module(module, self.params, chunk, state, n_valid)
            parts.append(np.asarray(logits)[0, : last - first])
        return np.concatenate(parts)

    def generate(
        self,
        ids: Any,
        max_steps: int = 64,
        min_steps: int = 0,
        temperature: float = 0,
        **options: Any,
    ) -> Int[np.ndarray, " steps"]:
        """Return the ids that follow `ids`, an end token included.

        Args:
            ids: The prompt's token ids.
            max_steps: The most tokens to generate.
            min_steps: End tokens are masked until there are so many.
            temperature: 0 is greedy.
            **options: The other sampling options of `TTS.speak`, such as `top_p` and `seed`.
        """
        return self.generate_many([ids], max_steps, min_steps, temperature, **options)[0]

    def generate_many(
        self,
        prompts: Iterable[Any],
        max_steps: int = 64,
        min_steps: int = 0,
        temperature: float = 0,
        **options: Any,
    ) -> list[Int[np.ndarray, " steps"]]:
        """Generate as `generate` does, for several prompts in one batch."""
        resolved = self._resolve(
            options | {"max_steps": max_steps, "temperature": temperature}, min_steps
        )
        config = self._runtime.decode_config(self._head, spec_for(self._head, resolved))
        jobs = []
        for ids in map(self._as_ids, prompts):
            jobs.append(self._runtime.job(config, Prompt(ids[None], ids), resolved))
        Engine(self._runtime).run(TextRequest(jobs))
        self.timing = sum((job.timing for job in jobs), Timing())
        return [job.rows for job in jobs]

    def _resolve(self, arguments: Options, min_steps: int) -> SpeechOptions:
        # Checked apart, a `min_steps` above `max_steps` is lowered to it rather than refused.
        overrides = validate_options(arguments) | validate_options({"min_steps": min_steps})
        if overrides.get("temperature") == 0:
            overrides["top_k"] = 1  # the same choice, with no odds for the whole vocabulary
        defaults = SAMPLER_DEFAULTS | {"max_steps": 64}
        return resolve_options(overrides, defaults, "a language model", self._head.logits_shape)

    def _as_ids(self, ids: Any) -> Int[np.ndarray, " T"]:
        array = np.asarray(ids)
        if array.ndim != 1 or not len(array) or array.dtype.kind not in "iu":
            raise InputError("ids should be a non-empty list of whole numbers")
        if array.min() < 0 or array.max() >= self.config.vocab_size:
            raise InputError(f"ids should be from 0 to {self.config.vocab_size - 1}")
        return array.astype(np.int32)
