"""Rows are a pure function of the documents and the seed."""

import collections
import itertools
import tempfile

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from maxtext.data import shuffle
from maxtext.data.batch import pack_chains
from maxtext.data.cache import part, token_cache
from maxtext.data.datasets import token_stream
from maxtext.data.datasets.layout import RowLayout
from maxtext.data.datasets.mixture import Mixture
from maxtext.data.datasets.token_stream import TokenStream
from maxtext.data.loader import Loader
from tests import helpers

_ROOT = tempfile.TemporaryDirectory()


def cache_of(documents, part_size=1000):
    folder = tempfile.mkdtemp(dir=_ROOT.name)
    parts = []
    for start in range(0, len(documents), part_size):
        own = documents[start : start + part_size]
        parts.append(part.describe(str(start), own, 0))
        part.write_part(folder, parts[-1], own)
    token_cache.write_manifest(folder, parts)
    return token_cache.TokenCache(folder)


def numbered(lengths, first=0):
    """Documents in which no two tokens are the same."""
    return np.split(first + np.arange(sum(lengths), dtype=np.int32), np.cumsum(lengths)[:-1])


def listed(source, indices):
    return [[chain.tolist() for chain in source.row(index)] for index in indices]


@given(
    lengths=st.lists(st.integers(2, 40), min_size=1, max_size=30),
    layout=st.builds(
        RowLayout, st.integers(1, 20), st.booleans(), st.booleans(), st.none() | st.integers(0, 9)
    ),
    part_size=st.integers(1, 9),
    blocks=st.sampled_from([1, 4, 100]),
)
def test_each_target_is_trained_once_an_epoch_from_its_own_document(
    lengths, layout, part_size, blocks
):
    documents = numbered(lengths)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(token_stream, "MAX_BLOCKS", blocks)
        stream = TokenStream(cache_of(documents, part_size), layout, epochs=2)
        in_one_part = TokenStream(cache_of(documents), layout, epochs=2)
    assert listed(stream, range(stream.count)) == listed(in_one_part, range(stream.count))
    assert stream.identity() == in_one_part.identity()
    expected = np.concatenate(
        [d[1:][: layout.length if layout.truncate else None] for d in documents]
    )
    assert stream.tokens_cut == sum(lengths) - len(lengths) - len(expected)
    for epoch in np.arange(stream.count).reshape(2, -1).tolist():
        chains = [stream.row(index) for index in epoch]
        batch = pack_chains(chains, layout.length)
        trained = batch.weights > 0
        np.testing.assert_array_equal(np.sort(batch.targets[trained]), expected)
        np.testing.assert_array_equal(batch.tokens[trained] + 1, batch.targets[trained])
        if layout.packing:
            assert (~trained.all(1)).sum() <= 1
        else:
            assert {len(row) for row in chains} == {1}


def test_padding_is_known_from_lengths_and_not_from_a_value():
    batch = pack_chains([[np.array([5, 0, 6, 0]), np.array([0, 0])]], 6)
    assert batch.tokens.tolist() == [[5, 0, 6, 0, 0, 0]]
    assert batch.targets.tolist() == [[0, 6, 0, 0, 0, 0]]
    assert batch.weights.tolist() == [[1, 1, 1, 1, 0, 0]]
    assert batch.positions.tolist() == [[0, 1, 2, 0, 0, 0]]
    assert batch.mask.tolist() == [[3, 3, 3, 4, 5, 6]]


@given(st.integers(1, 300), st.integers(0, 2**64 - 1))
def test_permutations_are_permutations(count, key):
    assert sorted(shuffle.permute(i, count, key) for i in range(count)) == list(range(count))
    assert sorted(shuffle.permutation(count, key)) == list(range(count))


@pytest.mark.parametrize("lengths", [[9] * 2000, [16_001]], ids=["many documents", "one document"])
def test_the_shuffle_spans_all_the_data_and_is_new_for_each_epoch_and_seed(lengths):
    tokens = cache_of(numbered(lengths))
    orders = [np.arange(1000)]
    for seed, epoch in itertools.product(range(2), repeat=2):
        stream = TokenStream(tokens, RowLayout(16, shuffle_seed=seed), epochs=2)
        orders.append([stream.row(1000 * epoch + index)[0][0] for index in range(1000)])
    assert np.abs(np.corrcoef(orders) - np.eye(5)).max() < 0.15


def test_the_order_that_saved_positions_rely_on_has_not_changed():
    assert shuffle.mix(0) == 0xE220A8397B1DCDAF  # SplitMix64's first output from seed 0.
    stream = TokenStream(
        cache_of(numbered([3, 5, 2, 6])), RowLayout(4, shuffle_seed=7), epochs=10**9
    )
    assert listed(stream, [0, 1, 2, 10**9]) == [
        [[0, 1, 2], [8, 9], [10, 11]],
        [[11, 12, 13, 14, 15]],
        [[3, 4, 5, 6, 7]],
        [[14, 15], [0, 1, 2], [8, 9]],
    ]
    assert stream.cache.digest == "0e8d352a9a0d00ef"


@given(st.lists(st.tuples(st.integers(1, 30), st.integers(1, 9)), min_size=2, max_size=4))
def test_a_mixture_keeps_its_weights_and_each_sources_order(sizes_and_weights):
    sizes, weights = zip(*sizes_and_weights, strict=True)
    sources = [
        TokenStream(cache_of(numbered([2] * size, 100 * i)), RowLayout(1), 1)
        for i, size in enumerate(sizes)
    ]
    mixture, taken = Mixture(sources, weights), collections.defaultdict(list)
    for index in range(mixture.count):
        source, token = divmod(int(mixture.row(index)[0][0]), 100)
        taken[source].append(token // 2)
    for source, weight in enumerate(weights):
        assert taken[source] == list(range(len(taken[source])))
        assert abs(len(taken[source]) - mixture.count * weight / sum(weights)) < len(weights)
    assert any(len(taken[source]) == size for source, size in enumerate(sizes))


@pytest.mark.parametrize(("shape", "workers"), [((1, 1, 1), 1), ((2, 2, 2), 3), ((1, 4, 1), 2)])
def test_batches_do_not_depend_on_the_mesh_and_each_row_is_read_once(shape, workers):
    stream = TokenStream(cache_of(numbered([5] * 7)), RowLayout(4, shuffle_seed=0), 1)
    expected = pack_chains([*map(stream.row, range(7)), []], 4)
    reads, row = [], stream.row
    stream.row = lambda index: reads.append(index) or row(index)
    loader = Loader(stream, 4, 4, helpers.mesh(*shape), workers, requests=workers)
    batches = list(loader.batches(0, loader.batches_left(0)))
    for ours, field in zip(
        zip(*map(jax.tree.leaves, batches), strict=True), jax.tree.leaves(expected), strict=False
    ):
        np.testing.assert_array_equal(np.concatenate(ours), field)
    assert sorted(reads) == list(range(7))
