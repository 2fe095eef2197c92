"""The TPU kernels and the whole sharded step, lowered to Mosaic and StableHLO, with no libtpu.

That finds illegal block shapes and operations. Only the compiler finds an overflow of VMEM.
"""

import jax
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from maxtext.jobs.builders import training
from maxtext.jobs.builders.model import validated_model
from maxtext.jobs.pretrain import Pretraining
from maxtext.jobs.setup import Setup
from maxtext.parallel.mesh import AXES
from maxtext.run.job import Job
from maxtext.training.objectives.next_token import NextToken
from tests import helpers
from tests.platforms import compiling


def tpus(kind, *shape):
    types = (AxisType.Auto,) * len(AXES)
    return AbstractMesh(shape, AXES, types, abstract_device=AbstractDevice(kind, 1, "tpu"))


def kernels(traced):
    return traced.lower(lowering_platforms=("tpu",)).as_text().count("@tpu_custom_call")


@pytest.mark.parametrize(
    ("kind", "size", "dtype"),
    [("TPU v6 lite", 256, "float32"), ("TPU v5 lite", 80, "bfloat16"), ("TPU v5", 128, "bfloat16")],
)
def test_both_passes(kind, size, dtype):
    with jax.sharding.use_abstract_mesh(mesh := tpus(kind, 1, 1, 1, 1)):
        assert kernels(compiling.traced_passes(mesh, size, dtype)) == 3


@pytest.mark.parametrize("api", helpers.APIS.values(), ids=helpers.APIS)
def test_the_whole_step(api):
    config = helpers.config(*api, *compiling.STEP, "remat_policy=none")
    with jax.sharding.use_abstract_mesh(mesh := tpus("TPU v6 lite", 1, 2, 2, 2)):
        model, loader = validated_model(config), Pretraining().loader(Setup(config), "train", mesh)
        step = training.step_config(config, model, mesh, config.steps)
        optimizer = training.optimizer(config, step.learning_rate)
        job = Job(model, NextToken(model), optimizer, step, loader)
        assert kernels(job.trace(job.abstract_state())) == 3
