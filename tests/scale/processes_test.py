"""Streaming, pipelines and DiLoCo across real processes."""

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


def test_two_replicas_give_the_losses_of_one_process_which_can_go_on(tmp_path):
    keys = "enable_diloco=True", "diloco_sync_period=2", "learning_rate_schedule_steps=6"
    keys += ("dcn_diloco_parallelism=2", "steps=6")
    whole, run = helpers.Run(tmp_path, "whole").train(*keys, *ALONE), helpers.Run(tmp_path)
    for result in in_two_processes(run, *keys, "steps=3"):
        result.succeeded()
    np.testing.assert_allclose(run.train(*keys, *ALONE).values(), whole.values(), rtol=1e-5)
