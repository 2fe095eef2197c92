"""The job that MaxText fails on 8 hosts, as 2 processes of 4 devices: gpt3-52k on C4."""

import os

import numpy as np
import pytest

from tests import helpers

MODULE = "maxtext.trainers.post_train.distillation.train_distill"


def job(root, name):
    assets = helpers.assets()
    parquet = assets / "sample_data/c4_en_dataset_minimal/hf/c4/c4-train-*.parquet"
    teacher = assets / "reference/maxtext/gpt3_52k/checkpoints/4/items"
    return [
        "src/maxtext/configs/post_train/distillation.yml",
        *(f"{who}_overrides.model_name=gpt3-52k" for who in ("student", "teacher")),
        *(f"teacher_overrides.load_parameters_path={teacher}", "vocab_size=32000"),
        *("hf_path=parquet", f"hf_train_files={parquet}", "tokenizer_type=sentencepiece"),
        f"tokenizer_path={assets}/sample_data/tokenizer.llama2",
        *("ici_data_parallelism=2", "ici_fsdp_parallelism=4", "per_device_batch_size=1"),
        *("max_target_length=64", "steps=3", "dtype=float32", "learning_rate=0.01"),
        *(f"base_output_directory={root}", f"run_name={name}", f"metrics_file={root}/{name}.jsonl"),
    ]


def on_two(command, *arguments):
    before = set(os.listdir("/dev/shm"))
    options = "--processes", 2, "--devices-per-process", 4
    helpers.finish(helpers.start("launch", *options, command, *arguments)).succeeded()
    assert set(os.listdir("/dev/shm")) <= before


@pytest.mark.parametrize("mode", ["online", "offline"])
def test_two_processes_give_the_losses_of_one(mode, tmp_path):
    two, one = [], []
    if mode == "offline":
        two, one = ([f"offline_data_dir={tmp_path}/{name}"] for name in ("by_two", "by_one"))
        on_two("teacher-logits", *job(tmp_path, ""), *two)
        helpers.maxtext("teacher-logits", *job(tmp_path, ""), *one).succeeded()
    helpers.finish(helpers.start(*job(tmp_path, "one"), *one, module=MODULE)).succeeded()
    expected = helpers.Run(tmp_path, "one").values()
    assert len(expected) == 3
    for name, api in helpers.APIS.items():
        on_two("distill", *job(tmp_path, name), *two, *api)
        np.testing.assert_allclose(helpers.Run(tmp_path, name).values(), expected, rtol=2e-5)
