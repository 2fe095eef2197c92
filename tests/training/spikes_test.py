"""Which steps are spikes, and what skipping one leaves alone."""

import jax
import numpy as np
import optax
import pytest

from maxtext.training.optimizers import spikes

PARAMS = {"w": np.ones(3, np.float32)}


def skips(losses, norms, interval, deviations):
    """Whether each step is skipped. One that is must change neither weights nor moments."""
    optimizer = spikes.skipping_spikes(optax.adamw(0.1), interval, deviations)
    update, state, skipped = jax.jit(optimizer.update), optimizer.init(PARAMS), []
    for loss, norm in np.float32([losses, norms]).T:
        before = state.inner_state
        changes, state = update(PARAMS, state, PARAMS, value=loss, grad_norm=norm)
        skipped.append(bool(state.is_skipped))
        unchanged = jax.tree.leaves(jax.tree.map(np.array_equal, before, state.inner_state))
        assert set(unchanged) == {skipped[-1]} == {not np.any(changes["w"])}
    assert spikes.updates_made(state, None) == skipped.count(False)
    return skipped


@pytest.mark.parametrize(("interval", "deviations"), [(16, 2.0), (7, 0.5)])
def test_a_spike_is_measured_against_the_last_interval(interval, deviations):
    losses, norms = np.random.default_rng(0).lognormal(size=(2, 100))

    def is_spike(values, step):
        last = values[max(0, step - interval) : step]
        return values[step] > last.mean() + deviations * last.std(ddof=1)

    expected = [
        step + 1 >= interval // 2 and (is_spike(losses, step) or is_spike(norms, step))
        for step in range(100)
    ]
    assert 5 < sum(expected) < 70
    assert skips(losses, norms, interval, deviations) == expected


def test_skipping_begins_at_half_an_interval():
    assert skips(10.0 ** np.arange(6), [1] * 6, 10, 1.0) == [False] * 4 + [True] * 2


def test_norms_that_are_all_clipped_to_one_value_are_no_spikes():
    assert not any(skips(-np.arange(40), [0.7] * 40, 24, 0.0))
