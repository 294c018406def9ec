"""OuteTTS's published speaker."""

import pytest
from helpers import job_of

from audex_jax.families.outetts import speakers


@pytest.mark.slow
def test_the_default_speaker_is_fetched_by_name(model):
    voice = speakers.default_speaker()
    assert len(voice.frames) == sum(word.frames for word in voice.words) > 500
    tts = model("outetts/qwen3")
    assert tts.has_voice(speakers.NAME) and not tts.has_voice("nobody")
    by_name = job_of(tts, "Hi.", speaker="EN-FEMALE-1-NEUTRAL")
    by_voice = job_of(tts, "Hi.", speaker=voice)
    assert by_name.prompt.ids.tolist() == by_voice.prompt.ids.tolist()
