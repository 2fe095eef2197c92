"""The TPU kernels and the whole sharded step, lowered to Mosaic and StableHLO, with no libtpu.

That finds illegal block shapes and operations. Only the compiler finds an overflow of VMEM.
"""

import re

import jax
import pytest
from jax.experimental.pallas import tpu as pltpu
from jax.extend.core import jaxprs_in_params
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from maxtext.configs import loader, schema
from maxtext.jobs.builders import diloco, training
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


@pytest.mark.parametrize(("size", "settings"), compiling.LAYERS.values(), ids=compiling.LAYERS)
def test_caps_windows_and_narrow_values(size, settings):
    with jax.sharding.use_abstract_mesh(mesh := tpus("TPU v6 lite")):
        assert kernels(compiling.traced_passes(mesh, size, "bfloat16", **settings)) == 3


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


def traced_step(kind, keys, **sizes):
    return traced_step_of(helpers.config(*keys), tpus(kind, **sizes))


def traced_step_of(config, mesh):
    with jax.sharding.use_abstract_mesh(mesh):
        model, rows = validated_model(config), Pretraining().loader(Setup(config), "train", mesh)
        step = training.step_config(config, model, mesh, config.steps)
        optimizer = training.optimizer(config, model, step.learning_rate)
        job = diloco.with_replicas(config, Job(model, NextToken(model), optimizer, step, rows))
        return job.trace(job.abstract_state())


def test_the_decoding_loop_calls_nothing_of_the_cpu_s_and_sorts_nothing():
    with jax.sharding.use_abstract_mesh(mesh := tpus("TPU v6 lite", fsdp=2, tensor=2)):
        traced, _ = compiling.traced_decoding(validated_model(helpers.config()), mesh)
        text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert "stablehlo.while" in text
    assert not re.search(r"custom_call|stablehlo\.sort", text)


@pytest.mark.slow
def test_replicas_of_a_pipeline_call_the_attention_kernels():
    keys = "base_num_decoder_layers=4", "head_dim=128"
    replicas = "enable_diloco=True", "ici_diloco_parallelism=2"
    traced = traced_step("TPU v6 lite", [*keys, *replicas], diloco=2, pipeline=2, fsdp=2)
    assert kernels(traced) == kernels(traced_step("TPU v6 lite", keys, fsdp=8)) >= 3


def test_experts_are_ragged_dots_under_accumulation_and_their_axis():
    keys = "decoder_block=mixtral num_experts=8 num_experts_per_tok=2 gradient_accumulation_steps=2"
    traced = traced_step("TPU v6 lite", keys.split(), data=2, expert=4)
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert "chlo.ragged_dot" in text and "stablehlo.all_to_all" in text
    assert "@maxtext_" not in text  # Our C++.


def matmuls_of_kernels(jaxpr):
    """By the name of each kernel: its blocks of queries and keys, and its matmuls' results."""
    found = {}
    for equation in jaxpr.eqns:
        if equation.primitive.name == "pallas_call":
            kernel = equation.params["jaxpr"]
            q, k = (ref.aval.shape[0] for ref in kernel.invars[3:5])
            results = re.findall(r"f32\[(\d+),(\d+)\] = dot_general", str(kernel))
            found[equation.params["name"]] = q, k, {(int(a), int(b)) for a, b in results}
        for inner in jaxprs_in_params(equation.params):
            found |= matmuls_of_kernels(inner)
    return found


def test_each_sa_block_key_sizes_its_own_kernel():
    forward = "sa_block_q=2048 sa_block_kv=1024 sa_block_kv_compute=512"
    d_keys = "sa_block_q_dkv=512 sa_block_kv_dkv=2048 sa_block_kv_dkv_compute=256"
    keys = f"{forward} {d_keys} sa_block_q_dq=256 sa_block_kv_dq=4096 max_target_length=4096"
    traced = traced_step("TPU v6 lite", [*keys.split(), "head_dim=128", "remat_policy=none"])
    assert kernels(traced) == 3
    assert matmuls_of_kernels(traced.jaxpr) == {
        "attention_out": (2048, 1024, {(2048, 512), (2048, 128)}),
        "attention_d_keys": (512, 2048, {(256, 512), (256, 128)}),
        "attention_d_queries": (256, 4096, {(256, 4096), (256, 128)}),
    }


@pytest.mark.parametrize(
    ("kind", "length"), [("TPU v5", 8192), ("TPU v6 lite", 8192), ("TPU v5 lite", 1100)]
)
def test_the_largest_tiles_of_maxtext_s_recipes_fit_the_chip_while_offloading(kind, length):
    keys = [f"{key}=2048" for key in schema.TpuTiles.model_fields]
    keys += ["remat_policy=custom", "context=offload", "decoder_layer_input=offload"]
    keys += [f"max_target_length={length}", "head_dim=128", "dtype=bfloat16"]
    traced = traced_step(kind, keys, fsdp=2, fsdp_transpose=2)
    side = min(2048, length + -length % 128)
    assert {x[:2] for x in matmuls_of_kernels(traced.jaxpr).values()} == {(side, side)}
    with jax.sharding.use_abstract_mesh(tpus(kind, fsdp=2, fsdp_transpose=2)):
        text = traced.lower(lowering_platforms=("tpu",)).as_text()
        capacity = pltpu.get_tpu_info().vmem_capacity_bytes
    asked = list(map(int, re.findall(r"scoped_memory_configs.*?size\D+22: (\d+)", text)))
    assert len(asked) >= 3
    assert all(0.3 * capacity < x <= 0.9 * capacity for x in asked)
    assert "pinned_host" in text


@pytest.mark.parametrize(
    ("api", "replicas"), [(helpers.APIS["nnx"], 1), (helpers.APIS["linen"], 2)]
)
def test_the_whole_step(api, replicas):
    keys = *api, *compiling.STEP, "remat_policy=none"
    traced = traced_step("TPU v6 lite", keys, data=replicas, fsdp=2, context=2, tensor=2)
    assert kernels(traced) == 3


@pytest.mark.slow
@pytest.mark.parametrize("family", compiling.FAMILIES)
def test_the_step_of_each_family(family):
    config = loader.load(compiling.family_keys(family)).config
    mesh = tpus("TPU v6 lite", fsdp=2, expert=config.ici_expert_parallelism)
    text = traced_step_of(config, mesh).lower(lowering_platforms=("tpu",)).as_text()
    assert text.count("@tpu_custom_call") >= 3
    assert "maxtext_" not in text  # The names of the C++ kernels.


def test_decoding_prefills_with_the_kernel():
    with jax.sharding.use_abstract_mesh(mesh := tpus("TPU v6 lite", fsdp=2, tensor=2)):
        assert kernels(compiling.traced_decoder(mesh)[0]) == 1
