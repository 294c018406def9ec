"""What the check on a card runs: its cases, their operands, and the loops that time them."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import FAMILIES
from helpers import TEXT, job_of, needs_new_jax

import audex_jax
from audex_jax.backend import checking, model_cases, timing, workloads
from audex_jax.backend.cases import Case
from audex_jax.backend.catalogue import CODES, KERNELS, standard_cases
from audex_jax.backend.devices import make_mesh
from audex_jax.backend.hardware import PLUGINS
from audex_jax.backend.random_operands import Draw, Drawer
from audex_jax.backend.selection import cases_to_check
from audex_jax.backend.workloads import EngineProgram
from audex_jax.common.caching import size_in_bytes
from audex_jax.common.provenance import installed
from audex_jax.engine.loop import TextRequest
from modeling.ops.dispatch import Backend, KernelCall, recording_calls
from modeling.ops.experts import Experts
from modeling.ops.linear import Linear, linear
from modeling.quantized import quantize
from scripts.gpu import h100, hlo

ci_only, exhaustive = pytest.mark.ci_only, pytest.mark.exhaustive
needs_cuda = pytest.mark.skipif(not installed(PLUGINS), reason="needs the extra `cuda`, no card")
pytestmark = needs_new_jax

OTHER_FAMILIES = [pytest.param(case, marks=exhaustive) for case, _, _ in [*FAMILIES.values()][1:]]


@pytest.fixture
def traced_at(monkeypatch):
    """A loaded model's cases at some workloads alone."""
    monkeypatch.setattr(model_cases, "cache_folder", lambda kind: None)

    def cases(tts, *chosen):
        monkeypatch.setattr(workloads, "WORKLOADS", chosen)
        return cases_to_check(tts.params["lm"], tts._family.head, tts._pipeline.placement.mesh)

    return cases


def launches_of(case, program):
    """What one of `checking.Programs` launches on an H100."""
    jitted, shapes = getattr(checking.Programs(*checking.programs_of(case, "gpu")), program)
    return list(hlo.launches(h100.compiled(jitted, arguments=shapes).as_text()))


def narrowed(case):
    """The same routing to experts of next to no size."""
    x, stacks, *routing = case.call.operands
    stack = jax.ShapeDtypeStruct((stacks.count, 8, 8), jnp.float32)
    operands = (jax.ShapeDtypeStruct((len(x), 8), x.dtype), Experts([stack], stack), *routing)
    return replace(case, call=case.call._replace(operands=operands))


@ci_only
@pytest.mark.parametrize("name", ["audex/hybrid", *OTHER_FAMILIES])
def test_the_cases_hold_every_call_that_the_engine_makes(name, model, traced_at):
    tts = model(name)
    of_one_request = [w for w in workloads.WORKLOADS if w[:2] == (1, 1) or w.other_top_ks]
    cases = traced_at(tts, *of_one_request)
    checked = {replace(case, lanes=None).key for case in cases}
    job = replace(job_of(tts, TEXT, max_steps=2), output=None)  # the codec runs no kernel
    with recording_calls() as calls:
        tts.engine().run(TextRequest([job]))
    made = [Case(call, ()) for call in workloads._outermost(calls, Backend("cpu"))]
    assert len({case.key for case in made}) > 8
    assert {repr(case.call[1:]) for case in made if case.key not in checked} == set()


@ci_only
def test_on_a_mesh_the_cases_have_a_shards_shapes(model, traced_at):
    def sizes(tts):
        with ThreadPoolExecutor() as pool:  # as a load asks, while it downloads
            cases = pool.submit(traced_at, tts, EngineProgram(4)).result()
        by_operation = {case.call.operation.__name__: case for case in cases}
        assert sum(case.call.variant == "mamba" for case in cases) == 1
        rows, heads, *_ = by_operation["mamba"].shapes["state"].ssm.shape
        return rows, heads, by_operation["run_experts"].shapes["experts"].count

    rows, heads, experts = sizes(model("audex/hybrid"))
    on_mesh = model("audex/hybrid", mesh=make_mesh({"data": 2, "model": 2}))
    assert sizes(on_mesh) == (rows, heads // 2, experts // 2)


def test_a_kernel_that_tracing_does_not_reach_gets_the_standard_cases(dense, traced_at):
    cases = traced_at(dense, EngineProgram(1))
    many = [case.key for case in cases if case.call.variant == "linear/float32/many_rows"]
    assert many == [case.key for case in standard_cases("linear/float32/many_rows")]


def test_the_experts_are_checked_when_crowded_and_with_ids_of_other_shards():
    case = narrowed(standard_cases("experts/bfloat16")[-1])
    usual, extreme = (
        np.asarray(Drawer().operands(case, draw)["top_k_ids"]) for draw in checking.CHECKED_DRAWS
    )
    held = case.shapes["experts"].count
    assert usual.min() < -1 and usual.max() >= held and (usual == 0).sum() < 20
    assert (extreme == 0).sum() > 64  # the most rows that a tile has
    assert (extreme == -1).all(axis=1).any()


def test_attention_is_checked_with_audexs_groups_and_from_empty_to_full():
    cases = standard_cases("attention/bfloat16")
    configs = [case.call.static["config"] for case in cases]
    assert any(config.heads // config.kv_heads == 16 for config in configs)
    assert {case.shapes["cache"].keys.shape[2] for case in cases} == {256, 512, 2048, 4096}
    places = Drawer().operands(cases[3], checking.CHECKED_DRAWS[-1])["places"]
    assert sorted(places.ravel().tolist()) == [0, 2047]


@pytest.mark.parametrize("name", ["experts/int4", "linear/bfloat16/few_rows", "mamba", "router"])
def test_a_timed_loop_lasts_milliseconds_and_each_turn_outgrows_the_l2_cache(name):
    for case in standard_cases(name):
        rotation = timing.Rotation.of(case)
        ballast = size_in_bytes(rotation.ballast_shape)
        turn_bytes = timing.bytes_read(case, rotation.copies) + ballast
        assert turn_bytes > 100e6 and rotation.turns * turn_bytes / hlo.BYTES_A_SECOND > 3e-3


def test_the_copies_of_a_call_differ_in_their_weights_or_in_the_experts_chosen():
    drawer, router = Drawer(), standard_cases("router")[0]
    first, second = (drawer.operands(router, Draw(n))["routers"][0] for n in range(2))
    assert not np.array_equal(first, second)
    lone = standard_cases("experts/bfloat16")[0]
    expert_bytes = size_in_bytes(lone.shapes["experts"]) / 64
    copies = timing.Rotation.of(lone).copies
    draws = [drawer.operands(narrowed(lone), Draw(n)) for n in range(copies)]
    assert len(np.unique([draw["top_k_ids"] for draw in draws])) * expert_bytes > 100e6
    assert draws[0]["experts"].down is draws[1]["experts"].down


@pytest.mark.parametrize("form", CODES)
def test_quantized_weights_are_drawn_at_a_models_scale(form):
    weight = quantize.eval_shape(jax.ShapeDtypeStruct((128, 256), jnp.float32), *CODES[form])
    x = jax.ShapeDtypeStruct((1, 256), jnp.float32)
    case = Case(KernelCall(linear, f"linear/{form}/few_rows", (x, Linear(weight)), {}), ())
    drawn = Drawer().operands(case, Draw(0))["layer"].weight
    assert jax.eval_shape(lambda: drawn) == weight
    values = 16 * np.asarray(drawn.expanded(), np.float32)
    assert abs(values.mean()) < 0.1 and 0.5 < values.std() < 2


@ci_only
def test_a_state_is_threaded_through_the_timed_rounds(monkeypatch, capsys):
    monkeypatch.setattr(timing, "MAX_COPIES", 2)
    monkeypatch.setattr(timing, "LOOP_BYTES", timing.TURN_BYTES)
    monkeypatch.setattr(checking.Checker, "_rewind_watchdog", lambda _: None)
    case = standard_cases("mamba")[0]
    # No kernel has this name, so both sides are plain, which is quicker than the interpreter.
    case = replace(case, call=case.call._replace(variant="none"))
    assert timing.Rotation.of(case) == (2, True, 1)
    checking.Checker("cpu", 0).check([case])
    error, *seconds = json.loads(capsys.readouterr().out.removeprefix("measured "))
    assert error == 0 and np.isfinite(seconds).all() and len(seconds) == 2


def test_a_float32_state_is_held_to_float32_beside_an_output_in_bfloat16():
    case = standard_cases("mamba")[0]
    output, state = np.ones(4, jnp.bfloat16), np.ones(4, np.float32)
    next_output = np.full(4, 1 + 2**-7, jnp.bfloat16)
    assert checking.error_of(case, (next_output, state), (output, state)) < 1
    assert checking.error_of(case, (output, state + 1e-3), (output, state)) > 1
    assert checking.error_of(case, (output, state * np.nan), (output, state)) > 1


@ci_only
@needs_cuda
@pytest.mark.parametrize("name", ["mamba", "gated_delta", "attention/bfloat16"])
def test_the_timed_loop_makes_every_call_and_copies_no_state(name, optimised):
    case = standard_cases(name)[0]
    rotation = timing.Rotation.of(case)
    launches = launches_of(case, "kernel_loop")
    first_kernel = next(launch.op.kernel for launch in launches if launch.op.kernel)
    calls = sum(launch.times for launch in launches if launch.op.kernel == first_kernel)
    assert calls == rotation.copies * rotation.turns
    others = sum(launch.times * launch.written for launch in launches if not launch.op.kernel)
    assert others < 0.01 * calls * size_in_bytes(case.shapes[case.state_name])


@ci_only
@needs_cuda
def test_attention_is_timed_against_cudnn_and_compared_with_the_plain_definition(optimised):
    case = standard_cases("attention/bfloat16")[0].with_library("cudnn")
    for program, is_fused in (("fallback_loop", True), ("reference", False)):
        fused = [launch for launch in launches_of(case, program) if "fmha" in launch.op.attributes]
        assert bool(fused) == is_fused


@exhaustive
@needs_cuda
@pytest.mark.parametrize("name", KERNELS)
def test_a_standard_case_reaches_its_kernel_and_compiles(name, optimised, monkeypatch, capfd):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    for case in standard_cases(name):
        for program in ("kernel_loop", "fallback_loop"):
            has_kernel = any(launch.op.kernel for launch in launches_of(case, program))
            assert has_kernel == (program == "kernel_loop")
    assert set(re.findall(r"(\d+) bytes spill", "".join(capfd.readouterr()))) == {"0"}


@exhaustive
@pytest.mark.parametrize("name", [case for case, _, _ in FAMILIES.values()])
def test_a_models_cases_pass_in_the_interpreter(name, checkpoint, traced_at, monkeypatch, capsys):
    monkeypatch.setattr(checking.Checker, "_seconds", lambda *_: [1, 1])
    monkeypatch.setattr(checking.Checker, "_rewind_watchdog", lambda _: None)
    monkeypatch.setattr(timing, "MAX_COPIES", 1)
    monkeypatch.setattr(model_cases, "standard_cases", lambda name: [])
    root = checkpoint(name)
    codec = root / "codec" if (root / "codec").exists() else None
    tts = audex_jax.load(root / "model", codec=codec, dtype="bfloat16")
    cases = traced_at(tts, EngineProgram(3, capacities=(128,)))
    checking.Checker("cpu", 0).check(cases)
    lines = re.findall("measured (.*)", capsys.readouterr().out)
    errors = [json.loads(line)[0] for line in lines]
    assert len(errors) == len(cases) > 3 and 0 < max(errors) <= 1
