import re

import jax
import numpy as np
import pytest

from maxtext.errors import UserError
from maxtext.jobs.builders.devices import mesh_config
from maxtext.parallel.mesh import AXES, make_mesh
from tests import helpers
from tests.runtime import machines


def device_ids(keys):
    mesh = make_mesh(mesh_config(helpers.config(*keys.split()), jax.devices()), jax.devices())
    return np.vectorize(lambda device: device.id)(mesh.devices)


@pytest.mark.parametrize(
    ("keys", "shape"),
    [
        ("", {"fsdp": 8}),
        ("ici_tensor_parallelism=2", {"fsdp": 4, "tensor": 2}),
        ("ici_data_parallelism=-1 ici_fsdp_parallelism=2", {"data": 4, "fsdp": 2}),
        ("num_slices=2", {"data": 2, "fsdp": 4}),
        ("dcn_fsdp_parallelism=2 ici_data_parallelism=2", {"data": 2, "fsdp": 4}),
        ("ici_fsdp_transpose_parallelism=4", {"fsdp": 2, "fsdp_transpose": 4}),
        ("ici_fsdp_transpose_parallelism=-1 ici_fsdp_parallelism=1", {"fsdp_transpose": 8}),
        (
            "dcn_diloco_parallelism=2 ici_pipeline_parallelism=2",
            {"diloco": 2, "pipeline": 2, "fsdp": 2},
        ),
        ("dcn_fsdp_transpose_parallelism=2", {"fsdp": 4, "fsdp_transpose": 2}),
    ],
)
def test_minus_one_takes_the_rest(keys, shape):
    assert device_ids(keys).shape == tuple(shape.get(axis, 1) for axis in AXES)


def test_an_ici_axis_stays_within_a_slice():
    slices = device_ids("dcn_tensor_parallelism=2") // 4
    assert slices.squeeze().tolist() == [[0, 1]] * 4


@pytest.mark.parametrize(
    "keys", ["ici_data_parallelism=-1", "ici_fsdp_parallelism=4", "dcn_data_parallelism=3"]
)
def test_a_mesh_that_does_not_fit_names_its_keys(keys):
    with pytest.raises(UserError, match="_parallelism"):
        device_ids(keys)


def hosts_in_mesh(keys, *on_each_host):
    gpus = machines.gpus(*on_each_host)
    mesh = make_mesh(mesh_config(helpers.config(*keys.split()), gpus), gpus)
    return np.vectorize(lambda gpu: gpu.slice_index)(mesh.devices)[0, :, 0, :, 0, 0, 0, 0].tolist()


def test_weights_are_sharded_across_gpu_hosts_only_by_the_dcn_key():
    assert hosts_in_mesh("", 2, 2, 2, 2) == [[0, 0], [1, 1], [2, 2], [3, 3]]
    assert hosts_in_mesh("dcn_fsdp_parallelism=2", 2, 2, 2, 2) == [[0, 0, 1, 1], [2, 2, 3, 3]]
    with pytest.raises(UserError, match=r"the 2 GPUs of a host \(the dcn_"):
        hosts_in_mesh("ici_fsdp_parallelism=8", 2, 2, 2, 2)


@pytest.mark.parametrize("sizes", [[8, 5, 3], [8, 4, 2, 2]])
def test_uneven_hosts_are_named_with_a_way_out(sizes):
    with pytest.raises(UserError, match=re.escape(f"devices: {sizes}") + ".*num_slices=1"):
        hosts_in_mesh("", *sizes)
    assert np.shape(hosts_in_mesh("num_slices=1", *sizes)) == (1, 16)


@pytest.mark.parametrize(
    ("keys", "shards"),
    [
        ("ici_expert_parallelism=-1 ici_fsdp_parallelism=1 ici_tensor_parallelism=2", 4),
        ("ici_expert_parallelism=2 ici_fsdp_parallelism=2 ici_data_parallelism=-1", 4),
        ("ici_expert_parallelism=4", 8),
        ("dcn_expert_parallelism=2 ici_fsdp_parallelism=1 ici_data_parallelism=-1", 2),
    ],
)
def test_the_expert_axis_is_more_fsdp_for_a_dense_model(keys, shards):
    with helpers.job(*keys.split()) as job:
        table = job.model.abstract_params(job.mesh)["token_embedder"]["embedding"]
    assert table.sharding.shard_shape(table.shape)[1] == 32 // shards
