"""Whether training in mixed precision follows float32's loss curve, on two small models."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from more_itertools import chunked
from tabulate import tabulate

import audex_jax
from audex_jax.checkpoint.hub.repository import open_repository
from audex_jax.checkpoint.saving.adapters import new_lora
from audex_jax.scoring import losses
from audex_jax.text.tokenizer import Plain, PromptTokenizer
from audex_jax.training import trainable
from audex_jax.training.loop import Step, default_optimizer
from modeling.axes import path_of
from modeling.ops.dispatch import Backend
from modeling.weights import MATRIX, Params
from sampling.heads.token import TokenHead
from sampling.scoring import Batch, ScoredHead
from scripts.benchmarks.decoding import SMOLLM2
from scripts.benchmarks.stopwatch import TEXTS

STEPS = 30
BATCH_SIZE = 4
TEXT_TOKENS = 32  # in each of SmolLM2's examples
RANK = 16
LEARNING_RATES = {"lora": 1e-3, "full": 1e-4}
WARMUP_SHARE = 0.1
# A GPU's path, on any device. JAX's own attention in bfloat16 stands in for cuDNN's.
BACKEND = Backend("gpu", cacheless_attention="xla")
HEADERS = (
    "model",
    "training",
    "reference",
    "its first loss",
    "its last loss",
    "last loss, mixed",
    "mean gap",
    "largest gap",
)


class Task(NamedTuple):
    """A model in one dtype, and the batches that it takes in turn."""

    head: ScoredHead
    params: Params
    dtype: str
    batches: list[Batch]


def compare_loss_curves() -> None:
    """Train each model in float32 and in mixed precision, and print how far the losses part."""
    tasks: dict[str, Callable[[str], Task]] = {"audex-nano": slow_speech, "SmolLM2": sentences}
    rows = []
    for name, load_task in tasks.items():
        exact_task = load_task("float32")
        mixed_task = load_task("bfloat16")._replace(batches=exact_task.batches)
        for kind in LEARNING_RATES:
            mixed = loss_curve(mixed_task, kind)
            references = {"float32": loss_curve(exact_task, kind)}
            if kind == "full":
                references["rounded weights"] = loss_curve(exact_task, kind, rounds_weights=True)
            for reference, curve in references.items():
                gaps = np.abs(mixed - curve)
                ends = (curve[0], curve[-1], mixed[-1])
                rows.append((name, kind, reference, *ends, gaps.mean(), gaps.max()))
    print(tabulate(rows, HEADERS, "github", floatfmt=".4f"), end="\n\n")


def loss_curve(task: Task, kind: str, rounds_weights: bool = False) -> np.ndarray:
    """The mean loss at each step of `lora` or `full` training, with `finetune`'s optimiser.

    With `rounds_weights`, a float32 model sees its matrices as bfloat16 would, and rounds no more.
    """
    frozen = task.params if kind == "lora" else None
    initial = new_lora(task.params, RANK, (), seed=0) if kind == "lora" else task.params
    trained = jax.tree.map(lambda leaf: jnp.array(leaf, jnp.float32), initial)

    def loss(trained: Params, part: tuple[Params, Batch]) -> tuple[jax.Array, dict[str, jax.Array]]:
        frozen, batch = part
        params = trainable.merge_params(frozen, trained, task.dtype)
        if rounds_weights:
            params = jax.tree.map_with_path(_rounded_if_matrix, params)
        return losses.loss(BACKEND, task.head, params, batch, False, "mean"), {}

    programs = Step(loss, default_optimizer(LEARNING_RATES[kind], STEPS, WARMUP_SHARE), trained)
    opt_state = programs.init(trained)
    curve = []
    for step in range(STEPS):
        batch = task.batches[step % len(task.batches)]
        metrics, gradients = programs.compute_gradients(trained, (frozen, batch))
        trained, opt_state = programs.update(trained, opt_state, gradients, metrics["loss"])
        curve.append(float(metrics["loss"]))
    return np.array(curve)


def _rounded_if_matrix(keys: tuple[Any, ...], weight: jax.Array) -> jax.Array:
    if not path_of(keys).endswith(MATRIX):
        return weight
    rounded = jax.lax.reduce_precision(weight, exponent_bits=8, mantissa_bits=7)
    return weight + jax.lax.stop_gradient(rounded - weight)  # so that the gradient is not rounded


def slow_speech(dtype: str) -> Task:
    """`audex-nano` learns to say `en-24` slowly, from its speech with every other frame doubled."""
    tts = audex_jax.load(dtype=dtype)
    frames = []
    for speech in tts.speak_many(TEXTS):
        repeats = 1 + np.arange(len(speech.frames)) % 2
        frames.append(np.repeat(speech.frames, repeats, axis=0))
    whole = tts.batch(TEXTS, frames)
    head = tts.decode_inputs(TEXTS[0]).config.head
    assert isinstance(head, TokenHead)
    return Task(head, tts.params["lm"], dtype, _split(whole))


def sentences(dtype: str) -> Task:
    """SmolLM2 learns the text of `en-24` by heart."""
    lm = audex_jax.load_lm(SMOLLM2, dtype=dtype)
    tokenizer = PromptTokenizer(open_repository(SMOLLM2).file("tokenizer.json"))
    ids = np.array(tokenizer.encode(Plain(" ".join(TEXTS))), np.int32)
    rows = ids[: len(ids) // TEXT_TOKENS * TEXT_TOKENS].reshape(-1, TEXT_TOKENS)
    whole = Batch(
        rows,
        loss_mask=jnp.ones(rows.shape, bool),
        ends=jnp.zeros(len(rows), bool),
        is_null=jnp.zeros(len(rows), bool),
        seed=jnp.zeros((len(rows), 2), jnp.uint32),
    )
    return Task(TokenHead(lm.config, eos=()), lm.params, dtype, _split(whole))


def _split(whole: Batch) -> list[Batch]:
    def select(slots: list[int]) -> Batch:
        return jax.tree.map(lambda leaf: leaf[np.array(slots)], whole)

    return [select(slots) for slots in chunked(range(len(whole.ends)), BATCH_SIZE)]
