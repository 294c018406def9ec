"""Compile a released model's programs for an H100, with no card and no weights, and count them."""

import json
import tempfile
from dataclasses import asdict, dataclass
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
from scripts.benchmarks.published import ALIASES, published_family, with_num_layers
from scripts.gpu import h100, sweep, training
from scripts.gpu.inspection import InspectedProgram
from scripts.gpu.programs import CAPACITY, AbstractModel, param_shapes

MAX_CUDNN_HEAD = 128  # JAX allows wider heads only once it has seen the card
PROGRAMS = ("decode", "prefill", "codec", "sweep")
# The keys of a program's summary that the table shows, each with its title and its unit.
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


@dataclass(frozen=True)
class CompileRequest:
    """The flags that decide what is compiled. `summary.json` starts with them."""

    alias: str
    slots: int
    cfg_scale: float | None
    quantize: str | None
    kernels: str
    layers: int | None
    mesh: dict[str, int] | None
    train: str | None
    tokens: int
    remat: bool


@sectioned_command
@click.argument("alias", type=click.Choice(ALIASES), metavar="ALIAS")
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
def compile_gpu(output: str, only: tuple[str, ...], top: int, **request_flags: Any) -> None:
    """Write the programs that the engine would run for ALIAS on an H100, and their counts."""
    if not jax.config.values["jax_platforms"]:
        jax.config.update("jax_platforms", "cpu")  # a card that is there is left alone
    h100.check_installed()
    request = CompileRequest(**request_flags)
    names = ("train",) if request.train else only or PROGRAMS
    folder = Path(output).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as configs:
        model = abstract_model(
            Path(configs),
            request.alias,
            cfg_scale=request.cfg_scale,
            quantize=request.quantize,
            kernels=request.kernels,
            layers=request.layers,
            mesh=request.mesh,
        )
        cards = f"{model.config.mesh.size} x " if model.config.mesh else ""
        click.echo(
            f"Device: {cards}{h100.NAME}, compiled for and not run; kernels {request.kernels}"
        )
        summary = _compile_and_summarise(model, request, names, folder, top)
    write_whole(folder / "summary.json", json.dumps(summary, indent=1))
    _print_summary(summary, names)


def _compile_and_summarise(
    model: AbstractModel, request: CompileRequest, names: tuple[str, ...], folder: Path, top: int
) -> dict[str, Any]:
    """Write the named programs to `folder`, and return the content of `summary.json`."""
    plan = sweep.SweepPlan.of(model)
    summary = asdict(request) | {
        "jax": jax.__version__,
        "cache": CAPACITY,
        "steps": model.config.burst,
        "default_slots": plan.slots,
    }
    for name in names:
        if name != "sweep":
            program = _compile_program(model, request, name)
            _write_program(program, name, folder, top)
            metrics = program.metrics()
            if name == "train":
                metrics["modelled_ms_by_overflow"] = {
                    share: round(program.milliseconds_at(share), 3) for share in (0, 1)
                }
            summary[name] = metrics
    if "sweep" in names:
        programs = sweep.programs(model, plan)
        for name, program in programs.items():
            _write_program(program, f"sweep_{name}", folder, top)
        summary["sweep"] = sweep.estimate(model, plan, programs)
    return summary


def _compile_program(model: AbstractModel, request: CompileRequest, name: str) -> InspectedProgram:
    if request.train:
        return training.step(model, request.slots, request.train, request.tokens, request.remat)
    if name == "decode":
        return model.decode(request.slots)
    if name == "prefill":
        return model.prefill()
    return model.codec()


def _write_program(program: InspectedProgram, name: str, folder: Path, top: int) -> None:
    """Write a program to `folder`, and list its `top` costliest launches."""
    write_whole(folder / f"{name}.hlo", program.text)
    if top:
        titles = (f"{name}, modelled ms", "launches", "what", "output")
        click.echo(tabulate(program.costliest()[:top], titles, floatfmt=".3f") + "\n")


def _print_summary(summary: dict[str, Any], names: tuple[str, ...]) -> None:
    rows = []
    for name in names:
        if name != "sweep":
            cells = [summary[name][key] / unit for key, (_, unit) in COLUMNS.items()]
            rows.append([name, *cells])
    if rows:
        titles = [title for title, _ in COLUMNS.values()]
        click.echo(tabulate(rows, ["program", *titles], "github", floatfmt=",.1f"))
    if "sweep" in names:
        click.echo(_describe_sweep(summary["sweep"]))


def _describe_sweep(estimate: dict[str, Any]) -> str:
    stages = ", ".join(f"{name} {ms} ms" for name, ms in estimate["ms_a_clip"].items())
    return (
        f"A sweep at {estimate['slots']} slots is modelled at {estimate['audio_seconds_a_second']} "
        f"seconds of audio a second, with a peak of {estimate['peak_bytes'] / 1e9:.1f} GB. "
        f"A clip of {estimate['clip_seconds']} s takes: {stages}."
    )


def abstract_model(
    configs: Path,
    alias: str,
    cfg_scale: float | None = None,
    quantize: str | None = None,
    kernels: str = "auto",
    layers: int | None = None,
    mesh: dict[str, int] | None = None,
) -> AbstractModel:
    """A released model in bfloat16 on H100s, in shapes. Its configs are written to `configs`."""
    family = published_family(alias, configs)
    if layers:
        family = with_num_layers(family, layers)
    cards = h100.make_mesh(mesh)
    params = param_shapes(family, "lm", WeightForm("bfloat16", quantize, cards))
    kernel_names = usable_kernels(params, "gpu") if kernels == "auto" else ()
    mixers = [layer.mixer for layer in family.config.lm.backbone.layers]
    head_dims = [mixer.head_dim for mixer in mixers if isinstance(mixer, AttentionConfig)]
    library = "cudnn" if max(head_dims, default=0) <= MAX_CUDNN_HEAD else None
    backend = Backend(
        "gpu",
        frozenset(kernel_names),
        fused_attention=None if cards else library,
        cacheless_attention=library,
    )
    return AbstractModel.of(family, params, backend, cards, cfg_scale=cfg_scale)


if __name__ == "__main__":
    running.run(compile_gpu, "compile_gpu")
