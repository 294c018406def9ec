"""The records of runs that earlier releases began."""

import json
import shutil
from functools import partial

import numpy as np
import optax
import pytest
from helpers import ROOT

import audex_jax
from audex_jax import InputError
from audex_jax.training.index import text_key

STORED = ROOT / "tests" / "stored"
PROMPTS = ["Red kites.", "A blue door.", "Yes.", "No."]


def brevity(speech):
    return -speech.seconds


def test_a_first_format_run_refuses_other_data_before_it_writes(nano, tmp_path):
    folder = shutil.copytree(STORED / "1" / "run", tmp_path / "run")
    settings = {"steps": 2, "rank": 1, "targets": "*/layer_3/attention/out/*"}
    with pytest.raises(InputError, match="different data"):
        audex_jax.finetune(nano, [("Yes.", np.ones((6, 1), int))], folder, **settings)
    assert not (folder / "corpus").exists()


@pytest.mark.slow
def test_a_first_format_grpo_run_resumes_with_its_history_and_its_split(nano, tmp_path):
    folder = shutil.copytree(STORED / "5" / "grpo", tmp_path / "run")
    before = json.loads((folder / "training.json").read_text())
    settings = {"steps": 1, "rank": 1, "targets": "*/layer_3/attention/out/*", "group_size": 2}
    settings |= {"validation": 0.25, "validation_samples": 0, "max_steps": 80, "progress": False}
    resume = partial(
        audex_jax.posttrain, nano, PROMPTS, folder, reward=brevity, optimizer=optax.sgd(0.1)
    )
    for change, name in (({"reward": "-duration"}, "reward"), ({"temperature": 2}, "sampling")):
        with pytest.raises(InputError, match=f"different {name}"):
            resume(**settings | change)

    for _ in range(2):  # from the first format, and then from today's
        assert resume(**settings).rewards == {1: before["rewards"]["1"]}
    after = json.loads((folder / "training.json").read_text())
    held_out = PROMPTS[np.random.default_rng(0).permutation(4)[0]]
    assert (after["format"], after["held_out_texts"]) == (2, [text_key(held_out)])
    changes = {"optimizer": optax.sgd(0.2), "reward": lambda take: take.seconds, "validation": 0.5}
    for name, value in changes.items():
        with pytest.raises(InputError, match=f"different {name}"):
            resume(**settings | {name: value})
