"""Turning what earlier releases stored into today's form. No other code knows of those forms."""

import re
from collections.abc import Sequence
from typing import Any

from more_itertools import map_reduce

from audex_jax.metrics import built_in
from eval.labels import coordinates_of, label_of
from eval.names import folder_name, key_of
from eval.sets import SentenceIdentity, digests_of

Json = dict[str, Any]

# Results that do not record these came from one of the families that then had guidance.
UNGUIDED = {"audex": 1.0, "ming": 0.0}


def migrate_layout(
    layout: Json, rows: Sequence[SentenceIdentity], fingerprints: Sequence[str]
) -> Json:
    """The content of `run.json`, given the sentences and the model that are now to be used.

    The model's `fingerprints` are today's, and then those that earlier releases gave it.
    """
    if layout["model"].get("fingerprint") in fingerprints:
        layout = layout | {"model": layout["model"] | {"fingerprint": fingerprints[0]}}
    if layout["format"] == 1:
        layout = _layout_from_format_1(layout, rows)
    if layout["format"] == 2:  # which had one folder for each cell
        layout = layout | {"cells": {key: [name] for key, name in layout["cells"].items()}}
    return layout


def _layout_from_format_1(layout: Json, rows: Sequence[SentenceIdentity]) -> Json:
    """Format 1 named its files by rule, and kept only digests of its sentences."""
    stored_set, cells = layout["set"], dict[str, str]()
    has_same_sentences = digests_of(rows[: stored_set["sentences"]]) == (
        stored_set["hash"],
        stored_set["ids_and_clips"],
    )
    all_coordinates = coordinates_of([({}, settings) for settings in layout["settings"]])
    for settings, coordinates in zip(layout["settings"], all_coordinates, strict=True):
        # If it is not known what a folder's clips say, its name is only kept out of use.
        key = key_of(settings) if has_same_sentences else key_of(settings, "of other sentences")
        cells[key] = folder_name(label_of(coordinates))
    language = stored_set["language"]
    return layout | {"format": 2, "language": language, "cells": cells, "sentences": {}}


def migrate_journal_line(kind: str, key: str, value: Any) -> tuple[str, str, Any]:
    """Clips once had no provenance, and all those of a run had its seed."""
    if kind != "audio":
        return kind, key, value
    seed = re.search(r"/seed-(\d+)/", key)
    return "clip", key, value | {"seed": int(seed[1]) if seed else None}


def migrate_results(results: Json) -> Json:
    """The content of `results.json`, with what earlier releases left out."""
    if "measures" in results:
        return results
    runs = [
        run | {"utterances": [{"seed": run["seed"]} | utterance for utterance in run["utterances"]]}
        for run in results["runs"]
    ]
    unknown = f"unknown {key_of(runs)}"  # as which a function equals nothing in other results
    judge = results["judge"]
    self_identity = results["model"].get("fingerprint") if judge["name"] == "self" else None
    return results | {
        "judge": judge | {"identity": judge["revision"] or self_identity or unknown},
        "measures": _measures(results, unknown),
        **_anchor_of(results),
        "cells": _cells(results),
        "runs": runs,
    }


def _measures(results: Json, unknown: str) -> Json:
    descriptions = {"similarity": results["similarity"]} if results.get("similarity") else {}
    measures = {}
    for name, description in results.get("metrics", descriptions).items():
        # A user's function was described by its bare name, and ours in several words.
        is_ours = name in built_in() and " " in description
        has_own_embedder = name == "similarity" and not description.startswith("microsoft/")
        identity = f"{name} {description}" if is_ours else f"{name} {unknown}"
        measures[name] = {
            "description": description,
            "identity": identity,
            "built_in": name if is_ours and not has_own_embedder else None,
        }
    return measures


def _anchor_of(results: Json) -> Json:
    """The reason that the gate gave is the only record of its anchor."""
    if not (percent := re.search(r"above ([\d.]+)%$", results["gates"][0]["reason"])):
        return {}
    anchor = {
        "model": results["model"]["name"],
        "set": results["set"]["hash"],
        "judge": results["judge"]["name"],
        "protocol": results["protocol"],
        "cer": float(percent[1]) / 100,
    }
    return {"anchors": [anchor], "required_gates": ["anchor"]}


def _cells(results: Json) -> list[Json]:
    first_runs = [runs[0] for runs in map_reduce(results["runs"], lambda run: run["cell"]).values()]
    count, model = len(first_runs), results["model"]
    systems = results.get("systems", [model] * count)
    unguided = results.get("unguided", [UNGUIDED.get(model.get("family"))] * count)
    cells = []
    for run, system, scale in zip(first_runs, systems, unguided, strict=True):
        # Of a voice and of weights only digests were recorded, so a preset has to ask for them.
        preset: Json = {"needs": list(system.get("voice") or ())}
        if "hooks" in run.get("variants", {}):
            preset["needs"].append("hooks")
        elif system.get("fingerprint") != model.get("fingerprint"):
            preset["weights"] = system.get("fingerprint")
        cells.append(
            {
                "variants": run.get("variants", {}),
                "settings": {k: v for k, v in run["settings"].items() if k != "seed"},
                "system": system,
                "unguided": scale,
                "preset": preset if "family" in system else None,
            }
        )
    all_coordinates = coordinates_of([(cell["variants"], cell["settings"]) for cell in cells])
    for cell, coordinates in zip(cells, all_coordinates, strict=True):
        cell["coordinates"] = coordinates
    return cells
