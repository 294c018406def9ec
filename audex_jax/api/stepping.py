"""The way from a loaded model to the pure functions of `sampling.step`, and back to frames."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from audex_jax.api.speaking import speech_request, speech_setup
from audex_jax.audio.frames import Frames
from audex_jax.common.errors import InputError
from audex_jax.engine.jobs import Prompt
from audex_jax.families.abilities import pack_rows
from audex_jax.options.bounds import Number
from audex_jax.options.schema import OPTIONS
from audex_jax.synthesis.pipeline import Pipeline
from audex_jax.synthesis.state import State, state_after
from sampling.step import DecodeConfig, Head, Rows, SamplingState

# Stands in for the text of a prompt of which only the part before the text is used.
PLACEHOLDER_TEXT = "Text."


@dataclass(frozen=True, eq=False, repr=False)
class DecodeInputs:
    """What `prefill` and `decode_step` take for one text, as a batch of one slot."""

    config: DecodeConfig
    prompt: Prompt
    state: SamplingState  # before the first step, with the prompt's last row pending

    @property
    def head(self) -> Head:
        return self.config.head

    @property
    def rows(self) -> Rows:
        """The rows for `prefill`, as arrays of shape `[1, branches, P - 1, ...]`."""
        return jax.tree.map(lambda rows: rows[None], self.prompt.span(0, len(self.prompt) - 1))

    @property
    def n_valid(self) -> Int[np.ndarray, "1 branches"]:
        """How many of `rows` each branch has. A negative prompt has a length of its own."""
        return self.prompt.n_valid(0, len(self.prompt) - 1)[None]

    @property
    def capacity(self) -> int:
        """The positions that a cache needs for the prompt and for every step up to the limit."""
        return len(self.prompt) + int(self.state.limit[0])

    def __repr__(self) -> str:
        return f"DecodeInputs({len(self.prompt)} rows, {self.config.spec.branches} branches)"


def decode_inputs(pipeline: Pipeline, text: str, options: Mapping[str, Any]) -> DecodeInputs:
    """Return the inputs of the one job that `speak` would run for these arguments."""
    resolved = pipeline.options(options)
    for name in ("state", "retries", "best_of"):
        if getattr(resolved, name) != OPTIONS[name].default:
            raise InputError(f"decode_inputs does not support {name}: it starts one take afresh")
    request = speech_request(pipeline, text, options)
    if len(request.texts) > 1:
        raise InputError(
            f"the text would be spoken in {len(request.texts)} pieces; "
            "give each by itself, or give split=False"
        )
    job = request.first_job()
    return DecodeInputs(job.config, job.prompt, job.sampling)


def frames_of(pipeline: Pipeline, rows: Rows, steps: Any) -> Frames:
    """Return the frames in the first `steps` of one take's `rows`, or in all of them."""
    rows = jax.device_get(rows)
    if isinstance(rows, np.ndarray | list):
        rows = pack_rows(pipeline.family, np.asarray(rows))
    if steps is not None:
        available = len(jax.tree.leaves(rows)[0])
        steps = Number(int, 0, available).check("steps", steps)
        rows = jax.tree.map(lambda array: array[:steps], rows)
    _validate_row_shape(pipeline, rows)
    return pipeline.family.frames(rows)


def _validate_row_shape(pipeline: Pipeline, rows: Rows) -> None:
    """Refuse rows with an axis of slots, whose frames would come out interleaved."""
    head = pipeline.family.head
    one_sequence = jax.tree.map(lambda array: array[None, None], rows)
    try:
        is_one_take = jax.eval_shape(head.embed, pipeline.params["lm"], one_sequence).ndim == 4
    except (TypeError, ValueError):
        is_one_take = False
    if not is_one_take:
        raise InputError("rows should be those of one take, with the steps along the first axis")


def prompt_state(pipeline: Pipeline, text: str | None, options: Mapping[str, Any]) -> State:
    """Return the state after the prompt for `text`, or after the part that all texts share."""
    options = {**options, "split": False}
    if text is None:
        setup = speech_setup(pipeline, options)
        job = setup.job(PLACEHOLDER_TEXT, setup.prompt(PLACEHOLDER_TEXT))
        length = job.prompt.shared
    else:
        job = speech_request(pipeline, text, options).first_job()
        length = len(job.prompt) - 1
    if not length:
        raise InputError("without a voice these prompts share nothing; give a text")
    return state_after(pipeline.runtime, job, length, pipeline.fingerprints()[0])
