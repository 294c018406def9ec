"""The records of runs that earlier releases began."""

from audex_jax.training.migrations import upgrade_run_record

FIRST_RELEASE = {"format": 1, "weights": "former", "steps": 2, "losses": {"1": 3.0}}


def test_a_record_gains_the_later_keys_and_todays_fingerprint():
    upgraded = upgrade_run_record(FIRST_RELEASE, ["losses", "rewards"], ["today", "former"])
    later_keys = {"method": None, "loss": None, "optimizer": None, "rewards": {}}
    assert upgraded == FIRST_RELEASE | later_keys | {"weights": "today"}


def test_the_fingerprint_of_other_weights_stays():
    assert upgrade_run_record(FIRST_RELEASE, [], ["other", "another"])["weights"] == "former"
