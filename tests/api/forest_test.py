"""`build_forest` and `token_logprobs`, as a user's own model and loop use them."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from hypothesis import given
from hypothesis import strategies as st

import maxtext
from maxtext_kernels import attention

WEIGHTED = st.lists(
    st.tuples(st.integers(0, 2), st.sampled_from([0, 1, -2])), min_size=1, max_size=6
)
SEQUENCES = WEIGHTED.map(
    lambda x: dict(zip(("tokens", "weights"), zip(*x, strict=True), strict=True))
)


def ancestors(batch, row, slot):
    return tuple(batch.tokens[row, j] for j in range(slot + 1) if slot < batch.mask[row, j])


@given(st.lists(st.lists(SEQUENCES, max_size=4), max_size=3))
def test_a_row_holds_each_prefix_once_with_the_sum_of_its_weights(rows):
    batch = maxtext.build_forest(rows, length=24, sequences=4)
    slots = np.tile(np.arange(24), (len(rows), 1))
    by_sequence = np.asarray(batch.by_sequence(slots))
    for row, sequences in enumerate(rows):
        weights = {}
        for number, own in enumerate(sequences):
            prefixes = [own["tokens"][: end + 1] for end in range(len(own["tokens"]))]
            for prefix, weight in zip(prefixes, (0, *own["weights"][1:]), strict=True):
                weights[prefix] = weights.get(prefix, 0) + weight
            counted = [x for x, w in zip(prefixes[1:], own["weights"][1:], strict=True) if w]
            places = by_sequence[row, number, : batch.sequence_lengths[row, number]]
            assert [ancestors(batch, row, slot) for slot in places] == counted
        held = {ancestors(batch, row, i): batch.weights[row, i] for i in range(len(weights))}
        assert held == weights
        assert not batch.weights[row, len(weights) :].any()


class Linen(nn.Module):
    @nn.compact
    def __call__(self, batch):
        x = nn.Embed(16, 8)(batch.tokens) + nn.Embed(8, 8)(batch.positions)
        q, k, v = (nn.DenseGeneral((2, 4))(x) for _ in range(3))
        x += attention(q, k, v, batch.mask).reshape(x.shape)
        return x, self.param("head", nn.initializers.normal(1.0), (8, 16))


def assert_same(actual, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-5), actual, expected)


def test_a_linen_model_on_a_forest_has_the_loss_and_gradient_of_its_sequences_alone():
    sequences = [[1, 2, 3, 4, 5], [1, 2, 3, 6, 7], [1, 2, 8, 9, 9], [3, 3, 3, 3, 3]]
    tree, apart = (maxtext.build_forest(x) for x in ([sequences], [[own] for own in sequences]))
    assert tree.tokens.shape == (1, 15)
    params = Linen().init(jax.random.key(0), tree)

    def tiled(params):
        hidden, head = Linen().apply(params, tree)
        logprobs = maxtext.token_logprobs((tree.at_sources(hidden), head), tree.targets)
        return (tree.weights * logprobs).sum(), tree.by_sequence(logprobs)[0, :, :4]

    def plain(params):
        hidden, head = Linen().apply(params, apart)
        every = jax.nn.log_softmax(hidden[:, :-1] @ head)
        logprobs = jnp.take_along_axis(every, apart.tokens[:, 1:, None], 2)[..., 0]
        return logprobs.sum(), logprobs

    assert_same(*(jax.jit(jax.value_and_grad(f, has_aux=True))(params) for f in (tiled, plain)))


@pytest.mark.parametrize("kind", [None, "Auto", "Explicit", "Manual"])
def test_token_logprobs_works_on_a_users_mesh(kind):
    rng = np.random.default_rng(0)
    hidden, head, signs = (np.float32(rng.normal(size=x)) for x in [(4, 5, 8), (8, 12), (4, 5)])
    targets = np.where(rng.random((4, 5)) < 0.3, -100, rng.integers(12, size=(4, 5)))

    def tiled(hidden, head, targets):
        return maxtext.token_logprobs((hidden, head), targets, targets >= 0, temperature=2.0)

    def plain(hidden, head, targets):
        every = jax.nn.log_softmax(hidden @ head / 2)
        return (every * jax.nn.one_hot(targets, 12)).sum(2)

    def with_gradient(function, hidden, head, targets, signs):
        def loss(hidden, head):
            return (function(hidden, head, targets) * signs).sum()

        return jax.jit(jax.value_and_grad(loss, (0, 1)))(hidden, head)

    expected, rows = with_gradient(plain, hidden, head, targets, signs), jax.P("data")
    with contextlib.ExitStack() as stack:
        if kind:
            types = (jax.sharding.AxisType["Auto" if kind == "Manual" else kind],) * 2
            stack.enter_context(jax.set_mesh(jax.make_mesh((2, 4), ("data", "tensor"), types)))
            hidden, targets, signs = jax.device_put((hidden, targets, signs), rows)
            head = jax.device_put(head, jax.P(None, "tensor"))
        if kind == "Manual":
            specs = rows, jax.P(), rows
            tiled = jax.shard_map(tiled, in_specs=specs, out_specs=rows, check_vma=False)
        assert_same(with_gradient(tiled, hidden, head, targets, signs), expected)


def test_a_target_that_is_no_token_gets_nan():
    logprobs = maxtext.token_logprobs((np.ones((1, 3, 2)), np.ones((2, 4))), [[-100, 3, 4]])
    np.testing.assert_allclose(logprobs, [[np.nan, np.log(1 / 4), np.nan]], rtol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (([[1, 2, 3]],), r"rows\[0\]\[0\] must be a list of one or more token ids"),
        (([["some text"]],), "token ids"),
        (([[[1, -1]]],), "token ids"),
        (([[[]]],), "one or more"),
        (("text",), "rows must be a list"),
        (([[{"tokens": [1, 2], "weights": [1]}]],), "must be 2 finite numbers"),
        (([[{"tokens": [1, 2], "labels": [1, 2]}]],), "labels"),
        (([[], [[1, 2], [1, 3]]], 2), r"rows\[1\] has 3 tokens, which is over length=2"),
        (([[[1], [2]]], 4, 1), "has 2 sequences"),
    ],
)
def test_build_forest_says_what_is_wrong(arguments, cause):
    with pytest.raises(maxtext.UserError, match=cause):
        maxtext.build_forest(*arguments)


@pytest.mark.parametrize(
    ("output", "targets", "cause"),
    [
        (np.zeros((2, 3, 9)), np.zeros((2, 3), int), "not logits"),
        ((np.zeros((2, 3, 4)), np.zeros((9, 4))), np.zeros((2, 3), int), "pass its transpose"),
        ((np.zeros((2, 3, 4)), np.zeros((4, 9))), np.zeros((2, 2), int), r"shape \[2, 3\]"),
        ((np.zeros((2, 3, 4)), np.zeros((4, 9))), np.zeros((2, 3)), "token ids"),
    ],
)
def test_token_logprobs_says_what_is_wrong(output, targets, cause):
    with pytest.raises(maxtext.UserError, match=cause):
        maxtext.token_logprobs(output, targets)
