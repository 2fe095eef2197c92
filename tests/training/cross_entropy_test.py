import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxtext.data.batch import pack_chains
from maxtext.models.model import Output
from maxtext.training.losses import cross_entropy, tile_size
from maxtext.training.losses.logprobs import token_logprobs
from maxtext.training.objectives.base import StepContext
from maxtext.training.objectives.next_token import NextToken
from tests import helpers


def problem(vocab, tied):
    rng = np.random.default_rng(0)
    hidden = rng.standard_normal((8, 37, 16), np.float32)
    kernel = rng.standard_normal((vocab, 16) if tied else (16, vocab), np.float32)
    weights = rng.choice(np.float32([0, 1, 0.5, -1, -0.25]), (8, 37))
    return hidden, kernel, rng.integers(vocab, size=(8, 37), dtype=np.int32), weights


def whole(hidden, kernel, targets, weights, tied):
    logits = hidden @ (kernel.T if tied else kernel)
    logsumexp = jax.nn.logsumexp(logits, axis=-1)
    chosen = jnp.take_along_axis(logits, targets[..., None], -1)[..., 0]
    return jnp.sum(weights * (logsumexp - chosen + 0.01 * logsumexp**2)) / 3


def tiled(hidden, kernel, targets, weights, tied):
    return (
        cross_entropy.summed_loss(Output(hidden, kernel, tied), targets, weights, 0.01)["loss"] / 3
    )


def with_gradients(loss):
    return jax.jit(jax.value_and_grad(loss, (0, 1)), static_argnums=4)


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(tile_size, "TILE_LOGITS", 2000)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("shape", "vocab"), [((1, 1, 1), 212), ((2, 2, 2), 212), ((1, 2, 4), 212), ((1, 4, 2), 211)]
)
def test_tiles_give_the_loss_and_gradients_of_whole_logits(shape, vocab, tied):
    arrays = problem(vocab, tied)
    expected = with_gradients(whole)(*arrays, tied)
    with jax.set_mesh(helpers.mesh(*shape)):
        ours = with_gradients(tiled)(*arrays, tied)
        without_gradient = jax.jit(tiled, static_argnums=4)(*arrays, tied)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=2e-5, atol=2e-5)
    np.testing.assert_allclose(without_gradient, expected[0], rtol=2e-6)


@pytest.mark.parametrize(("shape", "tied"), [((1, 1, 1), True), ((2, 2, 2), False)])
def test_any_loss_of_the_token_logprobs_has_the_gradients_of_whole_logits(shape, tied):
    def preference(logprobs, weights):  # It is not linear in the tokens, and its signs differ.
        scores = (weights * logprobs).mean(1)
        return -jax.nn.log_sigmoid(scores[::2] - scores[1::2]).sum()

    def from_whole(hidden, kernel, targets, weights, tied):
        logprobs = jax.nn.log_softmax(hidden @ (kernel.T if tied else kernel))
        return preference(jnp.take_along_axis(logprobs, targets[..., None], -1)[..., 0], weights)

    def from_tiles(hidden, kernel, targets, weights, tied):
        return preference(token_logprobs(Output(hidden, kernel, tied), targets), weights)

    arrays = problem(212, tied)
    expected = with_gradients(from_whole)(*arrays, tied)
    with jax.set_mesh(helpers.mesh(*shape)):
        ours = with_gradients(from_tiles)(*arrays, tied)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(expected), strict=True):
        assert np.abs(b).max() > 0.01
        np.testing.assert_allclose(a, b, rtol=2e-5, atol=2e-6)


def test_next_token_divides_by_the_weights_without_their_signs():
    batch = pack_chains([[np.arange(9)]] * 2, 8)
    with jax.set_mesh(mesh := helpers.mesh()):
        model = helpers.model()
        sums = jax.jit(lambda *arrays: NextToken(model)(*arrays, StepContext()))
        params = model.initial_params(0, mesh)
        plain = sums(params, batch)
        signed = sums(params, batch.replace(weights=batch.weights * np.float32([[1], [-3]])))
    assert (plain.weight, signed.weight) == (16, 32)
    np.testing.assert_allclose(signed.loss, -plain.loss, rtol=1e-6)


@pytest.mark.parametrize("tied", [False, True])
def test_no_collective_inside_the_loop_has_the_size_of_the_vocabulary(tied):
    with jax.set_mesh(helpers.mesh(2, 2, 2)):
        program = with_gradients(tiled).lower(*problem(212, tied), tied).compile().as_text()
    collective = r" = (.*) (?:all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)\("
    inside, outside = [], []
    for computation in program.split("\n\n"):
        (outside if computation.startswith("ENTRY") else inside).extend(
            re.findall(collective, computation)
        )
    vocabulary = re.compile(r"\b(106|212)\b")
    assert inside
    assert not list(filter(vocabulary.search, inside))
    assert list(filter(vocabulary.search, outside))
