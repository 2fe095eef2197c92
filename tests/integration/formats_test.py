"""What earlier releases stored. Never make these fixtures again: add new ones beside them."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests import helpers

FIXTURES = Path(__file__).parents[1] / "fixtures"
SIZE = [
    *("base_emb_dim=8", "base_mlp_dim=8", "base_num_decoder_layers=1", "head_dim=4"),
    *("base_num_query_heads=2", "base_num_kv_heads=1", "max_target_length=16"),
    "sharding_tolerance=1",
]


def test_a_version_1_checkpoint_resumes_to_the_losses_of_its_own_release(tmp_path):
    run = helpers.Run(tmp_path, "v1")
    shutil.copytree(FIXTURES / "checkpoint_v1", run.folder / "checkpoints")
    losses = run.train(*SIZE).values()
    np.testing.assert_allclose(losses, [5.854107856750488, 5.807183265686035], rtol=2e-6)


def test_a_version_2_checkpoint_resumes_at_its_row_and_with_its_dropout(tmp_path):
    run, text = helpers.Run(tmp_path, "v2"), tmp_path / "a.txt"
    shutil.copytree(FIXTURES / "checkpoint_v2", run.folder / "checkpoints")
    text.write_text("".join(f"line {i} " * (1 + i % 5) + "\n" for i in range(40)))
    data = "dataset_type=files", f"train_files={text}", "text_documents=line"
    losses = run.train(*SIZE, *data, "dropout_rate=0.1").values()
    np.testing.assert_allclose(losses, [6.112908363342285, 6.133734703063965], rtol=2e-6)


@pytest.mark.slow
def test_bfloat16_weights_that_were_rounded_to_the_nearest_resume(tmp_path):
    run = helpers.Run(tmp_path, "bfloat16")
    shutil.copytree(FIXTURES / "checkpoint_v2_bfloat16", run.folder / "checkpoints")
    first, second = run.train(*SIZE, "weight_dtype=bfloat16", "attention=dot_product").values()
    np.testing.assert_allclose(first, 5.856841564178467, rtol=2e-6)  # As in its own release.
    assert second < first


def test_version_1_teacher_logits_give_the_losses_of_their_own_release(tmp_path):
    run, stored = helpers.Run(tmp_path), f"offline_data_dir={FIXTURES}/teacher_logits_v1"
    keys = *SIZE, stored, "num_epoch=2", "steps=2", "distill_temperature=2"
    helpers.maxtext("distill", *run.arguments(*keys)).succeeded()
    np.testing.assert_allclose(run.values(), [3.186077117919922, 3.0520920753479004], rtol=2e-6)


def test_lora_on_trees_resumes_to_the_losses_of_its_own_release(tmp_path):
    run, trees = helpers.Run(tmp_path, "lora_trees"), tmp_path / "trees.jsonl"
    shutil.copytree(FIXTURES / "checkpoint_v2_lora_trees", run.folder / "checkpoints")
    rows = [{"tokens": [i, 6, 7, 8 + i % 3, 9], "parents": [-1, 0, 1, 1, 3]} for i in range(100)]
    trees.write_text("".join(json.dumps(row) + "\n" for row in rows))
    keys = "dataset_type=files", f"train_files={trees}", "dropout_rate=0.1"
    lora = "lora.enable_lora=True", "lora.lora_rank=2"
    helpers.maxtext("sft", *run.arguments(*SIZE, *keys, *lora)).succeeded()
    np.testing.assert_allclose(run.values(), [5.375283241271973, 5.425596714019775], rtol=2e-6)


def test_offline_distillation_resumes_to_the_losses_of_its_own_release(tmp_path):
    run = helpers.Run(tmp_path, "offline_distillation")
    shutil.copytree(FIXTURES / "checkpoint_v2_offline_distillation", run.folder / "checkpoints")
    keys = f"offline_data_dir={FIXTURES}/teacher_logits_v1", "num_epoch=4", "distill_temperature=2"
    helpers.maxtext("distill", *run.arguments(*SIZE, *keys)).succeeded()
    np.testing.assert_allclose(run.values(), [2.9538886547088623, 2.914562702178955], rtol=2e-6)


def conversations(path):
    rows = [{"prompt": "a cat", "completion": "the mat "[i % 8 :] + "sat"} for i in range(100)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return "dataset_type=files", f"train_files={path}"


def without_tokenizer(arguments):
    return [word for word in arguments if not word.startswith("tokenizer_")]


def test_a_version_3_checkpoint_resumes_with_its_own_tokenizer_and_template(tmp_path):
    run = helpers.Run(tmp_path, "v3")
    shutil.copytree(FIXTURES / "checkpoint_v3", run.folder / "checkpoints")
    arguments = run.arguments(*SIZE, *conversations(tmp_path / "a.jsonl"))
    helpers.maxtext("sft", *without_tokenizer(arguments)).succeeded()
    np.testing.assert_allclose(run.values(), [5.783235549926758, 5.70192289352417], rtol=2e-6)


def test_version_2_teacher_logits_bring_their_tokenizer(tmp_path):
    run, stored = helpers.Run(tmp_path), f"offline_data_dir={FIXTURES}/teacher_logits_v2"
    arguments = run.arguments(*SIZE, stored, "num_epoch=2", "steps=2", "distill_temperature=2")
    helpers.maxtext("distill", *without_tokenizer(arguments)).succeeded()
    np.testing.assert_allclose(run.values(), [3.029453754425049, 2.9356353282928467], rtol=2e-6)
    assert (run.items(1).parent / "tokenizer/tokenizer.json").exists()


def test_a_version_4_run_resumes_with_its_quantised_base_and_its_results(tmp_path):
    run = helpers.Run(tmp_path, "v4")
    shutil.copytree(FIXTURES / "checkpoint_v4", run.folder)
    lora = "lora.enable_lora=True", "lora.lora_rank=2", "lora.lora_weight_qtype=nf4"
    keys = *SIZE, *conversations(tmp_path / "a.jsonl"), *lora, "num_epoch=3"
    arguments = run.arguments(*keys, "eval_fraction=0.3", "eval_interval=1")
    log = helpers.maxtext("sft", *without_tokenizer(arguments)).succeeded().log
    np.testing.assert_allclose(run.values(), [5.624050140380859, 5.806183815002441], rtol=2e-6)
    assert "Held-out loss: 5.6857 before training" in log


def streamed_by_replicas(folder):
    """Three units of three pieces, of which two are read at once. A document is cut to one row."""
    folder.mkdir()
    for unit in range(3):
        rows = [{"text": f"{unit} and {i} ".ljust(320_000 + 9_000 * i, "a")} for i in range(12)]
        (path := folder / f"{unit}.jsonl").write_text("".join(json.dumps(x) + "\n" for x in rows))
        os.utime(path, (1, 1))
    stream = f"train_files={folder}", "stream_data=True", "stream_window=2", "use_truncation=True"
    replicas = "enable_diloco=True", "ici_diloco_parallelism=2", "diloco_sync_period=3"
    return *SIZE, "dataset_type=files", *stream, *replicas, "num_epoch=2", "steps=6"


def test_a_version_5_run_resumes_within_its_stream_and_its_replicas_period(tmp_path):
    run = helpers.Run(tmp_path, "v5")
    shutil.copytree(FIXTURES / "checkpoint_v5", run.folder / "checkpoints")
    losses = run.train(*streamed_by_replicas(tmp_path / "data")).values()
    wanted = [6.297557353973389, 6.576282978057861, 6.375662803649902, 6.333926200866699]
    np.testing.assert_allclose(losses, wanted, rtol=2e-6)
