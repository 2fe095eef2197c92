"""What a run shows and leaves behind, and how it refuses."""

import math
import os
import pty
import re
import subprocess
import sys
import threading

import jax
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests import corpora, helpers

NUMBER = r"\d+\.\d{3}"
STEP_LINE = (
    rf"I\d{{4}} [\d:.]+ \d+ \w+\.py:\d+\] completed step: \d+, seconds: {NUMBER}, "
    rf"TFLOP/s/device: {NUMBER}, Tokens/s/device: {NUMBER}, total_weights: 256, "
    rf"loss: {NUMBER}, lm_loss: {NUMBER}, perplexity: {NUMBER}"
)
SECRET = "hf_notForAnyLog"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("run")
    train = corpora.write(root / "train.jsonl", corpora.texts(100))
    held_out = corpora.write(root / "eval.jsonl", ["x" * 31] * 11)  # 11 rows, in batches of 8.
    return helpers.Run(root).train(
        *("dataset_type=files", f"train_files={train}", f"eval_files={held_out}", "steps=10"),
        *("eval_interval=5", "checkpoint_period=5", "profiler=xplane", f"hf_access_token={SECRET}"),
    )


def test_the_log_has_maxtexts_lines_and_a_quiet_start(run):
    lines = run.log.splitlines()
    assert sum(bool(re.fullmatch(STEP_LINE, line)) for line in lines) == 10
    start = run.log.partition("completed step")[0]
    assert start.count("\n") <= 7
    for fact in "8 x cpu", "fsdp=8", "number parameters: 0.000 billion", "Flax NNX", "C++ kernel":
        assert fact in start
    assert re.findall(r"Completed eval after train step (\d+)", run.log) == ["0", "5"]


def test_the_metrics_file_keeps_every_record(run):
    steps = [record for record in run.records() if "learning/loss" in record]
    assert [record["step"] for record in steps] == list(range(10))
    learning = "loss lm_loss perplexity z_loss moe_lb_loss indexer_loss mtp_loss total_weights "
    learning += "grad_norm raw_grad_norm param_norm current_learning_rate"
    perf = "step_time_seconds per_device_tflops per_device_tflops_per_sec per_device_tokens "
    perf += "per_device_tokens_per_sec data_wait_seconds"
    names = {f"learning/{n}" for n in learning.split()} | {f"perf/{n}" for n in perf.split()}
    assert steps[0].keys() == names | {"step", "run_name"}
    assert steps[0]["perf/per_device_tokens"] == 32


def test_evaluation_counts_each_row_once(run):
    assert run.values("eval/total_weights") == [8 * 32, 11 * 32, 11 * 32] * 2


def test_checkpoints_have_maxtexts_numbers(run):
    assert run.saved_steps() == [0, 5, 9]


def test_tensorboard_reads_the_losses_and_the_keys(run):
    events = EventAccumulator(str(run.folder / "tensorboard/run")).Reload()
    losses = events.Scalars("learning/loss")
    assert [event.step for event in losses] == list(range(10))
    np.testing.assert_allclose([event.value for event in losses], run.values())
    assert [event.step for event in events.Scalars("eval/avg_loss")] == [0, 5]
    assert events.Tensors("steps/text_summary")[0].tensor_proto.string_val == [b"10"]
    assert "num_model_parameters/text_summary" in events.PluginTagToContent("text")


def test_the_profile_holds_five_steps_of_the_kernel(run):
    (path,) = run.folder.glob("tensorboard/plugins/profile/*/*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(path)).planes
    names = [event.name for plane in planes for line in plane.lines for event in line.events]
    assert any("ffi_call" in name or "maxtext_attention" in name for name in names)
    assert names.count("step") == 5


def test_the_token_is_written_nowhere(run):
    assert SECRET not in run.log
    assert not [p for p in run.root.rglob("*") if p.is_file() and SECRET.encode() in p.read_bytes()]


def test_only_the_newest_checkpoints_are_kept(tmp_path):
    arguments = "checkpoint_period=1", "max_num_checkpoints_to_keep=2", "async_checkpointing=False"
    assert helpers.Run(tmp_path).train(*arguments).saved_steps() == [2, 3]


def test_a_loss_that_is_not_finite_is_never_saved(tmp_path):
    run = helpers.Run(tmp_path)
    result = run.attempt("learning_rate=1e38", "steps=10", "checkpoint_period=1")
    assert result.status == 1
    assert "at step 1. That step was not saved" in result.log
    assert run.saved_steps() == [0]
    assert not [t for t in threading.enumerate() if t.name.startswith(("rows", "batches"))]


def test_a_gradient_that_is_not_finite_stops_the_run_though_the_loss_is(tmp_path):
    run = helpers.Run(tmp_path)
    result = run.attempt("z_loss_multiplier=1e30")  # The loss fits a float32; squares do not.
    assert result.status == 1
    assert "raw_grad_norm is inf at step 0" in result.log
    assert run.saved_steps() == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("learning_rat=1", "unknown key 'learning_rat'; did you mean learning_rate?"),
        ("dataset_type=files train_files=/no/such.txt", "train_files: no file matches /no/such"),
        (
            "ici_fsdp_parallelism=3",
            "ici_fsdp_parallelism=3, ici_context_parallelism=1, ici_tensor_parallelism=1 do not"
            " divide",
        ),
        ("ici_tensor_parallelism=8", "do not divide the 4 query heads"),
        ("per_device_batch_size=0.5", "use a multiple of 1"),
        (
            "dataset_type=files train_files={python_library}/this.py vocab_size=128",
            "tokenizer's 256",
        ),
        ("base_emb_dim=36", "over sharding_tolerance=0.02"),
        ("dataset_type=tfds", "maxtext train demo.yml train_files=my.txt"),
        ("dataset_type=tfds train_files=a.txt", "set dataset_type=files"),
        ("run_name=", "run_name is required"),
        ("hardware=tpu", "found only cpu"),
        ("eval_interval=2", "eval_steps must be positive"),
        ("load_parameters_path=/no/items", "there is no Orbax checkpoint at /no/items"),
        ("base_output_directory=/dev/null/x", "base_output_directory: cannot make"),
        ("base_output_directory=az://bucket", "neither a local path nor"),
        ("sliding_window_size=8", "attention_type=local_sliding"),
        ("attention=gpu", "takes bfloat16"),
    ],
)
def test_a_mistake_gets_one_message(change, message, tmp_path):
    assert message in helpers.Run(tmp_path).attempt(*change.split()).refusal()


def test_the_module_path_exits_with_status_2_too():
    assert (
        "unknown key" in helpers.finish(helpers.start("stepz=1", module=helpers.MODULE)).refusal()
    )


@pytest.mark.parametrize("module", ["maxtext", helpers.MODULE])
def test_googles_package_beside_ours_is_explained(module, tmp_path, monkeypatch):
    (tmp_path / "maxtext-0.2.4.dist-info").mkdir()
    (tmp_path / "maxtext-0.2.4.dist-info/METADATA").write_text("Name: maxtext\nVersion: 0.2.4\n")
    monkeypatch.syspath_prepend(tmp_path)
    result = helpers.finish(helpers.start("--help", module=module))
    assert "Google's MaxText 0.2.4 is installed" in result.refusal()


@pytest.mark.slow  # As the manual's other commands are.
def test_the_demo_learns_and_each_text_gets_its_own_run(tmp_path):
    def demo(*arguments):
        small = "steps=30", "per_device_batch_size=2"
        variables = {"JAX_NUM_CPU_DEVICES": 1, "BUILD_WORKING_DIRECTORY": tmp_path}
        return helpers.finish(helpers.start("train", "demo.yml", *small, *arguments, **variables))

    losses = re.findall(r" loss: (\S+),", demo().succeeded().log)
    assert float(losses[-1]) < 2 / 3 * float(losses[0]) < math.inf
    (tmp_path / "my.txt").write_text("A short text.\n")
    demo("train_files=my.txt").succeeded()
    for name in "demo_python_library", "demo_my":
        assert (tmp_path / "maxtext_output" / name / "checkpoints/29/items").is_dir()


def test_a_terminal_gets_a_progress_bar(tmp_path):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "maxtext", "train", *helpers.Run(tmp_path).arguments()]
    with subprocess.Popen(command, stderr=theirs, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(theirs)
        screen = b""
        try:
            while chunk := os.read(ours, 4096):
                screen += chunk
        except OSError:  # Linux's way of saying that the other end has closed.
            pass
    assert process.returncode == 0
    assert re.search(r"step 4/4  loss \d\.\d{3}  [\d,]+ tokens/s.*left", screen.decode())
