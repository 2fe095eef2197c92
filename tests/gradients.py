"""A model's gradients on random trees, with dropout, on any mesh."""

import jax
import numpy as np

from maxtext.data.batch import Batch
from maxtext.training import step
from maxtext.training.losses.logprobs import token_logprobs
from maxtext.training.objectives.base import LossSums
from maxtext_kernels import masks
from tests import helpers
from tests.kernels import forests


def forest_batch(rows=16):
    rng = np.random.default_rng(0)
    parents = np.stack([forests.random_parents(rng, 32, turn=0.2) for _ in range(rows)])
    depths = [[len(forests.path_to(row, token)) - 1 for token in range(32)] for row in parents]
    tokens = rng.integers(0, 256, parents.shape, np.int32)
    weights = np.float32(rng.normal(size=parents.shape) * (parents >= 0))
    return Batch(tokens, np.int32(depths), masks.tree(parents), tokens, weights, parents.clip(0))


def gradients(keys, microbatches, features=(), **shape):
    """The leaves of the gradient, and then the loss and any experts' load."""
    with jax.set_mesh(mesh := helpers.mesh(**shape)):
        model = helpers.model("dropout_rate=0.1", *keys.split())
        params = helpers.random_params(model, mesh)

        def objective(params, batch, context):
            forward = model.forward(params, batch, context.dropout_keys, features)
            loss = (batch.weights * token_logprobs(forward.output, batch.targets)).sum()
            for feature in forward.features:
                loss += (feature.mean(-1) * batch.weights).sum()
            sums = LossSums(loss, batch.row_weights.sum())
            return sums.with_auxiliary(forward, batch.row_weights)

        config = step.StepConfig(1, None, microbatches=microbatches)
        specs = {"params": jax.tree.map(lambda x: x.sharding.spec, model.abstract_params(mesh))}
        state = {"step": np.int32(0), "params": {"params": params}}
        accumulate = jax.jit(lambda *x: step.accumulate_gradients(config, objective, specs, *x, {}))
        sums, grads = jax.device_get(accumulate(state, forest_batch()))
        return jax.tree.leaves([grads, jax.tree.map(lambda x: x.sum(0), (sums.loss, sums.loads))])
