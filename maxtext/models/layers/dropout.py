"""Dropout whose masks depend on the row, the layer and the site, not on the mesh or the API."""

import enum

import jax
import jax.numpy as jnp
from flax import struct

from maxtext.models import hash_rng


class Site(enum.IntEnum):
    """Where dropout is applied. The numbers are folded into its keys, so they never change."""

    EMBEDDING = 0
    MLP = 1
    BLOCK = 2
    OUTPUT = 3


@struct.dataclass
class Dropout:
    """Dropout with explicit keys, one for each row."""

    keys: jax.Array | None  # uint32 [B]; None switches dropout off.
    rate: float = struct.field(pytree_node=False)

    def fold_in(self, number: jax.Array | int) -> "Dropout":
        """Returns dropout with independent keys for each number."""
        if self.keys is None:
            return self
        return Dropout(hash_rng.fold_in(self.keys, number), self.rate)

    def __call__(self, x: jax.Array, site: Site) -> jax.Array:
        """Drops features of x, [B, T, features]. As in MaxText, a row's tokens share one mask."""
        keys = self.fold_in(int(site)).keys
        if keys is None:
            return x
        bits = hash_rng.bits(keys[:, None, None], jnp.arange(x.shape[-1], dtype=jnp.uint32))
        return jnp.where(bits >= jnp.uint32(self.rate * 2**32), x / (1 - self.rate), 0)
