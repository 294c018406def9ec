"""The CPU's kernel against XLA and against float64."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import relative_error

from audex_jax.backend import cpu as kernel
from audex_jax.backend.compiled import cache_folder
from modeling.ops import cpu
from modeling.ops.matmul import _by_xla, cache_matmul, matmul
from modeling.quantized import Quantized, as_floats, quantize

# Only a developer's machine may lack a compiler. A kernel that does not build fails everywhere.
pytestmark = pytest.mark.skipif(
    "no C++ compiler" in kernel.use_kernel() and not os.environ.get("CI"),
    reason=f"products run on {kernel.use_kernel()}",
)
RNG = np.random.default_rng(0)
FORMS = {
    "float32": jnp.asarray,
    "bfloat16": lambda w: jnp.asarray(w, jnp.bfloat16),
    "int8": lambda w: quantize(w, "int8", (1, 64), "bfloat16", jnp.bfloat16),
    "int4": lambda w: quantize(w, "uint8", (1, 32), "bfloat16", jnp.float16),
    "fp8": lambda w: quantize(w, "float8_e4m3fn", (16, 128), "float32", jnp.float32),
}


def test_the_kernel_is_built():
    assert "the native kernel" in kernel.use_kernel()


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


@pytest.fixture(scope="module", params=["native", pytest.param("haswell", marks=pytest.mark.slow)])
def library(request, tmp_path_factory):
    """This processor's build and, if that is a wider one, the build for AVX2."""
    if request.param == "native":
        return cpu.LIBRARY
    if "AVX2" in kernel.use_kernel():
        pytest.skip("this processor's own build is the one for AVX2")
    kernel.register(
        kernel.build(cache_folder("kernel") or tmp_path_factory.mktemp("k"), "haswell"), "avx2"
    )
    return "avx2"


@pytest.mark.parametrize("form", FORMS)
def test_it_equals_float64_and_xla(library, form):
    stack, owners = FORMS[form](normal(3, 301, 160)), np.array([2, 0])
    exact = np.asarray(as_floats(stack), float)[owners]
    is_rounded = stack.dtype == "bfloat16"
    for count in (1, 7, 13):
        rows = normal(2, count, 160)
        inputs = rows.astype(jnp.bfloat16) if form == "bfloat16" else rows
        want = inputs.astype(float) @ exact.swapaxes(1, 2)
        assert cpu.suits(rows, stack)
        got = jax.jit(cpu.matmul, static_argnums=3)(rows, stack, owners, library)
        assert relative_error(got, want) < (1e-4 if form.startswith("int") else 1e-6)
    is_coarser = is_rounded and isinstance(stack, Quantized)  # XLA rounds the expanded weights too
    assert relative_error(got, _by_xla(rows, stack, owners)) < (1e-2 if is_coarser else 1e-6)
    alone = cpu.matmul(jnp.asarray(rows[0, :1]), stack[2], None, library)
    assert np.array_equal(alone[0], got[0, 0]), "a row's result depends on its neighbours"


@pytest.mark.parametrize("form", FORMS)
def test_nan_is_not_swallowed(form):
    matrix, rows = normal(32, 160), normal(2, 160)
    matrix[5, 70] = rows[1, 3] = np.nan
    weight = FORMS[form](matrix)
    if form == "fp8":  # in a code, rather than in its scale
        weight = weight.replace(scales=jnp.ones_like(weight.scales))
    out = np.asarray(matmul(rows, weight))
    assert np.isnan(out[0, 5]) and np.isnan(out[1]).all() and np.isfinite(out[0, 16:]).all()


def test_a_cache_is_read_as_far_as_it_is_filled(library):
    cache, filled = normal(3, 2, 48, 80), np.array([0, 21, 99])
    seen = cache * (np.arange(48) < filled[:, None])[:, None, :, None]
    for mixes, rows in ((False, normal(3, 2, 3, 80)), (True, normal(3, 2, 3, 48))):
        got = cpu.cache_matmul(jnp.asarray(rows), jnp.asarray(cache), filled, mixes, library)
        assert relative_error(got, cache_matmul(rows, seen, None, mixes=mixes)) < 1e-6


def test_gradients_pass_through_it_and_leave_codes_alone():
    rows, matrix = normal(2, 64), normal(9, 64)
    assert "ffi_call" in str(jax.make_jaxpr(matmul)(rows, matrix))
    by_rows, by_matrix = jax.grad(lambda x, w: matmul(x, w).sum(), (0, 1))(rows, matrix)
    assert relative_error(by_rows, np.tile(matrix.sum(0), (2, 1))) < 1e-6
    assert relative_error(by_matrix, np.tile(rows.sum(0), (9, 1))) < 1e-6
    codes = FORMS["int8"](matrix)
    by_rows, frozen = jax.grad(lambda x, w: matmul(x, w).sum(), (0, 1), allow_int=True)(rows, codes)
    assert relative_error(by_rows[0], np.sum(as_floats(codes), 0)) < 1e-2
    assert not frozen.scales.any()


@pytest.mark.slow
def test_without_a_compiler_xla_takes_over(tmp_path):
    environment = os.environ | {"CXX": "no-such-compiler", "AUDEX_JAX_CACHE": str(tmp_path)}
    command = [sys.executable, "-m", "audex_jax", "inspect"]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert "XLA, since there is no C++ compiler" in run.stdout


@pytest.mark.parametrize(("size", "count"), [(5, 5), (1000, 1), (4099, 32), (34_816, 128)])
def test_top_k_has_xlas_order_even_among_ties(library, size, count):
    random = normal(size)
    masked = np.where(np.arange(size) % 900 == 3, random, -np.inf)
    spoilt = np.where(np.arange(size) == size // 2, np.nan, random)
    rows = np.float32([random, random.round(), np.sort(random), 0 * random, masked, spoilt])
    got = jax.vmap(lambda row: cpu.top_k_ids(row, count, library))(rows)
    assert np.array_equal(got, jax.lax.top_k(rows, count)[1])
