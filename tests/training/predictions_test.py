"""Tiled logits tell which targets are the likeliest token, as whole logits do."""

import jax
import numpy as np
import pytest

from maxtext.models.model import Output
from maxtext.training.losses import predictions, tile_size
from tests import helpers


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 2, 2)])
def test_they_are_those_of_whole_logits_and_the_first_of_equals_wins(shape, monkeypatch):
    rng = np.random.default_rng(0)
    hidden, kernel = (rng.standard_normal(s, np.float32) for s in [(2, 9, 8), (8, 52)])
    hidden[:, :2] = 0  # All of these slots' logits are equal.
    output = Output(hidden, kernel, False, 0.0)
    logits = helpers.logits(output)
    targets = np.where(rng.random((2, 9)) < 0.5, logits.argmax(-1), rng.integers(52, size=(2, 9)))
    targets[:, :2] = 0, 40
    weights = rng.choice(np.float32([0, 1, -0.5]), (2, 9))

    def both(output):
        sums = predictions.summed(output, targets, weights, 0.0)
        return *predictions.per_token(output, targets), sums

    monkeypatch.setattr(tile_size, "TILE_LOGITS", 300)
    with jax.set_mesh(helpers.mesh(*shape)):
        logprobs, is_greedy, sums = jax.jit(both)(output)
    expected = np.take_along_axis(jax.nn.log_softmax(logits), targets[..., None], -1)[..., 0]
    np.testing.assert_allclose(logprobs, expected, atol=1e-5)
    np.testing.assert_array_equal(is_greedy, logits.argmax(-1) == targets)
    assert sums["correct"] == (abs(weights) * is_greedy).sum()
    np.testing.assert_allclose(sums["loss"], -(weights * expected).sum(), rtol=1e-5)
