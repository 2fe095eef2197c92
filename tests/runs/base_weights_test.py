"""A LoRA run's checkpoints leave out the frozen weights, and find and verify them again."""

import shutil

import jax
import numpy as np
import pytest

from maxtext.checkpoints.record import read_record
from maxtext.errors import UserError
from tests import helpers, hub
from tests import huggingface as hf

ROWS = [{"tokens": [(7 * i + j) % 50 for j in range(12)]} for i in range(64)]
KEYS = (
    *("lora.enable_lora=True", "lora.lora_rank=2", "learning_rate=0.01", "dtype=float32"),
    *("max_target_length=16", "per_device_batch_size=1", "steps=4", "sharding_tolerance=1"),
    *("learning_rate_schedule_steps=4", "run_name=run"),
)


def attempt(run, base, *keys):
    data = hf.write_rows(run.root / "rows.jsonl", ROWS)
    places = f"base_output_directory={run.root}", f"metrics_file={run.folder}.jsonl"
    given = f"load_parameters_path={base}", f"train_files={data}"
    return helpers.maxtext("sft", *KEYS, *places, *given, *keys)


def weights(path, *keys):
    return hf.on_weights(path, lambda _, params: jax.device_get(params), *keys)


def assert_equal(ours, theirs):
    jax.tree.map(np.testing.assert_array_equal, ours, theirs)


def stored_weights(items):
    return [path for path in read_record(str(items)).arrays if path.startswith("params/")]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    run = helpers.Run(tmp_path_factory.mktemp("whole"))
    attempt(run, hf.LLAMA, "lora.keep_base=always").succeeded()
    assert not all("lora_" in path for path in stored_weights(run.items(3)))
    return run


def test_a_run_with_its_own_copy_outlives_its_base_and_can_be_moved(whole, tmp_path):
    run, base = helpers.Run(tmp_path), hf.changed(hf.LLAMA, tmp_path / "base")
    attempt(run, base, "steps=2").succeeded()
    shutil.rmtree(base)
    attempt(run, base).succeeded()
    assert run.values() == whole.values()
    assert all("lora_" in path for path in stored_weights(run.items(3)))
    moved = run.folder.rename(tmp_path / "moved")
    assert_equal(weights(moved), weights(whole.folder))
    shutil.rmtree(moved / "base_weights")
    with pytest.raises(UserError, match=r"holds only a LoRA run's adapter.*cannot be read"):
        weights(moved)


def test_a_base_that_is_referred_to_is_verified_and_may_move(whole, tmp_path):
    run, base = helpers.Run(tmp_path), hf.changed(hf.LLAMA, tmp_path / "base")
    attempt(run, base, "steps=2", "lora.keep_base=never").succeeded()
    assert not (run.folder / "base_weights").exists()
    moved = base.rename(tmp_path / "moved")

    def change_one_value(tensors):
        tensors["model.norm.weight"][3] += 0.01

    hf.with_tensors(hf.LLAMA, base, change_one_value)
    before = helpers.content(run.folder)
    assert "holds other weights now" in attempt(run, base, "lora.keep_base=never").refusal()
    assert helpers.content(run.folder) == before
    attempt(run, moved, "lora.keep_base=never").succeeded()
    assert run.values() == whole.values()
    assert_equal(
        weights(run.folder, "scan_layers=False"), weights(whole.folder, "scan_layers=False")
    )


def test_a_base_on_the_hub_is_kept_at_its_commit(whole, tmp_path, monkeypatch):
    run, served = helpers.Run(tmp_path), hf.changed(hf.LLAMA, tmp_path / "served")
    with hub.in_this_process(served, tmp_path / "cache", monkeypatch):
        attempt(run, "us/model").succeeded()
        assert read_record(str(run.items(3))).base["revision"] == hub.COMMIT
        assert not (run.folder / "base_weights").exists()
        shutil.rmtree(served)
        hf.with_tensors(hf.LLAMA, served, lambda tensors: tensors["model.norm.weight"].fill(2))
        monkeypatch.setattr(hub, "COMMIT", "b" * 40)
        assert_equal(weights(run.folder), weights(whole.folder))


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    ["lora.lora_weight_qtype=nf4 weight_dtype=bfloat16", "lora.train_embeddings=True"],
)
def test_what_is_left_out_is_read_as_the_run_had_it(keys, tmp_path):
    runs = [helpers.Run(tmp_path, mode) for mode in ("always", "never", "auto")]
    for run in runs:
        own = f"run_name={run.name}", f"lora.keep_base={run.name}", *keys.split()
        attempt(run, hf.LLAMA, *own, "steps=2").succeeded()
        attempt(run, hf.LLAMA, *own).succeeded()
        assert run.values() == runs[0].values()
        assert_equal(weights(run.folder), weights(runs[0].folder))
