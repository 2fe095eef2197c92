"""The fsdp_transpose axis: what it splits, and that it changes no result."""

import re

import jax
import numpy as np
import pytest

from maxtext.models import params
from tests import corpora, helpers
from tests.helpers import slow

XLAS_WARNING = "Involuntary full rematerialization"
TWO = "ici_fsdp_transpose_parallelism=2"
ACCUMULATING = "per_device_batch_size=1 gradient_accumulation_steps=2"


def shards(*keys, **sizes):
    """Each weight's shape on one device, by the end of its path."""
    with jax.set_mesh(mesh := helpers.mesh(**sizes)):
        weights = params.flatten(helpers.model("scan_layers=False", *keys).abstract_params(mesh))
    return {
        "/".join(k.split("/")[-2:]): x.sharding.shard_shape(x.shape) for k, x in weights.items()
    }


def test_it_splits_the_mlp_on_its_hidden_axis_and_other_weights_on_the_width():
    held = shards(fsdp=2, fsdp_transpose=4)
    assert held["wi_0/kernel"] == (32 // 2, 64 // 4)
    assert held["wo/kernel"] == (64 // 4, 32 // 2)
    assert held["query/kernel"] == (32 // 8, 4, 8)
    assert held["token_embedder/embedding"] == (256, 32 // 8)
    assert shards(fsdp_transpose=4, tensor=2)["wi_0/kernel"] == (32, 64 // 8)


def test_a_hidden_axis_that_it_does_not_divide_leaves_it_to_the_width():
    assert shards("base_mlp_dim=66", fsdp_transpose=4)["wi_0/kernel"] == (32 // 4, 66)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("ici_fsdp_transpose_parallelism=3", "ici_fsdp_transpose_parallelism=3, ici_context"),
        (f"{TWO} per_device_batch_size=1.5", "among 8 data, fsdp and fsdp_transpose shards"),
        ("per_device_batch_size=1.5", "among 8 data and fsdp shards"),
        (f"{TWO} base_emb_dim=36", "that fsdp=4, fsdp_transpose=2, context=1 and tensor=1 divide"),
        ("base_emb_dim=36", "that fsdp=8, context=1 and tensor=1 divide"),
    ],
)
def test_messages_name_it_only_where_it_is_used(keys, message, tmp_path):
    assert message in helpers.Run(tmp_path).attempt(*keys.split()).refusal()


@pytest.fixture(scope="module")
def common(tmp_path_factory):
    data = corpora.write(tmp_path_factory.mktemp("data") / "a.jsonl", corpora.texts(200, longest=9))
    return [
        *("dataset_type=files", f"train_files={data}", "packing=False", "per_device_batch_size=2"),
        *("dropout_rate=0.1", "learning_rate_schedule_steps=4", "enable_checkpointing=False"),
    ]


@pytest.fixture(scope="module")
def whole(common, tmp_path_factory):
    """A run in which every device has all of the weights."""
    keys = "ici_data_parallelism=8", "ici_fsdp_parallelism=1"
    run = helpers.Run(tmp_path_factory.mktemp("whole")).train(*common, *keys)
    assert "mesh: data=8, fsdp=1, context=1, tensor=1" in run.log
    return run


def assert_same(run, other):
    for name in "loss", "raw_grad_norm", "param_norm":
        key = f"learning/{name}"
        np.testing.assert_allclose(run.values(key), other.values(key), rtol=2e-5, err_msg=key)


@pytest.mark.parametrize(
    "keys",
    [
        f"{TWO} ici_tensor_parallelism=2",
        slow("ici_fsdp_transpose_parallelism=8"),
        slow(f"{TWO} ici_context_parallelism=2 enable_nnx=False scan_layers=False"),
        slow(f"{TWO} {ACCUMULATING} dcn_data_parallelism=2"),
        slow("dcn_fsdp_transpose_parallelism=2 shardy=False use_iota_embed=True"),
    ],
)
def test_the_same_run_with_no_full_rematerialisation(keys, common, whole, tmp_path, capfd):
    run = helpers.Run(tmp_path).train(*common, *keys.split(), "jax_cache_dir=")
    assert re.search("mesh: .*fsdp_transpose=[28]", run.log)
    assert_same(run, whole)
    assert XLAS_WARNING not in capfd.readouterr().err


def test_xla_warns_of_a_full_rematerialisation_in_those_words(capfd):
    specs = jax.P("fsdp", "tensor"), jax.P(("fsdp", "data", "tensor"))
    before, after = (jax.NamedSharding(helpers.mesh(data=2, fsdp=2, tensor=2), x) for x in specs)
    reshard = jax.jit(lambda x: x * 3, in_shardings=before, out_shardings=after)
    reshard.lower(jax.ShapeDtypeStruct((8, 8, 8), "float32")).compile()
    assert XLAS_WARNING in capfd.readouterr().err


@pytest.mark.slow
def test_a_checkpoint_moves_to_and_from_it(common, whole, tmp_path):
    run, keys = helpers.Run(tmp_path), [*common, "enable_checkpointing=True"]
    run.train(*keys, "steps=2").train(*keys, "steps=3", TWO, "ici_tensor_parallelism=2")
    assert_same(run.train(*keys), whole)
