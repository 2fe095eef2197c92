"""Runs a recurrent layer under shard_map, with each device taking its own rows and heads.

A recurrence needs a whole row. So under context parallelism, an all-to-all gives each device all of
the tokens for some of the heads, as it does for attention.
"""

from collections.abc import Callable
from typing import Any

import jax

from maxtext.parallel import axes

HEAD_AXES = "tensor", "context"


def on_own_heads(
    function: Callable[[Any, Any, Any], jax.Array], tokens: Any, weights: Any, forest: Any
) -> jax.Array:
    """Returns `function(tokens, weights, forest)`, [B, T, heads, ...], run under shard_map.

    Args:
      function: treats each row and each head alone.
      tokens: a pytree of arrays, [B, T, heads, ...]. `HEAD_AXES` must divide their heads.
      weights: a pytree of arrays, [any, heads, ...].
      forest: a pytree of arrays, [B, T].
    """
    (rows,) = axes.spec(jax.tree.leaves(forest)[0].shape[:1], ["batch"])
    by_token = jax.P(rows, "context", "tensor")

    def run(tokens: Any, weights: Any, forest: Any) -> jax.Array:
        if axes.size("context") == 1:
            return function(tokens, weights, forest)
        whole_rows = jax.lax.all_to_all(tokens, "context", 2, 1, tiled=True)
        result = function(whole_rows, weights, forest)
        return jax.lax.all_to_all(result, "context", 1, 2, tiled=True)

    specs = by_token, jax.P(None, HEAD_AXES), jax.P(rows)
    sharded = jax.shard_map(run, in_specs=specs, out_specs=by_token, check_vma=False)
    return sharded(tokens, weights, forest)
