"""The TPU kernels and the whole sharded step, lowered to Mosaic and StableHLO, with no libtpu.

That finds illegal block shapes and operations. Only the compiler finds an overflow of VMEM.
"""

import re

import jax
import pytest
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from maxtext.jobs.builders import training
from maxtext.jobs.builders.model import validated_model
from maxtext.jobs.pretrain import Pretraining
from maxtext.jobs.setup import Setup
from maxtext.parallel.mesh import AXES
from maxtext.run.job import Job
from maxtext.training.objectives.next_token import NextToken
from maxtext_kernels import limits
from maxtext_kernels.limits import Problem
from maxtext_kernels.target import Target
from tests import helpers
from tests.platforms import compiling


def tpus(kind, **sizes):
    shape, types = tuple(sizes.get(axis, 1) for axis in AXES), (AxisType.Auto,) * len(AXES)
    return AbstractMesh(shape, AXES, types, abstract_device=AbstractDevice(kind, 1, "tpu"))


def kernels(traced):
    return traced.lower(lowering_platforms=("tpu",)).as_text().count("@tpu_custom_call")


@pytest.mark.parametrize(
    ("kind", "size", "dtype"),
    [("TPU v6 lite", 256, "float32"), ("TPU v5 lite", 80, "bfloat16"), ("TPU v5", 128, "bfloat16")],
)
def test_both_passes(kind, size, dtype):
    with jax.sharding.use_abstract_mesh(mesh := tpus(kind)):
        assert kernels(compiling.traced_passes(mesh, size, dtype)) == 3


@pytest.mark.parametrize(
    ("kind", "tile"),
    [("TPU v5 lite", 512), ("TPU v5", 512), ("TPU v6 lite", 1024), ("TPU7x", 1024)],
)
def test_tiles_and_vmem_suit_the_chip(kind, tile):
    """With the largest blocks that there are: float32, and heads of 256."""
    with jax.sharding.use_abstract_mesh(mesh := tpus(kind)):
        traced = compiling.traced_passes(mesh, 256, "float32", length=8192)
        text = traced.lower(lowering_platforms=("tpu",)).as_text()
        chip = pltpu.get_tpu_info()
    calls = [line for line in text.splitlines() if "@tpu_custom_call" in line]
    assert len(calls) == 3
    assert f"f32[{tile},{tile}] = dot_general" in str(traced.jaxpr)
    for call in calls:
        assert f"tensor<{2 * (8192 // tile) ** 2}xi32>" in call  # The list of both rows' tiles.
        limit = re.findall(r"scoped_memory_configs.*?size\D+22: (\d+)", call)
        assert bool(limit) == (tile > 512)
        assert all(4 * tile**2 * 8 < int(x) <= 0.9 * chip.vmem_capacity_bytes for x in limit)


@pytest.mark.parametrize("kind", ["TPU v5 lite", "TPU v6 lite", "TPU7x"])
def test_the_longest_list_of_tiles_takes_half_of_the_scalar_memory(kind):
    target = Target("tpu", kind)
    with jax.sharding.use_abstract_mesh(tpus(kind)):
        rows = pltpu.get_tpu_info().smem_capacity_bytes // 2 // 4 // 256**2
    length = 256 * limits.tpu_max_tile(target)
    fits, too_many = (Problem(n, length, length, 128, "bfloat16", False) for n in (rows, rows + 1))
    assert not limits.obstacle("tpu", fits, target)
    assert "takes up to" in limits.obstacle("tpu", too_many, target)


@pytest.mark.parametrize(
    ("api", "replicas"), [(helpers.APIS["nnx"], 1), (helpers.APIS["linen"], 2)]
)
def test_the_whole_step(api, replicas):
    config = helpers.config(*api, *compiling.STEP, "remat_policy=none")
    mesh = tpus("TPU v6 lite", data=replicas, fsdp=2, context=2, tensor=2)
    with jax.sharding.use_abstract_mesh(mesh):
        model, loader = validated_model(config), Pretraining().loader(Setup(config), "train", mesh)
        step = training.step_config(config, model, mesh, config.steps)
        optimizer = training.optimizer(config, model, step.learning_rate)
        job = Job(model, NextToken(model), optimizer, step, loader)
        assert kernels(job.trace(job.abstract_state())) == 3
