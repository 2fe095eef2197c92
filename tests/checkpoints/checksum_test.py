import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxtext.checkpoints.checksum import ordered_checksums
from tests import helpers

VALUES = np.random.default_rng(0).normal(size=(8, 4, 6)).astype(np.float32)


def of(values, spec=()):
    sharding = jax.NamedSharding(helpers.mesh(fsdp=4, tensor=2), jax.P(*spec))
    return ordered_checksums({"x": jax.device_put(values, sharding)})["x"]


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_an_ordered_checksum_is_the_same_on_any_mesh(dtype):
    specs = [(), ("fsdp",), (None, "fsdp", "tensor"), (("fsdp", "tensor"),)]
    assert len({of(VALUES.astype(dtype), spec) for spec in specs}) == 1


def test_an_ordered_checksum_changes_with_any_swap_or_flipped_bit():
    changed = [np.roll(VALUES, 2, axis) for axis in range(3)]
    for bit in range(32):
        changed.append(VALUES.copy())
        changed[-1].view(np.uint32)[bit % 8, 1, 2] ^= np.uint32(1 << bit)
    assert of(VALUES) not in set(map(of, changed))
