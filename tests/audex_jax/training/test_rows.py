"""What a row of training data says about its voice."""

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

    def record_speaker(self, **options):
        speakers.append(options["speaker"])
        return {}

    monkeypatch.setattr(audex_jax.TTS, "encode_voice_options", record_speaker)
    audex_jax.prepare(model(case), [{"text": "Hello.", "speaker": speaker}], tmp_path, prompts=True)
    assert speakers == [speaker] * is_a_voice
