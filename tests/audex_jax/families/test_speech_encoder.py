"""X-Codec2's encoder against transformers, and Audex learning from audio through it."""

import numpy as np
import pytest
import torch
import transformers
from helpers import TEXT, relative_error, tone

import audex_jax
from audex_jax.families.audex import speech_encoder

pytestmark = pytest.mark.slow


CLIP = tone(0.77, 16_000) + np.random.default_rng(0).standard_normal(12_320).astype("f4") / 9


def inputs_of(clip):
    """X-Codec2's own extractor needs torchaudio. w2v-BERT's computes the same with NumPy."""
    whole, extractor = (
        np.pad(clip, (0, -len(clip) % 320)),
        transformers.SeamlessM4TFeatureExtractor(),
    )
    features = extractor(np.pad(whole, 160), sampling_rate=16_000, return_tensors="pt")
    return torch.tensor(whole)[None, None], features.input_features


@pytest.fixture(scope="module")
def peer(dense, tmp_path_factory):
    torch.manual_seed(0)
    semantic = {"model_type": "wav2vec2-bert", "hidden_size": 16, "num_hidden_layers": 2}
    semantic |= {"num_attention_heads": 2, "intermediate_size": 24, "conv_depthwise_kernel_size": 5}
    semantic |= {"left_max_position_embeddings": 6, "right_max_position_embeddings": 2}
    config = transformers.Xcodec2Config(
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=16,
        encoder_hidden_size=2,
        downsampling_ratios=[8, 8, 5],
        quantization_dim=48,
        quantization_levels=list(dense.config.codec.levels),
        semantic_model_config=semantic,
    )
    model = transformers.Xcodec2Model(config).eval()
    for parameter in model.parameters():
        parameter.data += 0.15 * torch.randn_like(parameter)
    # Centre and spread the latents, so that every level of every digit is in use.
    seen, project = [], model.quantizer.project_in
    project.register_forward_hook(lambda module, inputs, output: seen.append(output[0].detach()))
    model.encode(*inputs_of(CLIP))
    project.bias.data = (project.bias - seen[0].mean(0)) / seen[0].std(0)
    project.weight.data /= seen[0].std(0)[:, None]
    model.save_pretrained(folder := tmp_path_factory.mktemp("xcodec2"))
    return model, folder


def test_codes_match_transformers_and_can_be_scored(peer, checkpoint):
    (model, folder), clip = peer, CLIP
    audio, features = inputs_of(clip)
    ours = speech_encoder.features_of(audio.numpy().ravel())
    assert relative_error(ours, features[0].numpy()) < 1e-3
    want = model.encode(audio, features).audio_codes

    tts = audex_jax.load(checkpoint("audex/dense") / "model", codec=folder)
    frames = tts.encode((clip, 16_000))
    assert np.array_equal(frames, want[0].T)
    assert len(np.unique(frames)) > 30
    assert np.array_equal(tts.score(TEXT, audio=(clip, 16_000)), tts.score(TEXT, frames, ends=True))


def test_a_model_with_other_codes_refuses(peer):
    for codec in (None, peer[1]):
        with pytest.raises(audex_jax.InputError, match="codes are not X-Codec2's"):
            audex_jax.load(codec=codec).encode((tone(), 24_000))
