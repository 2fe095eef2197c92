"""The state of a run: the step, the parameters and the optimizer's state."""

from collections.abc import Collection
from typing import Any, TypedDict

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding, PartitionSpec

from maxtext.models import params as trees
from maxtext.models.weights import Tree
from maxtext.parallel import shares

HOST_MEMORY = "pinned_host"


class State(TypedDict):
    """The training state, with the structure of the `items` tree in MaxText's checkpoints."""

    step: Any  # Updates made so far.
    params: Tree  # {"params": the model's tree}
    opt_state: Any


def model_params(state: State) -> Tree:
    """Returns the model's own parameter tree."""
    return state["params"]["params"]


def trained_part(params: Tree, trained: Collection[str] | None) -> Tree:
    """Returns what the optimizer sees of a model's parameters: {"params": those that are trained}.

    `trained` holds their paths. None means all.
    """
    return {"params": params if trained is None else trees.select(params, trained)}


def moment_sharding(param: jax.ShapeDtypeStruct, over_data: bool) -> NamedSharding:
    """Returns the sharding of a parameter's moments: its own, and with `over_data` ZeRO-1's."""
    if not over_data:
        return param.sharding
    spec = shares.split_further(param.shape, param.sharding.spec, ["data"])
    return NamedSharding(param.sharding.mesh, spec)


def abstract_state(
    params: Tree,
    optimizer: optax.GradientTransformation,
    trained: Collection[str] | None,
    offload: bool,
    over_data: bool = False,
) -> State:
    """Returns the shapes and shardings of the state, from those of the model's parameters.

    A leaf of the optimizer's state that mirrors a parameter, in its path and its shape, is sharded
    as that parameter. With `over_data` it is split among the copies of the model too, and with
    `offload` it lies in host memory. Any other leaf is replicated.
    """
    replicated = NamedSharding(jax.tree.leaves(params)[0].sharding.mesh, PartitionSpec())
    optimized = trained_part(params, trained)
    by_path = trees.flatten(optimized)

    def placed(keys: jax.tree_util.KeyPath, leaf: Any) -> jax.ShapeDtypeStruct:
        sharding, path = replicated, trees.mirrored_path(trees.path_of(keys), by_path)
        if path and by_path[path].shape == leaf.shape:
            sharding = moment_sharding(by_path[path], over_data)
            sharding = sharding.with_memory_kind(HOST_MEMORY) if offload else sharding
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    opt_state = jax.tree.map_with_path(placed, jax.eval_shape(optimizer.init, optimized))
    step = jax.ShapeDtypeStruct((), jnp.int32, sharding=replicated)
    return State(step=step, params={"params": params}, opt_state=opt_state)


def initial_state(
    abstract: State,
    params: Tree,
    optimizer: optax.GradientTransformation,
    trained: Collection[str] | None,
) -> State:
    """Returns the state before the first step, from the optimizer's own `init`, sharded."""
    wanted = abstract["step"], abstract["opt_state"]

    def init(params: Tree) -> Any:
        # The cast drops weak types, for which the step was not compiled.
        made = 0, optimizer.init(params)
        return jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), made, wanted)

    shardings = jax.tree.map(lambda like: like.sharding, wanted)
    step, opt_state = jax.jit(init, out_shardings=shardings)(trained_part(params, trained))
    return State(step=step, params={"params": params}, opt_state=opt_state)
