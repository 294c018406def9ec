"""The methods of `TTS` that take known speech through the model by teacher forcing."""

from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from audex_jax.api.base import Model, SpeakArguments
from audex_jax.common.errors import InputError
from audex_jax.common.sizes import slots_for
from audex_jax.options.schema import (
    Number,
    optional_count,
)
from audex_jax.scoring import scores as scoring
from audex_jax.scoring.examples import Example, collated
from audex_jax.scoring.recordings import Recordings
from audex_jax.scoring.tracing import Trace, trace
from audex_jax.synthesis.scorers import Scorer
from modeling.weights import Params
from sampling.scoring import Batch, Policy, nll


class Scoring(Model):
    def score(
        self,
        text: str | Iterable[SpeakArguments],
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
        text: str | Iterable[SpeakArguments],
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
    ) -> Float[Array, "..."]:
        """The training loss, as a pure function that `jax.grad` and `jax.jit` accept.

        Args:
            params: `tts.params`, or its `lm`.
            batch: From `tts.batch`.
            remat: Recompute each layer in the backward pass, to save memory.
            reduction: `mean` or `sum` over the steps of speech, or `none` for each step's.
        """
        if reduction not in ("mean", "sum", "none"):
            raise InputError(f"reduction should be mean, sum or none, not {reduction!r:.40}")
        score, extra = nll(self._family.head, params.get("lm", params), batch, remat)
        if reduction == "none":
            return score + extra
        return jnp.sum(score + extra) / (batch.loss_mask.sum() if reduction == "mean" else 1)

    def logprobs(
        self,
        params: Params,
        batch: Batch,
        *,
        temperature: Any = None,
        cfg_scale: Any = None,
        as_sampled: bool = False,
        remat: bool = False,
    ) -> tuple[Float[Array, "B T-1"], Bool[Array, "B T-1"]]:
        """Each step's log-probability and a mask of the steps, as a pure function.

        They are raw by default. Penalties and filters such as top-k never apply.

        Args:
            params: `tts.params`, or its `lm`.
            batch: From `tts.batch`.
            temperature: A number, or one for each row, to divide the logits by.
            cfg_scale: Likewise, the guidance to apply. It costs a second pass.
            as_sampled: Take both from the settings of each `Speech` in the batch.
            remat: Recompute each layer in the backward pass, to save memory.
        """
        if self.score_name != "log_probability":
            raise InputError(f"{self.name} does not support logprobs: it samples no tokens")
        if cfg_scale is not None and batch.unconditional is None:
            raise InputError(f"{self.name} does not support cfg_scale")
        mask, policy = batch.loss_mask[:, 1:], batch.sampled_under if as_sampled else None
        if temperature is not None or cfg_scale is not None:
            policy = policy or Policy(jnp.ones(len(mask)))
        if policy and temperature is not None:
            policy = policy._replace(temperature=jnp.ones(len(mask)) * jnp.asarray(temperature))
        if policy and cfg_scale is not None:
            scales = jnp.asarray(cfg_scale).reshape(-1, 1)
            policy = policy._replace(cfg_scale=jnp.broadcast_to(scales, mask.shape))
        return -nll(self._family.head, params.get("lm", params), batch, remat, policy).score, mask

    def scorer(self, metric: Any = "cer", **options: Any) -> Scorer:
        """What `select` and `posttrain` make of a `metric`; its `score` takes a `Speech`.

        Args:
            metric: A name, a function, or a dict from those to weights. Higher scores are better.
            **options: The `judge`, and for `similarity` the options of `speak` that name a voice.
        """
        return self._pipeline.scorer(metric, options, "the reward")

    def trace(
        self, text: str, speech: Any, *, piece: int = 0, layers: Any = None, **options: Any
    ) -> Trace:
        """What the backbone computes at each token of a prompt and its speech.

        Args:
            text: What was said.
            speech: A `Speech`, a `Voice`, audio or frames.
            piece: Which piece of a long text.
            layers: The indices of the layers to keep. Attention maps take `4 * heads * T**2` bytes.
            **options: Those of `speak` that shape the prompt.
        """
        examples = Recordings(self._pipeline).examples(text, speech, options)
        example = examples[Number(int, 0, len(examples) - 1).check("piece", piece)]
        return trace(self._family.head, self.params["lm"], example, self._family.tokenizer, layers)
