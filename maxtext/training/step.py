"""The training step: sums the gradients, divides by the total weight, clips, and updates.

A replica is one data-parallel copy of the model: the devices at one index of the mesh's `data`
axis.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from maxtext.data.batch import Batch
from maxtext.models import hash_rng
from maxtext.models.layers.quantized import SCALE
from maxtext.models.params import flatten, merge
from maxtext.models.weights import Tree
from maxtext.parallel import axes, matmul
from maxtext.training import offload, rounding
from maxtext.training.balancing import Balancing, load_metrics
from maxtext.training.objectives.base import EPSILON, LossSums, Objective, StepContext
from maxtext.training.optimizers import spikes
from maxtext.training.state import State, model_params, moment_sharding, trained_part
from maxtext_kernels import cpu_rowwise

Metrics = dict[str, jax.Array]  # All are scalars, except the table of the experts' load.
# (state, batch, frozen, first_row). Under DiLoCo, `batch` is the step's rows from first_row on.
TrainStep = Callable[[State, Batch, Mapping[str, Tree], Any], tuple[State, Metrics]]
# Takes the place of a row's number in the rounding key, so that it differs from all dropout keys.
_ROUNDING_STREAM = 2**32 - 1


@dataclasses.dataclass(frozen=True)
class StepConfig:
    """The settings of the training step, apart from the objective and the optimizer.

    Attributes:
      steps: The total number of steps of the run, for `StepContext.progress`.
      learning_rate: The optimizer's schedule, which the step only reports.
      clip_norm: The gradient is clipped to this global norm; 0 for no clipping.
      microbatches: The number of gradient accumulation steps.
      offload_optimizer: Whether the optimizer's moments stay in host memory between steps.
      dropout_seed: The seed for dropout, and for the stochastic rounding of bfloat16 weights.
      trained: The paths of the parameters that are trained; None for all. The others have no
        gradient and no optimizer state.
      shard_optimizer: Whether each replica keeps only a share of the moments, and updates that
        share of the weights (ZeRO-1).
      grad_dtype: The dtype to which the mean gradient is rounded, before it is clipped.
      balancing: The rule that updates the routers' biases, in place of the optimizer.
    """

    steps: int
    learning_rate: optax.Schedule
    clip_norm: float = 0.0
    microbatches: int = 1
    offload_optimizer: bool = False
    dropout_seed: int = 0
    trained: frozenset[str] | None = None
    shard_optimizer: bool = False
    grad_dtype: str = "float32"
    balancing: Balancing = dataclasses.field(default_factory=Balancing)


def make_step(
    config: StepConfig,
    objective: Objective,
    optimizer: optax.GradientTransformation,
    abstract: State,
) -> jax.stages.Wrapped:
    """Returns the jitted `(state, batch, frozen) -> (state, metrics)`, which donates the state.

    `abstract` has the state's shapes and shardings. `frozen` holds the parameters of the job's
    frozen models, by name.
    """
    step = step_function(config, objective, optimizer, abstract)
    out_shardings = jax.tree.map(lambda leaf: leaf.sharding, (abstract, abstract["step"]))
    return jax.jit(step, out_shardings=out_shardings, donate_argnums=0)


def step_function(
    config: StepConfig,
    objective: Objective,
    optimizer: optax.GradientTransformation,
    abstract: State,
) -> TrainStep:
    """Returns the step before it is jitted."""
    weights = trained_part(model_params(abstract), config.trained)
    specs = jax.tree.map(lambda x: x.sharding.spec, weights)

    def own_share(tree: Tree) -> Tree:
        """Under ZeRO-1, shards the tree so that each replica has only the part that it updates."""
        if not config.shard_optimizer:
            return tree
        shares = jax.tree.map(lambda x: moment_sharding(x, over_data=True).spec, weights)
        return jax.lax.with_sharding_constraint(tree, shares)

    def train_step(
        state: State, batch: Batch, frozen: Mapping[str, Tree], first_row: Any = 0
    ) -> tuple[State, Metrics]:
        parts, grads = accumulate_gradients(
            config, objective, specs, state, batch, frozen, first_row
        )
        sums = jax.tree.map(lambda x: x.sum(0), parts)
        scale = 1 / (sums.weight + EPSILON)
        grads, raw_norm, clip = _clipped_mean(config, own_share(grads), scale)

        key = hash_rng.fold_in(jnp.uint32(config.dropout_seed), state["step"], _ROUNDING_STREAM)
        # Spike detection needs all clipped norms to be equal, which raw_norm * clip would not be.
        norm = jnp.minimum(raw_norm, config.clip_norm or jnp.inf)
        update = functools.partial(apply_update, optimizer, sums.loss * scale, key, grad_norm=norm)
        if config.offload_optimizer:
            update = functools.partial(offload.update_in_turns, update, abstract["opt_state"])
        trained = own_share(trained_part(model_params(state), config.trained))
        trained, opt_state = update(grads, state["opt_state"], trained)
        history = spikes.find(opt_state)
        is_skipped = history.is_skipped if history else False
        biases = config.balancing.moved_biases(model_params(state), sums.loads, is_skipped)
        params = merge(merge(state["params"], own_share(trained)), {"params": biases})

        metrics = {name: value * scale for name, value in sums.metrics.items()}
        for name, values in parts.microbatch_means.items():
            metrics[name] = (values / (parts.weight + EPSILON)).sum()
        updates_made = spikes.updates_made(state["opt_state"], state["step"])
        metrics |= {
            "loss": sums.loss * scale,
            "total_weights": sums.weight,
            "raw_grad_norm": raw_norm,
            "grad_norm": raw_norm * clip,
            "param_norm": _norm(_floats(params)),
            "current_learning_rate": jnp.asarray(config.learning_rate(updates_made)),
        }
        metrics |= load_metrics(sums.loads)
        if history:
            metrics[spikes.SKIPPED] = history.is_skipped.astype(jnp.float32)
        return State(step=state["step"] + 1, params=params, opt_state=opt_state), metrics

    return train_step


def accumulate_gradients(
    config: StepConfig,
    objective: Objective,
    specs: Tree,
    state: State,
    batch: Batch,
    frozen: Mapping[str, Tree],
    first_row: Any = 0,
) -> tuple[LossSums, Tree]:
    """Returns the objective's sums for each microbatch, and the float32 gradient of the total loss.

    Each replica adds up the gradients of its own microbatches, and the replicas' totals are added
    only once, at the end, because the `data` axis crosses the slow links between nodes. `specs` has
    the partition spec of each parameter that is trained.
    """
    params, step = model_params(state), state["step"]

    def loss(trained: Tree, batch: Batch, rows: jax.Array) -> tuple[jax.Array, LossSums]:
        keys = hash_rng.fold_in(jnp.uint32(config.dropout_seed), step, rows)
        context = StepContext(keys, step / config.steps, frozen)
        sums = objective(merge(params, trained["params"]), batch, context)
        return sums.loss, sums

    def gradients(microbatch: tuple[Batch, jax.Array]) -> tuple[Tree, LossSums]:
        grads, sums = jax.grad(loss, has_aux=True)(trained, *microbatch)
        return optax.tree.cast(grads, jnp.float32), sums

    def add(total: Tree, microbatch: tuple[Batch, jax.Array]) -> tuple[Tree, LossSums]:
        # Without the barrier, the TPU compiler tries to move reductions out of the loop, and fails.
        grads, sums = jax.lax.optimization_barrier(gradients(microbatch))
        return sharded_as_weights(optax.tree.add(total, grads)), sums

    def sharded_as_weights(grads: Tree) -> Tree:
        return jax.lax.with_sharding_constraint(grads, specs)

    def accumulate(rows: tuple[Batch, jax.Array]) -> tuple[Tree, LossSums]:
        # Of G microbatches, number j is rows j, j + G, ..., so no row moves between devices.
        parts = jax.tree.map(lambda x: _split_rows(x, -1, config.microbatches).swapaxes(0, 1), rows)
        return jax.lax.scan(add, optax.tree.zeros_like(trained, jnp.float32), parts)

    trained = trained_part(params, config.trained)
    whole = batch, first_row + jnp.arange(len(batch.tokens))
    # A pipeline's loop also accumulates gradients, and must not sum over replicas at every tick.
    has_copies_of_a_pipeline = axes.size("pipeline") > 1 and axes.size("data") > 1
    if config.microbatches == 1 and not has_copies_of_a_pipeline:
        grads, sums = gradients(whole)
        sums = jax.tree.map(lambda x: x[None], sums)
        if config.shard_optimizer:  # Otherwise XLA sends unsharded gradients between nodes.
            grads = sharded_as_weights(grads)
    elif axes.size("data") == 1:
        grads, sums = accumulate(whole)
    else:
        by_replica = jax.tree.map(lambda x: _split_rows(x, axes.size("data"), -1), whole)
        totals = axes.for_each("data", accumulate)(by_replica)
        grads, sums = jax.tree.map(lambda x: x.sum(0), totals)
    return sums, grads


def _split_rows(x: jax.Array, outer: int, inner: int) -> jax.Array:
    return x.reshape(outer, inner, *x.shape[1:])


def _clipped_mean(
    config: StepConfig, grads: Tree, scale: jax.Array
) -> tuple[Tree, jax.Array, jax.typing.ArrayLike]:
    """Returns the scaled and clipped gradient, its norm before clipping, and the clip factor."""
    if config.grad_dtype != "float32":  # XLA may remove two casts, but not reduce_precision.
        bits = jnp.finfo(config.grad_dtype)
        means = optax.tree.scale(scale, grads)
        grads = jax.tree.map(lambda x: jax.lax.reduce_precision(x, bits.nexp, bits.nmant), means)
        scale = jnp.ones_like(scale)
    raw_norm = _norm(grads) * scale
    clip = jnp.minimum(1, config.clip_norm / raw_norm) if config.clip_norm else 1.0
    return jax.tree.map(lambda grad: grad * (scale * clip), grads), raw_norm, clip


def apply_update(
    optimizer: optax.GradientTransformation,
    loss: jax.Array,
    rounding_key: jax.Array,
    grads: Tree,
    opt_state: Any,
    params: Tree,
    **measured: jax.Array,
) -> tuple[Tree, Any]:
    """Returns the parameters and the optimizer's state after one update.

    Transformations that take extra arguments get the mean loss as `value`, and the keywords in
    `measured`. With bfloat16 weights the optimizer computes in float32, and its results are rounded
    stochastically.
    """

    def updated(params: Any, opt_state: Any) -> tuple[Any, Any]:
        update = optax.with_extra_args_support(optimizer).update
        changes, new_state = update(grads, opt_state, params, value=loss, **measured)
        return optax.apply_updates(params, changes), new_state

    stored = params, opt_state
    if rounding.is_needed(params):
        return rounding.rounded_like(updated(*rounding.widened(stored)), stored, rounding_key)
    new_params, new_state = updated(*stored)
    return new_params, optax.tree.cast_like(new_state, opt_state)


def _floats(params: Tree) -> Tree:
    """Returns the parameters without QLoRA's quantised matrices and their scales."""
    leaves = flatten(params)
    return {k: x for k, x in leaves.items() if k + SCALE not in leaves and not k.endswith(SCALE)}


def _norm(tree: Tree) -> jax.Array:
    if matmul.on_single_cpu():  # XLA's reductions are several times slower there than this kernel.
        return jnp.sqrt(sum(map(cpu_rowwise.sum_of_squares, jax.tree.leaves(tree))))
    return optax.tree.norm(optax.tree.cast(tree, jnp.float32))
