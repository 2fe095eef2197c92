"""Checkpoints that are damaged, incomplete or cannot be written."""

import json
import os
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest

from maxtext.errors import UserError
from tests import corpora, helpers
from tests import huggingface as hf
from tests.helpers import content

JOB = "checkpoint_period=1", "learning_rate_schedule_steps=5"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return helpers.Run(tmp_path_factory.mktemp("unbroken")).train(*JOB, "steps=5")


def with_steps(unbroken, root, *steps):
    run = helpers.Run(root)
    for step in steps:
        shutil.copytree(unbroken.items(step).parent, run.items(step).parent)
    return run


def largest_file(step):
    return max((path for path in step.rglob("*") if path.is_file()), key=lambda p: p.stat().st_size)


def flip_a_bit(step):
    content = bytearray(largest_file(step).read_bytes())
    for at in range(len(content) // 2, len(content), 5003):
        content[at] ^= 1
    largest_file(step).write_bytes(content)


def misstate_the_sum(step):
    metadata = json.loads((step / "_CHECKPOINT_METADATA").read_text())
    metadata["custom_metadata"]["maxtext_forest"]["checksum"] ^= 1
    (step / "_CHECKPOINT_METADATA").write_text(json.dumps(metadata))


def edit_record(old, new):
    def damage(step):
        text = (step / "_CHECKPOINT_METADATA").read_text()
        assert old in text
        (step / "_CHECKPOINT_METADATA").write_text(text.replace(old, new))

    return damage


def swap(first, second):
    between = first.rename(first.with_name("between"))
    second.rename(first)
    between.rename(second)


DAMAGE = {
    "no marker": lambda step: (step / "commit_success.txt").unlink(),
    "no items": lambda step: shutil.rmtree(step / "items"),
    "bad record": lambda step: (step / "_CHECKPOINT_METADATA").write_text("{"),
    "bad tree": lambda step: (step / "items/_METADATA").write_text("{"),
    "cut short": lambda step: largest_file(step).write_bytes(b"x"),
    "flipped bits": flip_a_bit,
    "another sum": misstate_the_sum,
    "another position": edit_record('"rows": 24', '"rows": 34'),
    "an earlier version": edit_record('"format_version": 5', '"format_version": 2'),
    "a misspelt record": edit_record("maxtext_forest", "maxtext_fovest"),
    "no record": lambda step: (step / "_CHECKPOINT_METADATA").unlink(),
}
REPEATS = "another sum", "an earlier version", "a misspelt record", "no record"


@pytest.mark.parametrize("damage", [helpers.slow(x) if x in REPEATS else x for x in DAMAGE])
def test_a_damaged_newest_is_set_aside_and_the_one_before_is_used(damage, unbroken, tmp_path):
    run = with_steps(unbroken, tmp_path, 1, 2)
    DAMAGE[damage](run.items(2).parent)
    before = content(run.items(2).parent)
    run.train(*JOB, "steps=5", "max_num_checkpoints_to_keep=1")
    assert "The checkpoint of step 2 cannot be used" in run.log
    assert content(run.folder / "set_aside/2") == before
    assert run.values() == unbroken.values()[2:]
    assert run.saved_steps() == [4]


# Reads that Orbax has abandoned raise their errors only when they are collected.
COLLECTING = """
import atexit, gc
from maxtext.cli.main import run

atexit.register(gc.collect)
run()
"""


@pytest.mark.slow
def test_a_read_that_fails_gives_one_line_with_its_cause(unbroken, tmp_path):
    run = with_steps(unbroken, tmp_path, 1, 2)
    DAMAGE["cut short"](run.items(2).parent)
    command = sys.executable, "-c", COLLECTING, "train", *run.arguments(*JOB, "steps=5")
    result = subprocess.run(
        command, env=helpers.environment(), capture_output=True, text=True, check=True
    )
    assert "Traceback" not in result.stderr
    (line,) = [line for line in result.stderr.splitlines() if "step 2 cannot be used" in line]
    assert "OUT_OF_RANGE" in line
    assert line.endswith("set_aside/2")


@pytest.fixture(scope="module")
def in_folders(tmp_path_factory):
    """A run whose checkpoints have a folder for each array, and a file for each shard."""
    run = helpers.Run(tmp_path_factory.mktemp("in_folders"))
    return run.train(*JOB, "steps=5", "checkpoint_storage_use_ocdbt=False")


MLP = "params.params.decoder.layers.mlp"
SWAPS = {
    "arrays": (f"{MLP}.wi_0.kernel", f"{MLP}.wi_1.kernel"),
    "arrays of two shapes": (f"{MLP}.wi_0.kernel", f"{MLP}.wo.kernel"),
    "moments": tuple(f"opt_state.0.{x}.params.token_embedder.embedding" for x in ("mu", "nu")),
    "shards": (f"{MLP}.wi_0.kernel/c/0/0/0", f"{MLP}.wi_0.kernel/c/1/0/0"),
}


@pytest.mark.parametrize("swapped", [x if x == "arrays" else helpers.slow(x) for x in SWAPS])
def test_a_checkpoint_with_swapped_tensors_is_set_aside(swapped, in_folders, tmp_path):
    run = with_steps(in_folders, tmp_path, 2, 3)
    swap(*(run.items(3) / name for name in SWAPS[swapped]))
    assert "The checkpoint of step 3 cannot be used" in run.train(*JOB, "steps=5").log
    assert run.values() == in_folders.values()[3:]


def test_weights_are_checked_before_they_are_cast(in_folders, tmp_path):
    items, narrow = with_steps(in_folders, tmp_path, 3).items(3), "weight_dtype=bfloat16"
    stored = hf.on_weights(items, lambda _, params: params)
    cast = hf.on_weights(items, lambda _, params: params, narrow)
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a.astype("bfloat16"), b), stored, cast)
    swap(*(items / name for name in SWAPS["arrays"]))
    with pytest.raises(UserError, match="kernel are not those that were saved"):
        hf.on_weights(items, lambda *_: None, narrow)


def test_a_run_inside_the_folders_of_another_is_refused(unbroken, tmp_path):
    assert "belongs to the run" in helpers.Run(tmp_path, "ref/checkpoints/50").attempt().refusal()
    assert not list(tmp_path.iterdir())
    inside = helpers.Run(unbroken.folder / "checkpoints", "50")
    assert f"belongs to the run {unbroken.folder};" in inside.attempt().refusal()


def test_weights_that_are_not_those_saved_are_refused_by_whoever_loads_them(unbroken, tmp_path):
    items = with_steps(unbroken, tmp_path, 2).items(2)
    shutil.rmtree(items)
    shutil.copytree(unbroken.items(1), items)  # Orbax finds nothing wrong with these.
    keys = f"load_parameters_path={items}", f"output_dir={tmp_path}/out"
    assert "not those that were saved" in helpers.maxtext("export", *keys).refusal()


def test_an_older_folder_without_its_marker_is_not_pruned(unbroken, tmp_path):
    run = with_steps(unbroken, tmp_path, 1, 2)
    DAMAGE["no marker"](run.items(1).parent)
    run.train(*JOB, "steps=5", "max_num_checkpoints_to_keep=1")
    assert (run.folder / "set_aside/1/items").exists()


def test_if_none_can_be_read_nothing_is_written(unbroken, tmp_path):
    run = with_steps(unbroken, tmp_path, 1, 2)
    DAMAGE["no marker"](run.items(1).parent)
    DAMAGE["cut short"](run.items(2).parent)
    before = content(tmp_path)
    assert "no checkpoint in" in run.attempt(*JOB, "steps=5").refusal()
    assert content(tmp_path) == before


def test_a_line_of_metrics_that_a_crash_cut_short_stays_apart(unbroken, tmp_path):
    run = with_steps(unbroken, tmp_path, 2)
    (tmp_path / "run.jsonl").write_text('{"learning/lo')
    run.train(*JOB, "steps=5")
    assert [
        json.loads(x)["step"] for x in (tmp_path / "run.jsonl").read_text().splitlines()[1:]
    ] == [3, 4]


@pytest.mark.slow
def test_a_run_saves_before_it_stops_at_tokens_that_cannot_be_mended(tmp_path):
    source = corpora.write(tmp_path / "ids.jsonl", [[1, 2, 3, 4] * 8] * 1000)
    data = "dataset_type=files", f"train_files={source}", f"data_cache_dir={tmp_path}/cache"
    helpers.maxtext("prepare", *helpers.TINY, *data).succeeded()
    # Another middle, with the same size and time, passes for the source until it is read.
    status, text = source.stat(), source.read_text()
    source.write_text(text[:40_000] + text[40_000:].replace("3", "5", 1))
    os.utime(source, ns=(status.st_atime_ns, status.st_mtime_ns))
    with next(tmp_path.glob("cache/*/*.tokens")).open("r+b") as tokens:
        tokens.seek(9000)
        tokens.write(b"x")
    run = helpers.Run(tmp_path)
    result = run.attempt(*data, "enable_data_shuffling=False", "steps=100")
    assert "its source now gives other tokens" in result.refusal()
    # Step 31, of 256 tokens, is the first to read past the first block of 8,192.
    assert run.saved_steps() == [0, run.values("step")[-1]] == [0, 30]


def test_saves_by_the_clock(tmp_path):
    keys = "learning_rate_schedule_steps=5", "steps=5", "checkpoint_period_seconds=1e-6"
    assert helpers.Run(tmp_path).train(*keys).saved_steps() == [0, 1, 2, 3, 4]


def test_running_out_of_memory_says_what_to_lower(tmp_path):
    huge = "attention=dot_product", "max_target_length=4000000", "base_num_decoder_layers=1"
    arguments = helpers.Run(tmp_path).arguments(*huge)
    result = helpers.finish(helpers.start("train", *arguments, JAX_NUM_CPU_DEVICES=1))
    assert result.status == 1
    assert "out of memory" in result.log
    assert "Lower per_device_batch_size" in result.log
    assert "Traceback" not in result.log


@pytest.mark.parametrize(
    "sizes",
    [
        "base_emb_dim=1000000 base_mlp_dim=1000000",
        "gradient_accumulation_steps=1000000 max_target_length=1000000",
        "per_device_batch_size=500 base_emb_dim=65536 max_target_length=65536",
    ],
)
def test_sizes_that_cannot_fit_together_are_refused_before_anything_is_done(sizes, tmp_path):
    refusal = helpers.Run(tmp_path).attempt(*sizes.split()).refusal()
    assert "would take at least" in refusal
    assert all(size in refusal for size in sizes.split())
    assert not list(tmp_path.iterdir())
