"""The records of runs that earlier releases began."""

import json

import pytest

from audex_jax import InputError
from audex_jax.training.migrations import upgrade_run_record
from audex_jax.training.run_record import History, RunRecord

FIRST_RELEASE = {"format": 1, "weights": "former", "steps": 2, "losses": {"1": 3.0}}


def test_a_record_gains_the_later_keys_and_todays_fingerprint():
    upgraded = upgrade_run_record(FIRST_RELEASE, ["losses", "rewards"], ["today", "former"])
    later_keys = {"method": None, "loss": None, "optimizer": None, "rewards": {}}
    assert upgraded == FIRST_RELEASE | later_keys | {"weights": "today"}


def test_the_fingerprint_of_other_weights_stays():
    assert upgrade_run_record(FIRST_RELEASE, [], ["other", "another"])["weights"] == "former"


def test_an_earlier_run_resumes_with_its_history_but_only_with_its_weights(tmp_path):
    (tmp_path / "training.json").write_text(json.dumps(FIRST_RELEASE))
    identity = {"weights": "today", "method": None, "loss": None, "steps": 2, "optimizer": None}
    record = RunRecord(tmp_path, identity, base_adapter=None)
    with pytest.raises(InputError, match=r"\(different weights\)"):
        record.resume(["today", "another"])
    record.resume(["today", "former"])
    assert record.history == History(losses={1: 3.0})
