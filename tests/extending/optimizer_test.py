"""Optimizers from outside the package, whose state does not start at zero."""

import dataclasses
import shutil

import jax
import numpy as np
import optax
import pytest

from maxtext.jobs.pretrain import Pretraining
from maxtext.models import params as trees
from maxtext.models.weights import Role
from maxtext.training.objectives.base import StepContext
from tests import helpers

KEYS = "base_num_decoder_layers=1", "gradient_clipping_threshold=0", "checkpoint_period=1"


def adagrad(model):
    """Its accumulators start at 0.1; and its state holds a copy of the first weights."""
    return optax.contrib.schedule_free(optax.adagrad(0.5, initial_accumulator_value=0.1), 0.5)


def muon(model):
    """Its state holds constants, and a masked tree for each of two optimizers."""

    def dimensions(weight):
        if weight.role is not Role.MATRIX:
            return None
        axes = tuple(range(len(weight.shape)))
        return optax.contrib.MuonDimensionNumbers(axes[: weight.inputs], axes[weight.inputs :])

    numbers = {"params": jax.tree.map(dimensions, model.weights)}
    return optax.contrib.muon(0.02, muon_weight_dimension_numbers=numbers)


@dataclasses.dataclass
class WithOptimizer(Pretraining):
    make_optimizer: object

    def optimizer(self, setup, model, learning_rate):
        return self.make_optimizer(model)


def train(run, make_optimizer, *keys):
    config = helpers.config(*run.arguments(*KEYS, "scan_layers=False", *keys))
    return helpers.train(WithOptimizer(make_optimizer), config, helpers.mesh(fsdp=2))


def losses_of_a_plain_loop(job):
    (batch,) = jax.device_get(list(job.loader.batches(0, 1)))  # Synthetic data repeats it.

    def mean_loss(params):
        sums = job.objective(params["params"], batch, StepContext())
        return sums.loss / sums.weight

    @jax.jit
    def step(params, state):
        loss, grads = jax.value_and_grad(mean_loss)(params)
        updates, state = job.optimizer.update(grads, state, params)
        return loss, optax.apply_updates(params, updates), state

    with jax.set_mesh(mesh := helpers.mesh()):
        params, losses = {"params": job.model.initial_params(0, mesh)}, []
        state = jax.jit(job.optimizer.init)(params)
        for _ in range(job.step.steps):
            loss, params, state = step(*jax.device_get((params, state)))
            losses.append(loss)
    return losses


@pytest.mark.parametrize(("make_optimizer", "offload"), [(adagrad, True), (muon, False)])
def test_a_run_is_optaxs_own_loop_and_resumes(make_optimizer, offload, tmp_path):
    run, resumed = helpers.Run(tmp_path), helpers.Run(tmp_path, "resumed")
    job = train(run, make_optimizer, f"optimizer_memory_host_offload={offload}")
    assert run.values()[-1] < run.values()[0] - 0.1
    np.testing.assert_allclose(run.values(), losses_of_a_plain_loop(job), rtol=2e-5)

    with jax.set_mesh(job.mesh):
        state = trees.leaves_by_path(job.abstract_state()["opt_state"])
    moments = [leaf for path, leaf in state.items() if path.endswith("mlp/wo/kernel")]
    assert {leaf.sharding.shard_shape(leaf.shape) for leaf in moments} == {(64, 16)}

    shutil.copytree(run.items(1).parent, resumed.items(1).parent)
    train(resumed, make_optimizer, f"optimizer_memory_host_offload={offload}")
    assert resumed.values() == run.values()[2:]
