"""The state of a run, and the step that advances it."""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import NamedSharding, PartitionSpec

from maxtext.data.batch import Batch
from maxtext.models import hash_rng
from maxtext.models.weights import Tree
from maxtext.training.objectives import EPSILON, Given, Objective, Outcome
from maxtext.training.optimizer import OptimizerConfig, make_optimizer

Metrics = dict[str, jax.Array]


class State(TypedDict):
    """The `items` tree of MaxText's checkpoints."""

    step: jax.Array  # Updates made so far.
    params: Tree  # {"params": the model's tree}
    opt_state: Any


@dataclasses.dataclass(frozen=True)
class StepConfig:
    optimizer: OptimizerConfig
    clip_norm: float  # 0: no clipping.
    microbatches: int
    offload_optimizer: bool
    dropout_seed: int
    steps: int
    trained: str = ""  # A pattern of paths. The other parameters have no gradient and no moments.

    def trained_part(self, params: Tree) -> Tree:
        leaves = flatten_dict(params, sep="/").items()
        return unflatten_dict({k: v for k, v in leaves if re.search(self.trained, k)}, sep="/")


def _with(params: Tree, part: Tree) -> Tree:
    return unflatten_dict(flatten_dict(params) | flatten_dict(part))


def initial_state(abstract: State, params: Tree) -> State:
    """Both optimizers start from zeros, and placing those needs no compiled program."""

    def zeros(like: jax.ShapeDtypeStruct) -> jax.Array:
        shape = like.sharding.shard_shape(like.shape)
        return jax.make_array_from_callback(
            like.shape, like.sharding, lambda _: np.zeros(shape, like.dtype)
        )

    step, opt_state = jax.tree.map(zeros, (abstract["step"], abstract["opt_state"]))
    return State(step=step, params={"params": params}, opt_state=opt_state)


def abstract_state(config: StepConfig, params: Tree) -> State:
    """The shapes and shardings of the state, from those of the model's parameters."""
    mesh = jax.tree.leaves(params)[0].sharding.mesh
    scalar = NamedSharding(mesh, PartitionSpec())
    trained = config.trained_part({"params": params})

    def placed(leaf: Any, sharding: NamedSharding, offload: bool) -> jax.ShapeDtypeStruct:
        sharding = sharding.with_memory_kind("pinned_host") if offload else sharding
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    def place(part: Any) -> Any:
        if not isinstance(part, dict):  # A counter.
            return placed(part, scalar, False)
        return jax.tree.map(
            lambda moment, param: placed(moment, param.sharding, config.offload_optimizer),
            part,
            trained,
        )

    shapes = jax.eval_shape(make_optimizer(config.optimizer).init, trained)
    opt_state = jax.tree.map(place, shapes, is_leaf=lambda x: isinstance(x, dict))
    return State(step=place(np.int32(0)), params={"params": params}, opt_state=opt_state)


def make_step(config: StepConfig, objective: Objective, abstract: State) -> jax.stages.Wrapped:
    """Returns `(state, batch, frozen) -> (state, metrics)`, which consumes the state."""
    optimizer = make_optimizer(config.optimizer)

    def train_step(state: State, batch: Batch, frozen: Tree | None = None) -> tuple[State, Metrics]:
        params, opt_state = state["params"], state["opt_state"]
        outcome, grads = _summed_gradients(config, objective, params, batch, state["step"], frozen)
        scale = 1 / (outcome.weight + EPSILON)
        raw_norm = _norm(grads) * scale
        clip = jnp.minimum(1, config.clip_norm / raw_norm) if config.clip_norm else 1.0
        grads = jax.tree.map(lambda grad: grad * (scale * clip), grads)

        update = _update_in_turns if config.offload_optimizer else _update
        trained, opt_state = update(optimizer, grads, opt_state, config.trained_part(params))
        params = _with(params, trained)

        metrics = {name: value * scale for name, value in outcome.metrics.items()} | {
            "z_loss": outcome.z_loss,
            "loss": outcome.loss * scale,
            "total_weights": outcome.weight,
            "raw_grad_norm": raw_norm,
            "grad_norm": raw_norm * clip,
            "param_norm": _norm(params),
            "current_learning_rate": config.optimizer.schedule(state["step"]),
        }
        return State(step=state["step"] + 1, params=params, opt_state=opt_state), metrics

    out_shardings = jax.tree.map(lambda leaf: leaf.sharding, (abstract, abstract["step"]))
    return jax.jit(train_step, out_shardings=out_shardings, donate_argnums=0)


def _update(
    optimizer: optax.GradientTransformation, grads: Tree, opt_state: Any, params: Tree
) -> tuple[Any, Any]:
    updates, new_state = optimizer.update(grads, opt_state, params)
    # The update is made in float32 whatever the moments are stored in.
    return optax.apply_updates(params, updates), optax.tree.cast_like(new_state, opt_state)


def _update_in_turns(
    optimizer: optax.GradientTransformation, grads: Tree, opt_state: Any, params: Tree
) -> tuple[Any, Any]:
    """For moments on the host. Each weight's come only once the last one's have gone back: XLA
    would bring them all at once, and then need as much memory as if they had stayed."""

    def each_moment(function: Callable[..., Any], *trees: Any) -> Any:
        """Counters are taken from the first tree."""
        return jax.tree.map(
            lambda *parts: function(*parts) if isinstance(parts[0], dict) else parts[0],
            *trees,
            is_leaf=lambda part: isinstance(part, dict),
        )

    def move(state: Any, space: Any) -> Any:
        return each_moment(lambda moments: jax.device_put(moments, space), state)

    states, earlier = list[Any](), grads
    for path in flatten_dict(params):

        def pick(tree: Tree, path: tuple[str, ...] = path) -> Tree:
            return unflatten_dict({path: flatten_dict(tree)[path]})

        state, earlier = jax.lax.optimization_barrier((each_moment(pick, opt_state), earlier))
        if states:
            states[-1] = earlier
        else:
            grads = earlier
        weight, state = _update(
            optimizer, pick(grads), move(state, jax.memory.Space.Device), pick(params)
        )
        params, earlier = _with(params, weight), move(state, jax.memory.Space.Host)
        states.append(earlier)
    return params, each_moment(lambda *parts: functools.reduce(_with, parts), *states)


def _norm(tree: Tree) -> jax.Array:
    return optax.tree.norm(optax.tree.cast(tree, jnp.float32))


def _summed_gradients(
    config: StepConfig,
    objective: Objective,
    params: Tree,
    batch: Batch,
    step: jax.Array,
    frozen: Tree | None,
) -> tuple[Outcome, Tree]:
    def loss(trained: Tree, batch: Batch, rows: jax.Array) -> tuple[jax.Array, Outcome]:
        keys = hash_rng.fold_in(jnp.uint32(config.dropout_seed), step, rows)
        outcome = objective(
            _with(params, trained)["params"], batch, Given(keys, step / config.steps, frozen)
        )
        # MaxText logs this one as the sum of the microbatches' means.
        return outcome.loss, outcome._replace(z_loss=outcome.z_loss / (outcome.weight + EPSILON))

    def gradients(microbatch: tuple[Batch, jax.Array]) -> tuple[Outcome, Tree]:
        grads, outcome = jax.grad(loss, has_aux=True)(config.trained_part(params), *microbatch)
        return outcome, optax.tree.cast(grads, jnp.float32)

    whole = batch, jnp.arange(len(batch.tokens))
    if config.microbatches == 1:
        return gradients(whole)
    # Microbatch j is rows j, j + G, ..., so each device keeps the rows that it holds.
    parts = jax.tree.map(
        lambda x: x.reshape(-1, config.microbatches, *x.shape[1:]).swapaxes(0, 1), whole
    )
    gradients = jax.jit(gradients)  # Traced once for both of its uses.
    shapes = jax.eval_shape(gradients, jax.tree.map(lambda x: x[0], parts))
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)

    def add(sums: Any, microbatch: tuple[Batch, jax.Array]) -> tuple[Any, None]:
        # Without the barrier, the TPU compiler tries to move reductions out of the loop, and fails.
        return optax.tree.add(sums, jax.lax.optimization_barrier(gradients(microbatch))), None

    return jax.lax.scan(add, zeros, parts)[0]
