"""The C++ matmul as JAX calls it. kernels_test.cc covers its shapes and instruction sets."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxtext_kernels.cpu_matmul import contract, dense

RNG = np.random.default_rng(0)
X, KERNEL, D_Y = (
    RNG.standard_normal(shape, np.float32) for shape in ((450, 70), (70, 130), (450, 130))
)


def test_values_and_gradients():
    y, backward = jax.vjp(jax.jit(dense), X, KERNEL)
    exact = [x.astype(np.float64) for x in (X, KERNEL, D_Y)]
    expected = exact[0] @ exact[1], exact[2] @ exact[1].T, exact[0].T @ exact[2]
    for ours, theirs in zip((y, *backward(D_Y)), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5, rtol=2e-5)


def test_bfloat16_activations_give_a_float32_kernel_its_exact_gradient():
    x, d_y = X.astype(jnp.bfloat16), D_Y.astype(jnp.bfloat16)
    y, backward = jax.vjp(dense, x, KERNEL)
    assert y.dtype == jnp.bfloat16
    expected = x.astype(np.float64).T @ d_y.astype(np.float64)
    np.testing.assert_allclose(backward(d_y)[1], expected, atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("dtype, stored", [("bfloat16", "float32"), ("float32", "bfloat16")])
def test_a_kernel_is_read_as_if_it_were_cast(dtype, stored):
    x, kernel = X.astype(dtype), KERNEL.astype(stored)
    np.testing.assert_array_equal(dense(x, kernel), dense(x, kernel.astype(dtype)))


def test_adding_leaves_the_callers_array_alone():
    before = jnp.asarray(D_Y)
    total = contract(X, 1, KERNEL, 0, jnp.float32, add_to=before)
    np.testing.assert_allclose(total, D_Y + X @ KERNEL, atol=2e-5, rtol=2e-5)
    np.testing.assert_array_equal(before, D_Y)


def test_shapes_that_do_not_match_are_an_error():
    with pytest.raises(Exception, match="the shapes do not match"):
        contract(X, 1, KERNEL, 1, jnp.float32).block_until_ready()
