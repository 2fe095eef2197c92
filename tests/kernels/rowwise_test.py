"""The row-wise C++ kernels equal their formulas in float32, on every instruction set."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxtext_kernels import cpu, cpu_rowwise

RNG = np.random.default_rng(0)


def normal(*shape, dtype="float32", scale=1.0):
    return jnp.asarray(scale * RNG.standard_normal(shape), dtype)


@pytest.fixture(autouse=True, params=cpu.INSTRUCTION_SETS)
def instruction_set(request, monkeypatch):
    monkeypatch.setattr(cpu_rowwise, "INSTRUCTION_SETS", [request.param])


def assert_rounded_once(ours, exact):
    rtol = 2**-8 if ours.dtype == jnp.bfloat16 else 1e-6
    atol = 2e-6 * float(jnp.abs(exact).max())
    np.testing.assert_allclose(ours.astype("float32"), exact, rtol=rtol, atol=atol)


def check_both_passes(kernel, formula, *arrays):
    d_y = normal(*arrays[0].shape, dtype=arrays[0].dtype)
    y, backward = jax.vjp(kernel, *arrays)
    exact, exact_backward = jax.vjp(formula, *(x.astype("float32") for x in arrays))
    expected = exact, *exact_backward(d_y.astype("float32"))
    assert y.dtype == d_y.dtype
    for ours, theirs in zip((y, *backward(d_y)), expected, strict=True):
        assert_rounded_once(ours, theirs)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("rows, width", [(3, 5), (300, 581)])
def test_rms_norm(rows, width, dtype):
    check_both_passes(
        lambda x, scale: cpu_rowwise.rms_norm(x, scale, 0.01),
        lambda x, scale: x / jnp.sqrt(jnp.square(x).mean(1, keepdims=True) + 0.01) * scale,
        normal(rows, width, dtype=dtype),
        normal(width),
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_swiglu(dtype):
    gate = normal(300, 581, dtype=dtype, scale=4).at[0, :3].set(jnp.array([-200, 0, 100], dtype))
    up = normal(300, 581, dtype=dtype).at[0, :3].set(0.25)
    check_both_passes(cpu_rowwise.swiglu, lambda gate, up: jax.nn.silu(gate) * up, gate, up)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("size", [6, 80])
def test_rotation(size, dtype):
    angles = normal(400, size // 2, scale=3)

    def as_complex_numbers(x):
        turned = jax.lax.complex(*jnp.split(x, 2, axis=2)) * jnp.exp(1j * angles[:, None])
        return jnp.concatenate([turned.real, turned.imag], axis=2)

    kernel = functools.partial(cpu_rowwise.rotate, cos=jnp.cos(angles), sin=jnp.sin(angles))
    check_both_passes(kernel, as_complex_numbers, normal(400, 3, size, dtype=dtype))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("size", [3, 20_003])
def test_cross_entropy(size, dtype):
    logits, weights = normal(9, size, scale=3) - 5, normal(9)
    targets = jnp.asarray(RNG.integers(size, size=9)).at[0].set(size - 1)

    def loss(logits):
        logsumexp, of_target = jax.nn.logsumexp(logits, 1), logits[jnp.arange(9), targets]
        return weights @ (logsumexp - of_target + 0.1 * logsumexp**2), (logsumexp, of_target)

    gradient, values = jax.grad(loss, has_aux=True)(logits)
    results = cpu_rowwise.cross_entropy(logits, targets, weights, 0.1, dtype)
    for ours, exact in zip(results, (*values, gradient), strict=True):
        assert_rounded_once(ours, exact)


def test_a_logit_that_is_not_finite_shows_in_the_loss_and_not_in_a_row_of_no_weight():
    logits = normal(3, 37).at[0, 36].set(jnp.nan).at[1, 2].set(jnp.inf).at[2, 5].set(-jnp.inf)
    weights = jnp.array([0.0, 1, 1])
    logsumexp, _, d_logits = cpu_rowwise.cross_entropy(logits, np.zeros(3), weights, 0, jnp.float32)
    assert np.isfinite(logsumexp).tolist() == [False, False, True]
    assert not d_logits[0].any() and d_logits[2, 5] == 0


def test_arrays_that_do_not_match_are_an_error():
    with pytest.raises(Exception, match="swiglu: an array has the wrong shape or dtype"):
        cpu_rowwise.swiglu(normal(4, 8), normal(4, 7)).block_until_ready()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_weighted_swiglu(dtype):
    check_both_passes(
        cpu_rowwise.weighted_swiglu,
        lambda gate, up, weights: jax.nn.silu(gate) * up * weights,
        *normal(2, 300, 581, dtype=dtype),
        normal(300, 1),
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_sums_of_rows_skip_indices_that_are_out_of_range(dtype):
    x, indices = normal(7, 581, dtype=dtype), RNG.integers(-2, 10, (300, 3), np.int32)
    is_in_range = ((indices >= 0) & (indices < 7))[..., None]
    exact = np.where(is_in_range, np.float32(x)[indices % 7], 0).sum(1)
    assert_rounded_once(cpu_rowwise.sum_of_rows(x, indices), exact)


@pytest.mark.parametrize(
    ("shape", "dtype"), [((), "float32"), ((3, 100, 581), "float32"), ((70_001,), "bfloat16")]
)
def test_sum_of_squares(shape, dtype):
    x = normal(*shape, dtype=dtype)
    exact = np.square(np.float64(x)).sum()
    np.testing.assert_allclose(cpu_rowwise.sum_of_squares(x), exact, rtol=1e-6)
