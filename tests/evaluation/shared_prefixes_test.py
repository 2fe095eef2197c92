"""Sequences that share rows of forests each get what they would get alone."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from maxtext.commands.evaluate import likelihood
from maxtext.commands.evaluate.likelihood import Continuation
from maxtext.data import trees
from maxtext.data.shared_prefixes import Trie
from tests import helpers
from tests import huggingface as hf

SEQUENCES = st.lists(
    st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=9), min_size=1, max_size=30
)


def prefixes(sequences):
    return {tuple(own[:end]) for own in sequences for end in range(1, len(own) + 1)}


@given(SEQUENCES, st.integers(9, 40))
def test_each_sequence_is_a_path_of_one_row_which_has_no_prefix_twice(sequences, length):
    trie, seen = Trie(list(map(np.int32, sequences))), []
    assert trie.size == len(prefixes(sequences))
    for forest, slots in trie.rows(length):
        assert len(prefixes(sequences[index] for index in slots)) == len(forest.tokens) <= length
        for index, path in slots.items():
            assert forest.tokens[path].tolist() == sequences[index]
            assert forest.parents[path].tolist() == [-1, *path[:-1]]
        seen += slots
    assert sorted(seen) == list(range(len(sequences)))


@given(SEQUENCES, st.integers(1, 20), st.integers(1, 64), st.integers(1, 5), st.integers(1, 3))
def test_the_length_holds_any_sequence_and_a_shorter_one_would_cost_a_batch(
    sequences, usual, most, multiple, at_once
):
    trie, longest = Trie(list(map(np.int32, sequences))), max(map(len, sequences))
    length = trie.row_length(usual, most, multiple, at_once)
    assert length % multiple == 0
    assert longest <= length <= max(usual, most, longest + multiple - 1)

    def batches(length):
        return -(-len(list(trie.rows(length))) // at_once)

    assert length - multiple < longest or batches(length - multiple) > batches(length)


def test_rows_grow_until_a_long_prefix_is_seldom_repeated():
    trie = Trie([np.int32([7] * 300 + [number] * 40) for number in range(8, 108)])
    (row,) = trie.rows(trie.row_length(512, 8192, 32, 1))
    assert len(row.forest.tokens) == 300 + 100 * 40


def continuations():
    rng, found = np.random.default_rng(0), [Continuation(np.int32([5, 9]), 1)]  # One lone token.
    examples = rng.integers(10, 60, size=14)
    for _ in range(5):
        context = np.append(examples, rng.integers(10, 60, size=rng.integers(1, 9)))
        for count in 1, 1, 3, 4:
            found.append(Continuation(np.int32([*context, *rng.integers(3, size=count)]), count))
    # What one request scores is another's context, and a request comes twice.
    return [*found, Continuation(found[-1].tokens, 20), found[3]]


@pytest.mark.parametrize(
    ("source", "shape"),
    [
        (hf.FAMILIES["granite_moe"], (1,)),
        helpers.slow(hf.FAMILIES["gemma2"], (1, 2, 2, 2)),  # With a window, and capped logits.
    ],
    ids=["a mixture", "sharded"],
)
def test_a_tree_gives_what_its_paths_give(source, shape, monkeypatch):
    monkeypatch.setattr(likelihood, "_ON_A_CPU", likelihood._Sizes(32, 32, 8, 4))
    wanted = continuations()
    with jax.set_mesh(helpers.mesh()):
        _, model, params = hf.on_one_device(source)
        paths = trees.pack_forests([[trees.forest(own.tokens)] for own in wanted], 32)
        logits = np.asarray(jax.jit(lambda p: helpers.logits(model.output(p, paths)))(params))
    # The first is made the model's own choice, so that both answers occur.
    wanted[0].tokens[1] = logits[0, 1].argmax()
    with jax.set_mesh(mesh := helpers.mesh(*shape)):
        params = jax.device_put(
            params, jax.tree.map(lambda x: x.sharding, model.abstract_params(mesh))
        )
        found = likelihood.likelihoods(model, params, mesh, wanted)
    for (tokens, count), row, own in zip(wanted, logits, found, strict=True):
        scored, targets = row[len(tokens) - count : len(tokens)], tokens[-count:]
        logprobs = scored - np.log(np.exp(scored).sum(1, keepdims=True))
        assert own.logprob == pytest.approx(logprobs[np.arange(count), targets].sum(), abs=1e-4)
        assert own.is_greedy == (scored.argmax(1) == targets).all()
    assert {own.is_greedy for own in found} == {True, False}
