"""Flax's NNX. Every layer imports it from here, as some versions of JAX need help to import it."""

from maxtext import _compat

with _compat.pytree_registry():
    from flax import nnx

__all__ = ["nnx"]
