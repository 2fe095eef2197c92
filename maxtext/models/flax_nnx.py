"""Flax's NNX, for all layers to import.

Flax 0.12.12 asks a private table of JAX which types are pytrees. JAX 0.12.2 has removed it, so
NNX cannot be imported there unless something answers in its place.
"""

import jax
from jax._src import tree_util


class _PytreeTypes:
    def __contains__(self, kind: type) -> bool:
        return jax.tree_util.is_tree_node(kind)


vars(tree_util).setdefault("_registry", _PytreeTypes())

from flax import nnx  # noqa: E402

__all__ = ["nnx"]
