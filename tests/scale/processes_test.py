"""Streaming, pipelines and DiLoCo across real processes."""

import functools
import os
import shutil

import numpy as np
import pytest

from tests import corpora, helpers

pytestmark = pytest.mark.slow
ALONE = "per_device_batch_size=0.5", "ici_context_parallelism=2"  # 4 rows on 8 devices.


def in_two_processes(run, *keys):
    arguments = run.arguments(*keys, "per_device_batch_size=2")
    return helpers.finish_all(helpers.start_ranks(range(2), 2, "train", *arguments))


def test_two_stages_stream_stop_together_at_a_bad_record_and_one_process_goes_on(tmp_path):
    """Each piece has two documents, which are cut to a row each. So a step is a window."""
    for number in range(2):
        texts = [text.ljust(600_000, "a") for text in corpora.texts(10, seed=number)]
        path = corpora.write(tmp_path / f"data/{number}.jsonl", texts)
        path.write_text(path.read_text() + "{\n")
    keys = ["dataset_type=files", f"train_files={tmp_path}/data", "stream_data=True", "steps=9"]
    keys += [f"data_cache_dir={tmp_path}/cache", "use_truncation=True", "dropout_rate=0.1"]
    keys += ["stream_window=2", "learning_rate_schedule_steps=9"]
    whole, run = helpers.Run(tmp_path, "whole"), helpers.Run(tmp_path)
    assert ".jsonl, line 11" in whole.attempt(*keys, *ALONE).refusal()
    shutil.rmtree(tmp_path / "cache")
    run.train(*keys, *ALONE, "steps=1")
    shutil.rmtree(tmp_path / "cache")
    results = in_two_processes(run, *keys, "dcn_pipeline_parallelism=2")
    assert all(result.status for result in results)
    assert all(".jsonl, line 11" in result.log for result in results)
    assert "pipeline: 2 stages" in results[0].log
    assert "processes see" not in results[0].log
    assert run.saved_steps()[-1] == whole.saved_steps()[-1] == 2
    np.testing.assert_allclose(run.values(), whole.values(), rtol=1e-5)
    for path in tmp_path.glob("data/*"):
        path.write_text(path.read_text().removesuffix("{\n"))
    assert "stream_changed_files=True goes on" in run.attempt(*keys, *ALONE).refusal()
    run.train(*keys, *ALONE, "stream_changed_files=True")
    mended = helpers.Run(tmp_path, "mended").train(*keys, *ALONE)
    np.testing.assert_allclose(run.values(), mended.values(), rtol=1e-5)


def test_hosts_with_their_own_copies_of_the_files_resume_at_the_same_row(tmp_path):
    keys = (
        "train_files=data",
        "dataset_type=files",
        "stream_data=True",
        "learning_rate_schedule_steps=4",
    )
    for rank in "01":
        os.utime(corpora.write(tmp_path / rank / "data/a.jsonl", corpora.texts(50)), (1, int(rank)))
    own, run = f"train_files={tmp_path}/0/data", helpers.Run(tmp_path)
    whole = helpers.Run(tmp_path, "whole").train(*keys, own, *ALONE)
    run.train(*keys, own, *ALONE, "steps=2")
    arguments, port = run.arguments(*keys, "per_device_batch_size=2"), helpers.free_port()
    start = functools.partial(helpers.start_ranks, port=port)
    ranks = [start([i], 2, "train", *arguments, cwd=tmp_path / str(i))[0] for i in (0, 1)]
    assert "Only 1 of the 2 processes see" in helpers.finish_all(ranks)[0].succeeded().log
    np.testing.assert_allclose(run.values(), whole.values(), rtol=1e-5)


def test_two_replicas_give_the_losses_of_one_process_which_can_go_on(tmp_path):
    keys = "enable_diloco=True", "diloco_sync_period=2", "learning_rate_schedule_steps=6"
    keys += ("dcn_diloco_parallelism=2", "steps=6")
    whole, run = helpers.Run(tmp_path, "whole").train(*keys, *ALONE), helpers.Run(tmp_path)
    for result in in_two_processes(run, *keys, "steps=3"):
        result.succeeded()
    np.testing.assert_allclose(run.train(*keys, *ALONE).values(), whole.values(), rtol=1e-5)
