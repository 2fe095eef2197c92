"""A run that stops anywhere goes on as if it had not."""

import shutil

import numpy as np
import pytest

from tests import corpora, helpers
from tests.helpers import slow

STEPS = 7  # An epoch is exactly 3 of them.


@pytest.fixture(scope="module")
def common(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    documents = [f"{i:02}" + "abcdefghij"[i % 10] * 21 for i in range(32)]  # 24 targets each.
    for name, part in ("a", documents[:3]), ("b", documents[3:22]), ("c", documents[22:]):
        corpora.write(folder / f"{name}.jsonl", part)
    return [
        *("dataset_type=files", f"train_files={folder}", "num_epoch=3", "dropout_rate=0.1"),
        *(f"steps={STEPS}", f"learning_rate_schedule_steps={STEPS}", "checkpoint_period=1"),
    ]


@pytest.fixture(scope="module")
def unbroken(common, tmp_path_factory):
    return helpers.Run(tmp_path_factory.mktemp("unbroken")).train(*common)


def stopped_after(step, unbroken, root):
    run = helpers.Run(root)
    shutil.copytree(unbroken.items(step).parent, run.items(step).parent)
    return run


def on_processes(count, arguments):
    processes = helpers.start_ranks(range(count), count, "train", *arguments)
    return [result.succeeded() for result in helpers.finish_all(processes)]


@pytest.mark.parametrize("step", [slow(0), slow(1), 2])  # An epoch ends with step 2.
def test_resuming_in_a_new_process_gives_the_same_bits(step, common, unbroken, tmp_path):
    run = stopped_after(step, unbroken, tmp_path)
    helpers.finish(helpers.start("train", *run.arguments(*common))).succeeded()
    assert run.values("step") == list(range(step + 1, STEPS))
    assert run.values() == unbroken.values()[step + 1 :]


@pytest.mark.slow  # hosts_test.py saves and resumes on two.
def test_saved_on_two_processes_and_resumed_on_four_then_one(common, unbroken, tmp_path):
    run = helpers.Run(tmp_path)
    leader, other = on_processes(2, run.arguments(*common, "per_device_batch_size=4", "steps=2"))
    assert "completed step: 1" in leader.log
    assert other.log + other.out + leader.out == ""
    on_processes(4, run.arguments(*common, "per_device_batch_size=2", "steps=5"))
    run.train(*common, "enable_nnx=False", "scan_layers=False")
    np.testing.assert_allclose(run.values(), unbroken.values(), rtol=2e-5)


def test_a_finished_run_says_so(common, unbroken):
    assert "already finished" in unbroken.attempt(*common).succeeded().log
    assert len(unbroken.values()) == STEPS


def test_data_that_runs_out_ends_with_a_short_batch_and_a_checkpoint(common, tmp_path):
    arguments = [*common, "num_epoch=1", "per_device_batch_size=2", "checkpoint_period=100"]
    run = helpers.Run(tmp_path).train(*arguments)
    assert run.values("learning/total_weights") == [16 * 32, 8 * 32]
    assert run.saved_steps() == [0, 1]
    assert "ran out after step 1" in run.log
    assert "ran out after step 1" in run.train(*arguments).log
    assert run.train(*arguments, "num_epoch=2").values("step") == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("max_documents=31", "the data has changed"),
        ("add_bos=False", "the tokenizer has changed"),
        ("data_shuffle_seed=1", "data_shuffle_seed was 0 and is 1"),
        ("rope_max_timescale=500", "another architecture: rope_max_timescale was 10000"),
    ],
)
def test_a_change_that_would_alter_the_run_is_refused(change, message, common, unbroken, tmp_path):
    run = stopped_after(1, unbroken, tmp_path)
    assert message in run.attempt(*common, change).refusal()
    assert run.saved_steps() == [1]


def test_changed_data_can_be_started_afresh(common, unbroken, tmp_path):
    run = stopped_after(1, unbroken, tmp_path).train(
        *common, "max_documents=31", "restart_data=True"
    )
    assert "the data has changed: the data starts from its first row" in run.log
    assert "max_documents was 0 and is 31" in run.log


def test_the_same_documents_in_another_file_are_the_same_data(common, unbroken, tmp_path):
    documents = [f"{i:02}" + "abcdefghij"[i % 10] * 21 for i in range(32)]
    moved = corpora.write(tmp_path / "all.parquet", documents, "parquet")
    run = stopped_after(1, unbroken, tmp_path).train(*common, f"train_files={moved}")
    assert run.values() == unbroken.values()[2:]


def test_a_save_that_was_cut_short_is_passed_over(common, unbroken, tmp_path):
    run = stopped_after(1, unbroken, tmp_path)
    (run.folder / "checkpoints/2.orbax-checkpoint-tmp/items").mkdir(parents=True)
    assert run.train(*common).values() == unbroken.values()[2:]


def test_another_global_batch_is_pointed_out(common, unbroken):
    log = unbroken.attempt(*common, "per_device_batch_size=2").succeeded().log
    assert "had 8 rows and now has 16" in log
    assert "set per_device_batch_size=1" in log


@pytest.mark.slow
def test_two_processes_reach_the_end_of_the_data_together(common, tmp_path):
    run = helpers.Run(tmp_path)
    on_processes(2, run.arguments(*common, "num_epoch=2", "per_device_batch_size=5"))
    assert run.values("learning/total_weights") == [10 * 32] * 4 + [8 * 32]
    assert run.saved_steps()[-1] == 4
