"""The accelerators' backends against the reference: values and gradients.

Interpreted, each new shape takes seconds to compile, so the tests share few. A race fails them.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxtext.parallel.attention import sharded_attention
from maxtext_kernels import attention, limits, masks, selection
from maxtext_kernels.target import current_target
from tests import helpers
from tests.platforms.platforms import PLATFORM, every_backend

# Lengths are in tiles, so that each backend meets full, partial and empty ones.
TILES = {"gpu": 128, "tpu": 512, "xla": 512}


def operands(backend, batch, queries, keys, heads, kv_heads, size):
    # Float32 shows smaller faults, where a backend takes it and the device keeps all of its bits.
    dtype = jnp.float32 if backend != "gpu" and PLATFORM == "cpu" else jnp.bfloat16
    like_q, like_k = (batch, queries, heads, size), (batch, keys, kv_heads, size)
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.standard_normal(s), dtype) for s in (like_q, like_k, like_k, like_q)]


@functools.partial(jax.jit, static_argnames=("backend", "scale"))
def both_passes(q, k, v, d_out, mask, offset, backend, scale=None):
    op = functools.partial(attention, mask=mask, offset=offset, backend=backend, scale=scale)
    out, backward = jax.vjp(op, q, k, v)
    return out, *backward(d_out)


def assert_close(results, expected):
    for name, ours, theirs in zip(["out", "d_q", "d_k", "d_v"], results, expected, strict=True):
        tolerance = 2e-5 if ours.dtype == jnp.float32 else 2**-6
        atol = tolerance * np.abs(theirs).max()
        np.testing.assert_allclose(np.float32(ours), theirs, atol=atol, rtol=0, err_msg=name)


def check(backend, arrays, mask, offset=None, scale=None):
    results = both_passes(*arrays, mask, offset, backend, scale)
    with jax.default_matmul_precision("highest"):
        assert_close(
            results, both_passes(*map(jnp.float32, arrays), mask, offset, "reference", scale)
        )


def branching(length, tile):
    """A trunk of over a tile, a branch of over a tile, a sibling, and a second tree."""
    parents = np.arange(length) - 1
    parents[[2 * tile + 30, length - 20]] = tile + 9, -1
    return masks.tree(parents)


@every_backend
@pytest.mark.parametrize("kind", ["causal", "packed", "window", "tree"])
def test_masks(backend, kind):
    tile = TILES[backend]
    length = 4 * tile - 7
    mask = {
        "causal": masks.causal(1, length),
        "packed": masks.packed(np.arange(length)[None] // (2 * tile + 5)),
        "window": masks.window(masks.causal(1, length), tile // 2),
        "tree": branching(length, tile)[None],
    }[kind]
    check(backend, operands(backend, 1, length, length, 1, 1, 64), mask)


@every_backend
def test_grouped_heads_and_an_offset_for_each_row(backend):
    tile, keys = TILES[backend], 3 * TILES[backend] - 40
    arrays = operands(backend, 2, tile - 11, keys, 4, 2, 128)
    mask = np.stack([branching(keys, tile), masks.causal(1, keys)[0]])
    check(backend, arrays, mask, np.array([keys - tile + 11, 30], np.int32))


@every_backend
@pytest.mark.parametrize("length", [64, 192, 704])
def test_scores_near_minus_100_and_a_row_of_padding(backend, length):
    q, k, v, d_out = operands(backend, 2, length, length, 1, 1, 64)
    q, k = jnp.round(q * 2) / 16, jnp.round(k * 2) / 16  # So each score is exact.
    q, k = q.at[..., 0].set(100), k.at[..., 0].set(-1)
    mask = np.stack([np.full(length, length), np.arange(length) + 1]).astype(np.int32)
    check(backend, [q, k, v, d_out], mask, scale=1.0)


@every_backend
def test_empty_tiles_are_never_read_and_a_branch_leaves_its_sibling_alone(backend):
    """A masked NaN would spread through 0 * NaN, unless its tile is skipped."""
    tile = TILES[backend]
    length, second = 4 * tile - 7 * (backend != "xla"), slice(tile, 2 * tile)
    arrays, mask = (
        operands(backend, 1, length, length, 1, 1, 64),
        masks.packed(np.arange(length)[None] // tile),
    )
    clean = both_passes(*arrays, mask, None, backend)
    spoilt = both_passes(*(x.at[:, second].set(jnp.nan) for x in arrays), mask, None, backend)
    for before, after in zip(clean, spoilt, strict=True):
        assert jnp.isnan(after[:, second]).all()
        np.testing.assert_array_equal(*(np.delete(x, second, 1) for x in (before, after)))

    mask, first = branching(length, tile)[None], slice(tile + 10, 2 * tile + 30)
    before = both_passes(*arrays, mask, None, backend)[0]
    after = both_passes(*(x.at[:, first].add(3) for x in arrays), mask, None, backend)[0]
    np.testing.assert_array_equal(*(np.delete(x, first, 1) for x in (before, after)))


@every_backend
def test_under_vmap_remat_and_shard_map(backend):
    q, k, v, d_out = operands(backend, 2, 70, 70, 1, 1, 64)
    mesh = jax.sharding.Mesh(jax.devices()[:2], "rows")

    def results(backend, *arrays):
        def op(q, k, v):
            mapped = jax.vmap(lambda x: attention(x, k, v, backend=backend, scale=-0.1))
            return jax.checkpoint(mapped)(q[None])[0]

        rows = jax.P("rows")
        sharded = jax.jit(jax.shard_map(op, mesh=mesh, in_specs=rows, out_specs=rows))
        out, backward = jax.vjp(sharded, *arrays[:3])
        return out, *backward(arrays[3])

    with jax.default_matmul_precision("highest"):
        expected = results("reference", *map(jnp.float32, (q, k, v, d_out)))
    assert_close(results(backend, q, k, v, d_out), expected)


def test_the_portable_backend_takes_any_head_size():
    check("xla", operands("xla", 2, 1, 33, 3, 1, 257), masks.causal(2, 33))


@pytest.mark.parametrize("is_causal", [False, True])
def test_auto_takes_this_device_s_kernel(is_causal):
    problem = limits.Problem(1, 4096, 4096, 128, "bfloat16", is_causal)
    expected = "cudnn" if is_causal and PLATFORM == "gpu" else PLATFORM
    assert selection.choose(problem, current_target()) == expected


@every_backend
@pytest.mark.parametrize("heads", [1, 2], ids=["by queries", "by heads"])
def test_context_parallelism_on_a_tree(backend, heads):
    if len(jax.devices()) < 2:
        pytest.skip("it takes two devices")
    q, k, v, d_out = operands(backend, 1, 128, 128, heads, 1, 64)
    mask = branching(128, 30)[None]
    with jax.set_mesh(helpers.mesh(context=2)):
        op = functools.partial(sharded_attention, mask=mask, scale=0.125, backend=backend)
        out, backward = jax.vjp(jax.jit(op), q, k, v)
        results = out, *backward(d_out)
    with jax.default_matmul_precision("highest"):
        assert_close(
            results, both_passes(*map(jnp.float32, (q, k, v, d_out)), mask, None, "reference")
        )
