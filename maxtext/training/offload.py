"""Updates the parameters while the optimizer's moments stay in host memory."""

from collections.abc import Callable
from typing import Any

import jax

from maxtext.models import params as trees
from maxtext.models.weights import Tree
from maxtext.training.state import HOST_MEMORY

# (gradients, optimizer state, parameters) -> (new parameters, new optimizer state)
Update = Callable[[Tree, Any, Tree], tuple[Tree, Any]]


def update_in_turns(
    update: Update, abstract: Any, grads: Tree, opt_state: Any, params: Tree
) -> tuple[Tree, Any]:
    """Returns what `update` does, with one weight's moments on the device at a time.

    A barrier lets each weight's moments come only once the previous weight's have gone back. XLA
    would otherwise fetch them all at once, and need as much memory as if they had stayed.

    Every turn calls the whole update, and keeps the results of one weight; the compiler removes
    the rest. So this is exact for any optimizer, even one that mixes the weights' gradients.
    `abstract` has the shardings of `opt_state`.
    """
    update, stored = jax.jit(update), trees.leaves_by_path(opt_state)  # It is traced only once.
    owned: dict[str, list[str]] = {path: [] for path in trees.flatten(params)}
    for name, like in trees.leaves_by_path(abstract).items():
        if like.sharding.memory_kind == HOST_MEMORY and (path := trees.mirrored_path(name, owned)):
            owned[path].append(name)

    def moved(leaves: trees.Leaves, names: list[str], space: Any) -> trees.Leaves:
        return {name: jax.device_put(leaves[name], space) for name in names}

    def as_state(leaves: trees.Leaves) -> Any:
        return jax.tree.map_with_path(lambda keys, _: leaves[trees.path_of(keys)], opt_state)

    offloaded = [name for names in owned.values() for name in names]
    unordered = stored | moved(stored, offloaded, jax.memory.Space.Device)
    new_params: trees.Leaves = {}
    new_state: trees.Leaves = {}
    previous: Any = grads  # The first weight's moments wait for the backward pass.
    for path, names in owned.items():
        own, previous = jax.lax.optimization_barrier(({x: stored[x] for x in names}, previous))
        if new_params:
            new_state |= previous
        else:
            grads = previous
        state = as_state(unordered | moved(own, names, jax.memory.Space.Device))
        updated_params, updated_state = update(grads, state, params)
        updated = trees.leaves_by_path(updated_state)
        new_params[path] = trees.subtree(updated_params, path)
        previous = moved(updated, names, jax.memory.Space.Host)
    # What was never offloaded, such as a counter, is the same in every turn.
    return trees.unflatten(new_params), as_state(updated | new_state | previous)
