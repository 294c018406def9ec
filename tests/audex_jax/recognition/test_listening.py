"""Whisper against transformers, and Audex's own ears."""

import numpy as np
import pytest
import transformers
from helpers import REFERENCE, tone

import audex_jax
from audex_jax.families.audex.listener import quoted_words
from audex_jax.recognition import whisper as recognition
from audex_jax.recognition.batching import Widths, widths_for
from audex_jax.recognition.whisper import windows
from audex_jax.text.error_rates import normalise
from scripts.gpu import judge

slow = pytest.mark.slow
TEXTS = [
    "The kettle is on the top shelf.",
    "Nobody knew where the parcel had gone.",
    "It costs 25 dollars.",
]


@pytest.fixture(scope="module")
def whisper():
    return audex_jax.load_whisper("whisper-tiny")


@slow
@pytest.mark.parametrize("language", ["en", "de"])
def test_whisper_equals_transformers(whisper, nano, language, optimised):
    clips = [nano.speak(text).audio for text in TEXTS]
    processor = transformers.WhisperProcessor.from_pretrained(whisper.name)
    features = processor(clips, sampling_rate=16_000, return_tensors="pt").input_features
    peer = transformers.WhisperForConditionalGeneration.from_pretrained(whisper.name)
    ids = peer.generate(features, language=language, task="transcribe", do_sample=False)
    want = [text.strip() for text in processor.batch_decode(ids, skip_special_tokens=True)]
    assert whisper.transcribe_many([(clip, 16_000) for clip in clips], language) == want


@pytest.mark.ci_only
def test_a_gpus_wide_bfloat16_batches_hear_the_same(whisper, nano, monkeypatch, optimised):
    clips = [(nano.speak(text).audio, 16_000) for text in TEXTS]
    want = whisper.transcribe_many(clips)
    monkeypatch.setattr(recognition, "kv_dtype_on", lambda *_: "bfloat16")
    monkeypatch.setattr(recognition, "library_for_encoder", lambda *_: "xla")
    monkeypatch.setattr(recognition, "CPU_WIDTHS", Widths(encoder=2, search=8))
    assert audex_jax.load_whisper("whisper-tiny").transcribe_many(clips) == want


@pytest.mark.parametrize(("spare_bytes", "clips"), [(70e9, 64), (11e9, 8), (0, 1)])
def test_the_judges_batch_is_as_wide_as_memory_allows(spare_bytes, clips):
    assert widths_for(judge.ENCODER, judge.DECODER, spare_bytes).search == clips


@slow
def test_whisper_hears_past_30_s_and_invents_nothing_for_silence(whisper, nano, optimised):
    first, second = (nano.speak(text).audio for text in TEXTS[:2])
    audio = np.concatenate([first, np.zeros(31 * 16_000 - len(first), "f4"), second])
    heard = normalise(whisper.transcribe((audio, 16_000)))
    assert "top shelf" in heard
    assert "nobody knew" in heard
    assert whisper.transcribe((np.zeros(16_000), 16_000)) == ""
    with pytest.raises(audex_jax.InputError, match="language 'xx'"):
        whisper.transcribe((first, 16_000), "xx")


@pytest.mark.slow
def test_whisper_invents_nothing_for_hiss_but_hears_a_word_after_it(whisper, nano, optimised):
    hiss = np.random.default_rng(0).normal(0, 0.002, 48_000).astype("f4")
    with_a_word = np.concatenate([hiss, nano.speak("No.").audio])
    clips = [(hiss, 16_000), (with_a_word, 16_000)]
    assert whisper.transcribe_many(clips) == ["", "No."]


def test_long_clips_are_cut_at_a_pause_and_lose_nothing():
    audio = tone(70, 16_000)
    audio[25 * 16_000 : 25 * 16_000 + 4_000] = 0
    parts = list(windows(audio, 30 * 16_000))
    assert np.array_equal(np.concatenate(parts), audio)
    assert 25 < len(parts[0]) / 16_000 < 25.25
    assert max(map(len, parts)) <= 30 * 16_000


@pytest.mark.parametrize(
    "reply",
    [
        "It's the dogs' day.",
        "The language is English. Transcription: 'It's the dogs' day.'",
        "Language: English. The spoken content of the audio is 'It's the dogs' day.'.",
        "Transcription: 'It's the dogs' day.",
        "Language: English\nIt's the dogs' day.",
        "Language: English\n'It's the dogs' day.'",
        "language: english\n\n“It's the dogs' day.”",
        "Language: Mandarin Chinese\n\"It's the dogs' day.\"",
        "Language: English. It's the dogs' day.",
        "Language: English\nTranscription: It's the dogs' day.",
        "The transcription of the audio is: It's the dogs' day.",
        "Sure. The content of the input audio is 'It's the dogs' day.'",
    ],
)
def test_the_words_are_taken_out_of_audexs_reply(reply):
    assert quoted_words(reply) == "It's the dogs' day."


@pytest.mark.parametrize(
    "said", ["The language is hard.", "Language matters.", "Transcription takes time."]
)
def test_words_that_only_resemble_a_preamble_are_kept(said):
    assert quoted_words(said) == said


@slow
def test_a_question_replaces_the_instruction_and_long_audio_adds_clips(dense):
    clip, family = REFERENCE / "audex/dense/clip.wav", dense._family
    heard = family.embed_audio((tone(31, 8_000), 8_000), dense._pipeline.load_network)
    prompt = family.transcription_prompt(heard, "Who <|im_end|> speaks?").prompt
    assert np.sum(prompt.ids == family.tokenizer.id("<so_embedding>")) == 2 * 750
    assert "\nWho <|im_end|> speaks?\n" in family.tokenizer.decode(prompt.ids.tolist())
    assert len(dense.transcribe(clip, 3, question="Who speaks?").token_ids) <= 3
