"""Draws have the odds that sorting the vocabulary gives."""

import jax
import numpy as np
import pytest

from maxtext.inference.sampling import Sampler, answer_key
from maxtext.models import hash_rng

DRAWS = 20_000
KEYS = hash_rng.fold_in(np.zeros(DRAWS, np.uint32), np.arange(DRAWS))
# The likeliest lie in different blocks, two are equal, and the very likeliest pads the table.
LOGITS = np.random.default_rng(0).normal(size=300).astype(np.float32)
LOGITS[[3, 140, 141, 270, 299]] = 5, 5.5, 4.5, 4.5, 7


def expected_odds(sampler):
    logits = LOGITS[: sampler.vocab_size].astype(np.float64)
    order = np.argsort(-logits, kind="stable")[: sampler.top_k or None]
    shares = np.exp((logits[order] - logits.max()) / (sampler.temperature or 1e-9))
    shares /= shares.sum()
    shares[shares.cumsum() - shares >= sampler.top_p] = 0
    odds = np.zeros(len(LOGITS))
    odds[order] = shares / shares.sum()
    return odds


@pytest.mark.parametrize(
    "keys",
    [(0, 0, 1), (1, 0, 1), (0.5, 0, 1), (1, 3, 1), (1, 0, 0.42), (2, 0, 0.6), (1, 20, 0.7)],
    ids=str,
)
def test_draws_have_the_right_odds_and_the_model_s_own_logprobs(keys):
    sampler = Sampler(*keys, vocab_size=290)
    tokens, logprobs = jax.jit(sampler)(np.tile(LOGITS, (DRAWS, 1)), KEYS)
    counts, odds = np.bincount(tokens, minlength=len(LOGITS)), expected_odds(sampler)
    assert not counts[odds == 0].any()
    assert (abs(counts - DRAWS * odds) <= 4.5 * np.sqrt(DRAWS * odds * (1 - odds)) + 1).all()
    whole = LOGITS - np.log(np.exp(LOGITS).sum())
    np.testing.assert_allclose(logprobs, whole[np.asarray(tokens)], atol=1e-5)


@pytest.mark.parametrize("keys", [(1e-30, 0, 1), (1e-50, 0, 1), (1, 0, 1e-50), (1, 5, 1e-50)])
def test_the_narrowest_draws_are_greedy(keys):
    assert (jax.jit(Sampler(*keys))(np.tile(LOGITS, (64, 1)), KEYS[:64])[0] == 299).all()


def test_a_row_with_a_logit_that_is_not_finite_gets_nan():
    logits = np.tile(LOGITS, (4, 1))
    logits[1:, 7] = np.nan, np.inf, -np.inf
    logprobs = jax.jit(Sampler(1, 0, 0.5))(logits, KEYS[:4])[1]
    assert np.isnan(logprobs).tolist() == [False, True, True, True]


def test_a_large_vocabulary_s_tail_keeps_its_share():
    logits = np.zeros((200, 151_936), np.float32)
    logits[:, 151_935] = np.log(151_935)  # Half of the odds.
    tokens = np.asarray(jax.jit(Sampler(1.0))(logits, KEYS[:200])[0])
    tail = tokens[tokens != 151_935]
    assert 75 < len(set(tail)) == len(tail) < 125
    assert abs(tail.mean() / 151_936 - 0.5) < 0.1


def test_each_part_of_an_answer_s_key_counts():
    assert len({answer_key(*map(int, parts)) for parts in np.ndindex(4, 4, 4, 4)}) == 4**4
