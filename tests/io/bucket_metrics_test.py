"""gcs_metrics and save_config_to_gcs on gs:// and on s3://, against servers on loopback."""

import json

import pytest

from maxtext.configs import loader
from tests import helpers


@pytest.mark.parametrize("scheme", ["gs", "s3"])
def test_each_step_is_in_one_file_after_a_resume_from_the_saved_config(scheme, new_bucket):
    bucket = new_bucket(scheme)
    keys = "gcs_metrics=True", "save_config_to_gcs=True", "log_period=3", "checkpoint_period=3"
    keys += "run_name=run", f"base_output_directory={bucket.root}", "steps=6"
    helpers.maxtext("train", *helpers.TINY, *keys, "save_checkpoint_on_completion=0").succeeded()
    config = f"{bucket.root}/run/config.yml"
    assert "Resuming" in helpers.maxtext("train", config, "steps=7").succeeded().log

    files = {name: bucket.get(name) for name in bucket.names() if "/metrics/" in name}
    steps = {name: [json.loads(x)["step"] for x in files[name].splitlines()] for name in files}
    assert steps == {
        "run/metrics/metrics_step_000000_to_step_000002.txt": [0, 1, 2],
        "run/metrics/metrics_step_000003_to_step_000005.txt": [3, 4, 5],
        "run/metrics/metrics_step_000006_to_step_000006.txt": [6],
    }
    assert loader.load([config]).config.steps == 7
