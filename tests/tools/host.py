"""One of two processes that share a model: `host.py ADDRESS INDEX JOB FOLDER ARGUMENTS...`."""

import json
import os
import sys
import time
from pathlib import Path

import conformance
import jax
import numpy as np

import audex_jax
import eval
from audex_jax.checkpoint.formats.safetensors_file import SafeTensorsFile
from audex_jax.common import hosts
from audex_jax.training.corpus import preparation

MESH = {"data": 2, "model": 2}
TEXTS = ["Red kites.", "A blue door."]
ROWS = [(text, np.arange(6)[:, None] * (3 + n)) for n, text in enumerate(TEXTS)]
TRAINING = {"steps": 4, "save_every": 2, "full": True, "learning_rate": 1e-3, "progress": False}


def conform(out, case, root, calls=""):
    checks = conformance.run_case(Path(case), Path(root), calls.split(",") if calls else None, MESH)
    return [(what, bool(ok)) for what, ok, _ in checks]


def train(out, model, dies_at="0"):
    def maybe_die(step, figures):
        if step == int(dies_at):
            while not (out / "checkpoints" / "2").is_dir():  # which is written in the background
                time.sleep(0.05)
            os._exit(9)

    tts = audex_jax.load(model, dtype="float32", mesh=MESH, fsdp=True)
    return audex_jax.finetune(tts, ROWS, out, callback=maybe_die, **TRAINING).losses


def prepare(out):
    """A corpus of four shards, of which the second has a bad row."""
    preparation.SHARD_ROWS, written, usual = 2, [], preparation.write_shard

    def note(folder, number, *arguments, **keywords):
        written.append(number)
        usual(folder, number, *arguments, **keywords)

    preparation.write_shard = note
    tts, rows = audex_jax.load(dtype="float32"), [*ROWS, (" ", ROWS[0][1]), *ROWS * 2]
    try:
        audex_jax.prepare(tts, rows, out)
    except audex_jax.InputError as error:
        return str(error), len(audex_jax.prepare(tts, rows, out, skip_bad=True)), written


def experiment(out):
    """Reading shards, scoring, an evaluation and GRPO, on `audex-nano`."""
    read, usual = [], SafeTensorsFile.read
    SafeTensorsFile.read = lambda file, name: read.append(name) or usual(file, name)
    tts = audex_jax.load(dtype="float32", mesh={"model": 4} if jax.process_count() > 1 else None)
    options = {"temperature": 1.5, "max_steps": 100, "progress": False}
    results = eval.run(tts, TEXTS, grid={}, judge=lambda *_: "red", out=out / "eval", **options)
    options |= {"steps": 2, "group_size": 2, "rank": 1, "targets": "*/layer_3/attention/*"}
    run = audex_jax.posttrain(tts, TEXTS[:1], out / "run", reward="-duration", **options)
    return {
        "experts": sum(".experts." in name for name in read),
        "score": float(tts.score(*ROWS[0]).sum()),
        "seconds": [utterance.metrics["seconds"] for utterance in results.baseline.utterances],
        "rewards": list(run.rewards.values()),
    }


if __name__ == "__main__":
    address, index, job, folder, *arguments = sys.argv[1:]
    if address != "slurm":
        hosts.join(address, 2, int(index))
    print("result:", json.dumps(globals()[job](Path(folder), *arguments)))
