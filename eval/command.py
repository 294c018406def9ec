"""What `eval.cer` and `eval.sweep` share."""

import pkgutil
import re
from collections.abc import Iterator
from dataclasses import astuple
from pathlib import Path
from typing import Any

import click

from audex_jax import TTS, load_whisper
from audex_jax.api.workload import Workload
from audex_jax.cli.flags import (
    MODEL_ARGUMENTS,
    join_hosts,
    load_model,
    manifest_flags,
    model_flags,
    sampling_flags,
    stacked,
    voice_flags,
)
from audex_jax.cli.sections import flag_in
from audex_jax.common.hosts import is_leader
from audex_jax.metrics import built_in
from audex_jax.options.schema import SCALARS, Options, checked
from audex_jax.recognition.whisper import DEFAULT_WHISPER
from eval.analysis.anchors import anchors_file, record_anchor
from eval.analysis.criteria import parse_max_cer
from eval.analysis.gates import DEFAULT_MAX_CER
from eval.generation.workload import first_requests
from eval.reports import PAGE_FILE
from eval.results import Results
from eval.run import run
from eval.scoring.judges import SELF
from eval.scoring.metrics import measures_for
from eval.scoring.protocols import PROTOCOLS
from eval.sets import BUILT_IN, select
from eval.storage.folder import check_may_write

_set, _score = flag_in("Sentences"), flag_in("Scores and gates")


def _metrics(context: click.Context, flag: click.Parameter, given: tuple[str, ...]) -> Any:
    names = [name.strip() for listed in given for name in listed.split(",")]
    try:
        return [pkgutil.resolve_name(name) if ":" in name else name for name in names] or None
    except (ImportError, AttributeError, ValueError) as error:
        raise click.BadParameter(str(error)) from None


def _variants(context: click.Context, flag: click.Parameter, given: tuple[str, ...]) -> Any:
    axes: dict[str, dict[str, str | None]] = {}
    for text in given:
        if not (parts := re.fullmatch(r"([\w-]+):([^=]+)=(.*)", text, re.DOTALL)):
            raise click.BadParameter("write it like adapter:tuned=runs/first, or adapter:base=")
        axes.setdefault(parts[1].replace("-", "_"), {})[parts[2]] = parts[3] or None
    return axes


measure_flags = stacked(
    _score("--protocol", type=click.Choice(list(PROTOCOLS)), help="Scoring rules."),
    _score(
        "--metrics",
        multiple=True,
        callback=_metrics,
        metavar="NAME,...",
        help=f"Any of {', '.join(built_in())}, or your own module:function.",
    ),
    _score("--gate", "gates", multiple=True, metavar="RULE", help="Such as 'mos>=3'; repeatable."),
    _score("--rank-by", metavar="METRIC", help="Which metric says what is best. [default: cer]"),
    _score("--similarity", metavar="ONNX", help="A speaker embedder to use in place of WavLM."),
    _score("--target-voice", metavar="FILE", help="The clip to measure similarity with."),
    _score(
        "--strict", is_flag=True, default=None, help="Fail if guided CER is above unguided at all."
    ),
    _score("--anchors", metavar="FILE", help="Keep anchors here. [default: in your home]"),
    _score("--max-cer", metavar="RATE", help="Fail above this. [default: 25% with no anchor]"),
    _score("--baseline", metavar="LABEL", help="The cell to compare the others with."),
    click.option("--reuse", is_flag=True, help="Take stored work that other code or devices made."),
)
evaluation_flags = stacked(
    click.option(
        "--out", metavar="DIR", help="Where to write, resume or extend. [default: in results/]"
    ),
    click.option("--seeds", type=int, metavar="N", help="Speak with the seeds 0 to N - 1."),
    click.option("--batch-size", type=int, help="Requests at once. [default: what fits memory]"),
    click.option("--audio-dir", metavar="DIR", help="Score the files ID.wav here, with no model."),
    click.option(
        "--variant",
        "variants",
        multiple=True,
        callback=_variants,
        metavar="AXIS:NAME=VALUE",
        help="Compare models, adapters, voices or negative prompts; repeatable.",
    ),
    _set("--lang", type=click.Choice(BUILT_IN), help="A set that ships with the package."),
    _set("--manifest", metavar="FILE", help="Your own set: a table, a list, or a corpus's folder."),
    _set("--language", help="The manifest's language, if it is not English or Chinese."),
    _set("--distinct", is_flag=True, help="Keep only the first row of each text."),
    _set("--limit", type=int, help="Keep only the first rows."),
    _set("--no-refs", is_flag=True, help="Leave out the manifest's reference clips."),
    _score("--judge", default=DEFAULT_WHISPER, show_default=True, help="Any Whisper, or `self`."),
    measure_flags,
    _score("--record-anchor", is_flag=True, help="Make the baseline's CER the anchor."),
    manifest_flags,
    model_flags,
    voice_flags,
    sampling_flags(lists=True),
)


def evaluate(flags: dict[str, Any], *, is_sweep: bool) -> Results:
    """Run the evaluation that the flags describe, and print it."""
    lang, manifest = flags.pop("lang"), flags.pop("manifest")
    if (lang is None) == (manifest is None):
        raise click.UsageError("give either --lang (such as en-24) or --manifest")
    selection = {
        name: flags.pop(name)
        for name in ("language", "limit", "distinct", "format", "text_column", "encoding")
    }
    selection["references"] = not flags.pop("no_refs")
    records_anchor, anchors = flags.pop("record_anchor"), anchors_file(flags["anchors"])
    if not records_anchor:
        check_anchors_exist(flags["anchors"])

    # Check what needs no model before minutes are spent on loading one.
    chosen = select(lang or manifest, **selection)
    grid = _take_grid(flags, is_sweep)
    measures_for(flags["metrics"], flags["similarity"])
    max_cer = DEFAULT_MAX_CER if flags["max_cer"] is None else parse_max_cer(flags["max_cer"])
    if flags["out"] is not None:
        check_may_write(Path(flags["out"]).expanduser(), manifest)
    if flags["audio_dir"]:
        _refuse_model_flags()
    join_hosts(flags)
    if flags["judge"] != SELF:
        flags["judge"] = load_whisper(flags["judge"], dtype="auto")
        click.echo(f"Judge: {flags['judge'].download_notice()}")
    if models := (variants := flags.pop("variants")).get("model"):
        sources = {name: source or flags["model"] for name, source in models.items()}
        variants["model"] = {k: load_model(flags | {"model": v}) for k, v in sources.items()}
    grid = variants | (grid or {}) if variants else grid

    def grid_for(tts: TTS | None) -> dict[str, Any] | None:
        if grid or not (is_sweep and tts):
            return grid
        # Given nothing to sweep, compare unguided with guided at one temperature.
        scales = astuple(tts.guidance) if tts.guidance and "cfg_scale" not in flags else ()
        return {"cfg_scale": list(scales)} if scales else {}

    def requests_for(tts: TTS) -> Iterator[Options]:
        return first_requests(tts, chosen, grid_for(tts), flags)

    workload = None if variants else Workload(requests_for, flags["batch_size"])
    tts = None if flags["audio_dir"] or models else load_model(flags, workload=workload)
    grid = grid_for(tts)
    flags = {
        name: value
        for name, value in flags.items()
        if name not in ("model", *MODEL_ARGUMENTS) and value is not None
    }

    flags |= {"grid": grid, "under": "results", "require_gates": not is_sweep}
    results = run(tts, lang or manifest, **selection, **flags)
    click.echo(f"\n{results}\nResults: {results.folder / PAGE_FILE}")
    if records_anchor and is_leader():
        cer = results.baseline.cer.value
        if cer > max_cer:  # which would let speech pass that is not understood
            raise click.UsageError(f"no anchor was recorded, since {cer:.2%} is above --max-cer")
        record_anchor(results.evaluation, cer, anchors)
        click.echo(f"Recorded the anchor {cer:.2%} in {anchors}")
    return results


def check_anchors_exist(file: str | None) -> None:
    if file and not anchors_file(file).is_file():
        raise click.UsageError(f"there is no file of anchors {anchors_file(file)}")


def _refuse_model_flags() -> None:
    context = click.get_current_context()
    for name in ("model", *MODEL_ARGUMENTS):
        if context.get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE:
            flag = f"--{name.replace('_', '-')}"
            raise click.UsageError(f"{flag} would change nothing, since --audio-dir loads no model")


def _take_grid(flags: dict[str, Any], is_sweep: bool) -> dict[str, Any] | None:
    """Move the options that have several values out of `flags`; the rest stay as fixed ones."""
    grid = {}
    for name in SCALARS:
        values = flags.pop(name) or []
        for value in values:
            checked({name: value})
        if len(values) == 1:
            flags[name] = values[0]
        elif values:
            grid[name] = values
    if not is_sweep and (swept := [name for name in grid if name not in ("cfg_scale", "seed")]):
        raise click.UsageError(
            f"{swept[0]} has several values; `python -m eval.sweep` compares them"
        )
    if not is_sweep and list(grid) == ["seed"] and flags["seeds"] is None:
        flags["seeds"] = grid.pop("seed")
    return grid or None
