"""The chunked forms of the gated delta rule equal the reference, and a tree equals its paths."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from maxtext_kernels import delta, masks
from maxtext_kernels.delta import Forest, Tokens, reference
from tests.kernels.forests import path_to, random_parents

LENGTH, BACKENDS = 210, ("cpu", "xla")
seeds, turns = st.integers(0, 2**16), st.sampled_from([0, 0.005, 0.03, 0.2, 0.6])
each_backend = pytest.mark.parametrize("backend", BACKENDS)


def random_tokens(rng, rows=2, length=LENGTH, heads=(2, 4), sizes=(3, 5)):
    """Some decays are strong and most are weak, so early chunks still count in late ones."""
    queries, keys = rng.standard_normal((2, rows, length, heads[0], sizes[0]), np.float32)
    values = rng.standard_normal((rows, length, heads[1], sizes[1]), np.float32)
    decays = -np.exp(2 * rng.standard_normal(values.shape[:3], np.float32) - 6)
    rates = rng.random(values.shape[:3], np.float32) ** 4
    return Tokens(
        queries, keys / np.linalg.norm(keys, axis=-1, keepdims=True), values, decays, rates
    )


def mask_of(rng, turn, rows=2):
    return masks.tree(np.stack([random_parents(rng, LENGTH, turn) for _ in range(rows)]))


@functools.partial(jax.jit, static_argnums=0)
def both_passes(backend, tokens, mask, d_outputs):
    """The outputs, and then the gradients."""
    chunked = functools.partial(delta.delta_rule, backend=backend)
    rule = reference.delta_rule if backend == "reference" else chunked
    outputs, backward = jax.vjp(lambda tokens: rule(tokens, Forest.of_mask(mask)), tokens)
    return outputs, *backward(d_outputs)[0]


def assert_close(ours, expected):
    for own, other in zip(ours, expected, strict=True):
        assert np.isfinite(other).all()
        np.testing.assert_allclose(own, other, atol=1e-5 * np.abs(other).max(), rtol=0)


def assert_all_agree(tokens, mask, judge="reference"):
    d_outputs = np.random.default_rng(0).standard_normal(tokens.values.shape, np.float32)
    expected = both_passes(judge, tokens, mask, d_outputs)
    for backend in BACKENDS:
        assert_close(both_passes(backend, tokens, mask, d_outputs), expected)


@given(seeds, turns)
def test_a_mask_gives_its_parents(seed, turn):
    parents = random_parents(np.random.default_rng(seed), LENGTH, turn)[None]
    np.testing.assert_array_equal(Forest.of_mask(masks.tree(parents)).parents, parents)


@settings(max_examples=20)
@given(seeds, turns)
def test_chunks_equal_the_reference_on_random_forests(seed, turn):
    rng = np.random.default_rng(seed)
    assert_all_agree(random_tokens(rng), mask_of(rng, turn))


def test_forks_nest_to_any_depth_and_may_lie_at_the_edges_of_chunks():
    comb, edges = np.tile(np.arange(LENGTH) - 1, (2, 1))
    comb[LENGTH // 2 :] = np.arange(LENGTH // 2)[::-1]
    edges[[127, 128, 129, 191, 192, 200]] = 65, 64, 63, 0, 0, -1
    tokens = random_tokens(np.random.default_rng(0))
    assert_all_agree(tokens, masks.tree(np.stack([comb, edges])))


def test_strong_decay_overflows_nothing_and_costs_weak_decay_no_digits():
    rng = np.random.default_rng(0)
    tokens = random_tokens(rng)
    tokens.log_decays[0, ::40], tokens.log_decays[1] = -1e7, -50
    assert_all_agree(tokens, mask_of(rng, 0.02))


@each_backend
def test_equal_keys_at_the_full_rate_give_each_token_its_own_value(backend):
    """This is the triangular system at its worst: every element below the diagonal is 1."""
    tokens = random_tokens(np.random.default_rng(0))
    tokens.queries[:] = tokens.keys[:] = tokens.keys[0, 0]
    tokens.rates[:], tokens.log_decays[:] = 1, 0
    outputs, _, _, d_values, _, _ = both_passes(
        backend, tokens, masks.causal(2, LENGTH), tokens.values
    )
    assert_close([outputs, d_values], [tokens.values] * 2)


def test_heads_wider_than_a_tile():
    """delta_test.cc has each instruction set."""
    rng = np.random.default_rng(0)
    tokens = random_tokens(rng, 1, heads=(1, 2), sizes=(130, 67))
    assert_all_agree(tokens, mask_of(rng, 0.03, rows=1), judge="xla")


@each_backend
@settings(max_examples=5)
@given(seeds)
def test_a_tree_equals_its_paths(backend, seed):
    rng = np.random.default_rng(seed)
    tokens, parents = random_tokens(rng), random_parents(rng, LENGTH, 0.03)
    d_outputs = rng.standard_normal(tokens.values.shape, np.float32)
    tree = both_passes(backend, tokens, masks.tree(np.stack([parents] * 2)), d_outputs)
    totals, is_counted = [np.zeros_like(x) for x in tree], np.zeros(LENGTH, bool)
    for leaf in np.setdiff1d(np.arange(LENGTH), parents):
        path = path_to(parents, leaf)
        row, is_new = np.resize(path, LENGTH), np.zeros((LENGTH, 1, 1), np.float32)
        is_new[: len(path), 0, 0], is_counted[path] = ~is_counted[path], True
        own = Tokens(*(x[:, row] for x in tokens))
        outputs, *gradients = both_passes(
            backend, own, masks.causal(2, LENGTH), d_outputs[:, row] * is_new
        )
        for total, x in zip(totals, [outputs * is_new, *gradients], strict=True):
            total[:, path] += np.asarray(x)[:, : len(path)]
    assert_close(tree, totals)


@each_backend
def test_another_document_changes_no_bit(backend):
    rng, ids = np.random.default_rng(0), np.repeat([0, 1, 2], [70, 60, 80])
    tokens, other, mask = random_tokens(rng), random_tokens(rng), masks.packed([ids, ids])
    edited = Tokens(*(x.copy() for x in tokens))
    for x, new in zip(edited, other, strict=True):
        x[:, ids == 1] = new[:, ids == 1]
    before, after = (both_passes(backend, own, mask, other.values) for own in (tokens, edited))
    for x, y in zip(before, after, strict=True):
        np.testing.assert_array_equal(x[:, ids != 1], y[:, ids != 1])
        assert (x[:, ids == 1] != y[:, ids == 1]).any()


@each_backend
@pytest.mark.parametrize("taps", [1, 4])
def test_the_convolution_runs_along_each_path(backend, taps):
    rng = np.random.default_rng(0)
    parents = np.stack([random_parents(rng, 40, 0.3) for _ in range(2)])
    x, d_y = rng.standard_normal((2, 2, 40, 530), np.float32)
    filters = rng.standard_normal((taps, 530), np.float32)
    under_tap = np.zeros((2, 40, taps, 40), np.float32)
    for row, token in np.ndindex(2, 40):
        for back, ancestor in enumerate(path_to(parents[row], token)[::-1][:taps]):
            under_tap[row, token, -1 - back, ancestor] = 1
    forest = Forest.of_mask(masks.tree(parents))
    ours = jax.vjp(jax.jit(lambda *own: delta.convolve(*own, forest, backend)), x, filters)
    theirs = jax.vjp(functools.partial(jnp.einsum, "btpj,bjc,pc->btc", under_tap), x, filters)
    assert_close([ours[0], *ours[1](d_y)], [theirs[0], *theirs[1](d_y)])


def test_the_c_plus_plus_refuses_parents_that_would_lead_out_of_its_arrays():
    tokens, parents = random_tokens(np.random.default_rng(0)), np.full((2, LENGTH), 5, np.int32)
    with pytest.raises(jax.errors.JaxRuntimeError, match="a parent must be an earlier token"):
        delta.delta_rule(tokens, Forest(parents, parents), "cpu").block_until_ready()
