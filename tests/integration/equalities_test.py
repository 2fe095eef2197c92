"""One global batch gives one run, however it is computed."""

import numpy as np
import pytest

from tests import corpora, helpers
from tests.helpers import slow

ACCUMULATING = "per_device_batch_size=1 gradient_accumulation_steps=2"


@pytest.fixture(scope="module")
def common(tmp_path_factory):
    # Unpacked documents of uneven length, so that microbatches differ in their weights.
    data = corpora.write(tmp_path_factory.mktemp("data") / "a.jsonl", corpora.texts(200, longest=9))
    return [
        *("dataset_type=files", f"train_files={data}", "packing=False", "per_device_batch_size=2"),
        *("dropout_rate=0.1", "z_loss_multiplier=0.001", "steps=5", "enable_checkpointing=False"),
    ]


@pytest.fixture(scope="module")
def baseline(common, tmp_path_factory):
    return helpers.Run(tmp_path_factory.mktemp("baseline")).train(*common)


@pytest.mark.parametrize(
    "change",
    [
        slow("enable_nnx=False"),
        "pure_nnx=False scan_layers=False",
        slow("scan_layers=False remat_policy=minimal"),
        slow("pure_nnx_decoder=False remat_policy=none"),
        "attention=dot_product use_iota_embed=True",
        slow("per_device_batch_size=1 gradient_accumulation_steps=2"),
        "ici_data_parallelism=8 ici_fsdp_parallelism=1 opt_type=adam_pax",
        f"{ACCUMULATING} dcn_data_parallelism=2 ici_tensor_parallelism=2",
        slow(f"{ACCUMULATING} dcn_data_parallelism=2 ici_context_parallelism=2 enable_nnx=False"),
        slow(f"{ACCUMULATING} ici_data_parallelism=8 ici_fsdp_parallelism=1 scan_layers=False"),
        slow(f"{ACCUMULATING} dcn_data_parallelism=4 shardy=False use_iota_embed=True"),
        slow("dcn_data_parallelism=2 ici_tensor_parallelism=2 grain_worker_count=3"),
        "ici_tensor_parallelism=4 per_device_batch_size=0.25 gradient_accumulation_steps=8",
        "ici_context_parallelism=2 ici_tensor_parallelism=2",
        "ici_context_parallelism=8 enable_nnx=False global_batch_size=16 per_device_batch_size=1",
        slow("shardy=False ici_tensor_parallelism=2"),
        slow("optimizer_memory_host_offload=True"),
    ],
)
def test_the_same_run(change, common, baseline, tmp_path):
    run = helpers.Run(tmp_path).train(*common, *change.split())
    for name in "loss", "raw_grad_norm", "param_norm", "total_weights":
        key = f"learning/{name}"
        np.testing.assert_allclose(run.values(key), baseline.values(key), rtol=2e-5, err_msg=key)


@pytest.mark.parametrize("change", ["remat_policy=none", slow("enable_nnx=False")])
def test_one_device_with_its_own_matmuls_gives_the_same_run(change, common, baseline, tmp_path):
    run = helpers.Run(tmp_path)
    arguments = run.arguments(*common, "per_device_batch_size=16", change)
    helpers.finish(
        helpers.start(*arguments, module=helpers.MODULE, JAX_NUM_CPU_DEVICES=1)
    ).succeeded()
    np.testing.assert_allclose(run.values(), baseline.values(), rtol=2e-5)


@pytest.mark.parametrize(
    "change",
    [
        "quantization=int8",
        slow("quantization=fp8"),
        "dtype=bfloat16",
        "weight_dtype=bfloat16",
        slow("mu_dtype=bfloat16"),
    ],
)
def test_lower_precision_acts_and_stays_near(change, common, baseline, tmp_path):
    losses = helpers.Run(tmp_path).train(*common, change).values()
    assert losses != baseline.values()
    np.testing.assert_allclose(losses, baseline.values(), rtol=0.01)
    assert losses[-1] < losses[0] - 0.5


@pytest.mark.parametrize(
    "change", ["enable_dropout=False", "z_loss_multiplier=0", "init_weights_seed=1"]
)
def test_these_keys_change_the_run(change, common, baseline, tmp_path):
    first = helpers.Run(tmp_path).train(*common, change, "steps=1").values()[0]
    assert abs(first - baseline.values()[0]) > 1e-3


@pytest.mark.slow
def test_a_window_under_context_parallelism(tmp_path):
    """Two heads make the devices share the queries, and not the heads."""
    window = "attention_type=local_sliding", "sliding_window_size=16", "max_target_length=128"
    keys = *window, "base_num_query_heads=2", "steps=2", "enable_checkpointing=False"
    whole, split = (
        helpers.Run(tmp_path, f"in_{n}").train(*keys, f"ici_context_parallelism={n}")
        for n in (1, 4)
    )
    for key in "learning/loss", "learning/raw_grad_norm":
        np.testing.assert_allclose(split.values(key), whole.values(key), rtol=2e-5, err_msg=key)


@pytest.mark.slow
def test_the_z_loss_is_the_sum_of_the_microbatches_means_on_any_mesh(common, tmp_path):
    keys = *common, *ACCUMULATING.split()
    meshes = {"one": [], "two": ["dcn_data_parallelism=2", "ici_tensor_parallelism=2"]}
    one, two = (helpers.Run(tmp_path, name).train(*keys, *own) for name, own in meshes.items())
    np.testing.assert_allclose(*(run.values("learning/z_loss") for run in (one, two)), rtol=2e-5)
