"""The page of `maxtext smoke`, in headless Chromium."""

import json
import os
import re
import signal
import subprocess
import time
from pathlib import Path

from tests import helpers
from tests.reporting.browsing import HOSTILE, PHONE, opened, resize


def case_in_hand(suite, name):
    """Waits until the suite has started this case, and returns its process id."""
    while suite.poll() is None:
        for child in Path(f"/proc/{suite.pid}/task/{suite.pid}/children").read_text().split():
            if f"run_name={name}" in command_line(child):
                return int(child)
        time.sleep(0.02)
    raise AssertionError(suite.stderr.read())


def command_line(process):
    """It is empty once the process has ended."""
    try:
        return Path(f"/proc/{process}/cmdline").read_text()
    except OSError:
        return ""


def states(page):
    return page.locator(".results .badge").all_inner_texts()


def test_results_logs_and_commands(browser, tmp_path):
    earlier = [{"api": "nnx", "name": "02_synthetic", "loss": 1.0, "step_seconds": 1e-6}]
    (tmp_path / "old.json").write_text(json.dumps({"format_version": 1, "results": earlier}))
    keys = "filter=01,02", f"previous={tmp_path}/old.json", f"train_files=/{HOSTILE}", *helpers.SIZE
    result = helpers.maxtext("smoke", *keys, f"base_output_directory={tmp_path}")
    assert result.status == 1
    with opened(browser, Path(result.out.partition("See ")[2].strip())) as page:
        assert page.inner_text("h1") == "Smoke results failed"
        assert page.inner_text(".tiles").count("1/2 passed") == 2
        for name in "Branch", "Commit", "Date", "Hardware", "jaxlib", "Orbax", "enable_nnx=False":
            assert name in page.inner_text("#environment")
        for part in ".fault", ".log":
            assert f"no file matches /{HOSTILE}" in page.inner_text(f"#nnx-01_base {part}")
        assert re.fullmatch(
            r"[\d.]+x slower changed from 1.0000", " ".join(page.locator("mark").all_inner_texts())
        )
        row = page.locator(".results tr").last
        assert abs(float(row.locator("td").last.inner_text())) < 1e-3
        resize(page, PHONE)
        row.locator("a").last.click()
        box = page.wait_for_selector("#nnx-02_synthetic .log").bounding_box()
        text = page.locator("#nnx-02_synthetic .log pre").bounding_box()
        assert text["y"] < box["y"] < text["y"] + text["height"] <= box["y"] + box["height"]
        command, log = (page.inner_text(f"#nnx-02_synthetic {x}") for x in (".command pre", ".log"))
    again = subprocess.run(command, shell=True, capture_output=True, text=True, check=True).stderr
    assert re.findall(r" loss: \S+", again) == re.findall(r" loss: \S+", log) != []


def test_the_command_repeats_a_failure_that_a_variable_caused(browser, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("M_LEARNING_RATE", "1e20")
        patch.setenv("M_STEPS", "6")  # The cases give this key too.
        patch.setenv("M_HF_ACCESS_TOKEN", "hf_notForAnyPage")
        options = "api=nnx", "filter=02_syn", f"base_output_directory={tmp_path}"
        assert helpers.maxtext("smoke", *options, *helpers.SIZE).status == 1
    (path,) = tmp_path.glob("*/index.html")
    assert not [p for p in path.parent.glob("*.*") if "notForAnyPage" in p.read_text()]
    with opened(browser, path) as page:
        fault, command = page.inner_text(".fault"), page.inner_text(".command pre")
        assert page.inner_text("h1 + .cause") == f"NNX 02_synthetic: {fault}"
    assert re.match(r"it ended with status 1: \w+ is (nan|inf) at step", fault)
    assert f" XLA_FLAGS={os.environ['XLA_FLAGS']}" in command.replace("'", "")
    # This shell lacks one of the variables, and still has the other.
    shell = os.environ | {"M_STEPS": "6"}
    again = subprocess.run(command, shell=True, capture_output=True, text=True, env=shell)
    assert again.returncode == 1
    assert again.stderr.endswith(f"maxtext: error: {fault.partition(': ')[2]}\n")


def test_a_suite_that_is_stopped_is_shown_as_interrupted_and_leaves_no_child(browser, tmp_path):
    options = "api=nnx", "filter=02_,03_,04_", f"base_output_directory={tmp_path}"
    suite = helpers.start("smoke", *options, *helpers.SIZE)
    child = case_in_hand(suite, "03_dropout")
    suite.send_signal(signal.SIGTERM)
    result = helpers.finish(suite)
    assert (result.status, command_line(child)) == (128 + signal.SIGTERM, "")
    assert "1 passed, 0 failed and 2 did not run to the end" in result.log
    (folder,) = tmp_path.iterdir()
    assert json.loads((folder / "results.json").read_text())["state"] == "interrupted by SIGTERM"
    with opened(browser, folder / "index.html") as page:
        assert page.inner_text("h1") == "Smoke results interrupted"
        assert "interrupted by SIGTERM. 1 of 3 cases had ended" in page.inner_text("h1 + .cause")
        assert states(page) == ["passed", "interrupted", "not run"]
        assert page.locator("header .good, .tiles .good").count() == 0


def test_a_killed_case_names_the_signal_and_a_killed_suite_is_unfinished(browser, tmp_path):
    # Left alone, the second case would outlast the test.
    options = "api=nnx", "filter=02_,03_", "steps=1000000000", f"base_output_directory={tmp_path}"
    suite = helpers.start("smoke", *options, *helpers.SIZE)
    os.kill(case_in_hand(suite, "02_synthetic"), signal.SIGKILL)
    child = case_in_hand(suite, "03_dropout")
    suite.kill()
    helpers.finish(suite)
    for _ in range(200):  # The kernel ends it a moment after its parent.
        if command_line(child):
            time.sleep(0.05)
    if command_line(child):
        os.kill(child, signal.SIGKILL)
        raise AssertionError("the case ran on as an orphan")
    with opened(browser, next(tmp_path.glob("*/index.html"))) as page:
        assert page.inner_text("h1") == "Smoke results unfinished"
        assert states(page) == ["failed", "not run"]
        assert page.inner_text(".fault").startswith("it was killed by SIGKILL")
