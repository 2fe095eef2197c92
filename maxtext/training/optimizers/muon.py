"""Muon for the blocks' matrices, and Nesterov's AdamW for all other weights.

The update and the state's tree are those of `optax.contrib.muon`, which MaxText uses. That does not
know how a matrix is sharded, so `newton_schulz` takes the place of its iteration.
"""

import collections
import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

from maxtext.models import params as trees
from maxtext.models.model import Model
from maxtext.models.weights import LAYER_AXIS, Role, Weight, without_layer_axis
from maxtext.training.optimizers import adam, newton_schulz
from maxtext.training.state import moment_sharding

_ROLES = Role.MATRIX, Role.ADAPTER, Role.EXPERTS, Role.ROUTER


@dataclasses.dataclass(frozen=True)
class MuonConfig:
    """The hyperparameters of Muon.

    Attributes:
      others: for the weights that are not matrices. Its rate, `eps` and `mu_dtype` hold for all.
      beta: the decay of the momentum.
      weight_decay: decoupled, of the matrices.
      consistent_rms: of each matrix's update. None scales it by sqrt(max(1, outputs / inputs)).
      stack_layers: orthogonalize the layers of an unscanned model together, so that devices can
        take a layer each. All of their momenta are then needed at once.
      over_data: the momenta are split among the copies of the model.
    """

    others: adam.AdamConfig
    beta: float
    weight_decay: float
    consistent_rms: float | None
    stack_layers: bool = True
    over_data: bool = False


def muon(config: MuonConfig, model: Model) -> optax.GradientTransformation:
    """Returns Muon for {"params": the model's parameters, or any part of them}."""
    weights = trees.flatten({"params": model.weights})

    def label(keys: jax.tree_util.KeyPath, _: Any) -> str:
        return "muon" if weights[trees.path_of(keys)].role in _ROLES else "adam"

    def scaled(keys: jax.tree_util.KeyPath, x: jax.Array) -> jax.Array:
        return x * _scale(weights[trees.path_of(keys)], config.consistent_rms)

    for_matrices = optax.chain(
        _orthogonal_momentum(config, model),
        optax.stateless(lambda updates, _: jax.tree.map_with_path(scaled, updates)),
        optax.add_decayed_weights(config.weight_decay),
        optax.scale_by_learning_rate(config.others.schedule),
    )
    return optax.partition(
        {"muon": for_matrices, "adam": adam.adamw(config.others, nesterov=True)},
        functools.partial(jax.tree.map_with_path, label),
    )


def _orthogonal_momentum(config: MuonConfig, model: Model) -> optax.GradientTransformation:
    """Returns Nesterov's momentum, orthogonalized. The step rounds the momentum to `mu_dtype`."""
    beta = config.beta

    def init(params: optax.Params) -> optax.contrib.MuonState:
        mu = optax.tree.zeros_like(params, config.others.mu_dtype)
        # The coefficients are stored only because MaxText's checkpoints have them.
        coefficients = jnp.array(newton_schulz.COEFFICIENTS)
        return optax.contrib.MuonState(jnp.zeros((), jnp.int32), mu, coefficients)

    def update(
        grads: optax.Updates, state: optax.contrib.MuonState, params: Any = None
    ) -> tuple[optax.Updates, optax.contrib.MuonState]:
        count, mu = state.count + 1, optax.tree.update_moment(grads, state.mu, beta, 1)
        ahead = optax.tree.update_moment(
            optax.tree.bias_correction(grads, beta, count),
            optax.tree.bias_correction(mu, beta, count + 1),
            beta,
            1,
        )
        leaves = _orthogonalized(trees.leaves_by_path(ahead), config, model)
        updates = jax.tree.map_with_path(lambda keys, _: leaves[trees.path_of(keys)], ahead)
        return updates, state._replace(count=count, mu=mu)

    return optax.GradientTransformation(init, update)


def _orthogonalized(leaves: trees.Leaves, config: MuonConfig, model: Model) -> trees.Leaves:
    """Returns the leaves with each layer's matrices orthogonalized."""
    weights, stacks = trees.flatten({"params": model.weights}), collections.defaultdict(list)
    for path in leaves:
        at = model.stacking.locate(path)
        stacks[at.scanned_path if at and config.stack_layers else path].append(path)
    results = {}
    for paths in stacks.values():
        weight = weights[paths[0]]
        if weight.layers:
            results[paths[0]] = _orthogonalize_stack(leaves[paths[0]], weight, config)
        else:
            stack = jnp.stack([leaves[path] for path in paths], LAYER_AXIS)
            stack = _orthogonalize_stack(stack, weight.stacked(len(paths)), config)
            results.update(zip(paths, jnp.unstack(stack, axis=LAYER_AXIS), strict=True))
    return results


def _orthogonalize_stack(x: jax.Array, weight: Weight, config: MuonConfig) -> jax.Array:
    like = weight.abstract("float32", jax.sharding.get_abstract_mesh())
    spec = moment_sharding(like, config.over_data).spec
    in_stack = without_layer_axis(tuple(range(x.ndim)))
    inputs, outputs = ([in_stack[d] for d in side] for side in _sides(weight))
    return newton_schulz.orthogonalize(x, spec, inputs, outputs, config.others.eps)


def _sides(weight: Weight) -> tuple[range, range]:
    """Returns the dimensions of one layer's weight that are its matrix's inputs, and its outputs.

    An unnamed dimension ahead of other outputs counts fused matrices, such as q, k and v. It is on
    neither side, so each of them is updated as it would be on its own. So is each expert's.
    """
    if weight.is_of_experts:
        return range(1, 2), range(2, 3)
    outputs = range(weight.inputs, len(weight.shape))
    is_fused = len(outputs) > 1 and weight.axes[outputs[0]] is None
    return range(weight.inputs), outputs[1:] if is_fused else outputs


def _scale(weight: Weight, consistent_rms: float | None) -> float:
    inputs, outputs = (math.prod(weight.shape[d] for d in side) for side in _sides(weight))
    if consistent_rms is None:
        return math.sqrt(max(1, outputs / inputs))
    return consistent_rms * math.sqrt(max(inputs, outputs))
