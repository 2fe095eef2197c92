"""Gradients that each replica accumulates by itself are those of the whole batch."""

import jax
import numpy as np
import pytest

from maxtext.data.batch import Batch
from maxtext.training import step
from maxtext.training.losses.logprobs import token_logprobs
from maxtext.training.objectives.base import LossSums
from maxtext_kernels import masks
from tests import helpers
from tests.kernels import forests


def forest_batch():
    rng = np.random.default_rng(0)
    parents = np.stack([forests.random_parents(rng, 32, turn=0.2) for _ in range(8)])
    depths = [[len(forests.path_to(row, token)) - 1 for token in range(32)] for row in parents]
    tokens = rng.integers(0, 256, parents.shape, np.int32)
    weights = np.float32(rng.normal(size=parents.shape) * (parents >= 0))
    return Batch(tokens, np.int32(depths), masks.tree(parents), tokens, weights, parents.clip(0))


def gradients(keys, microbatches, **shape):
    with jax.set_mesh(mesh := helpers.mesh(**shape)):
        model = helpers.model("dropout_rate=0.1", *keys.split())
        params = model.initial_params(0, mesh)

        def objective(params, batch, context):
            output = model.forward(params, batch, context.dropout_keys).output
            loss = (batch.weights * token_logprobs(output, batch.targets)).sum()
            return LossSums(loss, batch.row_weights.sum())

        config = step.StepConfig(1, None, microbatches=microbatches)
        specs = {"params": jax.tree.map(lambda x: x.sharding.spec, model.abstract_params(mesh))}
        state = {"step": np.int32(0), "params": {"params": params}}
        accumulate = jax.jit(lambda *x: step.accumulate_gradients(config, objective, specs, *x, {}))
        return jax.tree.leaves(jax.device_get(accumulate(state, forest_batch())[1]))


@pytest.mark.parametrize(
    "keys",
    ["lora.enable_lora=True lora.lora_rank=2", helpers.slow("logits_via_embedding=True")],
)
def test_on_trees_with_dropout_and_a_loss_of_its_own(keys):
    split = gradients(keys, 2, data=2, fsdp=2, tensor=2)
    for ours, whole in zip(split, gradients(keys, 1), strict=True):
        np.testing.assert_allclose(ours, whole, atol=2e-5 * np.abs(whole).max())


@pytest.mark.slow
def test_with_quantised_matmuls_they_stay_near():
    split = gradients("quantization=int8", 2, data=2)
    for ours, whole in zip(split, gradients("quantization=int8", 4), strict=True):
        assert np.linalg.norm(ours - whole) < 0.05 * np.linalg.norm(whole)
