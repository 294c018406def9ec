"""Quantizing, converting, host memory, and knowing what fits."""

import json
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from helpers import ROOT, TEXT, relative_error, run_command

import audex_jax
from audex_jax.api.opening import open_model
from audex_jax.backend import devices
from audex_jax.checkpoint.loading import footprints
from audex_jax.checkpoint.loading.weight_form import WeightForm
from audex_jax.cli import commands
from audex_jax.common.caching import size_in_bytes
from audex_jax.families.base import Parts
from audex_jax.options.deployment import read_deploy_config
from modeling.ops.matmul import look_up
from modeling.quantized import Quantized, as_floats, quantize

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
SHORT = {"max_steps": 12, "min_steps": 12, "temperature": 0.9}


@pytest.mark.parametrize(("kind", "levels"), [("int8", 254), ("uint8", 15)])
def test_rounding_is_within_half_a_step(kind, levels):
    sizes = np.array([1, 1e-6, 300, 0, 1])[:, None]
    matrix = np.random.default_rng(0).uniform(-1, 1, (5, 80)).astype("f4") * sizes
    codes = quantize(matrix, kind, (1, 32), "float32", jnp.bfloat16)
    error = np.abs(as_floats(codes) - matrix).max(axis=1)
    assert (error <= 1.1 * np.abs(matrix).max(axis=1) / levels).all()
    assert np.array_equal(look_up(codes, np.array([[4, 1]]))[0], as_floats(codes)[np.array([4, 1])])


@pytest.mark.parametrize(
    "case",
    [
        "audex/hybrid",
        *(
            pytest.param(c, marks=exhaustive)
            for c in ("outetts/qwen3", "higgs/tiny", "ming/moe", "drama/small", "drama/q4")
        ),
    ],
)
@slow
def test_a_quantized_model_speaks_and_converts(case, checkpoint, tmp_path, capsys):
    root = checkpoint(case)
    codec = ("--codec", root / "codec") if (root / "codec").exists() else ()
    arguments = ("convert", root / "model", "--quantize", "int4", "-o", tmp_path / "q", *codec)
    assert run_command(commands, capsys, *arguments)[0] == 0
    (tmp_path / "q").rename(tmp_path / "moved")
    converted = audex_jax.load(tmp_path / "moved")
    direct = audex_jax.load(root / "model", codec=codec[1] if codec else None, quantize="int4")
    assert converted.fingerprint() == direct.fingerprint()
    options = SHORT | ({"max_steps": 120} if "oute" in case else {})
    assert np.array_equal(
        converted.speak(TEXT, **options).audio, direct.speak(TEXT, **options).audio
    )
    assert "per device" in run_command(commands, capsys, "inspect", tmp_path / "moved")[1]
    status, _, error = run_command(commands, capsys, *arguments[:5], tmp_path / "moved")
    assert (status, "not an empty folder" in error) == (2, True)


@slow
def test_what_stays_precise(checkpoint):
    opened = open_model(checkpoint("drama/small") / "model", None, Parts())
    forms = opened.lm.forms(WeightForm("auto", "int4"), opened.checked_weights())
    kinds = {
        path: form.codes.dtype.name if isinstance(form, Quantized) else "float"
        for path, form in forms.items()
    }
    assert {kind for path, kind in kinds.items() if not path.endswith("weight")} == {"float"}
    assert {kind for path, kind in kinds.items() if re.match("floor.*weight", path)} == {"int8"}
    layer = "backbone/layer_0/"
    assert [kinds[f"{layer}{name}/weight"] for name in ("moe/up", "delta/in", "delta/step")] == [
        "uint8",
        "uint8",
        "float",
    ]


# After a failed read, the storage library's other reads report to a loop that has gone.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@slow
def test_a_sharded_conversion_and_a_damaged_one(checkpoint, tmp_path):
    tts = audex_jax.load(checkpoint("audex/dense") / "model", mesh={"model": 2})
    again = audex_jax.load(folder := tts.convert(tmp_path / "sharded"))
    head = again.params["lm"]["head"]["weight"]
    assert (again.fingerprint(), len(head.devices())) == (tts.fingerprint(), 2)
    for file in (folder / "lm" / "orbax").rglob("d/*"):
        file.write_bytes(file.read_bytes()[:50])
    with pytest.raises(audex_jax.CheckpointError, match="damaged"):
        audex_jax.load(folder)
    (folder / "converted.json").write_text('{"format": 2}')
    with pytest.raises(audex_jax.AudexError, match="upgrade"):
        audex_jax.load(folder)


@slow
def test_experts_in_host_memory_give_the_same_speech(model):
    split, whole = model("audex/hybrid", device_expert_layers=2), model("audex/hybrid")
    kinds = [
        leaf.sharding.memory_kind
        for path, leaf in flatten_dict(split.params["lm"], sep="/").items()
        if "moe/up" in path
    ]
    assert kinds == ["device", "pinned_host", "pinned_host"]
    got, want = (tts.speak(TEXT, **SHORT) for tts in (split, whole))
    assert np.array_equal(got.rows, want.rows)
    assert relative_error(got.audio, want.audio) < 1e-5


@pytest.mark.parametrize(
    "flags", [{"dtype": "float32"}, {"quantize": "int8", "mesh": {"model": 2}}]
)
def test_inspect_predicts_what_a_device_holds(flags, capsys):
    words = [f"--{k}={'model=2' if k == 'mesh' else v}" for k, v in flags.items()]
    predicted = re.search(
        r"([\d.]+) MB per device", run_command(commands, capsys, "inspect", *words)[1]
    )
    held = jax.tree.map(
        lambda leaf: leaf.addressable_shards[0].data, audex_jax.load(**flags).params["lm"]
    )
    assert float(predicted[1]) == round(size_in_bytes(held) / 1e6, 1)


def test_a_model_that_cannot_fit_is_told_what_would(monkeypatch):
    monkeypatch.setattr(footprints, "spare_bytes", lambda device: 20e6)
    with pytest.raises(
        audex_jax.InputError, match=r"needs 0\.02\d+ GB .* fit with quantize int8"
    ) as refusal:
        audex_jax.load()
    assert "bfloat16" not in str(refusal.value)

    class Gpu:
        platform = "gpu"

    with pytest.raises(
        audex_jax.InputError, match=r"XLA_PYTHON_CLIENT_MEM_FRACTION=.*mesh model=2"
    ):
        footprints.check_fit(
            "it",
            WeightForm(),
            lambda form: footprints.Footprint(21e6 / (form.mesh.size if form.mesh else 1), 0),
            Gpu(),
        )


def test_the_gpu_share_is_raised_unless_the_user_set_one(monkeypatch, capsys):
    monkeypatch.setattr(devices, "_our_share", None)
    monkeypatch.setenv(devices.SHARE_VARIABLE, "0.3")
    run_command(commands, capsys, "models")
    assert devices.os.environ[devices.SHARE_VARIABLE] == "0.3"
    monkeypatch.delenv(devices.SHARE_VARIABLE)
    run_command(commands, capsys, "models")
    assert devices.os.environ[devices.SHARE_VARIABLE] == "0.92"


def test_a_deploy_config_places_the_model(checkpoint, tmp_path, caplog):
    thinker = {
        "stage_id": 0,
        "tensor_parallel_size": 2,
        "devices": "1,2",
        "gpu_memory_utilization": 0.6,
    }
    stages = [thinker, {"stage_id": 1, "devices": "2", "gpu_memory_utilization": 0.2}]
    (file := tmp_path / "deploy.yaml").write_text(json.dumps({"stages": stages}))
    params = audex_jax.load(checkpoint("audex/dense") / "model", deploy_config=file).params
    assert params["lm"]["head"]["weight"].devices() == set(jax.devices()[1:3])
    assert jax.tree.leaves(params["codec"])[0].device == jax.devices()[2]
    assert (read_deploy_config(file).gpu_share, caplog.text) == (0.8, "")
    assert read_deploy_config(file).within(1).mesh is None
    assert "devices are ignored" in caplog.text


# On Linux, psutil has no peak of resident memory, and `ru_maxrss` is inherited from the parent.
PEAK = """
import re, sys, jax, audex_jax
from audex_jax.common.caching import size_in_bytes
def status(key):
    return 1024 * int(re.search(key + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
jax.jit(abs)(1.0)
before = status("VmRSS")
params = audex_jax.load_lm(sys.argv[1]).params
print((status("VmHWM") - before) / size_in_bytes(params))
"""


@pytest.mark.ci_only
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_loading_holds_little_besides_the_weights(tmp_path):
    from scripts.benchmarks.decoding import write_hybrid

    write_hybrid(tmp_path)
    run = subprocess.run(
        [sys.executable, "-c", PEAK, tmp_path], capture_output=True, check=True, cwd=ROOT
    )
    (tmp_path / "model.safetensors").unlink()
    assert float(run.stdout) < 1.3
