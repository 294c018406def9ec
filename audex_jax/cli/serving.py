"""The command that serves a model over HTTP."""

import socket
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from audex_jax import Voice, load_voice
from audex_jax.cli.flags import load_model, model_flags, say_backend
from audex_jax.cli.sections import sectioned_command
from audex_jax.server.limits import Limits

COUNT = click.IntRange(1)


@sectioned_command
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8000,
    show_default=True,
    help="0 takes any free port.",
)
@click.option(
    "--api-key", envvar="AUDEX_JAX_API_KEY", show_envvar=True, help="Callers must send it."
)
@click.option(
    "--voices",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A folder of voice files, named by their stems.",
)
@click.option("--name", help="What /v1/models calls the model. [default: from --model]")
@click.option(
    "--batch-size", type=COUNT, help=f"Requests that run at once. [default: {Limits.batch}]"
)
@click.option(
    "--max-queue",
    type=COUNT,
    default=Limits.queue,
    show_default=True,
    help="Requests that run or wait.",
)
@click.option(
    "--max-text",
    type=COUNT,
    default=Limits.text_characters,
    show_default=True,
    help="Characters in a request.",
)
@click.option("--warm-up/--no-warm-up", default=True, help="Compile before the first request.")
@model_flags
def serve(
    host: str,
    port: int,
    api_key: str | None,
    voices: Path | None,
    name: str | None,
    batch_size: int | None,
    max_queue: int,
    max_text: int,
    warm_up: bool,
    **flags: Any,
) -> None:
    """Serve OpenAI's speech API, and a page to try it on."""
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise click.UsageError(
            "serving needs the extra `serve`: in a clone, pip install '.[serve]'"
        )
    import uvicorn

    from audex_jax.server.app import make_app
    from audex_jax.server.gate import is_loopback
    from audex_jax.server.service import Service

    if api_key is not None and not api_key.strip():
        raise click.UsageError("the API key is empty")
    stored, folder = _voices_in(voices), Path(flags["model"]).expanduser()
    name = name or (folder.resolve().name if folder.is_dir() else flags["model"])
    with _bound(host, port) as listener:  # a port that is taken fails before the model loads
        tts = load_model(flags, quietly=True)
        limits = Limits(
            text_characters=max_text,
            queue=max_queue,
            batch=batch_size or tts.batch_size or Limits.batch,
        )
        with closing(Service(tts, name, stored, limits)) as service:
            say_backend(tts, err=True)
            if warm_up:
                click.echo("Compiling ...", err=True)
                service.warm_up()
            if not api_key and not is_loopback(host):
                click.echo(
                    f"warning: anyone who can reach {host} may call; see --api-key", err=True
                )
            listener.listen()
            shown = f"[{host}]" if ":" in host else host
            click.echo(f"Serving {name} at http://{shown}:{listener.getsockname()[1]}")
            config = uvicorn.Config(
                make_app(service, api_key), log_level="warning", timeout_graceful_shutdown=10
            )
            uvicorn.Server(config).run([listener])


def _voices_in(folder: Path | None) -> dict[str, Voice]:
    files = sorted(folder.glob("[!.]*.json")) if folder else []
    if any(file.stem == "default" for file in files):
        raise click.UsageError("the voice `default` is the model's own; rename default.json")
    return {file.stem: load_voice(file) for file in files}


def _bound(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.socket(family, proto=socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise click.UsageError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    return listener
