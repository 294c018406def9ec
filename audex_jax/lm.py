"""A backbone alone, as a text model: how it is checked and timed on real weights."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from audex_jax.engine.jobs import Job, Prompt
from audex_jax.engine.options import SAMPLER_DEFAULTS, checked, completed
from audex_jax.engine.planning import plan_for
from audex_jax.engine.programs import apply_module
from audex_jax.engine.runtime import Runtime, chunks, reading_capacity
from audex_jax.engine.scheduler import run_jobs
from audex_jax.engine.sizes import padded
from audex_jax.errors import InputError
from modeling.backbone import LanguageModel
from modeling.config import LMConfig
from modeling.ops.dispatch import using
from modeling.weights import Params
from sampling.settings import Plan
from sampling.step import empty_memory
from sampling.token_task import TokenTask


class LM:
    """Made by `audex_jax.load_lm`."""

    def __init__(self, task: TokenTask, runtime: Runtime) -> None:
        self._task, self._runtime = task, runtime

    @property
    def config(self) -> LMConfig:
        return self._task.lm

    @property
    def params(self) -> Params:
        return self._runtime.params

    def logits(self, ids: Any) -> Float[np.ndarray, "T vocab"]:
        """The logits after each of `ids`."""
        ids, module = self._checked(ids), LanguageModel(self.config)
        program = self._runtime.program(self._task, Plan())
        state = empty_memory(program, 1, reading_capacity(len(ids))).backbone
        parts = []
        for first, last, size in chunks(0, len(ids)):
            chunk, n_valid = padded(ids[first:last], size)[None], np.array([last - first], np.int32)
            with using(program.backend):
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
        """The ids that follow `ids`, an end token included. `min_steps` masks the end tokens."""
        return self.generate_many([ids], max_steps, min_steps, temperature, **options)[0]

    def generate_many(
        self,
        prompts: Iterable[Any],
        max_steps: int = 64,
        min_steps: int = 0,
        temperature: float = 0,
        **options: Any,
    ) -> list[Int[np.ndarray, " steps"]]:
        """As `generate`, for several prompts in one batch."""
        jobs = self._jobs(prompts, max_steps, min_steps, temperature=temperature, **options)
        return [job.rows for job in run_jobs(self._runtime, jobs)]

    def _jobs(self, prompts: Iterable[Any], most: int, least: int, **options: Any) -> list[Job]:
        given = checked(options | {"max_steps": most}) | checked({"min_steps": least})
        defaults = SAMPLER_DEFAULTS | {"max_steps": 64}
        options = completed(given, defaults, "a language model", self._task.logits_shape)
        if options["temperature"] == 0:  # the same choice, with no odds for the whole vocabulary
            options["top_k"] = 1
        program = self._runtime.program(self._task, plan_for(self._task, options))
        return [
            self._runtime.job(program, Prompt(ids[None], ids), options)
            for ids in map(self._checked, prompts)
        ]

    def _checked(self, ids: Any) -> Int[np.ndarray, " T"]:
        array = np.asarray(ids)
        if array.ndim != 1 or not len(array) or array.dtype.kind not in "iu":
            raise InputError("ids should be a non-empty list of whole numbers")
        if array.min() < 0 or array.max() >= self.config.vocab_size:
            raise InputError(f"ids should be from 0 to {self.config.vocab_size - 1}")
        return array.astype(np.int32)
