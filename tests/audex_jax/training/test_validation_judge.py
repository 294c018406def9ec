"""The CER that a validation reports."""

from types import SimpleNamespace

import numpy as np
import pytest

from audex_jax import TTS, CheckpointError
from audex_jax.training.generation import ValidationJudge


def take_of(text, flags=()):
    audio = np.sin(np.arange(2400, dtype=np.float32))
    return SimpleNamespace(text=text, audio=audio, sample_rate=24_000, flags=flags)


def test_a_silent_failed_or_looping_take_counts_for_100_percent(dense):
    judge = ValidationJudge(dense, lambda samples, sample_rate: "abcdefgh")
    takes = [take_of("abcdefgh"), take_of("abcdefgh", flags=("silent",)), None, take_of("z")]
    assert judge.compute_metrics(takes) == {"cer": 0.75}
    assert judge.compute_metrics([]) == {}


def test_only_the_default_judge_may_be_missing(dense, monkeypatch, caplog):
    def fail_to_load(self, metric, **options):
        raise CheckpointError("there is no such Whisper")

    monkeypatch.setattr(TTS, "scorer", fail_to_load)
    assert ValidationJudge(dense, None).compute_metrics([take_of("Yes.")]) == {}
    assert "goes on without a held-out CER" in caplog.text
    with pytest.raises(CheckpointError, match="no such Whisper"):
        ValidationJudge(dense, "whisper-tiny").compute_metrics([take_of("Yes.")])
