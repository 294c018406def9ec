"""The kinds of deploy config that vllm-omni ships."""

import pytest
import yaml

from audex_jax import InputError


def deployed(model, case, tmp_path, pipeline, **sampling):
    stages = [{"stage_id": 0, "default_sampling_params": sampling}]
    (file := tmp_path / "deploy.yaml").write_text(
        yaml.dump({"pipeline": pipeline, "stages": stages})
    )
    return model(case, deploy_config=file)


def test_a_filter_that_is_off_need_not_be_supported(model, tmp_path):
    ming = deployed(model, "ming/dense", tmp_path, "ming_tts", top_k=-1, top_p=1.0, max_tokens=512)
    assert ming.settings()["max_steps"] == 512


def test_one_that_is_on_must_be(model, tmp_path):
    with pytest.raises(InputError, match="does not support top_k"):
        deployed(model, "ming/dense", tmp_path, "ming_tts", top_k=5).settings()


def test_the_thinkers_sampling_is_not_for_speech(model, dense, tmp_path):
    tts = deployed(model, "audex/dense", tmp_path, "audex_thinker_only", temperature=0.0)
    assert tts.settings() == dense.settings()
