"""Packing answers into forests loses and mixes nothing, and only their logits are made."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from maxtext.data import answers
from maxtext.data.answers import AnswerLayout, Scored
from maxtext.data.batch import LENGTHS, SLOTS
from maxtext.models.model import Output
from maxtext.training.losses.logprobs import token_logprobs
from tests import helpers


def tokens(least):
    """So few ids that answers often start alike, or are each other's start."""
    return st.lists(st.integers(0, 2), min_size=least, max_size=5)


GROUPS = st.lists(st.tuples(tokens(1), st.lists(tokens(0), min_size=1, max_size=3)), max_size=6)


def path_to(batch, row, slot):
    """The tokens that a slot sees, by the mask alone."""
    return [batch.tokens[row, j] for j in range(slot + 1) if slot < batch.mask[row, j]]


@given(GROUPS, st.sampled_from([(1, 6), (2, 3), (3, 2), (6, 1)]))
def test_each_token_of_an_answer_is_predicted_from_just_its_own_path(groups, shape):
    layout = AnswerLayout(*shape, 3, 5, 20, 4, 2, numbers=["number"], per_token=["ids"])
    batch, places = layout.pack(
        [
            [Scored([answers.after(prompt, x)], {"number": number, "ids": x}) for x in own]
            for number, (prompt, own) in enumerate(groups)
        ]
    )
    extras = batch.extras
    assert extras[answers.IS_ANSWER].sum() == sum(len(own) for _, own in groups)
    assert batch.tokens.shape[1] <= layout.longest
    for number, ((prompt, own), (row, first)) in enumerate(zip(groups, places, strict=True)):
        for at, answer in enumerate(own, first):
            assert extras[LENGTHS][row, at] == len(answer)
            assert extras["number"][row, at] == number
            assert extras["ids"][row, at, : len(answer)].tolist() == answer
            for count, slot in enumerate(extras[SLOTS][row, at, : len(answer)]):
                assert (batch.targets[row, slot], batch.weights[row, slot]) == (answer[count], 1)
                source = batch.sources[row, slot]
                assert path_to(batch, row, source) == prompt + answer[:count]
                assert batch.positions[row, source] == len(prompt) + count - 1


def test_what_starts_alike_is_in_a_row_once():
    system, layout = list(range(50)), AnswerLayout(1, 2, 2, 2, 64, 1, 64)
    groups = [[Scored([answers.after([*system, q], [7, x])]) for x in (8, 9)] for q in (1, 2)]
    assert layout.pack(groups).batch.tokens.shape == (1, 50 + 2 * (1 + 1 + 2))


@given(st.integers(1, 100_000))
def test_a_row_is_at_most_a_quarter_or_one_multiple_too_long(count):
    length = AnswerLayout(1, 1, 1, 1, 100_000, 64, 4).length_for(count)
    assert count <= length < count + max(64, count / 4) and length % 64 == 0


@pytest.mark.parametrize("shape", [{}, {"fsdp": 2, "tensor": 2, "context": 2}])
def test_skipping_the_logits_that_are_not_wanted_changes_no_others(shape):
    rng = np.random.default_rng(0)
    output = Output(rng.standard_normal((2, 400, 8), "f"), rng.standard_normal((8, 32), "f"), False)
    targets, factors = rng.integers(32, size=(2, 400)), rng.standard_normal((2, 400), "f")
    wanted = rng.random((2, 400)) < [
        [0.7],
        [0.0],
    ]  # Some devices then have several tiles, and some none.

    def plain(output):
        logprobs = jax.nn.log_softmax(helpers.logits(output))
        return jax.numpy.take_along_axis(logprobs, targets[..., None], 2)[..., 0] * wanted

    def with_gradient(function):
        values, backward = jax.vjp(function, output)
        return values, backward(factors)

    with jax.set_mesh(helpers.mesh(**shape)):
        ours = jax.jit(lambda: with_gradient(lambda x: token_logprobs(x, targets, wanted)))()
    expected = jax.jit(lambda: with_gradient(plain))()
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), ours, expected)
