"""DiLoCo: replicas train independently, and an outer optimizer combines them every few steps.

The state's `params` are the outer weights, so evaluation, export and loading need no special case.
Everything else is in its `opt_state`. A step runs up to three programs: the inner step, in which
the replicas do not communicate; the mean of their metrics; and, when it is due, an exchange of
weights.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding

from maxtext.data.batch import Batch
from maxtext.models import hash_rng
from maxtext.models.params import Stacking, flatten, merge, select, unflatten
from maxtext.models.weights import LAYER_AXIS, Tree
from maxtext.parallel import axes
from maxtext.training import rounding
from maxtext.training.objectives.base import EPSILON
from maxtext.training.state import State
from maxtext.training.step import Metrics, TrainStep

AXIS = "diloco"
_ROUNDING_STREAM = 2**32 - 2  # Beside the inner step's.
# A fragment: the paths of its weights, each with the stacked layers that it has, or None for all.
_Parts = dict[str, np.ndarray | None]


@dataclasses.dataclass(frozen=True)
class DilocoConfig:
    """When the replicas are synchronised, and how.

    Attributes:
      interval: The steps from one fragment's outer update to the next fragment's.
      learning_rate: The learning rate of the outer optimizer, which is SGD with Nesterov momentum.
      momentum: The momentum of the outer optimizer.
      fragments: The number of parts of the weights that are synchronised in turn. With more than
        one, the first has the weights outside the layers, and the others divide the layers.
      sequential: Whether a fragment has consecutive layers, and not interleaved ones.
      delay: The steps from a fragment's outer update until the replicas receive it.
      kept: The fraction of its own weights that a replica keeps when it receives the update.
    """

    interval: int
    learning_rate: float
    momentum: float
    fragments: int = 1
    sequential: bool = False
    delay: int = 0
    kept: float = 0.0

    @property
    def period(self) -> int:
        """The steps in which every fragment has one outer update."""
        return self.interval * self.fragments

    def due(self, steps_made: int) -> int | None:
        """Returns the fragment whose outer update follows so many steps, if there is one."""
        turn, since = divmod(steps_made, self.interval)
        return turn % self.fragments if turn > 0 and not since else None

    def fragment_of(self, layer: int | None, layers: int) -> int:
        """Returns the fragment of one of so many layers, or with None of the other weights."""
        if layer is None or self.fragments == 1:
            return 0
        others = self.fragments - 1
        return 1 + (layer * others // layers if self.sequential else layer % others)


class Replicas(NamedTuple):
    """The `opt_state` of a run with N replicas.

    Attributes:
      weights: {"params": each replica's copy of those that are trained}, each [N, ...].
      inner: the state of each one's optimizer, likewise.
      seen: float32 [N, fragments], the tokens or pairs trained on since each was last combined.
      momentum: of the outer optimizer, in float32.
    """

    weights: Tree
    inner: Any
    seen: Any
    momentum: Tree


def abstract_state(config: DilocoConfig, single: State, trained: Tree) -> State:
    """Returns the shapes and shardings of the state, from those of a run without DiLoCo.

    `trained` is the `trained_part` of its parameters.
    """

    def for_each(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        sharding = x.sharding.update(spec=jax.P(AXIS, *x.sharding.spec))
        return x.update(shape=(axes.size(AXIS), *x.shape), sharding=sharding)

    seen = single["step"].update(shape=(config.fragments,), dtype=jnp.float32)
    weights, inner, seen = jax.tree.map(for_each, (trained, single["opt_state"], seen))
    momentum = jax.tree.map(lambda x: x.update(dtype=jnp.float32), trained)
    return single | {"opt_state": Replicas(weights, inner, seen, momentum)}


def initial_replicas(
    abstract: Replicas, optimizer: optax.GradientTransformation, trained: Tree
) -> Replicas:
    """Returns replicas that all start from these weights, with fresh optimizers."""

    def spread(x: Any, like: jax.ShapeDtypeStruct) -> jax.Array:
        return jnp.broadcast_to(jnp.asarray(x, like.dtype), like.shape)

    def init(trained: Tree) -> Replicas:
        made = Replicas(trained, optimizer.init(trained), 0, optax.tree.zeros_like(trained))
        return jax.tree.map(spread, made, abstract)

    return jax.jit(init, out_shardings=_shardings(abstract))(trained)


def make_inner_step(single_step: TrainStep, abstract: State) -> jax.stages.Wrapped:
    """Returns the jitted step of all replicas, each on its own rows. Its metrics are [N, ...]."""
    count = axes.size(AXIS)

    def train_step(state: State, batch: Batch, frozen: Mapping[str, Tree]) -> tuple[State, Metrics]:
        def in_replica(weights: Tree, inner: Any, rows: Batch) -> Any:
            own = State(step=state["step"], params=merge(state["params"], weights), opt_state=inner)
            own, metrics = single_step(own, rows, frozen, axes.index(AXIS) * len(rows.tokens))
            return select(own["params"], flatten(weights)), own["opt_state"], metrics

        old: Replicas = state["opt_state"]
        rows = jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:]), batch)
        weights, inner, metrics = axes.for_each(AXIS, in_replica)(old.weights, old.inner, rows)
        seen = old.seen + metrics["total_weights"][:, None]
        replicas = Replicas(weights, inner, seen, old.momentum)
        return state | {"step": state["step"] + 1, "opt_state": replicas}, metrics

    by_replica = NamedSharding(abstract["step"].sharding.mesh, jax.P(AXIS))
    return jax.jit(train_step, out_shardings=(_shardings(abstract), by_replica), donate_argnums=0)


class Exchange:
    """All communication between the replicas. It is called after each inner step."""

    def __init__(self, config: DilocoConfig, stacking: Stacking, abstract: State) -> None:
        self._config, self._stacking = config, stacking
        options = {"out_shardings": _shardings(abstract), "static_argnums": 1, "donate_argnums": 0}
        self.update_outer = jax.jit(self._update_outer, **options)
        self.update_replicas = jax.jit(self._update_replicas, **options)
        self.mean_metrics = jax.jit(_mean_metrics, out_shardings=abstract["step"].sharding)

    def __call__(self, step: int, state: State, metrics: Metrics) -> tuple[State, Metrics]:
        """Returns the state after whatever is due, and the metrics of all replicas together."""
        if (fragment := self._config.due(step + 1)) is not None:
            state = self.update_outer(state, fragment)
        if (fragment := self._config.due(step + 1 - self._config.delay)) is not None:
            state = self.update_replicas(state, fragment)
        return state, self.mean_metrics(metrics)

    def _update_outer(self, state: State, fragment: int) -> State:
        """Runs the outer optimizer, whose gradient is the outer weights minus the replicas' mean.

        That mean weights each replica by its tokens, as data parallelism would.
        """
        config, replicas = self._config, state["opt_state"]
        parts, shares = self._parts(fragment, replicas), _shares(replicas.seen[:, fragment])
        outer, old_momentum = (_read(x, parts) for x in (state["params"], replicas.momentum))
        momentum, moved = {}, {}
        for path, copies in rounding.widened(_read(replicas.weights, parts, 1)).items():
            weight = outer[path].astype(jnp.float32)
            gradient = _weighted_sum(shares, weight - copies)
            momentum[path] = gradient + config.momentum * old_momentum[path]
            change = gradient + config.momentum * momentum[path]
            moved[path] = weight - config.learning_rate * change
        replicas = replicas._replace(
            seen=replicas.seen.at[:, fragment].set(0),
            momentum=_written(replicas.momentum, parts, momentum),
        )
        params = _written(state["params"], parts, _rounded(moved, outer, state))
        return state | {"params": params, "opt_state": replicas}

    def _update_replicas(self, state: State, fragment: int) -> State:
        """Gives each replica the outer weights. It keeps its optimizer's moments."""
        kept, replicas = self._config.kept, state["opt_state"]
        parts = self._parts(fragment, replicas)
        own, outer = _read(replicas.weights, parts, 1), _read(state["params"], parts)
        mixed = jax.tree.map(
            lambda a, b: kept * a + (1 - kept) * b, *rounding.widened((own, outer))
        )
        weights = _written(replicas.weights, parts, _rounded(mixed, own, state), 1)
        return state | {"opt_state": replicas._replace(weights=weights)}

    def _parts(self, fragment: int, replicas: Replicas) -> _Parts:
        layers = sum(len(stack.layers) for stack in self._stacking.stacks)
        fragment_of = functools.partial(self._config.fragment_of, layers=layers)
        parts: _Parts = {}
        for path in flatten(replicas.momentum):
            at = self._stacking.locate(path)
            is_in = [fragment_of(layer) == fragment for layer in (at.layers if at else [None])]
            if any(is_in):
                parts[path] = None if all(is_in) else np.flatnonzero(is_in)
        return parts


def _index(layers: np.ndarray | None, leading_axes: int) -> Any:
    return ... if layers is None else (*[slice(None)] * (leading_axes + LAYER_AXIS), layers)


def _read(tree: Tree, parts: _Parts, leading_axes: int = 0) -> dict[str, jax.Array]:
    leaves = flatten(tree)
    return {path: leaves[path][_index(layers, leading_axes)] for path, layers in parts.items()}


def _written(tree: Tree, parts: _Parts, values: Tree, leading_axes: int = 0) -> Tree:
    leaves = flatten(tree)
    for path, layers in parts.items():
        leaves[path] = leaves[path].at[_index(layers, leading_axes)].set(values[path])
    return unflatten(leaves)


def _rounded(values: Tree, like: Tree, state: State) -> Tree:
    key = hash_rng.fold_in(jnp.uint32(0), state["step"], _ROUNDING_STREAM)
    return rounding.rounded_like(values, like, key)


def _mean_metrics(metrics: Metrics) -> Metrics:
    """Returns the means by tokens, but sums the tokens and the tables. It adds each one's loss."""
    shares = _shares(metrics["total_weights"])
    means = {name: _weighted_sum(shares, x) for name, x in metrics.items() if x.ndim == 1}
    sums = {name: x.sum(0) for name, x in metrics.items() if x.ndim > 1 or name == "total_weights"}
    return means | sums | {f"loss_island_{i}": loss for i, loss in enumerate(metrics["loss"])}


def _shares(weights: jax.Array) -> jax.Array:
    return (weights + EPSILON) / (weights + EPSILON).sum()


def _weighted_sum(shares: jax.Array, x: jax.Array) -> jax.Array:
    """Sums over the first axis without a matmul, which an accelerator would round to fewer bits."""
    return (shares.reshape(-1, *[1] * (x.ndim - 1)) * x).sum(0)


def _shardings(abstract: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, abstract)
