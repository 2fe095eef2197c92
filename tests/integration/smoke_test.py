"""Some of MaxText's smoke cases, on generated data. smoke_assets_test.py runs all, on C4."""

import json
import re
import resource
import shutil
import signal
from pathlib import Path

import pytest

from maxtext.commands import child
from maxtext.commands.smoke import cases, results
from maxtext.configs import loader
from tests import corpora, helpers, smoke


@pytest.mark.parametrize("api", cases.APIS)
def test_every_case_is_a_distinct_command_that_is_accepted(api):
    configs = {case.name: loader.load(case.arguments(api, [])).config for case in cases.CASES}
    assert len(set(map(repr, configs.values()))) == 26
    for case, before in zip(cases.CASES, [None, *cases.CASES], strict=False):
        config = configs[case.name]
        assert (config.run_name, config.enable_nnx) == (case.run_name, api == "nnx")
        if case.resumes:  # The suite runs them in this order.
            assert before.run_name == case.run_name
            assert configs[before.name].steps == config.steps // 2


@pytest.mark.parametrize(
    ("name", "api"), [("07_eval", "nnx"), helpers.slow("09_pdb_lt_1", "linen")]
)
def test_case(name, api, tmp_path):
    dataset = corpora.write_tfds(tmp_path / "tfds")
    smoke.check_run(name, api, tmp_path, dataset, corpora.write_sentencepiece(tmp_path / "sp"), 64)


@pytest.mark.slow
def test_the_command_takes_the_save_of_a_resume_and_its_checks_can_fail(tmp_path):
    options = "api=nnx", "filter=zarr3_false_resume", f"base_output_directory={tmp_path}"
    assert "2/2 passed" in helpers.maxtext("smoke", *options, *helpers.SIZE).succeeded().out
    (folder,) = tmp_path.iterdir()
    resumed, case = json.loads((folder / "results.json").read_text())["results"][1], cases.CASES[-1]
    run, config = folder / "nnx/16_zarr3_false", loader.load(case.arguments("nnx", [])).config

    def faults(log=resumed["log"]):
        return " ".join(cases.errors(case, config, run, log))

    assert "did not go on" in faults(resumed["log"].replace("checkpoints/9/", ""))
    shutil.rmtree(run / "checkpoints/15")
    assert "should save" in faults()
    (run / "metrics.jsonl").write_text("")
    assert "should make steps 10 to 19" in faults()


def test_a_hang_stops_no_other_case(tmp_path):
    options = "filter=01", "timeout_seconds=0.2", f"base_output_directory={tmp_path}"
    result = helpers.maxtext("smoke", *options)
    assert (result.status, result.log.count("FAILED: it was ended after")) == (1, 2)


NOISE = "W0101 00:00:00.000000 1 corpus.py:65] a harmless warning\n"
TRACEBACK = 'Traceback (most recent call last):\n  File "a.py", line 1\n    f()\nValueError: {}\n'


@pytest.mark.parametrize(
    ("status", "log", "expected"),
    [
        (-signal.SIGKILL, "", "it was killed by SIGKILL, as happens when memory runs out"),
        (-signal.SIGSEGV, "", "it was killed by SIGSEGV"),
        (
            -signal.SIGABRT,
            "F0101 1 a.cc:2] Check failed\n",
            "it was killed by SIGABRT: Check failed",
        ),
        (2, "maxtext: error: these:\n  one\n", "it ended with status 2: these:\n  one"),
        (1, TRACEBACK.format("a") + TRACEBACK.format("b"), "it ended with status 1: ValueError: b"),
        (
            143,
            "W0101] The run was stopped by X\n",
            "it ended with status 143: The run was stopped by X",
        ),
        (3, "", "it ended with status 3, and named no error"),
    ],
)
def test_a_failure_is_told_by_its_signal_or_its_error_line(status, log, expected):
    assert child.describe_failure(status, NOISE + log + NOISE) == expected


@pytest.mark.parametrize("version", [1, 2])
def test_the_results_of_every_release_can_be_compared_with(version):
    folder = Path(__file__).parents[1] / f"fixtures/smoke_results_v{version}"
    (stored,) = json.loads((folder / "results.json").read_text())["results"]
    figures = {"loss": stored["loss"], "step_seconds": stored["step_seconds"]}
    assert results.read_earlier(str(folder)) == {("nnx", "02_synthetic"): figures}


def test_a_full_disk_is_one_message_before_any_case_runs(tmp_path):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, before[1]))  # Less than the page.
    try:
        result = helpers.maxtext("smoke", "filter=01", f"base_output_directory={tmp_path}")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert (result.status, result.log.count("\n")) == (1, 1)
    # The results hold the commands, so long paths can make them the first to be too large.
    assert re.search(r"(index\.html|results\.json): File too large", result.log)
    assert not list(tmp_path.rglob("*.log"))


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("filter=99", "no case has '99'"),
        ("api=torch", "is not linen"),
        ("enable_nnx=False", "give api=linen"),
        ("stepz=1", "unknown key"),
        ("previous=/no.json", "is not a smoke run's"),
        ("output_file=/dev/null/page.html", "output_file: cannot make /dev/null"),
        ("timeout_seconds=-1", "not a positive number"),
    ],
)
def test_refusals(argument, message):
    assert message in helpers.maxtext("smoke", argument).refusal()
