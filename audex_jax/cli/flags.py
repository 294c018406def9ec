"""The flags and the error handling that every command shares, the evaluation's included."""

import logging
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import click

import audex_jax
from audex_jax.engine.devices import DTYPES
from audex_jax.engine.options import SCALARS
from audex_jax.families import DEFAULT_MODEL
from audex_jax.recognition.whisper import DEFAULT_WHISPER

Decorator = Callable[[Any], Any]

CONTEXT = {"help_option_names": ["-h", "--help"], "max_content_width": 100}
HELP = {
    "cfg_scale": "Guidance; 1 is none.",
    "temperature": "0 is greedy.",
    "top_k": "Candidates kept; 0 keeps all.",
    "top_p": "The nucleus's mass.",
    "min_p": "Least probability, relative to the best token's.",
    "seed": "The same seed gives the same audio.",
    "max_steps": "Step limit for each piece of the text.",
    "min_steps": "Steps before the model may stop.",
    "max_steps_per_char": "Also limit the steps by the text's length; 0 is off.",
    "repetition_penalty": "1 is none.",
    "repetition_window": "Tokens that the penalty sees.",
    "allowed_token_min": "First id that may be drawn.",
    "allowed_token_max": "Last id that may be drawn.",
    "allowed_special_token": "One more id that may be drawn.",
    "repetition_aware_sampling": "Draw again when a token repeats.",
    "repetition_aware_window": "Tokens in which repeats are counted.",
    "repetition_aware_threshold": "Repeats that force the second draw.",
    "compact_sorted_multinomial": "Measure top-p on the mass before top-k.",
    "split": "Speak long text in pieces.",
    "normalize_loudness": "Fade and level the audio as OuteTTS's authors do.",
}
MODEL_ARGUMENTS = ("codec", "dtype", "mesh", "revision", "max_context", "deploy_config", "aligner")


class ListOf(click.ParamType):
    def __init__(self, kind: type) -> None:
        self._item = click.types.convert_type(kind)
        self.name = f"{self._item.name},..."

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> list[Any]:
        return [self._item.convert(item.strip(), param, ctx) for item in value.split(",")]


def _mesh(context: click.Context, flag: click.Parameter, text: str | None) -> dict[str, int] | None:
    if text is None:
        return None
    try:
        return {
            axis.strip(): int(size) for axis, size in (part.split("=") for part in text.split(","))
        }
    except ValueError:
        raise click.BadParameter("write it like data=2,model=4") from None


def stacked(*decorators: Decorator) -> Decorator:
    def decorate(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


model_flags = stacked(
    click.option(
        "--model",
        "-m",
        default=DEFAULT_MODEL,
        show_default=True,
        help="An alias, a hub id or a folder.",
    ),
    click.option("--revision", help="A hub branch, tag or commit."),
    click.option("--codec", help="A codec that is published separately: a hub id or a folder."),
    click.option("--dtype", type=click.Choice(DTYPES), default="auto", help="auto is as stored."),
    click.option("--mesh", callback=_mesh, metavar="data=N,model=N", help="Shard over devices."),
    click.option("--max-context", type=int, help="Most tokens of prompt and output together."),
    click.option("--deploy-config", metavar="YAML", help="Take defaults from a vllm-omni file."),
    click.option(
        "--aligner",
        default=DEFAULT_WHISPER,
        help="The Whisper that times a clip's words for OuteTTS.",
    ),
)
voice_flags = stacked(
    click.option("--speaker", metavar="FILE", help="A voice file, as from `audex-jax voice`."),
    click.option("--ref-audio", metavar="FILE", help="A clip of the voice to clone."),
    click.option("--ref-text", help="What is said in that clip."),
)


def sampling_flags(*, lists: bool = False) -> Decorator:
    """A flag for each numeric option of `speak`. With `lists`, each takes several values."""

    def flag(name: str, kind: type) -> Decorator:
        dashed = name.replace("_", "-")
        names = ["--cfg"] * (name == "cfg_scale") + [f"--{dashed}"]
        if lists:
            bare = {"is_flag": False, "flag_value": "true"} if kind is bool else {}
            return click.option(*names, name, type=ListOf(kind), help=HELP[name], **bare)
        if kind is bool:
            return click.option(f"--{dashed}/--no-{dashed}", name, default=None, help=HELP[name])
        return click.option(*names, name, type=kind, help=HELP[name])

    preset = click.option("--preset", metavar="FILE", help="Options that a sweep wrote.")
    return stacked(*(flag(name, spec.kind) for name, spec in SCALARS.items()), preset)


def load_model(flags: dict[str, Any]) -> audex_jax.TTS:
    """Load the model that `model_flags` name, and take those flags out of `flags`."""
    return audex_jax.load(flags.pop("model"), **{name: flags.pop(name) for name in MODEL_ARGUMENTS})


def run(command: click.Command, name: str, arguments: Sequence[str] | None = None) -> NoReturn:
    """Run `command`. An error that the user can mend is one line and exit status 2."""
    handler, logger = logging.StreamHandler(), logging.getLogger("audex_jax")
    logger.addHandler(handler)
    logger.propagate = False
    try:
        status = command.main(arguments, name, standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
        status = 2
    except (audex_jax.AudexError, click.ClickException, OSError) as error:
        message = error.format_message() if isinstance(error, click.ClickException) else str(error)
        click.echo(f"{name}: error: {' '.join(message.splitlines())}", err=True)
        status = 2
    except click.Abort:
        status = 130
    finally:
        logger.removeHandler(handler)
        logger.propagate = True
    sys.exit(status or 0)
