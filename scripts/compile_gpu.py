"""Compile a released model's programs for an H100, with no card and no weights, and count them."""

import json
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import click
import jax
from tabulate import tabulate

from audex_jax.backend.selection import usable_kernels
from audex_jax.checkpoint.loading.weight_form import QUANTIZATIONS, WeightForm
from audex_jax.cli import flags, running
from audex_jax.cli.sections import sectioned_command
from audex_jax.common.files import write_whole
from modeling.config import AttentionConfig
from modeling.ops.dispatch import Backend
from scripts.benchmarks.published import TOKENIZERS, published_family, with_num_layers
from scripts.gpu import h100, sweep, training
from scripts.gpu.inspection import Inspected
from scripts.gpu.programs import CAPACITY, Abstract, shapes_of

MAX_CUDNN_HEAD = 128  # JAX allows wider heads only once it has seen the card
PROGRAMS = ("decode", "prefill", "codec", "sweep")
STEP = ("slots", "train", "tokens", "remat")
COLUMNS = {
    "launches": ("launches", 1),
    "read_bytes": ("MB read", 1e6),
    "written_bytes": ("MB written", 1e6),
    "temporary_bytes": ("MB of temporaries", 1e6),
    "floor_bytes": ("floor, MB", 1e6),
    "peak_bytes": ("peak, GB", 1e9),
    "collectives": ("collectives", 1),
    "modelled_ms": ("modelled ms", 1),
}


@sectioned_command
@click.argument("alias", type=click.Choice(list(TOKENIZERS)), metavar="ALIAS")
@click.option(
    "--slots", type=click.IntRange(1), default=1, help="Requests, or examples for each data shard."
)
@click.option("--cfg", "cfg_scale", type=float, help="Guidance. [default: the model's]")
@click.option("--quantize", type=click.Choice(list(QUANTIZATIONS)), help="Shrink the weights.")
@click.option(
    "--kernels", type=click.Choice(("auto", "off")), default="auto", help="auto takes them all."
)
@click.option("--layers", type=click.IntRange(1), help="Of the backbone. [default: all]")
@click.option("--mesh", callback=flags.parse_mesh, metavar="data=N,model=N", help="Of H100s.")
@click.option("--train", type=click.Choice(("lora", "full")), help="A training step instead.")
@click.option("--tokens", type=click.IntRange(2), default=1024, help="In each training example.")
@click.option("--remat/--no-remat", default=True, help="As in finetune. [default: on]")
@click.option("--only", type=click.Choice(PROGRAMS), multiple=True, help="Leave the others out.")
@click.option("--top", type=click.IntRange(0), default=0, help="List the costliest launches.")
@flags.output_folder("Where to write the programs and summary.json.")
def compile_gpu(output: str, only: tuple[str, ...], top: int, **request: Any) -> None:
    """Write the programs that the engine would run for ALIAS on an H100, and their counts."""
    if not jax.config.values["jax_platforms"]:
        jax.config.update("jax_platforms", "cpu")  # a card that is there is left alone
    h100.check_installed()
    (folder := Path(output).expanduser()).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as configs:
        model = abstract_model(Path(configs), **{k: v for k, v in request.items() if k not in STEP})
        cards = f"{model.config.mesh.size} x " if model.config.mesh else ""
        click.echo(
            f"Device: {cards}{h100.NAME}, compiled for and not run; kernels {request['kernels']}"
        )
        summary: dict[str, Any] = request | {
            "jax": jax.__version__,
            "cache": CAPACITY,
            "steps": model.config.burst,
            "default_slots": sweep.SweepPlan.of(model).slots,
        }
        makers: dict[str, Any] = {
            "decode": partial(model.decode, request["slots"]),
            "prefill": model.prefill,
            "codec": model.codec,
            "train": partial(training.step, model, *(request[name] for name in STEP)),
        }
        wanted = ("train",) if request["train"] else only or PROGRAMS
        names = [name for name in wanted if name != "sweep"]
        for name in names:
            summary[name] = _written(makers[name](), name, folder, top).figures()
        if "sweep" in wanted:
            plan = sweep.SweepPlan.of(model)
            compiled = sweep.programs(model, plan)
            for name, program in compiled.items():
                _written(program, f"sweep_{name}", folder, top)
            summary["sweep"] = sweep.figures(model, plan, compiled)
    write_whole(folder / "summary.json", json.dumps(summary, indent=1))
    rows = [
        [name, *(summary[name][key] / unit for key, (_, unit) in COLUMNS.items())] for name in names
    ]
    headers = ("program", *(title for title, _ in COLUMNS.values()))
    if rows:
        click.echo(tabulate(rows, headers, "github", floatfmt=",.1f"))
    if "sweep" in summary:
        click.echo(_in_words(summary["sweep"]))


def _written(program: Inspected, name: str, folder: Path, top: int) -> Inspected:
    """Write a program to `folder`, and list its `top` costliest launches."""
    write_whole(folder / f"{name}.hlo", program.text)
    if top:
        titles = (f"{name}, modelled ms", "launches", "what", "output")
        click.echo(tabulate(program.costliest()[:top], titles, floatfmt=".3f") + "\n")
    return program


def _in_words(figures: dict[str, Any]) -> str:
    stages = ", ".join(f"{name} {ms} ms" for name, ms in figures["ms_a_clip"].items())
    return (
        f"A sweep at {figures['slots']} slots is modelled at {figures['audio_seconds_a_second']} "
        f"seconds of audio a second, with a peak of {figures['peak_bytes'] / 1e9:.1f} GB. "
        f"A clip of {figures['clip_seconds']} s takes: {stages}."
    )


def abstract_model(
    configs: Path,
    alias: str,
    cfg_scale: float | None = None,
    quantize: str | None = None,
    kernels: str = "auto",
    layers: int | None = None,
    mesh: dict[str, int] | None = None,
) -> Abstract:
    family = published_family(alias, configs)
    family = with_num_layers(family, layers) if layers else family
    cards = h100.mesh_of(mesh)
    params = shapes_of(family, "lm", WeightForm("bfloat16", quantize, cards))
    names = usable_kernels(params, "gpu") if kernels == "auto" else ()
    mixers = [layer.mixer for layer in family.config.lm.backbone.layers]
    widest = max((own.head_dim for own in mixers if isinstance(own, AttentionConfig)), default=0)
    library = "cudnn" if widest <= MAX_CUDNN_HEAD and not cards else None
    backend = Backend("gpu", frozenset(names), fused_attention=library)
    return Abstract.of(family, params, backend, cards, cfg_scale=cfg_scale)


if __name__ == "__main__":
    running.run(compile_gpu, "compile_gpu")
