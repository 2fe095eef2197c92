"""A pipeline gives one device's results, and its stages exchange only activations."""

import jax
import numpy as np
import pytest

from maxtext.configs import loader
from maxtext.jobs.builders.model import validated_model
from maxtext.jobs.setup import Setup
from maxtext.models import params
from maxtext.parallel import pipeline
from tests import corpora, helpers, programs
from tests import huggingface as hf
from tests.gradients import gradients
from tests.helpers import slow

FOUR = "base_num_decoder_layers=4"
BY_STAGE = "num_layers_per_pipeline_stage=2"
DEEPSEEK = " ".join([*helpers.DEEPSEEK, "base_num_decoder_layers=6", "load_balance_loss_weight=1"])
WINDOWS = "decoder_block=gemma2 sliding_window_size=4"  # A cycle of two blocks.
HYBRID = " ".join(helpers.HYBRID)


@pytest.mark.parametrize(
    ("keys", "accumulation", "features", "shape"),
    [
        ("num_pipeline_microbatches=4", 1, (1, 2), {"fsdp": 2, "tensor": 2}),
        (f"{BY_STAGE} enable_nnx=False remat_policy=minimal", 2, (), {"data": 2}),
        slow(f"{DEEPSEEK} pipeline_parallel_layers=4 scan_layers=False", 1, (), {"expert": 2}),
        slow(f"{WINDOWS} lora.enable_lora=True lora.lora_rank=2", 1, (), {"context": 2}),
        slow("remat_policy=none num_pipeline_microbatches=8", 1, (), {"pipeline": 4}),
    ],
)
def test_it_gives_one_devices_gradients_on_trees_with_dropout(keys, accumulation, features, shape):
    keys = f"{FOUR} {keys}"
    piped = gradients(keys, accumulation, features, **{"pipeline": 2} | shape)
    for ours, whole in zip(piped, gradients(keys, 1, features), strict=True):
        np.testing.assert_allclose(ours, whole, atol=2e-5 * np.abs(whole).max())


@pytest.mark.parametrize("keys", [BY_STAGE, "num_pipeline_microbatches=4"])
def test_only_activations_cross_between_the_stages_in_the_loop(keys, capfd):
    mesh = "ici_pipeline_parallelism=2", "ici_fsdp_parallelism=2", "ici_tensor_parallelism=2"
    with helpers.job(FOUR, *mesh, keys, "per_device_batch_size=1", "max_target_length=28") as job:
        state = job.abstract_state()
        program = job.lower(state).compile().as_text()
    assert "Involuntary full rematerialization" not in capfd.readouterr().err
    crossing = [x for x in programs.collectives(program) if x.crosses(4)]
    rows = 8 // 2 // job.model.config.pipeline.schedule.microbatches
    assert [x.elements for x in crossing if x.is_in_a_loop] == [rows * 28 * 32] * 2  # Both passes.
    # No device ever has an MLP's kernel, or a part of one, for all four layers.
    held = params.flatten(state["params"])["params/decoder/layers/mlp/wi_0/kernel"]
    assert held.sharding.shard_shape(held.shape) == (32 // 2, 2, 64 // 2)
    assert not any(shape in program for shape in ("[16,4,32]", "[4,16,32]", "[4,32,32]"))


@pytest.mark.parametrize(("stages", "repeats"), [(2, 3), (4, 2), (4, 6), (6, 4), (8, 8)])
def test_each_stage_is_dealt_its_own_layers(stages, repeats):
    layers, schedule = np.arange(repeats * stages * 2), pipeline.Schedule(stages, repeats, stages)
    with jax.set_mesh(helpers.mesh(pipeline=stages)):
        dealt = jax.jit(lambda x: pipeline.deal(x, ["layers"], schedule))(layers)
    wanted = [[layer for layer in layers if layer // 2 % stages == s] for s in range(stages)]
    assert dealt.tolist() == wanted


@pytest.mark.parametrize(
    "keys", ["", "lora.enable_lora=True lora.lora_rank=2 lora.lora_weight_qtype=nf4"]
)
def test_each_stage_reads_its_own_layers_from_a_hugging_face_folder(keys):
    setup = Setup(loader.load([f"load_parameters_path={hf.QWEN3}", *keys.split()]).config)

    def loaded(**shape):
        with jax.set_mesh(mesh := helpers.mesh(**shape)):
            return jax.device_get(setup.load_parameters(validated_model(setup.config), mesh))

    jax.tree.map(np.testing.assert_array_equal, loaded(pipeline=2, fsdp=2), loaded())


@pytest.mark.slow
def test_a_run_resumes_with_another_number_of_stages(tmp_path):
    data = corpora.write(tmp_path / "a.jsonl", corpora.texts(300, longest=9))
    keys = [FOUR, "dataset_type=files", f"train_files={data}", "dropout_rate=0.1", "opt_type=muon"]
    keys += ["learning_rate_schedule_steps=4", "eval_fraction=0.1", "eval_interval=1"]
    whole, run = helpers.Run(tmp_path, "whole").train(*keys), helpers.Run(tmp_path)
    run.train(*keys, "steps=2", "ici_pipeline_parallelism=2", BY_STAGE, "scan_layers=False")
    assert "pipeline: 2 stages x 1 repeat(s) x 2 layer(s); 2 microbatches; bubble 33.3%" in run.log
    run.train(*keys, "ici_pipeline_parallelism=4")
    for name in "learning/loss", "eval/avg_loss":
        np.testing.assert_allclose(run.values(name), whole.values(name), rtol=2e-5)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("base_num_decoder_layers=1", "which are too few for the 2 stages"),
        ("base_num_decoder_layers=9", "set pipeline_parallel_layers=8, or take 1 or 3 stages"),
        ("base_num_decoder_layers=9 pipeline_parallel_layers=5", "layers=4 or 6, or take 1 or 5"),
        (
            "pipeline_parallel_layers=6",
            "(base_num_decoder_layers=4); set pipeline_parallel_layers=4",
        ),
        ("num_pipeline_repeats=1", f"set {BY_STAGE} num_pipeline_repeats=1"),
        (
            "base_num_decoder_layers=12 num_layers_per_pipeline_stage=4",
            "stage=3 num_pipeline_repeats=2, or num_layers_per_pipeline_stage=6",
        ),
        (f"{HYBRID} base_num_decoder_layers=6", "set pipeline_parallel_layers=4, or take 1 or 3"),
        ("num_pipeline_microbatches=5", "not a multiple of the 2 stages; take 4 or 6"),
    ],
)
def test_counts_that_do_not_divide_are_refused_with_the_nearest(keys, message):
    keys = *helpers.TINY, "run_name=a", FOUR, "ici_pipeline_parallelism=2", *keys.split()
    result = helpers.maxtext("check", *keys)
    assert result.status == 2
    assert message in result.out + result.log


def test_check_does_not_guess_the_layers_of_weights_that_it_does_not_read():
    keys = "load_parameters_path=weights", "dataset_type=synthetic", "ici_pipeline_parallelism=3"
    helpers.maxtext("check", "run_name=a", *keys).succeeded()


def test_microbatches_must_divide_the_rows(tmp_path):
    keys = "ici_pipeline_parallelism=2", "per_device_batch_size=3", "num_pipeline_microbatches=4"
    refusal = helpers.Run(tmp_path).attempt(*keys).refusal()
    assert "does not divide the 6 rows that each pipeline has at a time; take 2 or 6" in refusal
