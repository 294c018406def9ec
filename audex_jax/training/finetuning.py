"""Supervised fine-tuning of a loaded model, with LoRA or in full."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float
from tqdm import tqdm

from audex_jax.api.tts import TTS
from audex_jax.common.caching import content_digest
from audex_jax.common.errors import InputError, located
from audex_jax.common.files import StrPath
from audex_jax.data.records import ManifestOptions
from audex_jax.options.schema import VOICE_OPTIONS, Options
from audex_jax.scoring.examples import Example
from audex_jax.synthesis.speech import Speech
from audex_jax.training.batches import Batches
from audex_jax.training.data import HELD_OUT, Data, TrainingRow, read_rows, split_rows
from audex_jax.training.monitor import Callback
from audex_jax.training.recipe import Recipe
from audex_jax.training.record import RunRecord
from audex_jax.training.takes import HeldOutJudge, takes_of
from audex_jax.training.trainer import Figures, Finetuned, Objective, Trainer, source_of
from modeling.weights import Params
from sampling.scoring import Batch

Part = tuple[Batch, np.float32]  # with the number of sampled rows in its whole step
UsersLoss = Callable[[Params, Batch], Any]
SPARE_STEPS = 48


def finetune(
    tts: TTS,
    data: Data,
    out: StrPath,
    *,
    validation: Data | float = HELD_OUT,
    loss: UsersLoss | None = None,
    optimizer: Any = None,
    judge: Any = None,
    callback: Callback | None = None,
    progress: bool = True,
    format: str | None = None,
    text_column: str | int | None = None,
    encoding: str | None = None,
    **settings: Any,
) -> Finetuned:
    """Fine-tune a model, with LoRA by default. `tts` itself is unchanged.

    Args:
        tts: The model to start from. If it has a LoRA, that one is trained further.
        data: A manifest, or a list of `(text, audio or frames)`, of `Speech` or of dicts.
        out: The run's folder. Unfinished work in it is resumed.
        validation: The share of rows to hold out, or other data.
        loss: A function of `(params, batch)` to use in place of `tts.loss`. It returns a mean over
            the batch, and may return a dict of other figures with it.
        optimizer: Any optax optimiser, in place of Adam and its schedule.
        judge: A Whisper or its name, or a function of `(samples, sample_rate)`, for held-out CER.
        callback: A function of `(step, figures)`, called after each step and each validation.
        progress: Whether to show progress bars.
        format: Of a manifest that could mean two things, such as `ljspeech` or `lines`.
        text_column: The name of the column that holds the text, or its number from 1.
        encoding: Of a manifest that is not Unicode, such as `cp1250`.
        **settings: Such as `steps`, `learning_rate`, `rank` and `full`; see `docs/finetuning.md`.
            Options of `speak` that name a voice apply to every row.
    """
    voice = {name: settings.pop(name) for name in VOICE_OPTIONS if name in settings}
    recipe = Recipe.of(settings, tts, has_optimizer=optimizer is not None)
    if not (loss is None or callable(loss)):
        raise InputError("loss should be a function of (params, batch)")
    trainer = Trainer(tts, out, recipe, optimizer, progress, callback)
    read = partial(read_rows, how=ManifestOptions(format, text_column, encoding))
    rows = split_rows(read(data), validation, recipe.seed, read)
    tuned, record = trainer.train(_Supervised(tts, recipe, *rows, voice, loss, judge, progress))
    names = ("losses", "validation_losses", "validation_cers")
    return Finetuned(tuned, trainer.folder, *map(record.curves.__getitem__, names))


def examples_of(
    tts: TTS, rows: Sequence[TrainingRow], voice: Options, progress: bool
) -> list[list[Example]]:
    examples = []
    for row in tqdm(rows, "preparing", unit="row", disable=not (progress and rows), delay=1):
        with located(row.origin):
            options = {"ends": True} | row.options_under(voice, tts.family)
            examples.append(tts.examples(row.text, row.spoken, **options))
    return examples


def digest_of(examples: Sequence[Example]) -> str:
    return content_digest([(own.rows, own.ends) for own in examples])[:16]


class _Supervised(Objective):
    def __init__(
        self,
        tts: TTS,
        recipe: Recipe,
        taught: list[TrainingRow],
        held_out: list[TrainingRow],
        voice: Options,
        loss: UsersLoss | None,
        judge: Any,
        progress: bool,
    ) -> None:
        self._tts, self._recipe, self._own_loss = tts, recipe, loss
        by_row = [examples_of(tts, rows, voice, progress) for rows in (taught, held_out)]
        self._taught, self._held_out = ([own for row in rows for own in row] for rows in by_row)
        longest = max(map(len, self._taught + self._held_out))
        self._batches = Batches(self._taught, longest, recipe, tts.mesh)
        self._evaluate, self._judge = jax.jit(self.loss), HeldOutJudge(judge)
        self._requests = [
            {
                **row.voice_under(voice, tts.family),
                "text": row.text,
                "max_steps": SPARE_STEPS + 2 * max(own.steps for own in examples),
            }
            for row, examples in zip(held_out[: recipe.validation_samples], by_row[1], strict=False)
        ]

    @property
    def identity(self) -> dict[str, Any]:
        digests = {"data": digest_of(self._taught), "validation": digest_of(self._held_out)}
        return digests | {"loss": self._own_loss and source_of(self._own_loss)}

    def loss(self, params: Params, part: Part) -> tuple[Float[Array, ""], dict[str, Any]]:
        batch, rows = part
        if not self._own_loss:
            return self._tts.loss(
                params, batch, remat=self._recipe.remat, reduction="sum"
            ) / rows, {}
        found, share = self._own_loss(params, batch), batch.loss_mask.sum() / rows
        value, figures = found if isinstance(found, tuple) else (found, {})
        if np.shape(value) != ():
            raise InputError(f"loss should return one number, not the shape {np.shape(value)}")
        return jax.tree.map(lambda own: own * share, (value, figures))

    def parts(
        self, step: int, model: Callable[[], TTS], record: RunRecord
    ) -> tuple[list[Part], Figures]:
        return self._parts(self._batches.at(step)), {}

    def validate(self, model: Callable[[], TTS]) -> tuple[Figures, list[Speech]]:
        if not self._held_out:
            return {}, []
        tts, parts = model(), self._parts(sorted(self._held_out, key=len))
        loss = sum(float(self._evaluate(tts.params["lm"], part)[0]) for part in parts)
        takes = takes_of(tts, self._requests)
        return {"loss": loss} | self._judge.figures(takes), list(filter(None, takes))

    def _parts(self, examples: list[Example]) -> list[Part]:
        rows = np.float32(sum(own.steps for own in examples))
        return [(batch, rows) for batch in self._batches.parts(examples)]
