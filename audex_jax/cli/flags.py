"""The flags that commands share, the evaluation's included."""

import json
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import click

import audex_jax
from audex_jax.api.workload import Workload
from audex_jax.backend import attention, selection
from audex_jax.backend.devices import join_slurm_for
from audex_jax.checkpoint.loading.weight_form import DTYPES, QUANTIZATIONS
from audex_jax.cli.sections import flag_in
from audex_jax.common import hosts
from audex_jax.data.layouts import FORMATS
from audex_jax.data.records import ManifestOptions, ManifestRecord
from audex_jax.families import DEFAULT_MODEL
from audex_jax.options.presets import Preset, read_preset
from audex_jax.options.schema import OPTIONS, SCALARS
from audex_jax.recognition.whisper import DEFAULT_WHISPER
from audex_jax.synthesis.scorers import DEFAULT_PROTOCOL
from audex_jax.text.protocols import PROTOCOLS

Decorator = Callable[[Any], Any]

SHORT_FLAGS = {"cfg_scale": ["--cfg"]}
# The flags that are passed on to `load`.
MODEL_ARGUMENTS = (
    "codec",
    "dtype",
    "mesh",
    "revision",
    "max_context",
    "deploy_config",
    "experts",
    "aligner",
    "quantize",
    "codec_device",
    "device_expert_layers",
    "attention",
    "adapter",
    "kernels",
    "fsdp",
)


class ListOf(click.ParamType):
    """Values of one type, separated by commas."""

    def __init__(self, kind: type) -> None:
        self._item = click.types.convert_type(kind)
        self.name = f"{self._item.name},..."

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> list[Any]:
        return [self._item.convert(item.strip(), param, ctx) for item in value.split(",")]


def parse_mesh(
    context: click.Context, flag: click.Parameter, text: str | None
) -> dict[str, int] | None:
    if text is None:
        return None
    try:
        pairs = (part.split("=") for part in text.split(","))
        return {axis.strip(): int(size) for axis, size in pairs}
    except ValueError:
        raise click.BadParameter("write it like data=2,model=4") from None


def _one_or_several(context: click.Context, flag: click.Parameter, values: tuple[str, ...]) -> Any:
    return values[0] if len(values) == 1 else values or None


def _parse_instruction(context: click.Context, flag: click.Parameter, text: str | None) -> Any:
    try:
        return json.loads(text) if text and text.lstrip().startswith("{") else text
    except ValueError as error:
        raise click.BadParameter(f"it is not valid JSON: {error}") from None


def _option_flag(name: str, spellings: list[str] | None = None, **details: Any) -> Decorator:
    """Return the flag for an option of `speak`, with the section and help of its declaration."""
    option = OPTIONS[name]
    spellings = spellings or [*SHORT_FLAGS.get(name, []), f"--{name.replace('_', '-')}"]
    return flag_in(option.group)(*spellings, name, help=option.help, **details)


def stacked(*decorators: Decorator) -> Decorator:
    """Return one decorator that applies all of `decorators`, as if they were written in turn."""

    def decorate(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def output_file(default: str, holds: str = "WAV, FLAC, OGG or MP3.") -> Decorator:
    return click.option(
        "--output", "-o", default=default, show_default=True, metavar="FILE", help=holds
    )


def output_folder(holds: str = "A new folder.") -> Decorator:
    return click.option("--output", "--out", "-o", required=True, metavar="DIR", help=holds)


_model = flag_in("Model")
_storage = flag_in("Memory and devices")
_hosts = flag_in("Several hosts")

protocol_flag = click.option(
    "--protocol",
    type=click.Choice(list(PROTOCOLS)),
    help=f"How the judge's errors are counted. [default: {DEFAULT_PROTOCOL}]",
)
_manifest = flag_in("A file that could mean two things")
manifest_flags = stacked(
    _manifest(
        "--format",
        type=click.Choice(FORMATS),
        metavar="LAYOUT",
        help=f"One of {', '.join(FORMATS)}. [default: the one that it matches]",
    ),
    _manifest(
        "--text-column", metavar="NAME", help="The column to speak: its name, or its number."
    ),
    _manifest("--encoding", help="Such as cp1250, if it is not Unicode."),
)
source_flags = stacked(
    _model("--revision", help="A hub branch, tag or commit."),
    _model("--codec", help="A codec that is published separately: a hub id or a folder."),
)
storage_flags = stacked(
    _storage("--dtype", type=click.Choice(DTYPES), default="auto", help="auto is as stored."),
    _storage("--quantize", type=click.Choice(list(QUANTIZATIONS)), help="Shrink the weights."),
    _storage("--mesh", callback=parse_mesh, metavar="data=N,model=N", help="Shard over devices."),
    _storage(
        "--device-expert-layers",
        type=int,
        metavar="N",
        help="Keep the experts of all but the first N layers in host memory.",
    ),
)
model_flags = stacked(
    _model(
        "--model",
        "-m",
        default=DEFAULT_MODEL,
        show_default=True,
        help="An alias, a hub id or a folder.",
    ),
    source_flags,
    _model("--experts", help="A Drama release whose FP8 experts replace a conversion's."),
    _model("--adapter", metavar="DIR", help="A training run, a checkpoint or a PEFT adapter."),
    _model("--aligner", default=DEFAULT_WHISPER, help="The Whisper that times words for OuteTTS."),
    _model("--deploy-config", metavar="YAML", help="Take defaults from a vllm-omni file."),
    storage_flags,
    _storage("--codec-device", metavar="DEVICE", help="Where the codec runs, such as gpu:1."),
    _storage(
        "--attention",
        type=click.Choice(attention.CHOICES),
        default="auto",
        help="auto tries cuDNN.",
    ),
    _storage(
        "--kernels",
        type=click.Choice(selection.CHOICES),
        default="auto",
        help="auto uses the GPU kernels that pass a check on the card.",
    ),
    _storage("--max-context", type=int, help="Most tokens of prompt and output together."),
    _storage("--fsdp/--no-fsdp", default=None, help="Divide the weights over the data axis too."),
    _hosts("--hosts", type=int, metavar="N", help="How many processes there are, outside SLURM."),
    _hosts("--host-index", type=int, help="Which of them this is, from 0."),
    _hosts("--coordinator", metavar="HOST:PORT", help="Where host 0 listens for the others."),
)
_repeatable: dict[str, Any] = {"multiple": True, "callback": _one_or_several}
voice_flags = stacked(
    _option_flag("speaker", **_repeatable),
    _option_flag("ref_audio", metavar="FILE", **_repeatable),
    _option_flag("ref_text", **_repeatable),
    _option_flag("instruction", callback=_parse_instruction),
)


def sampling_flags(*, lists: bool = False, without: Collection[str] = ()) -> Decorator:
    """Return a flag for each scalar option of `speak`, and for the few others that commands share.

    With `lists`, each scalar's flag takes several values.
    """
    flags = [_scalar_flag(name, lists) for name in SCALARS if name not in without]
    flags.append(_option_flag("negative_prompt"))
    if "select" not in without:
        flags.append(_option_flag("select", metavar="METRIC"))
    flags.append(_option_flag("preset", metavar="PATH"))
    return stacked(*flags)


def _scalar_flag(name: str, takes_list: bool) -> Decorator:
    kind = SCALARS[name].kind
    if takes_list and kind is bool:  # the bare flag means true
        return _option_flag(name, type=ListOf(kind), is_flag=False, flag_value="true")
    if takes_list:
        return _option_flag(name, type=ListOf(kind))
    if kind is bool:
        dashed = name.replace("_", "-")
        return _option_flag(name, spellings=[f"--{dashed}/--no-{dashed}"], default=None)
    return _option_flag(name, type=kind)


def join_hosts(flags: dict[str, Any]) -> None:
    """Join the other hosts that `flags` name. It must come before anything starts JAX."""
    coordinator = flags.pop("coordinator", None)
    host_count = flags.pop("hosts", None)
    host_index = flags.pop("host_index", None)
    hosts.join(coordinator, host_count, host_index)
    join_slurm_for(flags.get("mesh"))


def join_all_hosts(flags: dict[str, Any]) -> None:
    """As `join_hosts`, but the tasks of an `srun` join whatever the mesh, to share one folder."""
    join_hosts(flags)
    hosts.join_slurm()


def load_model(
    flags: dict[str, Any], *, quietly: bool = False, workload: Workload | None = None
) -> audex_jax.TTS:
    """Load the model that `model_flags` name, and take those flags out of `flags`."""
    join_hosts(flags)
    arguments = {name: flags.pop(name) for name in MODEL_ARGUMENTS}
    if flags.get("preset") is not None:
        arguments["adapter"] = _adapter_for(read_preset(flags["preset"]), arguments["adapter"])
    tts = audex_jax.load(flags.pop("model"), precompile=workload or (), **arguments)
    if not quietly:
        say_backend(tts)
    return tts


def _adapter_for(preset: Preset, flag: str | None) -> str | None:
    """Return the adapter to load, from the preset's and the one that `--adapter` names."""
    has_moved = preset.adapter and not Path(preset.adapter).exists()
    if preset.adapter is None or (flag and has_moved):  # `speak` checks that it is the same
        return flag
    if flag is not None and str(Path(flag).expanduser().resolve()) != preset.adapter:
        raise click.UsageError("the preset's cell spoke with another adapter; leave out --adapter")
    return preset.adapter or None


def say_backend(tts: audex_jax.TTS, *, err: bool = False) -> None:
    """Print the devices and kernels: with `err` to standard error, for output that is parsed."""
    click.echo(f"Device: {tts.backend}", err=err)


def manifest_options(flags: dict[str, Any]) -> ManifestOptions:
    """The options that `manifest_flags` give."""
    return ManifestOptions(flags["format"], flags["text_column"], flags["encoding"])


def show_first_row(record: ManifestRecord | None) -> None:
    """Print how a file's first row was understood, so that a misreading shows at once."""
    if record:
        click.echo(record.describe(), err=True)
