"""An export keeps what was trained, and leaves a whole folder or none."""

import json
import re
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

from maxtext.commands.export import rounding
from maxtext.io import storage
from tests import helpers
from tests import huggingface as hf

IDS = (np.arange(24) * 5).tolist()
UP = "model.layers.0.mlp.up_proj.weight"
LORA = "lora.enable_lora=True", "lora.lora_rank=4"
SHARDED = f"load_parameters_path={hf.LLAMA}", "export_shard_bytes=50000"


def export(items, folder, *keys):
    return helpers.maxtext("export", f"load_parameters_path={items}", f"output_dir={folder}", *keys)


def dtype(folder):
    (stored,) = {x.dtype.name for x in tensors(folder).values()}
    assert json.loads((folder / "config.json").read_text())["torch_dtype"] == stored
    return stored


def tensors(folder):
    return safetensors.numpy.load_file(folder / "model.safetensors")


def score(path, folder, *keys):
    rows = hf.write_rows(folder / "in.jsonl", [{"tokens": IDS}])
    files = f"input_file={rows}", f"output_file={folder}/out.jsonl"
    return helpers.maxtext("score", f"load_parameters_path={path}", *files, *keys)


def loss(path, folder):
    score(path, folder, "dtype=float32").succeeded()
    return -np.mean(json.loads((folder / "out.jsonl").read_text())["logprobs"][1:])


def fine_tune(source, folder, *keys):
    """Returns the checkpoint after 8 steps."""
    rows = hf.write_rows(folder / "rows.jsonl", [{"tokens": IDS}] * 64)
    helpers.maxtext(
        *("sft", f"load_parameters_path={source}", "dataset_type=files", f"train_files={rows}"),
        *("max_target_length=24", "per_device_batch_size=1", "dtype=float32", "run_name=run"),
        *(f"base_output_directory={folder}", "save_checkpoint_on_start=False", *keys),
    ).succeeded()
    return helpers.Run(folder).items(7)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return hf.export(hf.LLAMA, tmp_path_factory.mktemp("source"), "export_dtype=bfloat16")


@pytest.fixture(scope="module")
def tuned(source, tmp_path_factory):
    return fine_tune(source, tmp_path_factory.mktemp("tuned"))


def test_the_default_keeps_a_fall_in_loss_that_bfloat16_undoes(source, tuned, tmp_path):
    wide, narrow = tmp_path / "wide", tmp_path / "narrow"
    log = export(tuned, wide).succeeded().log
    assert f"Exporting in {dtype(wide)}" in log
    assert "bfloat16 removes" in log
    export(tuned, narrow, "export_dtype=bfloat16").succeeded()
    before, after, kept, rounded = (loss(x, tmp_path) for x in (source, tuned, wide, narrow))
    assert before - kept == pytest.approx(before - after, rel=0.1)
    assert before - rounded < 0.8 * (before - after)


def test_an_export_dtype_is_obeyed_with_the_share_that_it_removes(source, tuned, tmp_path):
    log = export(tuned, tmp_path / "narrow", "export_dtype=bfloat16").succeeded().log
    assert "removes" not in export(tuned, tmp_path / "wide", "export_dtype=float32").succeeded().log
    start, wide, narrow = map(tensors, (source, tmp_path / "wide", tmp_path / "narrow"))
    shares = []
    for name, x in start.items():
        update, kept = wide[name] - np.float32(x), np.float32(narrow[name]) - np.float32(x)
        shares.append(1 - np.sum(update * kept) / np.sum(update**2))
    expected = np.average(shares, weights=[x.size for x in start.values()])
    (said,) = re.findall(r"^W.* export_dtype=bfloat16 removes (\d+)% of the update", log, re.M)
    assert int(said) == pytest.approx(100 * expected, abs=1)
    assert dtype(tmp_path / "narrow") == "bfloat16"


def test_an_untrained_source_keeps_its_dtype(source, tmp_path):
    assert "in bfloat16, as the weights are" in export(source, tmp_path).succeeded().log
    again, first = map(helpers.content, (tmp_path, source))
    assert [name.name for name in first | again if again[name] != first[name]] == ["README.md"]


@pytest.mark.parametrize("fate", ["deleted", "replaced"])
def test_without_its_start_nothing_is_rounded(fate, source, tuned, tmp_path):
    aside = source.rename(tmp_path / "aside")
    try:
        if fate == "replaced":
            hf.with_tensors(aside, source, lambda x: x[UP].fill(0.25))
        log = export(tuned, tmp_path / "out").succeeded().log
    finally:
        shutil.rmtree(source, ignore_errors=True)
        aside.rename(source)
    assert "cannot be measured" in log
    assert dtype(tmp_path / "out") == "float32"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("learning_rate=1e-4", "float16"),
        ("learning_rate=1e-2", "bfloat16"),
        ("weight_dtype=bfloat16", "bfloat16"),
        (" ".join([*LORA, "learning_rate=1e-4", "weight_dtype=bfloat16"]), "float32"),
        (" ".join([*LORA, "learning_rate=3e-2", "lora.train_embeddings=True"]), "bfloat16"),
    ],
)
def test_the_narrowest_dtype_that_keeps_the_training(keys, expected, source, tmp_path):
    items = fine_tune(source, tmp_path, *keys.split())
    out = hf.export(items, tmp_path / "out")
    assert dtype(out) == expected
    before, after, kept = (loss(x, tmp_path) for x in (source, items, out))
    assert before - kept == pytest.approx(before - after, rel=0.1)


@pytest.mark.slow
def test_running_a_fine_tune_in_bfloat16_draws_a_warning(source, tuned, tmp_path):
    for path in tuned, hf.export(tuned, tmp_path / "out"):
        assert "set dtype=float32" in score(path, tmp_path, "dtype=bfloat16").succeeded().log
        assert "set dtype=float32" not in score(path, tmp_path, "dtype=float32").succeeded().log
    assert "set dtype=float32" not in score(source, tmp_path, "dtype=bfloat16").succeeded().log


@pytest.mark.slow
def test_two_processes_choose_and_write_what_one_does(tuned, tmp_path):
    keys = f"load_parameters_path={tuned}", f"output_dir={tmp_path}/two"
    for result in helpers.finish_all(helpers.start_ranks([0, 1], 2, "export", *keys)):
        result.succeeded()
    assert helpers.content(tmp_path / "two") == helpers.content(hf.export(tuned, tmp_path / "one"))


def test_a_change_that_the_sample_misses_is_not_rounded_away():
    start = np.ones((1024, 256), np.float32)
    trained = start.copy()
    trained[0, 33] += 1e-4
    before = rounding.samples([("x", start)])
    assert rounding.measure([("x", start)], before, rounding.to_dtype("bfloat16")).is_exact
    assert rounding.measure([("x", trained)], before, rounding.to_dtype("bfloat16")).changes_others


def test_float16_cannot_hold_a_large_weight(tmp_path):
    source = hf.with_tensors(hf.LLAMA, tmp_path / "in", lambda x: x["model.norm.weight"].fill(1e5))
    refusal = export(source, tmp_path / "out", "export_dtype=float16").refusal()
    assert "cannot hold model.norm.weight" in refusal
    assert not (tmp_path / "out").exists()


def test_ctrl_c_between_two_shards_leaves_nothing(tmp_path, monkeypatch):
    write = storage.write

    def interrupted(path, content):
        write(path, content)
        if "model-00002" in path:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(storage, "write", interrupted)
    assert helpers.maxtext("export", *SHARDED, f"output_dir={tmp_path}/out").status == 130
    assert not list(tmp_path.iterdir())


def test_a_write_that_fails_leaves_nothing(tmp_path):
    with helpers.full_disk(30_000):
        result = helpers.maxtext("export", *SHARDED, f"output_dir={tmp_path}/out")
    assert ".safetensors: File too large" in result.failure()
    assert not list(tmp_path.iterdir())


KILLED = """
import os, signal, sys
from maxtext.cli.main import main
from maxtext.io import storage

def write(path, content, write=storage.write):
    write(path, content)
    if "model-00002" in path:
        os.kill(os.getpid(), signal.SIGKILL)

storage.write = write
main(sys.argv[1:])
"""


@pytest.mark.slow
def test_what_a_kill_leaves_is_named_and_then_replaced(tmp_path):
    out = tmp_path / "out"
    command = sys.executable, "-c", KILLED, "export", *SHARDED, f"output_dir={out}"
    assert subprocess.run(command, env=helpers.environment(), check=False).returncode == -9
    assert "an export that did not finish" in score(out, tmp_path).refusal()
    (out / "notes.txt").write_text("mine")
    assert "holds files already" in export(hf.LLAMA, out).refusal()
    (out / "notes.txt").unlink()
    fresh = hf.export(hf.LLAMA, tmp_path / "fresh")
    assert helpers.content(hf.export(hf.LLAMA, out)) == helpers.content(fresh)
