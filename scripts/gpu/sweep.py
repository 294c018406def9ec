"""A whole sweep on one card: what prefill, decoding, the codec and the judge take for each clip.

The card is taken to be busy with one program at a time, at the sizes that the engine chooses.
"""

import math
from typing import Any, NamedTuple

from audex_jax.common.caching import size_in_bytes
from audex_jax.engine import codec
from audex_jax.engine.runtime import SHORT_CHUNK
from audex_jax.engine.scheduler import PROMPT_CACHE_BYTES
from audex_jax.engine.shapes import Shapes, state_bytes
from modeling.ops.gpu.occupancy import BYTES_A_SECOND, LAUNCH_SECONDS
from scripts.gpu import hlo
from scripts.gpu.h100 import CLAIMED_BYTES
from scripts.gpu.inspection import InspectedProgram
from scripts.gpu.judge import PROMPT_TOKENS, AbstractJudge
from scripts.gpu.programs import AbstractModel, shard_shapes

# A sentence of `en-24`, at 0.07 s for each of its 50 characters.
CLIP_SECONDS = 3.5
CLIP_WORDS = 9
OUTETTS_TOKENS_A_WORD = 10  # its text, its four features, and five marks around them and its codes
TRANSCRIPT_TOKENS_A_SECOND = 5  # a search lasts as long as the batch's longest transcript
# A prompt's state is put in a prefill's batch, taken out of it, and put in its slot.
STATE_COPIES = 3


class SweepPlan(NamedTuple):
    """The sizes that the engine chooses on an H100 that also holds the default judge."""

    slots: int
    capacity: int
    prefill_width: int
    codec_width: int
    weight_bytes: int

    @classmethod
    def of(cls, model: AbstractModel) -> "SweepPlan":
        weights = (
            shard_shapes(model.runtime.params),
            model.decoder.params,
            AbstractJudge.default(),
        )
        weight_bytes = size_in_bytes(weights)
        shapes = Shapes(model.runtime, batch_size=None, online=False)
        shapes.spare_bytes = CLAIMED_BYTES - weight_bytes
        prompt_capacity = shapes.capacity(len(model.job.prompt))
        return cls(
            slots=shapes.max_slots([model.job]),
            capacity=shapes.batch_capacity([model.job]),
            prefill_width=shapes.prefill_width(model.config, SHORT_CHUNK, prompt_capacity),
            codec_width=shapes.codec_width(model.decoder, codec.FIRST_CAPACITY),
            weight_bytes=weight_bytes,
        )


def programs(model: AbstractModel, plan: SweepPlan) -> dict[str, InspectedProgram]:
    """Compile each program of the sweep, at the plan's sizes."""
    judge = AbstractJudge.default()
    widths = judge.widths(CLAIMED_BYTES - plan.weight_bytes)
    return {
        "decode": model.decode(plan.slots, plan.capacity),
        "prefill": model.prefill(plan.prefill_width, plan.capacity),
        "codec": model.codec(plan.codec_width),
        "judge_encoder": judge.encoder(widths.encoder),
        "judge_search": judge.search(widths.search),
    }


def estimate(
    model: AbstractModel, plan: SweepPlan, compiled: dict[str, InspectedProgram]
) -> dict[str, Any]:
    """The modelled milliseconds of each stage for one clip, and the rate that they allow."""
    config = model.family.config.codec
    frames = math.ceil(CLIP_SECONDS * config.sample_rate / config.hop)
    # A slot that ends within a burst idles for the rest of it.
    steps = _steps_for(model, frames) + (model.config.burst - 1) / 2
    blocks = math.ceil(frames / codec.block_sizes(config)[0])
    turns = PROMPT_TOKENS + math.ceil(TRANSCRIPT_TOKENS_A_SECOND * CLIP_SECONDS)
    widths = AbstractJudge.default().widths(CLAIMED_BYTES - plan.weight_bytes)

    milliseconds = {name: _milliseconds(program) for name, program in compiled.items()}
    prefill = milliseconds["prefill"] / plan.prefill_width
    encoder = milliseconds["judge_encoder"] / widths.encoder
    search = _milliseconds(compiled["judge_search"], turns) / widths.search
    stages = {
        "prefill": prefill + STATE_COPIES * _copy_milliseconds(model, plan.capacity),
        "decode": steps * milliseconds["decode"] / plan.slots,
        "codec": blocks * milliseconds["codec"] / plan.codec_width,
        "judge": encoder + search,
    }
    clips_a_second = 1e3 / sum(stages.values())
    return {
        "audio_seconds_a_second": round(CLIP_SECONDS * clips_a_second, 1),
        "clips_a_second": round(clips_a_second, 1),
        "clip_seconds": CLIP_SECONDS,
        "steps_a_clip": steps,
        "ms_a_clip": {name: round(value, 2) for name, value in stages.items()},
        "ms_a_call": {name: round(value, 2) for name, value in milliseconds.items()},
        "slots": plan.slots,
        "capacity": plan.capacity,
        "prefill_width": plan.prefill_width,
        "codec_width": plan.codec_width,
        "judge_width": widths.search,
        "peak_bytes": _peak_bytes(model, plan, compiled),
        "claimed_bytes": CLAIMED_BYTES,
    }


def _milliseconds(program: InspectedProgram, turns: int = 1) -> float:
    """The modelled time of one step, or of a whole call whose open-ended loop takes `turns`."""
    launches = program.launches
    if turns > 1:
        launches = hlo.launches(program.text, program.expert_share, turns=turns)
    return 1e3 * sum(launch.times * launch.seconds for launch in launches) / program.steps


def _copy_milliseconds(model: AbstractModel, capacity: int) -> float:
    """The modelled time to copy one slot's state, with a launch for each array."""
    traffic_bytes = 2 * state_bytes(model.config, 1, capacity)
    return 1e3 * (model.cache_leaves * LAUNCH_SECONDS + traffic_bytes / BYTES_A_SECOND)


def _steps_for(model: AbstractModel, frames: int) -> int:
    """The steps that give so many frames and stop. A delay pattern and a last token add some."""
    family = model.family
    if family.name == "higgs":
        return frames + family.config.codec.codebooks
    if family.name == "outetts":
        return frames * family.config.codec.codebooks + CLIP_WORDS * OUTETTS_TOKENS_A_WORD
    return math.ceil(frames / family.frames_per_step) + 1


def _peak_bytes(
    model: AbstractModel, plan: SweepPlan, compiled: dict[str, InspectedProgram]
) -> int:
    """The weights, all states, and the largest call of the speaking and of the judging thread."""
    one_state = state_bytes(model.config, 1, plan.capacity)
    waiting = plan.prefill_width * one_state
    cached = one_state + PROMPT_CACHE_BYTES  # the shared prefix, and prompts that may come again
    states = state_bytes(model.config, plan.slots, plan.capacity) + waiting + cached
    speaking = max(
        compiled["decode"].temporary_bytes,
        compiled["prefill"].temporary_bytes + waiting,
        _working_bytes(compiled["codec"]),
    )
    judging = max(_working_bytes(compiled[name]) for name in ("judge_encoder", "judge_search"))
    return plan.weight_bytes + states + speaking + judging


def _working_bytes(program: InspectedProgram) -> int:
    """A codec's or a judge's peak of memory without its weights, which are its floor."""
    return round(program.peak_bytes - program.floor_bytes)
