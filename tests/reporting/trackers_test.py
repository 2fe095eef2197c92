"""What a run keeps of itself, and that keeping it never costs the run."""

import json
import os
import threading
import types

import numpy as np
import pytest
from wandb.proto.wandb_internal_pb2 import Record

from maxtext.reporting import background, journal, trackers
from maxtext.reporting.pages import series
from tests import helpers

SECRET = "hf_notForAnyLog"


def lines(path):
    return list(map(json.loads, path.read_text().splitlines()))


def wandb_records(path):
    """A LevelDB log: blocks of 32 KB, in which each piece has a header of 7 bytes."""
    content, at, record = path.read_bytes(), 7, b""
    while at + 7 <= len(content):
        size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        record, at = record + content[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield Record.FromString(record)
            record = b""
        at += -at % 2**15 if -at % 2**15 < 7 else 0


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Started twice. The second start makes steps 1 to 4 again."""
    run = helpers.Run(tmp_path_factory.mktemp("run"))
    keys = "enable_wandb=True", "wandb_run_name=mine", "enable_goodput_recording=True"
    keys += "checkpoint_period=2", "learning_rate_schedule_steps=8", f"hf_access_token={SECRET}"
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    for own in (
        ("steps=5", "checkpoint_period=100", "save_checkpoint_on_completion=False"),
        ("steps=8",),
    ):
        process = helpers.start("train", *run.arguments(*keys, *own), **offline)
        run.log = helpers.finish(process).succeeded().log
    return run


def test_the_folder_records_every_start_and_step_but_no_secret(run):
    assert lines(run.folder / "metrics.jsonl") == run.records()
    first, second = journal.read(str(run.folder))
    assert (first.first_step, second.first_step, second.outcome) == (0, 1, "finished")
    assert (first.facts["config"]["steps"], second.facts["config"]["steps"]) == (5, 8)
    assert second.facts["command"].endswith("learning_rate_schedule_steps=8 steps=8")
    assert second.facts["devices"]["mesh"]["fsdp"] == 8
    assert second.facts["versions"].keys() >= {"jax", "flax", "python"}
    assert not [p for p in run.root.rglob("*") if p.is_file() and SECRET.encode() in p.read_bytes()]


def test_goodput_counts_the_steps_that_were_redone(run):
    times = (run.values(f"perf/{name}_seconds") for name in ("step_time", "data_wait"))
    seconds, last = [whole - wait for whole, wait in zip(*times, strict=True)], run.records()[-1]
    assert last["goodput/redone_seconds"] == pytest.approx(sum(seconds[1:5]))
    assert last["goodput/steps_seconds"] == pytest.approx(seconds[0] + sum(seconds[5:]))
    spent = [last[f"goodput/{name}_seconds"] for name in journal.ACTIVITIES]
    assert last["goodput/goodput"] == pytest.approx(spent[0] / sum(spent))
    assert min(last[f"goodput/{name}_seconds"] for name in ("compiling", "saving", "data")) > 0
    assert "Goodput: " in run.log


def test_weights_and_biases_continues_one_run(run):
    files = sorted(run.folder.glob("wandb/offline-run-*/*.wandb"))
    records = [record for file in files for record in wandb_records(file)]
    opened = [record.run for record in records if record.HasField("run")]
    assert len(files) == 2
    assert len({(r.run_id, r.project, r.display_name) for r in opened}) == 1
    assert (opened[0].project, opened[0].display_name) == ("maxtext", "mine")
    items = (item for record in records for item in record.history.item)
    losses = [i for i in items if "learning/loss" in (i.key, *i.nested_key)]
    assert [float(item.value_json) for item in losses] == run.values()


def test_trackers_that_hang_or_fail_cost_a_run_only_warnings(tmp_path, monkeypatch):
    monkeypatch.setattr(background, "_CLOSING_SECONDS", 1)
    run = helpers.Run(tmp_path)
    run.folder.mkdir()
    (run.folder / "tensorboard").touch()
    os.mkfifo(pipe := tmp_path / "pipe")  # Nothing reads it.
    run.train(
        f"metrics_file={pipe}", "monitor_goodput=True", "goodput_upload_interval_seconds=1e-6"
    )
    assert "TensorBoard cannot be opened" in run.log
    assert "pipe does not answer" in run.log
    assert run.log.count("Goodput: ") == 5
    assert run.saved_steps() == [0, 3]
    with pipe.open():
        for thread in (t for t in threading.enumerate() if t.name == "tracker"):
            thread.join()


def test_a_full_disk_is_one_warning(caplog):
    tracker = background.Background("it", lambda: trackers.JsonLines("/dev/full", "run", False))
    background.log.addHandler(caplog.handler)
    for step in range(3):
        tracker.write(step, {})
    tracker.close()
    assert len({r for r in caplog.records if "No space left" in r.getMessage()}) == 1


def test_a_series_skips_abandoned_steps_and_cut_lines(tmp_path):
    path = tmp_path / "metrics.jsonl"
    rows = ['{"step": 0, "a": 1}', '{"step": 1, "a": 2}', '{"step": 2, "a": 9, "c": 9}']
    rows += ['{"step": 3, "a"', '{"step": 1, "a": 3}']
    path.write_text("\n".join([*rows, '{"step": 1, "b": 4}', '{"step": 2, "a": 1']))
    found = series.read(str(path), ["a", "b", "c"])
    np.testing.assert_array_equal(found["a"], [[0, 1], [1, 3]])
    assert found.keys() == {"a", "b"}


def test_report_refuses_what_is_no_run_and_no_page(run, tmp_path):
    assert "is not a run's folder" in helpers.maxtext("report", tmp_path).refusal()
    output = f"output_file={run.folder}/metrics.jsonl"
    assert "ends in .html" in helpers.maxtext("report", run.folder, output).refusal()


def test_a_slow_tracker_skips_the_flushes_that_later_ones_cover():
    is_free, calls = threading.Event(), []
    slow = types.SimpleNamespace(
        write=lambda step, values: (is_free.wait(), calls.append(step)),
        flush=lambda: calls.append("flush"),
        close=lambda: None,
    )
    tracker = background.Background("it", lambda: slow)
    for step in range(3):
        tracker.write(step, {})
        tracker.flush()
    is_free.set()
    tracker.close()
    assert calls == [0, 1, 2, "flush"]
