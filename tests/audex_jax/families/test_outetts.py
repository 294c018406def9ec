@pytest.mark.slow
def test_the_default_speaker_is_fetched_by_name(model):
    voice = speakers.default_speaker()
    assert len(voice.frames) == sum(word.frames for word in voice.words) > 500
    tts = model("outetts/qwen3")
    assert tts.has_voice(speakers.NAME) and not tts.has_voice("nobody")
    with pytest.raises(audex_jax.InputError, match="the speaker's frames"):  # its codebook is small
        tts.request("Hello.", speaker="EN-FEMALE-1-NEUTRAL")
