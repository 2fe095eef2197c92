"""The C++ kernel against attention in float64, on every instruction set of this machine."""

import functools
import itertools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from maxtext_kernels import attention, cpu, masks, reference
from maxtext_kernels.operands import Masking, Options
from tests.kernels.forests import random_parents, visible

KERNELS = {
    name: functools.partial(cpu.attention, instruction_set=name) for name in cpu.INSTRUCTION_SETS
}
RESULTS = "out", "logsumexp", "d_q", "d_k", "d_v"


def operands(rng, batch, queries, keys, heads, kv_heads, size, value_size=None):
    """q, k, v, and the cotangents of the output and of the log-sum-exp."""
    like_q, like_k = (batch, queries, heads, size), (batch, keys, kv_heads, size)
    like_out, like_v = ((*shape[:3], value_size or size) for shape in (like_q, like_k))
    shapes = like_q, like_k, like_v, like_out, (batch, heads, queries)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def exact(q, k, v, d_out, d_logsumexp, mask, offset, scale, cap=0, window=0):
    """The `RESULTS`, by the textbook's formulas in float64."""
    group = q.shape[2] // k.shape[2]
    q, k, v, d_out = (np.asarray(x, np.float64).swapaxes(1, 2) for x in (q, k, v, d_out))
    k, v = k.repeat(group, 1), v.repeat(group, 1)
    seen = np.stack(
        [visible(m, window)[o : o + q.shape[2]] for m, o in zip(mask, offset, strict=True)]
    )
    scores, slope = q @ k.mT * scale, scale
    if cap:
        scores, slope = cap * np.tanh(scores / cap), scale / np.cosh(scores / cap) ** 2
    p = np.exp(scores, where=seen[:, None], out=np.zeros_like(scores))
    total = p.sum(-1, keepdims=True)
    p /= total
    d_p = d_out @ v.mT
    d_scores = p * (d_p - (p * d_p).sum(-1, keepdims=True) + d_logsumexp[..., None]) * slope
    shared = [x.reshape(len(x), -1, group, *x.shape[2:]) for x in (d_scores.mT @ q, p.mT @ d_out)]
    out, *gradients = (x.swapaxes(1, 2) for x in (p @ v, d_scores @ k, *(x.sum(2) for x in shared)))
    return dict(zip(RESULTS, [out, np.log(total[..., 0]), *gradients], strict=True))


@functools.partial(jax.jit, static_argnums=0)
def both_passes(kernels, arrays, masking, options):
    def run(kernel):
        q, k, v, *cotangents = arrays
        results, backward = jax.vjp(lambda *qkv: list(kernel(*qkv, masking, options)), q, k, v)
        return dict(zip(RESULTS, [*results, *backward(cotangents)], strict=True))

    return [run(kernel) for kernel in kernels]


def computed(arrays, mask, offset, scale, kernels=KERNELS, cap=0, window=0):
    """The `RESULTS` of each kernel. They share one program, so a shape is compiled once."""
    masking = Masking(mask, offset, depths=masks.depths(mask) if window else None, window=window)
    results = both_passes(tuple(kernels.values()), arrays, masking, Options(scale, soft_cap=cap))
    return dict(zip(kernels, jax.tree.map(np.asarray, results), strict=True))


def check(arrays, mask, offset=0, scale=None, tolerance=2e-5, kernels=KERNELS, **settings):
    offset = np.broadcast_to(np.int32(offset), len(mask))
    scale = scale or arrays[0].shape[-1] ** -0.5
    expected = exact(*arrays, mask, offset, scale, **settings)
    for kernel, results in computed(arrays, mask, offset, scale, kernels, **settings).items():
        for name, ours in results.items():
            dtype, bound = (
                (np.float32, 2e-5) if name == "logsumexp" else (arrays[0].dtype, tolerance)
            )
            assert ours.dtype == dtype
            np.testing.assert_allclose(
                np.float64(ours), expected[name], bound, bound, err_msg=f"{name} of {kernel}"
            )


@settings(max_examples=30)
@given(
    seed=st.integers(0, 2**32),
    batch=st.integers(1, 3),
    keys=st.integers(1, 400),
    heads=st.sampled_from([(1, 1), (2, 2), (3, 1), (4, 2)]),
    size=st.integers(1, 256),
    turn=st.sampled_from([0, 0.01, 0.05, 0.5]),
    fewer_queries=st.booleans(),
)
def test_random_forests(seed, batch, keys, heads, size, turn, fewer_queries):
    rng = np.random.default_rng(seed)
    queries = rng.integers(1, keys + 1) if fewer_queries else keys
    mask = masks.tree([random_parents(rng, keys, turn) for _ in range(batch)])
    offset = rng.integers(0, keys - queries + 1, batch)
    check(operands(rng, batch, queries, keys, *heads, size), mask, offset)


@settings(max_examples=20)
@given(
    seed=st.integers(0, 2**32),
    keys=st.integers(1, 400),
    size=st.integers(1, 200),
    turn=st.sampled_from([0, 0.01, 0.05]),
    cap=st.sampled_from([0, 0.2, 2, 50, 1e6]),
    window=st.sampled_from([0, 1, 7, 64, 150]),
)
def test_caps_windows_and_narrow_values_on_random_forests(seed, keys, size, turn, cap, window):
    rng = np.random.default_rng(seed)
    queries, value_size = rng.integers(keys // 2 + 1, keys + 1), rng.integers(1, size + 1)
    mask = masks.tree([random_parents(rng, keys, turn) for _ in range(2)])
    offset = rng.integers(0, keys - queries + 1, 2)
    arrays = operands(rng, 2, queries, keys, 2, 1, size, value_size)
    check(arrays, mask, offset, cap=cap, window=window)


def test_a_cap_a_window_and_narrow_values_in_bfloat16():
    rng = np.random.default_rng(9)
    *arrays, d_logsumexp = operands(rng, 1, 500, 700, 2, 1, 192, 127)
    arrays = [*(x.astype(jnp.bfloat16) for x in arrays), d_logsumexp]
    mask = masks.tree([random_parents(rng, 700, 0.01)])
    check(arrays, mask, 133, tolerance=2**-6, cap=2, window=90)


def test_tanh_is_right_to_float32_at_every_size():
    """With one key, the log-sum-exp is the capped score."""
    x = np.float32([*np.geomspace(1e-20, 1e30, 300), *np.linspace(-10, 10, 4000)])
    q, one = x.reshape(-1, 1, 1, 1), np.ones((len(x), 1, 1, 1), np.float32)
    arrays, offset = [q, one, one, one, one[:, 0]], np.zeros(len(x), np.int32)
    for results in computed(arrays, masks.causal(len(x), 1), offset, 1.0, cap=1).values():
        np.testing.assert_allclose(results["logsumexp"].ravel(), np.tanh(np.float64(x)), 5e-7)


@pytest.mark.parametrize(
    ("length", "size"), [(1, 1), (63, 256), (64, 17), (65, 65), (129, 200), (1100, 130), (3001, 64)]
)
def test_chains_of_awkward_sizes(length, size):
    arrays = operands(np.random.default_rng(0), 1, length, length, 2, 1, size)
    check(arrays, masks.causal(1, length))


@pytest.mark.parametrize("kind", ["window", "packed", "tree"])
def test_long_sparse_rows_where_tasks_hold_many_tiles(kind):
    rng, length = np.random.default_rng(1), 1500
    mask = {
        "window": masks.window(masks.causal(2, length), 100),
        "packed": masks.packed(np.cumsum(rng.random((2, length)) < 0.004, axis=1)),
        "tree": masks.tree([random_parents(rng, length, 0.005) for _ in range(2)]),
    }[kind]
    check(operands(rng, 2, length, length, 3, 3, 24), np.asarray(mask))


@pytest.mark.parametrize("size", [7, 64, 100, 201])
def test_bfloat16_is_rounded_no_more_than_its_matmuls_need(size):
    rng = np.random.default_rng(2)
    *arrays, d_logsumexp = operands(rng, 2, 500, 700, 4, 2, size)
    arrays = [*(x.astype(jnp.bfloat16) for x in arrays), d_logsumexp]
    mask = masks.tree([random_parents(rng, 700, 0.005) for _ in range(2)])
    offset, scale = np.array([0, 133], np.int32), size**-0.5
    check(arrays, mask, offset, scale, tolerance=2**-6)
    narrow = computed(arrays, mask, offset, scale)
    wide = computed([x.astype(np.float32) for x in arrays], mask, offset, scale)
    # d_q and d_k also depend on the rounded output.
    for kernel, name in itertools.product(KERNELS, ["out", "d_v"]):
        ours, unrounded = narrow[kernel][name], wide[kernel][name]
        rounded = unrounded.astype(jnp.bfloat16)
        if kernel == "avx512_bf16":
            # It rounds the probabilities too. Two like errors add up to sqrt(2) of one.
            assert np.linalg.norm(ours - unrounded) < 1.5 * np.linalg.norm(rounded - unrounded)
        else:
            np.testing.assert_array_equal(ours, rounded, err_msg=f"{name} of {kernel}")


@pytest.mark.parametrize("length", [64, 192, 704])
def test_scores_near_minus_100_and_a_row_of_padding(length):
    q, k, *others = operands(np.random.default_rng(3), 2, length, length, 1, 1, 16)
    # Sixteenths make each score exact in float32, so what is left is the softmax's own error.
    q, k = np.round(q * 4) / 16, np.round(k * 4) / 16
    q[..., 0], k[..., 0] = 100, -1
    mask = np.stack([np.full(length, length), np.arange(length) + 1]).astype(np.int32)
    arrays, offset = [q, k, *others], np.zeros(2, np.int32)
    expected = exact(*arrays, mask, offset, 1.0)
    for kernel, results in computed(arrays, mask, offset, 1.0).items():
        for name, theirs in expected.items():
            atol = 2e-5 * np.abs(theirs).max()
            np.testing.assert_allclose(
                results[name], theirs, 0, atol, err_msg=f"{name} of {kernel}"
            )


def test_both_passes_round_a_huge_score_alike():
    """Each query's best key gets a weight of 1, which the least difference would overflow."""
    q, k, v, d_out, d_logsumexp = operands(np.random.default_rng(8), 1, 150, 150, 1, 1, 16)
    q *= 1e10
    scores = np.float64(q[0, :, 0]) @ k[0, :, 0].T
    best = np.where(np.tri(150), scores, -np.inf).argmax(1)
    d_v = np.zeros_like(v)
    np.add.at(d_v[0], best, d_out[0])
    arrays = [q, k, v, d_out, d_logsumexp]
    for results in computed(arrays, masks.causal(1, 150), np.zeros(1, np.int32), 0.3).values():
        np.testing.assert_array_equal(results["out"], v[:, best])
        np.testing.assert_allclose(results["d_v"], d_v, 2e-5, 2e-5)


@pytest.mark.parametrize("settings", [{}, {"cap": 1.5, "window": 6}])
@pytest.mark.parametrize("scale", [0.3, -0.3])
def test_the_dense_reference_is_right_and_a_scale_may_be_negative(scale, settings):
    rng = np.random.default_rng(4)
    mask = masks.tree([random_parents(rng, 90) for _ in range(2)])
    kernels = KERNELS | {"reference": reference.attention}
    check(operands(rng, 2, 50, 90, 4, 2, 12, 5), mask, [3, 40], scale, kernels=kernels, **settings)


def test_the_defaults_are_those_of_jax():
    q, k, v, *_ = operands(np.random.default_rng(5), 2, 70, 70, 4, 2, 16)
    expected = jax.jit(functools.partial(jax.nn.dot_product_attention, is_causal=True))(q, k, v)
    np.testing.assert_allclose(attention(q, k, v), expected, atol=2e-5)
    np.testing.assert_allclose(attention(q[:, -3:], k, v), expected[:, -3:], atol=2e-5)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("first_parent", [-1, 9], ids=["documents", "siblings"])
def test_changing_one_branch_leaves_the_other_alone(backend, first_parent):
    parents = np.arange(-1, 199)
    parents[[10, 90]] = first_parent
    arrays = operands(np.random.default_rng(6), 1, 200, 200, 2, 2, 8)[:3]
    op = jax.jit(attention, static_argnames="backend")
    before = np.array(op(*arrays, masks.tree([parents]), backend=backend))
    for x in arrays:
        x[:, 10:90] += 5
    after = np.array(op(*arrays, masks.tree([parents]), backend=backend))
    np.testing.assert_array_equal(before[:, 90:], after[:, 90:])
    assert not np.allclose(before[:, 10:90], after[:, 10:90])


def test_empty_tiles_are_never_read():
    """A masked NaN would spread through 0 * NaN, unless its tile is skipped."""
    arrays = operands(np.random.default_rng(7), 1, 256, 256, 1, 1, 8)
    for x in arrays[:4]:
        x[:, 64:128] = np.nan
    mask = masks.packed(np.arange(256)[None] // 64)
    for results in computed(arrays, mask, np.zeros(1, np.int32), 1.0).values():
        results["logsumexp"] = results["logsumexp"].swapaxes(1, 2)
        for result in results.values():
            assert np.isnan(result[:, 64:128]).all()
            assert np.isfinite(np.delete(result, slice(64, 128), axis=1)).all()


def test_tiles_beyond_a_window_are_never_read():
    """Two branches leave a trunk of 192. Its first two tiles are out of their windows' reach."""
    parents = np.arange(-1, 447)
    parents[320] = 191
    arrays = operands(np.random.default_rng(7), 1, 256, 448, 1, 1, 8)
    for x in arrays[1:3]:
        x[:, :128] = np.nan
    mask, offset = masks.tree([parents]), np.int32([192])
    for results in computed(arrays, mask, offset, 1.0, window=65).values():
        assert all(np.isfinite(result).all() for result in results.values())


def test_memory_is_linear_in_length():
    q = jax.ShapeDtypeStruct((1, 40_960, 2, 64), jnp.float32)
    gradient = jax.jit(jax.grad(lambda *qkv: attention(*qkv).sum(), argnums=(0, 1, 2)))
    memory = gradient.lower(q, q, q).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * q.size * 4


DIGEST = """
import hashlib, jax, numpy as np
from maxtext_kernels import attention
q, k, v = np.random.default_rng(0).standard_normal((3, 1, 2100, 2, 32), np.float32)
out, backward = jax.vjp(attention, q, k[:, :, :1], v[:, :, :1])
print(hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in (out, *backward(q)))).hexdigest())
"""


@pytest.mark.slow  # kernels_test.cc checks the same on threads of its own.
def test_the_bits_do_not_depend_on_the_number_of_threads():
    def digest(threads):  # XLA sizes its pool by NPROC.
        variables = {"NPROC": threads, "PJRT_NPROC": threads, "JAX_NUM_CPU_DEVICES": "1"}
        return subprocess.check_output([sys.executable, "-c", DIGEST], env=os.environ | variables)

    assert digest("1") == digest("2") == digest("7")
