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
from audex_jax.data.records import FORMATS
from audex_jax.families import DEFAULT_MODEL
from audex_jax.options.presets import Preset, read_preset
from audex_jax.options.schema import SCALARS
from audex_jax.recognition.whisper import DEFAULT_WHISPER

Decorator = Callable[[Any], Any]

# The help of each numeric option, under its section's title.
SAMPLING_HELP = {
    "Sampling (the defaults are the model's; see `audex-jax inspect`)": {
        "cfg_scale": "Guidance; none is 1, or 0 for Ming.",
        "temperature": "0 is greedy.",
        "top_k": "Candidates kept; 0 keeps all.",
        "top_p": "The nucleus's mass.",
        "min_p": "Least probability, relative to the best token's.",
        "seed": "The same seed gives the same audio.",
    },
    "Variants of guidance": {
        "cfg_start": "The first step that is guided.",
        "cfg_end": "The step at which guidance ends.",
        "cfg_time_start": "For Ming, the flow's time from which it is guided, 0 to 1.",
        "cfg_time_end": "For Ming, the flow's time at which guidance ends.",
        "cfg_rescale": "How far to restore the unguided spread, 0 to 1.",
    },
    "Length and bad takes": {
        "max_steps": "Step limit for each piece of the text.",
        "min_steps": "Steps before the model may stop.",
        "max_steps_per_char": "Also limit the steps by the text's length; 0 is off.",
        "split": "Speak long text in pieces.",
        "retries": "Speak a flagged piece again, up to this many times.",
        "best_of": "Speak each piece this many times, and keep the best.",
    },
    "Finer control of tokens": {
        "repetition_penalty": "1 is none.",
        "repetition_window": "Tokens that the penalty sees.",
        "allowed_token_min": "First id that may be sampled.",
        "allowed_token_max": "Last id that may be sampled.",
        "allowed_special_token": "One more id that may be sampled.",
        "repetition_aware_sampling": "Sample again when a token repeats.",
        "repetition_aware_window": "Tokens in which repeats are counted.",
        "repetition_aware_threshold": "Repeats that force the second sample.",
        "compact_sorted_multinomial": "Measure top-p on the mass before top-k.",
    },
    "For one family": {
        "codebook_top_k": "Top-k of Drama's later codebooks.",
        "sigma": "The scale of the noise between Ming's solver steps.",
        "solver_steps": "Ming's solver steps for each patch.",
        "stop_threshold": "The probability above which Ming stops.",
        "normalize_loudness": "Fade and level the audio as OuteTTS's authors do.",
    },
}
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


def _instruction(context: click.Context, flag: click.Parameter, text: str | None) -> Any:
    try:
        return json.loads(text) if text and text.lstrip().startswith("{") else text
    except ValueError as error:
        raise click.BadParameter(f"it is not valid JSON: {error}") from None


def stacked(*decorators: Decorator) -> Decorator:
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


_model, _storage, _voice = flag_in("Model"), flag_in("Memory and devices"), flag_in("Voice")
_hosts = flag_in("Several hosts")

encoding_flag = click.option(
    "--encoding", help="Of the text file, such as cp1250, if it is not Unicode."
)
_manifest = flag_in("A manifest that could mean two things")
manifest_flags = stacked(
    _manifest("--format", type=click.Choice(FORMATS), help="[default: from its name and content]"),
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
    _model("--adapter", metavar="DIR", help="A training run, or one of its checkpoints."),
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
    _voice("--speaker", help="A voice file, or one of Ming's built-in names.", **_repeatable),
    _voice("--ref-audio", metavar="FILE", help="A clip of a voice to clone.", **_repeatable),
    _voice("--ref-text", help="What is said in that clip.", **_repeatable),
    _voice("--instruction", callback=_instruction, help="For Ming: a style, or JSON fields."),
)


def sampling_flags(*, lists: bool = False, without: Collection[str] = ()) -> Decorator:
    """A flag for each numeric option of `speak`. With `lists`, each takes several values."""

    def flag(section: str, name: str, help: str) -> Decorator:
        option, kind, dashed = flag_in(section), SCALARS[name].kind, name.replace("_", "-")
        names = ["--cfg"] * (name == "cfg_scale") + [f"--{dashed}"]
        if lists:
            bare: dict[str, Any] = {"is_flag": False, "flag_value": "true"} if kind is bool else {}
            return option(*names, name, type=ListOf(kind), help=help, **bare)
        if kind is bool:
            return option(f"--{dashed}/--no-{dashed}", name, default=None, help=help)
        return option(*names, name, type=kind, help=help)

    preset = click.option("--preset", metavar="PATH", help="A sweep's preset, or its folder.")
    numeric = (
        flag(title, *own)
        for title, helps in SAMPLING_HELP.items()
        for own in helps.items()
        if own[0] not in without
    )
    negative = flag_in("Variants of guidance")("--negative-prompt", help="A text to guide against.")
    select = flag_in("Length and bad takes")(
        "--select", metavar="METRIC", help="What --best-of goes by, such as mos. [default: cer]"
    )
    return stacked(preset, *numeric, negative, *[select] * ("select" not in without))


def join_hosts(flags: dict[str, Any]) -> None:
    """Before anything starts JAX."""
    hosts.join(*(flags.pop(name, None) for name in ("coordinator", "hosts", "host_index")))
    join_slurm_for(flags.get("mesh"))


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
    has_moved = preset.adapter and not Path(preset.adapter).exists()
    if preset.adapter is None or (flag and has_moved):  # `speak` checks that it is the same
        return flag
    if flag is not None and str(Path(flag).expanduser().resolve()) != preset.adapter:
        raise click.UsageError("the preset's cell spoke with another adapter; leave out --adapter")
    return preset.adapter or None


def say_backend(tts: audex_jax.TTS, *, err: bool = False) -> None:
    """A command whose output is for other programs to read says this on standard error."""
    click.echo(f"Device: {tts.backend}", err=err)
