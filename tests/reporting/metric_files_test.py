"""gcs_metrics: scripts read every file of the folder, so each step must be in exactly one."""

import json
import signal
import threading

import pytest

from maxtext.io import storage
from maxtext.reporting.metric_files import MetricFiles
from maxtext.reporting.reporter import Reporter
from tests import helpers

KEYS = "gcs_metrics=True", "log_period=3", "steps=8"


def read(folder):
    """The records by the steps in their file's name."""
    return {
        (int(path.stem[13:19]), int(path.stem[28:])): list(map(json.loads, path.open()))
        for path in sorted(folder.iterdir())
    }


def steps(folder):
    return {span: [record["step"] for record in own] for span, own in read(folder).items()}


def make(folder, made, period=4):
    files = MetricFiles(str(folder), "run", period, made.start)
    for step in made:
        files.write(step, {"learning/loss": made.start})
        files.flush()
    return files


def test_a_run_leaves_maxtexts_files_over_a_signal_and_a_resume(tmp_path, monkeypatch):
    run, report = helpers.Run(tmp_path), Reporter.step
    keys = *KEYS, "eval_interval=5", "eval_steps=1", "enable_goodput_recording=True"

    def signalling(self, step, *others):
        if step == 3:
            signal.raise_signal(signal.SIGTERM)
        report(self, step, *others)

    monkeypatch.setattr(Reporter, "step", signalling)
    assert run.attempt(*keys).status == 143
    assert steps(run.folder / "metrics") == {(0, 2): [0, 0, 1, 2], (3, 4): [3, 4]}

    run.train(*keys)
    assert sorted(path.name for path in (run.folder / "metrics").iterdir()) == [
        "metrics_step_000000_to_step_000002.txt",
        "metrics_step_000003_to_step_000005.txt",
        "metrics_step_000006_to_step_000007.txt",
    ]
    everything = map(json.loads, (run.folder / "metrics.jsonl").open())
    expected = [record for record in everything if "goodput/goodput" not in record]
    assert [record for own in read(run.folder / "metrics").values() for record in own] == expected
    assert len(expected) == 10


@pytest.mark.parametrize("back_to", [0, 3, 4, 6, 10])
def test_steps_that_are_made_again_replace_their_records(back_to, tmp_path):
    make(tmp_path, range(10))
    make(tmp_path, range(back_to, 11))
    assert steps(tmp_path) == {(0, 3): [0, 1, 2, 3], (4, 7): [4, 5, 6, 7], (8, 10): [8, 9, 10]}
    starts = [record["learning/loss"] for own in read(tmp_path).values() for record in own]
    assert starts == [0] * back_to + [back_to] * (11 - back_to)


def test_a_resume_may_have_another_period(tmp_path):
    make(tmp_path, range(8))
    make(tmp_path, range(6, 10), period=3)
    assert steps(tmp_path) == {(0, 3): [0, 1, 2, 3], (4, 5): [4, 5], (6, 8): [6, 7, 8], (9, 9): [9]}


def test_what_a_kill_left_beside_a_file_goes(tmp_path):
    make(tmp_path, range(2))
    ((name, shorter),) = helpers.content(tmp_path).items()
    make(tmp_path, range(2, 6))
    (tmp_path / name).write_bytes(shorter)
    (tmp_path / f"{name}.0a1b.partial").write_bytes(shorter)
    make(tmp_path, range(6, 7))
    assert steps(tmp_path) == {(0, 3): [0, 1, 2, 3], (4, 6): [4, 5, 6]}


def test_maxtexts_own_file_is_cut_at_the_step_and_not_at_an_evaluation_batch(tmp_path):
    records = [{"learning/loss": 1, "step": 0}, {"eval/avg_loss": 1, "step": 7}]
    records += [{"learning/loss": 1, "step": step} for step in (1, 2, 3)]
    text = "".join(json.dumps(record) + "\n" for record in records)
    (tmp_path / "metrics_step_000000_to_step_000003.txt").write_text(text)
    make(tmp_path, range(2, 3))
    assert steps(tmp_path) == {(0, 2): [0, 7, 1, 2]}


def test_records_outlast_a_write_that_fails(tmp_path):
    files = make(tmp_path, range(2))
    for step in range(2, 9):
        files.write(step, {"learning/loss": 1.0})
    with helpers.full_disk(10), pytest.raises(OSError):
        files.flush()
    files.close()
    assert steps(tmp_path) == {(0, 3): [0, 1, 2, 3], (4, 7): [4, 5, 6, 7], (8, 8): [8]}


def test_no_step_waits_for_a_file(tmp_path, monkeypatch):
    is_over, write, report = threading.Event(), storage.write, Reporter.step

    def stuck(path, content):
        assert "metrics_step" not in path or is_over.wait(60)
        write(path, content)

    def noting(self, step, *others):
        report(self, step, *others)
        if step == 7:
            is_over.set()

    monkeypatch.setattr(storage, "write", stuck)
    monkeypatch.setattr(Reporter, "step", noting)
    run = helpers.Run(tmp_path).train(*KEYS, "enable_checkpointing=False")
    assert "has failed" not in run.log
    assert steps(run.folder / "metrics") == {(0, 2): [0, 1, 2], (3, 5): [3, 4, 5], (6, 7): [6, 7]}
