"""Evaluation at a run's ends, its best weights, early stopping, and a run's folder as a model."""

import json
import random
import shutil

import jax
import numpy as np
import pytest

from maxtext.checkpoints.naming import find_items
from maxtext.checkpoints.record import MARKER, read_record
from maxtext.errors import UserError
from maxtext.run.results import Scoreboard
from tests import helpers
from tests import huggingface as hf


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    """Few random texts, many times over: the held-out loss falls, and then rises."""
    letters = random.Random(0)
    rows = [{"text": "".join(letters.choices("abcdefgh", k=30))} for _ in range(16)]
    data = hf.write_rows(tmp_path_factory.mktemp("data") / "texts.jsonl", rows)
    return (
        *("dataset_type=files", f"train_files={data}", "eval_fraction=0.5", "num_epoch=200"),
        *("steps=60", "learning_rate_schedule_steps=60", "eval_interval=4", "checkpoint_period=8"),
        *("max_num_checkpoints_to_keep=1", "early_stopping_patience=3"),
    )


@pytest.fixture(scope="module")
def stopped(keys, tmp_path_factory):
    return helpers.Run(tmp_path_factory.mktemp("stopped")).train(*keys)


def evaluations(run):
    lines = (run.folder / "metrics.jsonl").read_text().splitlines()
    return {int(x["step"]): x for x in map(json.loads, lines) if "eval/avg_loss" in x}


def losses(run):
    return {step: x["eval/avg_loss"] for step, x in evaluations(run).items()}


def best_step(run):
    return min((loss, step) for step, loss in losses(run).items() if step >= 0)[1]


def copy_of(run, root):
    shutil.copytree(run.folder, root / run.name)
    return helpers.Run(root)


def weights(path):
    return hf.on_weights(path, lambda _, params: jax.device_get(params))


def test_a_run_stops_when_its_patience_ends_and_keeps_its_best_from_pruning(stopped):
    best, last = best_step(stopped), max(losses(stopped))
    assert 0 < best == last - 3 * 4 < 59 - 3 * 4
    assert "Stopping early" in stopped.log
    assert "ran out" not in stopped.log
    assert stopped.saved_steps() == [last]
    assert [path.name for path in (stopped.folder / "best").iterdir()] == [str(best)]
    results = read_record(str(stopped.items(last))).results
    assert (results["best_step"], results["eval_step"], results["step"]) == (best, last, last)
    assert results["first_eval_loss"] == losses(stopped)[-1]
    assert results["loss"] == stopped.values()[-1]


def test_the_first_evaluation_is_of_the_untrained_weights(stopped):
    assert stopped.log.index("eval before train step 0") < stopped.log.index("completed step: 0")
    assert losses(stopped)[-1] == losses(stopped)[0]  # The warm-up starts from a rate of 0.
    accuracy = {step: x["eval/accuracy"] for step, x in evaluations(stopped).items()}
    assert accuracy[-1] < 0.05 < accuracy[best_step(stopped)] < 0.25  # One letter of eight.


def test_the_best_weights_are_those_of_their_step_and_a_resumed_run_ends_alike(
    stopped, keys, tmp_path
):
    run, best = helpers.Run(tmp_path), best_step(stopped)
    run.train(*keys, f"steps={best + 1}")
    jax.tree.map(
        np.testing.assert_array_equal, weights(run.folder), weights(stopped.folder / "best")
    )
    run.train(*keys, f"steps={best + 7}")  # Its last evaluation must not count against the run.
    assert best + 6 in losses(run)
    assert "before train step" not in run.train(*keys).log
    assert run.values() == stopped.values()
    assert losses(run).items() >= losses(stopped).items()
    assert "early_stopping_patience above that" in run.train(*keys).log
    assert run.values() == stopped.values()


def test_best_weights_from_after_the_checkpoint_outlast_a_kill(stopped, keys, tmp_path):
    run, best = helpers.Run(tmp_path), best_step(stopped)
    run.train(*keys, "steps=1")
    shutil.rmtree(run.folder / "best")
    shutil.copytree(stopped.folder / "best", run.folder / "best")
    assert "/best/" not in run.train(*keys).log
    assert find_items(f"{run.folder}/best") == f"{run.folder}/best/{best}/items"
    assert run.saved_steps() == stopped.saved_steps()


def test_other_held_out_data_starts_afresh_and_sets_the_old_best_aside(stopped, keys, tmp_path):
    run, last = copy_of(stopped, tmp_path), max(losses(stopped))
    log = run.train(*keys, "data_shuffle_seed=1", "restart_data=True", f"steps={last + 2}").log
    assert "early stopping start afresh" in log
    assert (run.folder / "set_aside" / str(best_step(stopped))).is_dir()
    assert find_items(f"{run.folder}/best") == f"{run.folder}/best/{last + 1}/items"


def test_an_improvement_must_exceed_the_least_delta():
    board = Scoreboard({}, min_delta=0.1)
    waits = []
    for step, loss in enumerate([2.0, 1.95, 1.91, 1.89, float("nan"), 1.85]):
        board.add_evaluation(step, {"eval/avg_loss": loss}, is_periodic=True)
        waits.append(board.evals_without_improvement)
    assert waits == [0, 1, 2, 0, 1, 2]
    assert board.results["best_step"] == 5


def test_a_folder_means_its_newest_complete_checkpoint(stopped, tmp_path, caplog):
    run, last = copy_of(stopped, tmp_path), max(losses(stopped))
    shutil.copytree(run.items(last).parent, run.items(99).parent)
    (run.items(99).parent / MARKER).unlink()
    for path in run.folder, run.folder / "checkpoints", f"{run.folder}/":
        assert find_items(str(path)) == str(run.items(last))
    shutil.rmtree(run.folder / "checkpoints")
    with pytest.raises(UserError, match="has no complete checkpoint"):
        find_items(str(run.folder))


def test_a_resumed_run_says_that_the_run_it_started_from_has_gone_on(stopped, tmp_path):
    base, last = copy_of(stopped, tmp_path), max(losses(stopped))
    run, keys = helpers.Run(tmp_path, "next"), ("steps=1", f"load_parameters_path={base.folder}")
    assert "now means" not in run.train(*keys).train(*keys).log
    base.items(last).parent.rename(base.items(99).parent)
    assert f"now means {base.items(99)}" in run.train(*keys).log


def test_a_best_that_cannot_serve_is_refused(stopped, tmp_path):
    plain = helpers.Run(tmp_path, "plain").train("steps=1")
    refusal = helpers.maxtext("generate", f"load_parameters_path={plain.folder}/best").refusal()
    assert "has no best checkpoint, as no evaluation" in refusal
    refusal = helpers.Run(tmp_path).attempt(f"load_full_state_path={stopped.folder}/best").refusal()
    assert "without their optimizer" in refusal
    assert "set eval_interval" in plain.attempt("early_stopping_patience=2").refusal()


def test_a_run_with_brackets_in_its_path_can_be_read_again(tmp_path):
    run = helpers.Run(tmp_path, "a[b]").train("steps=1")
    assert "Resuming" in run.train("steps=2").log
    assert find_items(str(run.folder)) == str(run.items(1))


@pytest.mark.slow
def test_two_processes_keep_the_same_best_and_stop_together(stopped, keys, tmp_path):
    run = helpers.Run(tmp_path)
    arguments = run.arguments(*keys, "per_device_batch_size=4")
    for result in helpers.finish_all(helpers.start_ranks([0, 1], 2, "train", *arguments)):
        result.succeeded()
    assert losses(run) == pytest.approx(losses(stopped), rel=1e-4)
    assert find_items(f"{run.folder}/best").endswith(f"/best/{best_step(stopped)}/items")
