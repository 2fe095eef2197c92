"""Real processes that are signalled, killed, stuck or absent."""

import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from tests import helpers
from tests import huggingface as hf

# One program serves them all, so only the first test compiles it.
JOB = "per_device_batch_size=4", "learning_rate_schedule_steps=9999", "base_num_decoder_layers=1"


def wait_for_steps(run, count, process):
    path, deadline = Path(f"{run.folder}.jsonl"), time.monotonic() + 250
    while not path.exists() or path.read_text().count("\n") < count:
        assert process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.05)


def launch(run, *arguments, restarts=0, **variables):
    options = "--processes", 2, "--devices-per-process", 1, "--restarts", restarts
    return helpers.start("launch", *options, "train", *run.arguments(*JOB, *arguments), **variables)


def children(process):
    return list(
        map(int, Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split())
    )


def assert_is_the_unbroken_run(run, tmp_path):
    losses = dict(zip(run.values("step"), run.values(), strict=True))
    assert list(losses) == list(range(len(losses)))
    same = "per_device_batch_size=1", f"steps={len(losses)}", "enable_checkpointing=False"
    unbroken = helpers.Run(tmp_path, "unbroken").train(*JOB, *same)
    np.testing.assert_allclose(list(losses.values()), unbroken.values(), rtol=5e-4)


@pytest.mark.parametrize("module", ["maxtext", helpers.slow("tests.integration.in_flight")])
def test_a_signal_to_one_process_makes_all_save_the_same_step(module, tmp_path):
    run = helpers.Run(tmp_path)
    arguments = run.arguments(*JOB, "steps=9999")
    processes = helpers.start_ranks([1, 0], 2, "train", *arguments, module=module)
    wait_for_steps(run, 3, processes[1])
    processes[0].send_signal(signal.SIGTERM)
    worker, leader = helpers.finish_all(processes)
    last = int(run.values("step")[-1])
    assert (worker.status, leader.status, run.saved_steps()) == (143, 143, [0, last]), leader.log
    assert f"stopped by SIGTERM: step {last} is saved" in leader.log


def test_nodes_started_by_maxtexts_variables_make_one_job(tmp_path):
    run = helpers.Run(tmp_path)
    job = {"NNODES": 2, "JAX_COORDINATOR_IP": "127.0.0.1", "JAX_NUM_CPU_DEVICES": 1}
    job["JAX_COORDINATOR_PORT"] = helpers.free_port()
    nodes = [helpers.start("train", *run.arguments(*JOB), NODE_RANK=i, **job) for i in (0, 1)]
    leader, _ = (result.succeeded() for result in helpers.finish_all(nodes))
    assert "in 2 process(es)" in leader.log
    assert run.values("step") == [0, 1, 2, 3]
    assert_is_the_unbroken_run(run, tmp_path)


def xpk_node(rank, port, *arguments):
    """One of two GPU nodes, with the variables that XPK sets, in a script shaped like its own."""
    command = shlex.join([sys.executable, "-m", "maxtext", "train", *arguments])
    script = f"echo XPK Start: $(date); ({command}) & PID=$!; wait $PID; exit $?"
    job = {"NNODES": 2, "JAX_COORDINATOR_ADDRESS": "127.0.0.1", "JAX_COORDINATOR_PORT": port}
    return subprocess.Popen(
        ["bash", "-c", script],
        env=helpers.environment(**job, NODE_RANK=rank, JAX_NUM_CPU_DEVICES=1),
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


@pytest.mark.slow
def test_under_xpk_the_survivor_of_a_lost_node_asks_for_a_restart(tmp_path):
    run, port = helpers.Run(tmp_path), helpers.free_port()
    leader, worker = (xpk_node(rank, port, *run.arguments(*JOB, "steps=9999")) for rank in (0, 1))
    try:
        wait_for_steps(run, 2, leader)
    finally:
        os.killpg(worker.pid, signal.SIGKILL)
    result, _ = helpers.finish_all([leader, worker])
    assert "process 1 died while" in result.failure(status=42)


def test_under_xpk_a_node_that_never_comes_is_worth_a_restart_too(tmp_path):
    arguments = helpers.Run(tmp_path).arguments("jax_distributed_initialization_timeout=1")
    result = helpers.finish(xpk_node(0, helpers.free_port(), *arguments))
    assert "missing: process 1" in result.failure(status=42)


def test_ctrl_c_saves_a_single_process_which_held_its_folder_until_then(tmp_path):
    run = helpers.Run(tmp_path)
    process = helpers.start("train", *run.arguments(*JOB, "steps=9999", "per_device_batch_size=1"))
    wait_for_steps(run, 2, process)
    assert "another job is running in" in run.attempt(*JOB).refusal()
    process.send_signal(signal.SIGINT)
    assert helpers.finish(process).status == 130
    last = int(run.values("step")[-1])
    assert run.saved_steps() == [0, last]
    run.train(*JOB, "per_device_batch_size=1", f"steps={last + 3}")
    assert run.values("step") == list(range(last + 3))


def test_a_run_outlives_the_reader_of_its_log_and_saves_on_a_hang_up(tmp_path):
    run = helpers.Run(tmp_path)
    process = helpers.start("train", *run.arguments(*JOB, "steps=9999", "per_device_batch_size=1"))
    try:
        wait_for_steps(run, 2, process)
        process.stdout.close()
        process.stderr.close()
        wait_for_steps(run, Path(f"{run.folder}.jsonl").read_text().count("\n") + 5, process)
        process.send_signal(signal.SIGHUP)
        assert process.wait(250) == 129
    finally:
        process.kill()
    assert run.saved_steps() == [0, run.values("step")[-1]]


@pytest.mark.slow
def test_under_nohup_a_hang_up_is_ignored(tmp_path):
    run, before = helpers.Run(tmp_path), signal.signal(signal.SIGHUP, signal.SIG_IGN)
    launcher = launch(run, "steps=9999")
    signal.signal(signal.SIGHUP, before)
    wait_for_steps(run, 2, launcher)
    for pid in launcher.pid, *children(launcher):
        os.kill(pid, signal.SIGHUP)
    launcher.terminate()  # Had the first signal counted, it would be the status.
    assert helpers.finish(launcher).status == 143


@pytest.mark.slow
def test_the_launcher_restarts_a_killed_job_and_forwards_a_signal(tmp_path):
    run = helpers.Run(tmp_path)
    launcher = launch(run, "steps=9999", "checkpoint_period_seconds=0.01", restarts=1)
    wait_for_steps(run, 4, launcher)
    first = children(launcher)
    os.kill(first[1], signal.SIGKILL)
    while not (second := set(children(launcher)) - set(first)):
        time.sleep(0.05)
    wait_for_steps(run, len(run.records()) + 2, launcher)
    launcher.terminate()
    result = helpers.finish(launcher)
    assert result.status == 143, result.log
    assert "process 0 stops, as process 1 died while" in result.log
    assert (
        "process 1 was killed by SIGKILL, as happens when memory runs out. Restart 1" in result.log
    )
    assert not any(Path(f"/proc/{pid}").exists() for pid in {*first, *second})
    assert_is_the_unbroken_run(run, tmp_path)


def faulty(run, fault, *arguments):
    arguments = run.arguments(*JOB, "steps=9999", *arguments)
    module = "tests.integration.faulty"
    return helpers.finish_all(
        helpers.start_ranks([0, 1], 2, "train", *arguments, module=module, FAULT=fault)
    )


@pytest.mark.slow  # It waits for a timeout.
def test_a_process_that_sleeps_is_named_with_stacks(tmp_path):
    results = faulty(helpers.Run(tmp_path), "sleep", "stall_timeout_seconds=15")
    for result in results:
        assert result.status == 75, result.log
        assert "process 1 got stuck while logging, evaluating or saving after step 5" in result.log
        assert "The stacks of process" in result.log
    assert 'faulty.py", line' in results[1].log


@pytest.mark.slow  # It waits for a timeout.
def test_a_frozen_process_is_named(tmp_path):
    run = helpers.Run(tmp_path)
    arguments = run.arguments(*JOB, "steps=9999", "stall_timeout_seconds=10")
    leader, worker = helpers.start_ranks([0, 1], 2, "train", *arguments)
    try:
        wait_for_steps(run, 3, leader)
        leader.send_signal(signal.SIGSTOP)  # Like a host that is cut off, it closes nothing.
        result = helpers.finish(worker)
    finally:
        leader.kill()
        leader.communicate()
    assert result.status == 75, result.log
    assert "process 1 stops, as process 0 has not answered for 10 s" in result.log


@pytest.mark.slow
def test_two_processes_export_what_one_does(tmp_path):
    keys = f"load_parameters_path={hf.LLAMA}", f"output_dir={tmp_path}/two"
    for result in helpers.finish_all(helpers.start_ranks([0, 1], 2, "export", *keys)):
        result.succeeded()
    one = hf.export(hf.LLAMA, tmp_path / "one")
    assert helpers.content(tmp_path / "two") == helpers.content(one)


@pytest.mark.slow
def test_a_process_that_raises_is_named_with_its_error(tmp_path):
    leader, worker = faulty(helpers.Run(tmp_path), "raise")
    assert (leader.status, worker.status) == (75, 1), leader.log
    assert "maxtext: error: process 1: ZeroDivisionError" in worker.log
    assert "process 0 stops, as process 1 failed: ZeroDivisionError" in leader.log


def test_a_last_save_that_fails_in_the_background_fails_the_run_and_prunes_nothing(tmp_path):
    run, keep = helpers.Run(tmp_path), ("max_num_checkpoints_to_keep=1", "enable_tensorboard=False")
    arguments = run.arguments(*JOB, *keep, "steps=6", "per_device_batch_size=1")
    process = helpers.start(
        "train", *arguments, module="tests.integration.faulty", FAULT="full", FOLDER=run.folder
    )
    result = helpers.finish(process)
    assert result.failure().startswith("the checkpoint of step 5 could not be written to")
    assert "File too large" in result.log.splitlines()[-1]
    assert [path.name for path in (run.folder / "checkpoints").iterdir()] == ["0"]


def test_the_launcher_names_an_error_in_the_input_and_does_not_restart(tmp_path):
    result = helpers.finish(launch(helpers.Run(tmp_path), "ici_fsdp_parallelism=3", restarts=3))
    assert result.status == 2, result.log
    assert "do not divide the 2 devices" in result.log.splitlines()[-1]
    assert "Restart" not in result.log


@pytest.mark.slow  # rendezvous_test.py checks the same on threads.
def test_an_absent_process_and_a_differing_one_are_named_without_an_abort(tmp_path):
    arguments = (
        "train",
        *helpers.Run(tmp_path).arguments("jax_distributed_initialization_timeout=8"),
    )
    for result in helpers.finish_all(helpers.start_ranks([0, 1], 3, *arguments)):
        assert result.status == 1
        assert "missing: process 2" in result.log
    port = helpers.free_port()
    processes = [
        helpers.start_ranks([r], 2, *arguments[:-1], f"steps={r + 1}", port=port)[0] for r in (0, 1)
    ]
    for result in helpers.finish_all(processes):
        assert "differs from process 0: steps is 2 there and 1 here" in result.refusal()


@pytest.mark.slow
@pytest.mark.parametrize("shardy", [True, False])
def test_a_mesh_of_4_by_8_devices(shardy, tmp_path):
    run, same = helpers.Run(tmp_path), ("steps=2", "enable_checkpointing=False")
    mesh = "ici_data_parallelism=4", "ici_fsdp_parallelism=8", "per_device_batch_size=1"
    arguments = run.arguments(*JOB, *same, *mesh, f"shardy={shardy}")
    options = "--processes", 2, "--devices-per-process", 16
    assert (
        "data=4, fsdp=8"
        in helpers.finish(helpers.start("launch", *options, "train", *arguments)).succeeded().log
    )
    np.testing.assert_allclose(
        run.values(), helpers.Run(tmp_path, "one").train(*JOB, *same).values(), rtol=5e-4
    )
