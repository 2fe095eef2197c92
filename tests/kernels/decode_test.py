"""The C++ kernels of decoding, as JAX calls them. decode_test.cc has many more shapes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxtext_kernels import cpu_decode
from maxtext_kernels.cpu import INSTRUCTION_SETS
from maxtext_kernels.cpu_decode import PAGE, PANEL, Layout, Stack

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_every_layout_gives_the_product_with_its_layer(dtype, instruction_set):
    layers, heads, size, outputs = 3, 5, 14, 100
    w = (40 * RNG.standard_normal((layers, heads * size, outputs))).clip(-127, 127)
    w, x = w.astype(jnp.dtype(dtype)), RNG.standard_normal((7, heads * size), np.float32)
    panels = np.pad(w, ((0, 0), (0, 0), (0, -outputs % PANEL))).reshape(*w.shape[:2], -1, PANEL)
    stacks = [
        Stack(w.swapaxes(0, 1), Layout.KERNEL, outputs),
        Stack(w.reshape(layers, heads, size, outputs).swapaxes(0, 1), Layout.KERNEL, outputs),
        Stack(panels.swapaxes(1, 2), Layout.PANELS, outputs),
        Stack(w.swapaxes(1, 2), Layout.TABLE, outputs),
    ]
    scanned, by_heads, streamed, table = cpu_decode.products(x, stacks, 1, instruction_set)
    for y in scanned, table:
        np.testing.assert_allclose(y, x @ w[1].astype(np.float64), atol=1e-3)
    np.testing.assert_array_equal(by_heads, scanned)
    np.testing.assert_array_equal(streamed, scanned)


@pytest.mark.parametrize(("layer", "outputs"), [(2, 8), (-1, 8), (0, 9)])
def test_a_product_outside_its_stack_is_an_error(layer, outputs):
    stack = Stack(jnp.ones((4, 2, 8)), Layout.KERNEL, outputs)
    with pytest.raises(Exception, match="do not have that layer, or that shape"):
        jax.block_until_ready(cpu_decode.products(jnp.ones((1, 4)), [stack], layer))


@pytest.mark.parametrize(
    ("layer", "position", "page", "message"),
    [
        (1, 0, 0, "no such layer"),
        (0, PAGE, 0, "token 0 is beyond its table"),
        (0, 0, 2, "no page 2"),
        (0, 0, -1, "no page -1"),
    ],
)
def test_attention_outside_its_cache_is_an_error(layer, position, page, message):
    x, pools = jnp.ones((1, 1, 8)), (jnp.ones((1, 2, 1, 8, PAGE)), jnp.ones((1, 2, 1, PAGE, 8)))
    attend = functools.partial(cpu_decode.paged_attention, scale=1, window=0, separate_rows=True)
    with pytest.raises(Exception, match=message):
        jax.block_until_ready(attend(x, x, x, pools, layer, [position], [[page]]))
