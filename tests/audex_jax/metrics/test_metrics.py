"""The built-in metrics, against their libraries and against signals with known answers."""

import numpy as np
import pytest
import torch
import transformers
from helpers import TEXT, relative_error, tone
from speechmos import dnsmos

from audex_jax import InputError
from audex_jax.metrics import MeasuredTake, built_in
from audex_jax.metrics.similarity import WavLM

pytestmark = pytest.mark.slow


def measure(name, samples, rate=16_000):
    return built_in()[name](MeasuredTake(samples, rate, "Ten signs."))


def test_signals_with_known_answers():
    steps = np.concatenate([tone(hertz=200), tone(hertz=400)])
    assert measure("pitch", tone(), 24_000) == pytest.approx(220, rel=0.01)
    assert measure("pitch_spread", steps, 24_000) == pytest.approx(6, abs=0.3)
    assert measure("loudness", tone(hertz=997) / 3, 24_000) == pytest.approx(-23, abs=0.2)
    assert (measure("duration", steps, 24_000), measure("pace", steps, 24_000)) == (2, 5)


@pytest.mark.parametrize("length", [0, 800])
def test_silence_has_the_worst_mos_and_no_pitch(length):
    found = [measure(name, np.zeros(length, "f4")) for name in ("mos", "pitch", "loudness")]
    assert found == [1, None, None]


def test_dnsmos_matches_its_package_and_falls_with_noise(nano):
    clean = nano.speak(TEXT).audio
    noise = np.random.default_rng(0).standard_normal(len(clean)).astype("f4") * clean.std()
    scores = [measure("mos", clean + level * noise) for level in (0, 0.2, 1)]
    assert scores[0] == dnsmos.run(clean, 16_000)["ovrl_mos"]
    assert scores[0] > scores[1] > scores[2]


@pytest.mark.parametrize("is_legacy", [False, True])
def test_wavlm_matches_transformers(tmp_path, is_legacy):
    torch.manual_seed(0)
    config = transformers.WavLMConfig(
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=4,
        intermediate_size=48,
        conv_dim=[16] * 7,
        num_conv_pos_embeddings=16,
        num_conv_pos_embedding_groups=2,
        num_buckets=16,
        max_bucket_distance=40,
        use_weighted_layer_sum=is_legacy,
        tdnn_dim=[24, 24, 24, 24, 40],
        xvector_output_dim=12,
    )
    peer = transformers.WavLMForXVector(config).eval()
    for parameter in peer.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    peer.save_pretrained(tmp_path)
    extractor = transformers.Wav2Vec2FeatureExtractor(do_normalize=not is_legacy)
    extractor.save_pretrained(tmp_path)
    if is_legacy:  # as the published checkpoint is stored
        (tmp_path / "model.safetensors").unlink()
        old = "parametrizations.weight.original"
        tensors = {
            name.replace(f"{old}0", "weight_g").replace(f"{old}1", "weight_v"): value
            for name, value in peer.state_dict().items()
        }
        torch.save(tensors, tmp_path / "pytorch_model.bin")

    clip = np.random.default_rng(0).standard_normal(21_000).astype("f4") / 5
    inputs = extractor(clip, sampling_rate=16_000, return_tensors="pt").input_values
    wanted = peer(inputs).embeddings.detach().numpy()[0]
    assert relative_error(WavLM(tmp_path)(clip, 16_000), wanted) < 1e-4


def test_best_of_goes_by_a_metric_the_likelihood_or_a_function(dense):
    options = {"best_of": 4, "temperature": 1, "max_steps": 12, "min_steps": 12}
    for select, score in (
        ("likelihood", lambda speech: speech.logprobs.mean()),
        ("-loudness", lambda speech: -measure("loudness", speech.audio)),
        (lambda speech: speech.rows[0], lambda speech: speech.rows[0]),
        (lambda samples, rate, text: samples.max(), lambda speech: speech.audio.max()),
    ):
        speech = dense.speak(TEXT, select=select, **options)
        scores = [take.score for take in speech.takes]
        assert max(scores) == pytest.approx(score(speech)) != min(scores)
    with pytest.raises(InputError, match="needs a voice"):
        dense.speak(TEXT, select="similarity", **options)
