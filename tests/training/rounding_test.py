"""Stochastic rounding, and the update of bfloat16 weights."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from maxtext.models import hash_rng
from maxtext.training import rounding, step
from maxtext.training.optimizers import adam
from tests import helpers

GAP = 2**-7  # Between the bfloat16 values from 1 to 2.


@jax.jit
def rounded(x, key=0):
    like = {"w": x.astype(jnp.bfloat16)}
    return rounding.rounded_like({"w": x}, like, jnp.uint32(key))["w"].astype(jnp.float32)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("share", [0.01, 0.5, 0.9])
def test_a_value_goes_to_each_neighbour_in_proportion_to_its_nearness(sign, share):
    values = np.asarray(rounded(np.full((256, 256), sign * (1 + share * GAP), np.float32)))
    assert set(values.flat) == {sign, sign * (1 + GAP)}
    assert (values != sign).mean() == pytest.approx(share, rel=0.1, abs=0.002)


def test_what_bfloat16_holds_is_unchanged():
    x = np.array([0, 1, -1.5, 2.0**-100, np.inf, -np.inf, np.nan], np.float32)
    x = np.append(x, np.array([0x7FFFFFFF, 0xFFFFFFFF], np.uint32).view(np.float32))  # NaN too.
    np.testing.assert_array_equal(rounded(x), x)


def test_the_bits_follow_the_key_and_not_the_mesh():
    x = np.random.default_rng(0).normal(size=(256, 256)).astype(np.float32)
    sharding = jax.NamedSharding(helpers.mesh(fsdp=4, tensor=2), jax.P("fsdp", "tensor"))
    np.testing.assert_array_equal(rounded(jax.device_put(x, sharding)), rounded(x))
    assert (rounded(x, 1) != rounded(x)).mean() > 0.3


@pytest.mark.parametrize("make", [adam.adamw, adam.adam_pax])
def test_small_updates_and_slow_decay_add_up_as_in_float32(make):
    """Each update is a 78th of a gap, and the second moment loses a thousandth in a step."""

    def train(dtype):
        optimizer = make(adam.AdamConfig(lambda _: 1e-4, 0.9, 0.999, 1e-8, 0, 0, dtype))
        params = {"w": jnp.full(4096, 1.5, dtype)}

        def one(index, stored):
            grads = {"w": jnp.full(4096, jnp.where(index < 100, 1.0, 0.1))}
            key = hash_rng.fold_in(jnp.uint32(0), index)
            return step.apply_update(optimizer, 0.0, key, grads, stored[1], stored[0])

        params, state = jax.lax.fori_loop(0, 600, one, (params, optimizer.init(params)))
        nu = optax.tree.get(state, "nu")["w"]
        assert params["w"].dtype == nu.dtype == dtype
        return 1.5 - np.float32(params["w"]).mean(), np.float32(nu).mean()

    np.testing.assert_allclose(train("bfloat16"), train("float32"), rtol=0.03)
