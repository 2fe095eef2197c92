"""train_compile, and compiled_trainstep_file."""

import dataclasses
import pickle
from pathlib import Path

import pytest

from maxtext.runtime import step_file
from tests import corpora, helpers
from tests.helpers import slow

TRAIN_COMPILE, COUNTING = "maxtext.trainers.pre_train.train_compile", "tests.integration.counting"
STEP = 'XLA compiles "jit_train_step"'
QUICK = "enable_checkpointing=False"
VERSION_1 = Path(__file__).parents[1] / "fixtures/compiled_step_v1/step"


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    path = tmp_path_factory.mktemp("planned") / "new folder/step.pickle"
    arguments = "src/maxtext/configs/base.yml", *helpers.TINY, f"compiled_trainstep_file={path}"
    result = helpers.finish(helpers.start(*arguments, module=TRAIN_COMPILE)).succeeded()
    assert "it fits" in result.out
    return path


@pytest.fixture(scope="module")
def losses(tmp_path_factory):
    return helpers.Run(tmp_path_factory.mktemp("plain")).train(QUICK).values()


def counted(run, *keys):
    process = helpers.start(*run.arguments(QUICK, "jax_cache_dir=", *keys), module=COUNTING)
    return helpers.finish(process).succeeded().log


def changed(planned, path, **fields):
    dataclasses.replace(step_file.read(str(planned)), path=str(path), **fields).write()
    return f"compiled_trainstep_file={path}"


def test_a_run_in_another_process_does_not_compile_its_step(planned, losses, tmp_path):
    log = counted(run := helpers.Run(tmp_path), f"compiled_trainstep_file={planned}")
    assert "XLA compiles" in log and STEP not in log
    assert "Took the compiled step" in log
    assert run.values() == losses


@pytest.mark.slow
def test_other_keys_get_their_own_program(planned, losses, tmp_path):
    run, rate = helpers.Run(tmp_path), "learning_rate=0.02"
    log = counted(run, f"compiled_trainstep_file={planned}", rate)
    assert log.count(STEP) == 1
    assert "the program is not the plan's (learning_rate was 0.01 and is 0.02)" in log
    assert run.values() == helpers.Run(tmp_path, "plain").train(QUICK, rate).values() != losses


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"facts": {"the program": "0"}}, "the program is not the plan's, though the keys agree"),
        slow({"facts": {"the devices": "4 x TPU v5"}}, "'4 x TPU v5', and this run has '8 x cpu'"),
        slow({"facts": {"jaxlib": "0.1"}}, "for jaxlib the plan had '0.1'"),
        slow({"facts": {"compile_xla_flags": "--a=1"}}, "compile_xla_flags the plan had '--a=1'"),
        slow({"facts": {"XLA_FLAGS": "--a=1"}}, "XLA_FLAGS and this run's differ in '--a=1"),
        ({"cache_key": "jit_train_step-0"}, "the machine, its drivers or JAX's settings differ"),
        slow({"program": b"no program"}, "its program does not load here"),
        slow({"program": b""}, "planned for absent GPUs"),
    ],
)
def test_a_file_that_does_not_match_is_not_used(fields, cause, planned, losses, tmp_path):
    facts = step_file.read(str(planned)).facts | fields.get("facts", {})
    key = changed(planned, tmp_path / "step", **fields | {"facts": facts})
    run = helpers.Run(tmp_path).train(QUICK, key)
    assert run.log.count("is not used, and the step is compiled now") == 1 and cause in run.log
    assert run.values() == losses


@pytest.mark.slow
def test_a_program_for_absent_devices_needs_no_key_of_jaxs(planned, losses, tmp_path):
    """Only TPUs have such files, so the CPU's program stands in for theirs."""
    log = counted(run := helpers.Run(tmp_path), changed(planned, tmp_path / "step", cache_key=""))
    assert STEP not in log and run.values() == losses


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (None, "does not exist"),
        (lambda whole, mark: pickle.dumps(Trap(mark)), "is a pickle"),
        (lambda whole, mark: b"", "was not written by `maxtext plan`"),
        (lambda whole, mark: whole[:-1], "is damaged"),
        (lambda whole, mark: whole[:99], "is damaged"),
        (lambda whole, mark: whole.replace(b'"8 x cpu"', b'"9 x cpu"'), "is damaged"),
        (lambda whole, mark: whole.replace(b'_version": 1', b'_version": 2'), "format version 2"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused(spoil, cause, tmp_path):
    run, path, mark = helpers.Run(tmp_path), tmp_path / "step", tmp_path / "unpickled"
    if spoil:
        path.write_bytes(spoil(VERSION_1.read_bytes(), mark))
    message = run.attempt(f"compiled_trainstep_file={path}").refusal()
    assert cause in message and "`maxtext plan`" in message
    assert not mark.exists() and not run.folder.exists()


def test_version_1_opens():
    file = step_file.read(str(VERSION_1))
    assert (file.facts["the devices"], file.config["steps"]) == ("8 x cpu", 4)
    assert file.cache_key.startswith("jit_train_step-") and file.program == b"left out"


def test_a_plan_refuses_a_folder_before_it_compiles(tmp_path):
    result = helpers.maxtext("plan", *helpers.TINY, f"compiled_trainstep_file={tmp_path}")
    assert "is a folder" in result.refusal() and "Compiling" not in result.log


@pytest.mark.slow
def test_a_plan_counts_the_steps_as_its_run_will_and_keeps_its_options(tmp_path):
    path = corpora.write(tmp_path / "a.jsonl", corpora.texts(20))
    keys = "dataset_type=files", f"train_files={path}", "steps=-1", "eval_interval=9"
    keys += f"eval_files={path}", "compile_xla_flags=--xla_cpu_enable_fast_min_max=false"
    keys += (f"compiled_trainstep_file={tmp_path}/step",)
    helpers.maxtext("plan", *helpers.TINY, *keys).succeeded()
    log = counted(helpers.Run(tmp_path), *keys)
    assert STEP not in log and 'XLA compiles "jit_eval_step"' in log


@pytest.mark.slow
def test_all_processes_take_the_program_or_none_does(tmp_path):
    keys = "per_device_batch_size=4", "jax_cache_dir=", "compiled_trainstep_file=step", QUICK
    arguments, (here, there) = helpers.Run(tmp_path).arguments(*keys), (tmp_path, tmp_path / "own")

    def logs(*command, folders, module=COUNTING):
        shared = {"port": helpers.free_port(), "module": module}
        started = [
            helpers.start_ranks([rank], 2, *command, *arguments, cwd=folder, **shared)[0]
            for rank, folder in enumerate(folders)
        ]
        return [result.succeeded().log for result in helpers.finish_all(started)]

    logs("plan", folders=[here, here], module="maxtext")
    assert [log.count(STEP) for log in logs(folders=[here, here])] == [0, 0]
    changed(here / "step", there / "step", program=b"no program")
    leader, worker = logs(folders=[here, there])
    assert (leader.count(STEP), worker.count(STEP)) == (1, 1)
    assert "it does not match in process 1" in leader
