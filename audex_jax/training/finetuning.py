"""Fine-tuning a loaded model, with LoRA or in full."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import Array, Float
from tqdm import tqdm

from audex_jax.api.tts import TTS
from audex_jax.checkpoint import adapters
from audex_jax.checkpoint.fingerprints import fingerprint_in
from audex_jax.common.caching import content_digest
from audex_jax.common.errors import TrainingError, located
from audex_jax.common.files import StrPath, check_outside, locked_folder
from audex_jax.data.records import Reading
from audex_jax.data.voices import is_name
from audex_jax.options.schema import VOICE_OPTIONS, Number
from audex_jax.scoring.examples import Example
from audex_jax.training import trainable
from audex_jax.training.batches import Batches
from audex_jax.training.data import Data, Row, read_rows
from audex_jax.training.recipe import Recipe
from audex_jax.training.record import FILE, Record, plot_losses
from modeling.weights import Params
from sampling.scoring import Batch

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CHECKPOINTS, HELD_OUT, WARM_UP = "checkpoints", 0.05, 0.05
# The frozen weights, a batch, and the number of rows in its whole step.
Part = tuple[Params, Batch, np.float32]


@dataclass(frozen=True, repr=False)
class Finetuned:
    """The trained model, and its mean loss per sampled row by step."""

    tts: TTS
    folder: Path
    losses: dict[int, float]
    validation_losses: dict[int, float]

    def plot(self) -> "Figure":
        """Both losses by step, as a matplotlib figure."""
        return plot_losses(self.losses, self.validation_losses)

    def __repr__(self) -> str:
        curves = {"loss": self.losses, "validation loss": self.validation_losses}
        spans = (
            f"{name} {own[min(own)]:.4g} to {own[max(own)]:.4g}"
            for name, own in curves.items()
            if own
        )
        return f"{len(self.losses)} steps: {', '.join(spans)}"


def finetune(
    tts: TTS,
    data: Data,
    out: StrPath,
    *,
    validation: Data | float = HELD_OUT,
    progress: bool = True,
    format: str | None = None,
    text_column: str | int | None = None,
    encoding: str | None = None,
    **settings: Any,
) -> Finetuned:
    """Fine-tune a model, with LoRA by default. `tts` itself is unchanged.

    Args:
        tts: The model to start from.
        data: A manifest, or a list of `(text, audio or frames)`, of `Speech` or of dicts.
        out: The run's folder. Unfinished work in it is resumed.
        validation: The share of rows to hold out, or other data.
        progress: Whether to show progress bars.
        format: Of a manifest that could mean two things, such as `ljspeech` or `lines`.
        text_column: The name of the column that holds the text, or its number from 1.
        encoding: Of a manifest that is not Unicode, such as `cp1250`.
        **settings: Such as `steps`, `learning_rate`, `rank` and `full`; see `docs/finetuning.md`.
            Options of `speak` that name a voice apply to every row.
    """
    voice = {name: settings.pop(name) for name in VOICE_OPTIONS if name in settings}
    recipe = Recipe.of(settings, is_guided=tts.guidance is not None)
    folder = check_outside(out, tts.folder)
    how = Reading(format, text_column, encoding)
    taught, held_out = _split(read_rows(data, how), validation, recipe.seed, how)
    prepared = partial(_examples, tts, voice=voice, progress=progress)
    run = _Run(tts, recipe, prepared(taught), prepared(held_out))
    start = trainable.initial(tts.params["lm"], recipe, tts.mesh)
    with locked_folder(folder, "training run"):
        record = Record(folder, run.identity(folder))
        trained = run.train(start, folder, record, progress)
        if recipe.full:
            trained = trainable.in_dtype(trained, tts.dtype)
        if not (folder / adapters.FOLDER).exists():
            adapters.save_adapter(folder, trained, recipe.full, tts.family, tts.name)
    lm = trained if recipe.full else adapters.with_lora(tts.params["lm"], trained)
    tuned = tts.replace(params={"lm": lm})
    return Finetuned(tuned, folder, record.losses, record.validation_losses)


def _split(
    rows: list[Row], validation: Data | float, seed: int, how: Reading
) -> tuple[list[Row], list[Row]]:
    if not isinstance(validation, int | float | None):
        return rows, read_rows(validation, how)
    count = math.floor(Number(float, 0, 0.5).check("validation", validation or 0) * len(rows))
    held_out = set(np.random.default_rng(seed).permutation(len(rows))[:count])
    taught = [row for index, row in enumerate(rows) if index not in held_out]
    return taught, [rows[index] for index in sorted(held_out)]


def _examples(
    tts: TTS, rows: Sequence[Row], voice: dict[str, Any], progress: bool
) -> list[Example]:
    examples = []
    for row in tqdm(rows, "preparing", unit="row", disable=not (progress and rows), delay=1):
        own = dict(row.options)
        if is_name(own.get("speaker")) and tts.family != "ming":  # a corpus's name for the speaker
            del own["speaker"]
        options = own if own.get("ref_audio") is not None else voice | own
        with located(row.origin):
            examples += tts.examples(row.text, row.spoken, **{"ends": True} | options)
    return examples


class _Run:
    def __init__(
        self, tts: TTS, recipe: Recipe, taught: list[Example], held_out: list[Example]
    ) -> None:
        self._tts, self._recipe, self._taught, self._held_out = tts, recipe, taught, held_out
        longest = max(map(len, taught + held_out))
        self._batches = Batches(taught, longest, recipe, tts.mesh)
        self._frozen = {} if recipe.full else tts.params["lm"]
        self._evaluate = jax.jit(self._loss)

    def identity(self, folder: Path) -> dict[str, Any]:
        """All that decides the result. Work is resumed only under the same."""
        recipe = {k: v for k, v in asdict(self._recipe).items() if k not in ("remat", "save_every")}
        digests = {
            name: content_digest([(own.rows, own.ends) for own in examples])[:16]
            for name, examples in (("data", self._taught), ("validation", self._held_out))
        }
        weights = fingerprint_in(folder / FILE, self._tts.fingerprints()) or self._tts.fingerprint()
        return {"weights": weights, **digests, **recipe}

    def train(self, start: Params, folder: Path, record: Record, progress: bool) -> Params:
        import optax  # these are slow to import

        from audex_jax.training.loop import fit

        recipe = self._recipe
        warm_up = math.floor(WARM_UP * recipe.steps)
        rate = optax.warmup_cosine_decay_schedule(
            recipe.learning_rate / (warm_up + 1),
            recipe.learning_rate,
            warm_up,
            recipe.steps,
            recipe.learning_rate / 20,
        )

        def report(step: int, figures: dict[str, float]) -> None:
            record.losses[step] = figures["loss"]
            bar.set_postfix(loss=f"{figures['loss']:.4g}", refresh=False)
            bar.update(step - bar.n)

        def note(step: int, trained: Params) -> None:
            if self._held_out:
                record.validation_losses[step] = self._validation_loss(trained, step)
            record.save()
            if step:
                record.save_plot()

        if not record.losses:
            note(0, start)
        with tqdm(desc="training", total=recipe.steps, unit="step", disable=not progress) as bar:
            return fit(
                self._loss,
                start,
                optax.chain(optax.clip_by_global_norm(1.0), optax.adam(rate, b2=0.98)),
                lambda step: self._parts(self._batches.at(step)),
                steps=recipe.steps,
                folder=folder / CHECKPOINTS,
                save_every=recipe.save_every,
                report=report,
                before_saving=note,
            )

    def _loss(self, trained: Params, part: Part) -> tuple[Float[Array, ""], dict[str, Any]]:
        frozen, batch, rows = part
        if self._recipe.full:
            params = trainable.in_dtype(trained, self._tts.dtype)
        else:
            params = adapters.with_lora(frozen, trained)
        return self._tts.loss(params, batch, remat=self._recipe.remat, reduction="sum") / rows, {}

    def _parts(self, examples: list[Example]) -> list[Part]:
        rows = np.float32(sum(own.steps for own in examples))
        return [(self._frozen, batch, rows) for batch in self._batches.parts(examples)]

    def _validation_loss(self, trained: Params, step: int) -> float:
        parts = self._parts(sorted(self._held_out, key=len))
        loss = sum(float(self._evaluate(trained, part)[0]) for part in parts)
        if not math.isfinite(loss):
            raise TrainingError(f"the validation loss is {loss} at step {step}")
        return loss
