"""`maxtext plan` on this machine. tests/platforms has it for other hardware."""

import pytest

from tests import helpers


def test_a_model_far_too_large_is_planned_without_being_made(tmp_path):
    large = "model_name=llama3.1-70b", "ici_data_parallelism=2", f"base_output_directory={tmp_path}"
    report = helpers.maxtext("plan", *large).succeeded().out
    assert "weights         65.71 GiB" in report  # 70,553,706,496 in float32, over 4 shards.
    assert "optimizer      131.42 GiB" in report
    assert "it does not fit" in report
    assert "ici_data_parallelism=1" in report
    assert "all-gather" in report
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_it_reports_a_pipelines_bubble_and_stages_and_dilocos_traffic():
    keys = "ici_pipeline_parallelism=2", "base_num_decoder_layers=4", "num_pipeline_microbatches=4"
    keys += ("enable_diloco=True", "ici_diloco_parallelism=2", "per_device_batch_size=2")
    report = (
        helpers.maxtext("plan", "model_name=llama3.1-8b", *keys, "dtype=float32").succeeded().out
    )
    assert "2 stages x 2 repeat(s) x 1 layer(s); 4 microbatches; bubble 11.1%" in report
    assert "a stage is 2 device(s), with 3.58 GiB of weights" in report  # Half of 1,923,125,248.
    assert "sends 32.00 MiB in each of 9 ticks" in report  # A row of 2,048 x 4,096.
    assert "trades 0.81 GiB" in report  # A quarter of four layers of 218,112,000.
    assert "adds up 1.79 GiB with the others in 36 step(s)" in report


def test_a_small_one_fits():
    report = helpers.maxtext("plan", *helpers.TINY).succeeded().out
    assert "it fits" in report
    assert "8 rows of 32 tokens" in report
    assert "try first" not in report


@pytest.mark.parametrize(
    ("command", "argument", "message"),
    [
        ("plan", "compile_topology=v7", "is not known"),
        ("plan", "compile_topology=v6e-24", "a power of two"),
        ("plan", "compile_topology=h100-12", "8 GPUs each"),
        ("plan", "attention=gpu", "attention=gpu takes bfloat16, not float32"),
        ("train", "compile_topology=v6e-8", "is for `maxtext plan`"),
    ],
)
def test_refusals(command, argument, message):
    assert message in helpers.maxtext(command, *helpers.TINY, "run_name=a", argument).refusal()


def test_it_advises_sharding_across_slices():
    keys = "model_name=llama3.1-70b", "num_slices=4", "per_device_batch_size=1"
    report = helpers.maxtext("plan", *keys, "base_num_decoder_layers=2000").succeeded().out
    assert "mesh: data=4, fsdp=2" in report
    assert "\n  dcn_fsdp_parallelism=4, as each" in report


def test_maxtexts_attention_tiles_are_listed_as_unused():
    keys = "sa_block_q=2048", "sa_use_fused_bwd_kernel=True", "max_prefill_predict_length=8"
    log = helpers.maxtext("plan", *helpers.TINY, *keys).succeeded().log
    assert "MaxText's attention kernels: sa_use_fused_bwd_kernel\n" in log
    assert "which does not run here: sa_block_q\n" in log
    assert "concern only inference: max_prefill_predict_length\n" in log


@pytest.mark.parametrize(("place", "is_advised"), [("device", True), ("offload", False)])
def test_it_advises_full_remat_only_where_that_keeps_less_on_the_device(place, is_advised):
    keys = "per_device_batch_size=64", "max_target_length=8192", "base_num_decoder_layers=2000"
    custom = "remat_policy=custom", f"out_proj={place}"
    report = helpers.maxtext("plan", *helpers.TINY, *keys, *custom).succeeded().out
    assert "gradient_accumulation_steps=2" in report
    assert ("remat_policy=full" in report) == is_advised
