import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from maxtext_kernels import masks
from tests.kernels.forests import path_to, random_parents, visible

segments = st.lists(st.integers(0, 2), min_size=12, max_size=12)


@given(st.integers(0, 2**32), st.integers(1, 60), st.floats(0, 1))
def test_a_tree_token_sees_exactly_its_path(seed, length, turn):
    parents = random_parents(np.random.default_rng(seed), length, turn)
    seen = visible(masks.tree(parents[None])[0])
    for token in range(length):
        assert np.flatnonzero(seen[token]).tolist() == path_to(parents, token)


@given(segments, st.integers(1, 20))
def test_a_packed_token_sees_its_own_run_within_the_window(ids, size):
    mask = jax.jit(masks.packed)(np.array([ids]))
    whole, narrow = visible(mask[0]), visible(masks.window(mask, size)[0])
    for query, key in np.ndindex(whole.shape):
        assert whole[query, key] == (key <= query and len(set(ids[key : query + 1])) == 1)
        assert narrow[query, key] == (whole[query, key] and query - key < size)


@given(st.integers(0, 2**32), st.floats(0, 0.5), st.integers(1, 40) | st.just(2**40))
def test_a_window_by_depth_ends_each_key_after_the_last_query_that_sees_it(seed, turn, size):
    parents = random_parents(np.random.default_rng(seed), 64, turn)
    mask, paths = masks.tree(parents), [path_to(parents, token) for token in range(64)]
    assert masks.depths(mask).tolist() == [len(path) - 1 for path in paths]
    ends = [1 + max(path[-1] for path in paths if key in path[-size:]) for key in range(64)]
    assert masks.window(mask, size, masks.depths(mask)).tolist() == ends


def test_causal_is_the_lower_triangle():
    np.testing.assert_array_equal(visible(masks.causal(2, 5)[1]), np.tri(5, dtype=bool))


@pytest.mark.parametrize("parents", [[0], [-1, 2, 0], [-1, 0, 0, 1], [-1, -2], [-1, 0, -1, 1]])
def test_parents_out_of_depth_first_order_are_refused(parents):
    with pytest.raises(ValueError, match="depth-first"):
        masks.tree(parents)
