"""What a row of training data says about its voice."""

import numpy as np
import pytest

import audex_jax


@pytest.mark.parametrize(
    ("case", "speaker", "is_a_voice"),
    [
        ("outetts/qwen3", "en-female-1-neutral", True),
        ("outetts/qwen3", "p225", False),
        ("ming/dense", "p225", True),
    ],
)
def test_a_speaker_counts_if_the_model_has_that_voice(
    case, speaker, is_a_voice, model, tmp_path, monkeypatch
):
    speakers = []

    def record_speaker(self, text, spoken, **options):
        speakers.append(options.get("speaker"))
        raise audex_jax.InputError("recorded")

    monkeypatch.setattr(audex_jax.TTS, "examples", record_speaker)
    rows = [{"text": "Hello.", "frames": np.zeros((4, 2), int), "speaker": speaker}]
    with pytest.raises(audex_jax.InputError, match="recorded"):
        audex_jax.finetune(model(case), rows, tmp_path / "run", progress=False)
    assert speakers == [speaker if is_a_voice else None]
