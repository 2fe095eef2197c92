"""The accelerators' backends against the reference: values and gradients.

Interpreted, each new shape takes seconds to compile, so the tests share few. A race fails them.
The slow tests repeat, on other shapes or backends, what the others cover.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxtext.parallel.attention import sharded_attention
from maxtext_kernels import attention, dispatch, grouped, limits, masks, selection
from maxtext_kernels.operands import Masking, Options, PassTiles, Tile
from maxtext_kernels.target import Target, current_target
from tests import helpers
from tests.platforms.platforms import BACKENDS, PLATFORM, every_backend, slow_if_interpreted

# Lengths are in tiles, so that each backend meets full, partial and empty ones.
# xla fits its tiles to the length: one short of a multiple of 500 gives it 500, and some padding.
TILES = {"gpu": 128, "triton": 128, "tpu": limits.tpu_max_tile(current_target()), "xla": 500}


def operands(backend, batch, queries, keys, heads, kv_heads, size, value_size=None):
    """q, k, v, and the cotangents of the output and of the log-sum-exp."""
    # Float32 shows smaller errors, where a backend takes it and the device keeps all of its bits.
    dtype = np.float32 if backend != "gpu" and PLATFORM == "cpu" else jnp.bfloat16
    like_q, like_k = (batch, queries, heads, size), (batch, keys, kv_heads, size)
    like_out, like_v = ((*shape[:3], value_size or size) for shape in (like_q, like_k))
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(s).astype(dtype) for s in (like_q, like_k, like_v, like_out)]
    return [*arrays, rng.standard_normal(like_q[:3], np.float32)]


def results_and_gradients(op, q, k, v, d_out, d_logsumexp):
    (out, logsumexp), backward = jax.vjp(op, q, k, v)
    d_q, d_k, d_v = backward((d_out, d_logsumexp))
    return {"out": out, "logsumexp": logsumexp, "d_q": d_q, "d_k": d_k, "d_v": d_v}


@functools.partial(jax.jit, static_argnames=("backend", "scale", "soft_cap", "window"))
def both_passes(arrays, mask, offset, backend, scale=None, soft_cap=0, window=None, depths=None):
    op = functools.partial(
        attention, mask=mask, offset=offset, backend=backend, scale=scale, return_logsumexp=True
    )
    op = functools.partial(op, soft_cap=soft_cap, window=window, depths=depths)
    return results_and_gradients(op, *arrays)


def expected(arrays, mask, offset=None, scale=None, **settings):
    with jax.default_matmul_precision("highest"):
        results = both_passes(
            list(map(np.float32, arrays)), mask, offset, "reference", scale, **settings
        )
    return jax.tree.map(np.asarray, results)


def assert_close(results, expected, float32_tolerance=2e-5):
    for name, ours in results.items():
        assert ours.shape == expected[name].shape
        assert ours.dtype == (np.float32 if name == "logsumexp" else results["out"].dtype)
        tolerance = float32_tolerance if ours.dtype == np.float32 else 2**-6
        atol = tolerance * np.abs(expected[name]).max()
        np.testing.assert_allclose(np.float32(ours), expected[name], 0, atol, err_msg=name)


def check(backend, arrays, mask, offset=None, scale=None):
    assert_close(
        both_passes(arrays, mask, offset, backend, scale), expected(arrays, mask, offset, scale)
    )


def branching(length, tile):
    """A trunk of over a tile, a branch of over a tile, a sibling, and a second tree."""
    parents = np.arange(length) - 1
    parents[[2 * tile + 30, length - 20]] = tile + 9, -1
    return masks.tree(parents)


def one_row(backend, kind, tiles=3):
    """The operands and a mask of the shape that most tests share. The last tile is not whole."""
    tile = TILES[backend]
    length = tiles * tile - 1
    mask = {
        "causal": masks.causal(1, length),
        "packed": masks.packed(np.arange(length)[None] // (2 * tile + 5)),
        "whole tiles": masks.packed(np.arange(length)[None] // tile),
        "window": masks.window(masks.causal(1, length), tile // 2),
        "tree": branching(length, tile)[None],
    }[kind]
    return operands(backend, 1, length, length, 1, 1, 64), np.asarray(mask)


@functools.cache
def one_row_results(backend, kind):
    return both_passes(*one_row(backend, kind), None, backend)


@every_backend
@pytest.mark.parametrize("kind", ["tree", "whole tiles", "window"])
def test_masks(backend, kind):
    assert_close(one_row_results(backend, kind), expected(*one_row(backend, kind)))


@pytest.mark.slow
@every_backend
@pytest.mark.parametrize("kind", ["causal", "packed"])
def test_longer_rows(backend, kind):
    check(backend, *one_row(backend, kind, tiles=4))


@slow_if_interpreted
def test_grouped_heads_and_an_offset_for_each_row(backend):
    tile, keys = TILES[backend], 2 * TILES[backend] - 5
    arrays = operands(backend, 2, tile - 11, keys, 4, 2, 128)
    # The second row's queries leave a whole tile of keys unseen, whose gradients must be 0.
    mask = np.stack([branching(keys, tile // 2), masks.causal(1, keys)[0]])
    check(backend, arrays, mask, np.array([keys - tile + 11, 0], np.int32))


@slow_if_interpreted
def test_the_greatest_head_size(backend):
    tile = TILES[backend]
    length = 2 * tile - 5
    check(
        backend, operands(backend, 1, length, length, 2, 1, 256), branching(length, tile // 2)[None]
    )


def check_on_a_tree(backend, size, value_size, soft_cap, window):
    """Tiles of every kind, with an offset. The window is in tiles."""
    tile = TILES[backend]
    keys, offset = 3 * tile - 1, np.int32([tile - 9])
    arrays = operands(backend, 1, 2 * tile - 5, keys, 2, 1, size, value_size)
    mask, settings = branching(keys, tile)[None], {"soft_cap": soft_cap}
    if window:
        settings |= {"window": int(window * tile), "depths": masks.depths(mask)}
    # A real GPU's tanh is right to 2**-11, and the log-sum-exp can be no better.
    tolerance = 2**-11 if soft_cap and PLATFORM != "cpu" else 2e-5
    results = both_passes(arrays, mask, offset, backend, **settings)
    assert_close(results, expected(arrays, mask, offset, **settings), tolerance)


@slow_if_interpreted
def test_a_cap_a_window_by_depth_and_narrow_values(backend):
    check_on_a_tree(backend, 128, 40, soft_cap=1.5, window=0.4)


@pytest.mark.slow
@every_backend
@pytest.mark.parametrize(
    "settings", [(256, 256, 2.0, 2.1), (192, 128, 0, 0)], ids=["Gemma", "DeepSeek"]
)
def test_the_heads_of_real_models(backend, settings):
    check_on_a_tree(backend, *settings)


def with_scores_near_minus_100(arrays):
    """For head size 64 and the default scale, 1 / 8. Each score is exact."""
    q, k, *others = arrays
    q, k = (np.round(q * 2) / 2).astype(q.dtype), (np.round(k * 2) / 16).astype(k.dtype)
    q[..., 0], k[..., 0] = 800, -1
    return [q, k, *others]


@slow_if_interpreted
def test_scores_near_minus_100_and_then_padding(backend):
    arrays, mask = one_row(backend, "causal")
    real, length = TILES[backend] + 30, mask.shape[1]
    mask = np.maximum(real, np.arange(length, dtype=np.int32) + 1)[None]
    check(backend, with_scores_near_minus_100(arrays), mask)


@pytest.mark.slow
@every_backend
@pytest.mark.parametrize("length", [64, 192, 704])
def test_scores_near_minus_100_and_a_row_of_padding(backend, length):
    length = min(length, 5 * TILES[backend] // 2)  # More tiles would only repeat the third.
    arrays = operands(backend, 2, length, length, 1, 1, 64)
    mask = np.stack([np.full(length, length), np.arange(length) + 1]).astype(np.int32)
    check(backend, with_scores_near_minus_100(arrays), mask)


def changed(arrays, tokens, by):
    arrays = [x.copy() for x in arrays]
    for x in arrays:
        x[:, tokens] += by
    return arrays


@every_backend
def test_empty_tiles_are_never_read(backend):
    """A masked NaN would spread through 0 * NaN, unless its tile is skipped."""
    arrays, mask = one_row(backend, "whole tiles")
    second = slice(TILES[backend], 2 * TILES[backend])
    clean = one_row_results(backend, "whole tiles")
    spoilt = both_passes(changed(arrays, second, np.nan), mask, None, backend)
    for name in clean:
        assert np.isnan(np.float32(spoilt[name])[:, second]).all()
        np.testing.assert_array_equal(*(np.delete(x[name], second, 1) for x in (clean, spoilt)))


@slow_if_interpreted
def test_changing_a_branch_leaves_its_sibling_alone(backend):
    arrays, mask = one_row(backend, "tree")
    branch = slice(TILES[backend] + 10, 2 * TILES[backend] + 30)
    before = one_row_results(backend, "tree")
    after = both_passes(changed(arrays, branch, 3), mask, None, backend)
    for name in ("out", "logsumexp", "d_q"):
        np.testing.assert_array_equal(*(np.delete(x[name], branch, 1) for x in (before, after)))


@every_backend
def test_under_vmap_remat_and_shard_map_with_a_negative_scale(backend):
    arrays = operands(backend, 2, 70, 70, 1, 1, 64)
    mesh, rows = jax.sharding.Mesh(jax.devices()[:2], "rows"), jax.P("rows")

    @jax.shard_map(mesh=mesh, in_specs=rows, out_specs=rows)
    def op(q, k, v):
        def one(q):
            return attention(q, k, v, backend=backend, scale=-0.1, return_logsumexp=True)

        out, logsumexp = jax.checkpoint(jax.vmap(one))(q[None])
        return out[0], logsumexp[0]

    results = jax.jit(functools.partial(results_and_gradients, op))(*arrays)
    assert_close(results, expected(arrays, None, scale=-0.1))


@pytest.mark.skipif("triton" not in BACKENDS, reason="it takes a GPU or a CPU, and Pallas Triton")
@pytest.mark.parametrize(
    ("capability", "size"),
    [
        ((8, 0), 80),  # In two parts.
        ((8, 9), 200),  # Padded.
        *(helpers.slow(x, size) for x in ((8, 0), (9, 0), (10, 0)) for size in (64, 192, 256)),
    ],
    ids=str,
)
def test_triton_with_each_gpu_s_tiles(capability, size, monkeypatch):
    if PLATFORM == "cpu":
        monkeypatch.setattr(Target, "capability", capability)
    arrays = operands("triton", 2, 300, 380, 4, 2, size)
    arrays[:4] = (x.astype(jnp.bfloat16) for x in arrays[:4])
    mask, offset = np.stack([branching(380, 130), branching(380, 50)]), np.int32([80, 3])
    # A new function, as `both_passes` would keep the tiles that it was first traced with.
    results = jax.jit(lambda *xs: both_passes.__wrapped__(*xs, "triton"))(arrays, mask, offset)
    assert_close(results, expected(arrays, mask, offset))


@pytest.mark.slow
@pytest.mark.skipif(PLATFORM != "cpu", reason="a TPU takes its own tiles in the other tests")
def test_tpu_with_the_tiles_of_a_v6e(monkeypatch):
    tile = limits.tpu_max_tile(Target("tpu", "TPU v6 lite"))
    monkeypatch.setattr(limits, "tpu_max_tile", lambda _: tile)
    length = 3 * tile - 1
    check("tpu", operands("tpu", 1, length, length, 1, 1, 64), branching(length, tile)[None])


@pytest.mark.skipif("tpu" not in BACKENDS, reason="it takes a TPU or a CPU")
@pytest.mark.parametrize(
    ("tiles", "queries", "keys"),
    [
        # No two kernels agree, and the last matmul of a tile has fewer keys than the first.
        (PassTiles(Tile(256, 384, 256), Tile(384, 256, 128), Tile(128, 640)), 600, 700),
        helpers.slow(PassTiles(*[Tile(2048, 2048, 1024)] * 3), 200, 200),
        helpers.slow(PassTiles(*[Tile(2048, 2048, 2048)] * 3), 4096, 4096),
        helpers.slow(PassTiles(forward=Tile(1024, 1024, 512)), 2048, 2048),
    ],
)
def test_tpu_with_tiles_of_the_user_s_choice(tiles, queries, keys):
    arrays = operands("tpu", 1, queries, keys, 2, 1, 64)
    mask = branching(keys, keys // 3)[None]

    def op(q, k, v):
        options = Options(0.125, tiles)
        return dispatch.attend(q, k, v, Masking(mask), options, "tpu", return_logsumexp=True)

    results = jax.jit(functools.partial(results_and_gradients, op))(*arrays)
    assert_close(results, expected(arrays, mask))


@pytest.mark.parametrize("scale", [None, 0.0])
def test_the_portable_backend_takes_any_head_size_and_scale(scale):
    check("xla", operands("xla", 2, 1, 33, 3, 1, 257), masks.causal(2, 33), scale=scale)


@pytest.mark.parametrize("is_causal", [False, True])
def test_auto_takes_this_device_s_kernel(is_causal):
    problem = limits.Problem(1, 4096, 4096, 128, "bfloat16", is_causal)
    on_a_gpu = "cudnn" if is_causal else BACKENDS[0]
    expected = on_a_gpu if PLATFORM == "gpu" else PLATFORM
    assert expected != "xla"
    assert selection.choose(problem, current_target()) == expected


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_this_device_s_grouped_matmul_passes_its_trial(dtype):
    assert grouped.selection.trial(grouped.selection.preferred(current_target()), dtype) == ""


@slow_if_interpreted
@pytest.mark.parametrize("heads", [1, 2], ids=["by queries", "by heads"])
def test_context_parallelism_on_a_tree(backend, heads):
    if len(jax.devices()) < 2:
        pytest.skip("it takes two devices")
    q, k, v, d_out, d_logsumexp = operands(backend, 1, 128, 128, heads, 1, 64)
    mask = branching(128, 30)[None]

    def op(q, k, v):
        masking, options = Masking(mask), Options(scale=0.125)
        return sharded_attention(q, k, v, masking, options, backend, return_logsumexp=True)

    with jax.set_mesh(helpers.mesh(context=2)):
        (out, logsumexp), backward = jax.vjp(jax.jit(op), q, k, v)
        d_q, d_k, d_v = backward((d_out, d_logsumexp))
    results = {"out": out, "logsumexp": logsumexp, "d_q": d_q, "d_k": d_k, "d_v": d_v}
    assert_close(results, expected([q, k, v, d_out, d_logsumexp], mask))
