import json
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import onnx
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict
from IPython.core.formatters import DisplayFormatter

import audex_jax
from audex_jax.backend.placement import Placement
from audex_jax.backend.selection import jax_obstacle
from audex_jax.cli import running
from audex_jax.common.errors import located
from audex_jax.data.records import ManifestOptions
from audex_jax.synthesis.pipeline import Pipeline
from audex_jax.training.data import RowSource
from modeling.ops.dispatch import Backend
from modeling.quantized import as_floats

ROOT = Path(__file__).parents[1]
REFERENCE = ROOT / "tests" / "reference"
INPUTS = ROOT / "tests" / "inputs"
TEXT = "Our neighbour sold a brass compass in the rain."
# For long takes whose frames are compared. Among a random model's thousand codes, two are often
# equal to within rounding, which a batch's shape changes. Its best few lie far apart.
FEW_CANDIDATES = {"temperature": 1.0, "top_k": 4}

needs_new_jax = pytest.mark.skipif(bool(jax_obstacle()), reason=f"GPU kernels: {jax_obstacle()}")


class Outcome(NamedTuple):
    status: int
    out: str
    error: str


def expected(case):
    return np.load(REFERENCE / case / "expected.npz")


def request_args(case, name):
    requests = json.loads((REFERENCE / case / "case.json").read_text())["requests"]
    return next(request["args"] for request in requests if request["name"] == name)


def read_rows(data, kind="speech", **how):
    """The parsed rows of a manifest or a list."""
    rows = []
    for row in RowSource(data, ManifestOptions(**how), kind, may_be_pairs=True):
        with located(row.origin):
            rows.append(row.parse())
    return rows


def job_of(tts, text, **options):
    return tts.request(text, **options).first_job()


def relative_error(got, want):
    assert np.shape(got) == np.shape(want)
    return np.abs(np.asarray(got) - want).max() / np.abs(want).max()


def is_drawn_in_a_notebook(value):
    shown, _ = DisplayFormatter().format(value)
    return shown.get("image/png", b"").startswith(b"\x89PNG")


def flattened(tree):
    return np.concatenate([np.ravel(np.asarray(leaf)) for leaf in jax.tree.leaves(tree)])


def random_lora(tts, size, targets=(), rank=2):
    """A LoRA whose change to each matrix has about `size` times the matrix's own magnitude."""
    rng = np.random.default_rng(0)
    matrices = flatten_dict(tts.params["lm"], sep="/")
    factors = flatten_dict(jax.device_get(tts.lora(rank, targets)), sep="/")
    for path in [path.removesuffix("/up") for path in factors if path.endswith("/up")]:
        up = rng.standard_normal(factors[f"{path}/up"].shape, np.float32)
        matrix = np.asarray(jax.jit(as_floats)(matrices[path]))
        factors[f"{path}/up"] = up * size * matrix.std() / (up @ factors[f"{path}/down"]).std()
    return unflatten_dict(factors, sep="/")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def tone(seconds=1.0, rate=24_000, hertz=220):
    return (0.3 * np.sin(2 * np.pi * hertz * np.arange(int(seconds * rate)) / rate)).astype("f4")


def write_embedder(path, shape, repeats=1):
    """An ONNX graph that gives each feature's peak over time, `repeats` times over, up to 192."""
    make, kind = onnx.helper, onnx.TensorProto.FLOAT
    nodes = [
        make.make_node("ReduceMax", ["x"], ["peaks"], axes=[1], keepdims=len(shape) == 2),
        make.make_node("Concat", ["peaks"] * repeats, ["all"], axis=1),
        make.make_node("Slice", ["all"], ["y"], axes=[1], starts=[0], ends=[192]),
    ]
    ports = (
        [make.make_tensor_value_info("x", kind, shape)],
        [make.make_tensor_value_info("y", kind, None)],
    )
    graph = make.make_graph(nodes, "peaks", *ports)
    onnx.save(make.make_model(graph, opset_imports=[make.make_opsetid("", 9)], ir_version=8), path)


def run_command(command, capsys, *arguments, **flags):
    """A command's exit status, standard output and standard error. `max_steps=9` is a flag."""
    for name, value in flags.items():
        arguments += (f"--{name.replace('_', '-')}", *([] if value is True else [value]))
    with pytest.raises(SystemExit) as stopped:
        running.run(command, "command", [str(argument) for argument in arguments])
    return Outcome(stopped.value.code, *capsys.readouterr())


def as_on_a_gpu(tts, **backend):
    """The plain path, with its bursts, its queued blocks and its wide batches."""
    placement = Placement(backend=Backend("gpu", **backend))
    return audex_jax.TTS(Pipeline(tts._family, tts.params, placement))
