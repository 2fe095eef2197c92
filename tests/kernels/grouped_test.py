"""Each backend of the grouped matmul against a matmul for each row."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxtext_kernels import grouped
from maxtext_kernels.grouped import selection
from maxtext_kernels.target import Target

HAS_TRITON = jax.__version_info__ < (0, 12, 2)
TRITON = pytest.param("triton", marks=pytest.mark.skipif(not HAS_TRITON, reason="JAX removed it"))
BACKENDS = ["cpu", "xla", "tpu", TRITON]
ROWS, LAYERS = 150, 3
SIZES = np.int32([[0, 70, 1, 0, 33], [0, 0, 150, 0, 0], [0] * 5, [30] * 5, [1, 0, 0, 0, 2]])


def whole_numbers(seed, *shape, dtype="float32"):
    """Sums of their products are exact, in any order."""
    return jnp.asarray(np.random.default_rng(seed).integers(-2, 3, shape), dtype)


def expected(rows, matrices, sizes, d_y):
    rows, matrices, d_y = (np.float32(x) for x in (rows, matrices, d_y))
    y, d_rows, d_matrices = map(np.zeros_like, (d_y, rows, matrices))
    for group, (size, end) in enumerate(zip(sizes, sizes.cumsum(), strict=True)):
        own = slice(end - size, end)
        y[own], d_rows[own] = rows[own] @ matrices[group], d_y[own] @ matrices[group].T
        d_matrices[group] = rows[own].T @ d_y[own]
    return y, d_rows, d_matrices


@functools.partial(jax.jit, static_argnums=0)
def passes(backend, rows, stack, sizes, d_y):
    source = grouped.Layer(stack, jnp.int32(1))
    matmul = functools.partial(grouped.matmul, sizes=sizes, source=source, backend=backend)
    y, backward = jax.vjp(matmul, rows, stack[:, 1])
    return y, *backward(d_y)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("dtype", "k", "n"), [("float32", 37, 131), ("bfloat16", 70, 5)])
def test_products_and_gradients_ignore_the_rows_after_the_groups(backend, dtype, k, n):
    stack = whole_numbers(0, 5, LAYERS, k, n, dtype="float32" if backend == "cpu" else dtype)
    for sizes in SIZES:
        is_used = np.arange(ROWS)[:, None] < sizes.sum()
        rows, d_y = (np.where(is_used, whole_numbers(w, ROWS, w), np.nan) for w in (k, n))
        results = passes(backend, jnp.asarray(rows, dtype), stack, sizes, jnp.asarray(d_y, dtype))
        assert [x.dtype for x in results] == [dtype, dtype, stack.dtype]
        for ours, wanted in zip(results, expected(rows, stack[:, 1], sizes, d_y), strict=True):
            np.testing.assert_array_equal(np.float32(ours), wanted)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_decoding_reads_only_the_layer_of_the_chosen_groups(backend, dtype):
    sizes, rows = np.int32([0, 2, 0, 0, 1, 0, 0, 0]), whole_numbers(0, 4, 21)
    stack = np.array(whole_numbers(1, 8, LAYERS, 21, 70, dtype=dtype))
    wanted = expected(rows, stack[:, 2], sizes, np.zeros((4, 70)))[0]
    if dtype == "float32" and backend != "tpu":  # A CPU runs its ragged_dot as a masked product.
        stack[sizes == 0], stack[:, :2] = np.nan, np.nan
    matmul = jax.jit(functools.partial(grouped.stored_matmul, backend=backend))
    np.testing.assert_array_equal(matmul(rows, grouped.Layer(stack, 2), sizes), wanted)


@pytest.mark.parametrize("backend", BACKENDS)
def test_under_vmap(backend):
    rows, d_y = whole_numbers(0, 2, ROWS, 8), whole_numbers(1, 2, ROWS, 16)
    stack = whole_numbers(2, 5, LAYERS, 8, 16)
    each = jax.vmap(functools.partial(passes, backend), (0, None, 0, 0))
    results = each(rows, stack, SIZES[:2], d_y)
    for i in range(2):
        wanted = expected(rows[i], stack[:, 1], SIZES[i], d_y[i])
        jax.tree.map(np.testing.assert_array_equal, tuple(x[i] for x in results), wanted)


def test_the_portable_backend_does_at_most_twice_the_work_of_the_rows():
    shapes = jnp.zeros((1024, 256)), jnp.zeros((32, 256, 256)), jnp.zeros(32, "int32")
    program = jax.jit(functools.partial(grouped.matmul, backend="xla")).lower(*shapes)
    assert 1 < program.cost_analysis()["flops"] / (2 * 1024 * 256 * 256) < 2.1


@pytest.mark.parametrize("sizes", [[3, 2], [-1, 2]])
def test_the_cpu_refuses_groups_that_do_not_fit(sizes):
    with pytest.raises(jax.errors.JaxRuntimeError, match="the groups do not fit"):
        matmul = jax.jit(functools.partial(grouped.matmul, backend="cpu"))
        matmul(jnp.ones((4, 3)), jnp.ones((2, 3, 3)), np.int32(sizes)).block_until_ready()


@pytest.fixture
def choose(monkeypatch):
    """As if the device were here, and without leaving its verdict to other tests."""
    monkeypatch.setattr(Target, "is_present", True)
    return selection.choose.__wrapped__


@pytest.mark.parametrize(
    ("target", "backend"),
    [
        pytest.param(Target("gpu", "NVIDIA A100"), "triton", marks=TRITON.marks),
        (Target("tpu", "TPU v5e"), "tpu"),
    ],
)
def test_an_accelerator_takes_its_kernel_after_a_trial(target, backend, choose, caplog):
    assert choose(target, "bfloat16") == backend
    assert "XLA's" not in caplog.text


def of_another_layer(real):
    return real._replace(product=lambda x, at, *rest: real.product(x, at._replace(number=0), *rest))


def without_small_groups(real):
    return real._replace(outer=lambda a, b, sizes, dtype: real.outer(a, b, sizes & ~1, dtype))


def unable_to_compile(real):
    return real._replace(outer=lambda a, b, *_: a @ b)


@pytest.mark.parametrize(
    ("fault", "warning"),
    [
        (of_another_layer, "is off by"),
        (without_small_groups, "is off by"),
        (unable_to_compile, "failed its trial (TypeError"),
    ],
)
def test_a_kernel_that_fails_its_trial_is_passed_over(fault, warning, choose, monkeypatch, caplog):
    monkeypatch.setattr("maxtext_kernels.grouped.tpu.BACKEND", fault(selection.load("tpu")))
    assert choose(Target("tpu", "TPU v5e"), "float32") == "xla"
    assert warning in caplog.text


def test_a_gpu_without_triton_takes_the_portable_backend_with_a_warning(choose, caplog):
    assert choose(Target("gpu", "Tesla T4"), "float32") == "xla"
    assert "XLA's, with up to twice the work: ours needs" in caplog.text
