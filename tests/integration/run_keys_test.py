"""reuse_example_batch and target_eval_loss."""

import pytest

from maxtext.checkpoints.record import read_record
from maxtext.data.loader import Loader
from maxtext.run import runner
from tests import corpora, helpers

REUSE = "reuse_example_batch=1"
EVALUATED = "steps=12", "eval_interval=2", "eval_steps=1"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Three batches. The weights stay as they are, so a loss tells which batch a step had."""
    documents = [f"{i:02}" + "abcdefghij"[i % 10] * 21 for i in range(32)]
    path = corpora.write(tmp_path_factory.mktemp("data") / "a.jsonl", documents)
    files = "dataset_type=files", f"train_files={path}", f"eval_files={path}"
    return *files, "steps=6", "learning_rate=0", "eval_interval=2", "checkpoint_period=1"


@pytest.fixture(scope="module")
def plain(data, tmp_path_factory):
    run = helpers.Run(tmp_path_factory.mktemp("plain")).train(*data)
    assert len(set(run.values())) == 3
    return run


def position(run, step):
    return read_record(str(run.items(step))).rows


def test_every_step_has_the_first_batch_and_the_data_never_runs_out(data, plain, tmp_path):
    run = helpers.Run(tmp_path).train(*data, REUSE)
    assert run.values() == plain.values()[:1] * 6
    assert "every step trains on the first batch" in run.log
    assert "run out" not in run.log and "ran out" not in run.log
    assert [position(run, step) for step in range(6)] == [8] * 6
    for name in "eval/avg_loss", "eval/total_weights":  # Also after each of its three batches.
        assert run.values(name) == plain.values(name)[:4] * 3


def test_the_batch_is_read_once_and_stays_on_the_devices(data, monkeypatch):
    read, row = [], Loader._row
    monkeypatch.setattr(Loader, "_row", lambda self, index: read.append(index) or row(self, index))
    with helpers.job(*data) as job:
        first, *others = job.loader.first_batch_again(4)
    assert read == list(range(8))
    assert [batch.tokens is first.tokens for batch in others] == [True] * 3


@pytest.mark.slow
def test_without_the_key_a_run_goes_on_with_the_rows_that_it_has_not_seen(data, plain, tmp_path):
    run, (first, second, third) = helpers.Run(tmp_path), plain.values()
    keys = *data, "eval_interval=-1"
    run.train(*keys, REUSE, "steps=2").train(*keys, "steps=3")
    run.train(*keys, REUSE, "steps=4").train(*keys)
    assert run.values() == [first, first, second, first, third]
    assert [position(run, step) for step in range(5)] == [8, 8, 16, 16, 24]


def test_a_resume_on_the_reused_batch_is_exact(data, tmp_path):
    keys = *data, REUSE, "learning_rate=0.01", "eval_interval=-1", "checkpoint_period=3"
    run = helpers.Run(tmp_path).train(*keys, "save_checkpoint_on_completion=False")
    losses = run.values()
    assert losses[5] < losses[4] < losses[0]
    assert run.train(*keys).values() == losses + losses[4:]


@pytest.fixture(scope="module")
def curve(tmp_path_factory):
    """The evaluation loss after each even step."""
    run = helpers.Run(tmp_path_factory.mktemp("curve")).train(*EVALUATED)
    losses = {int(r["step"]): r["eval/avg_loss"] for r in run.records() if is_summary(r)}
    assert losses[0] > losses[2] > losses[4] > losses[6] > losses[8]
    return losses


def is_summary(record):
    return "eval/avg_loss" in record and "eval/step_time_seconds" not in record


@pytest.mark.parametrize("in_flight", [False, helpers.slow(True)])
def test_a_run_ends_at_its_target_and_stays_finished(in_flight, curve, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "_keeps_a_step_in_flight", lambda job, config: in_flight)
    run = helpers.Run(tmp_path).train(*EVALUATED, f"target_eval_loss={curve[4]!r}")
    assert (len(run.values()), run.saved_steps()) == (5, [0, 4])
    assert "has reached target_eval_loss" in run.log and "Finished at step 4" in run.log
    assert "ran out" not in run.log

    before = helpers.content(run.folder)
    assert "already finished" in run.train(*EVALUATED, f"target_eval_loss={curve[4]!r}").log
    assert helpers.content(run.folder) == before

    run.train(*EVALUATED, f"target_eval_loss={curve[8]!r}")
    assert (len(run.values()), run.saved_steps()) == (9, [0, 4, 8])


def test_a_target_without_evaluation_is_listed_as_unused():
    log = helpers.maxtext("plan", *helpers.TINY, "target_eval_loss=2.69").succeeded().log
    assert "eval_interval is not positive: target_eval_loss" in log


@pytest.mark.slow
def test_every_process_ends_at_the_target(curve, tmp_path):
    run, target = helpers.Run(tmp_path), (curve[2] + curve[4]) / 2
    keys = run.arguments(*EVALUATED, "per_device_batch_size=4", f"target_eval_loss={target}")
    for says in "Finished at step 4", "already finished":
        leader, worker = helpers.finish_all(helpers.start_ranks([0, 1], 2, "train", *keys))
        assert (leader.status, worker.status) == (0, 0), leader.log + worker.log
        assert says in leader.log and run.saved_steps() == [0, 4]
