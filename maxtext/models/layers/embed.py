"""The embedding of tokens, or of positions."""

import jax

from maxtext.models.flax_nnx import nnx
from maxtext.models.layers.stored import StoredMatrix
from maxtext.models.weights import Role, Weight
from maxtext.parallel.axes import constrain


class Embed(nnx.Module):
    """Maps ids [B, T] to rows of its table, [B, T, E] in `dtype`."""

    def __init__(self, entries: int, width: int, role: Role, dtype: str, one_hot: bool) -> None:
        self.dtype, self.one_hot = dtype, one_hot
        self.embedding = nnx.Param(Weight((entries, width), ("vocab", "embed"), role, std=1.0))

    def __call__(self, ids: jax.Array) -> jax.Array:
        if isinstance(stored := self.embedding.get_value(), StoredMatrix):
            return stored.rows(ids).astype(self.dtype)
        # Gathered first. Left split by width, it would make XLA gather every device's tokens.
        table = constrain(self.embedding[...], "vocab", None)
        if self.one_hot:
            return jax.nn.one_hot(ids, len(table), dtype=self.dtype) @ table.astype(self.dtype)
        # Cast after the lookup: the gradient of a frequent token is then summed in full precision.
        return table[ids].astype(self.dtype)
