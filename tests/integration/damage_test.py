"""Checkpoints that are damaged, incomplete or cannot be written."""

import json
import shutil

import pytest

from tests import helpers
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


DAMAGE = {
    "no marker": lambda step: (step / "commit_success.txt").unlink(),
    "no items": lambda step: shutil.rmtree(step / "items"),
    "bad record": lambda step: (step / "_CHECKPOINT_METADATA").write_text("{"),
    "bad tree": lambda step: (step / "items/_METADATA").write_text("{"),
    "cut short": lambda step: largest_file(step).write_bytes(b"x"),
    "flipped bits": flip_a_bit,
    "another sum": misstate_the_sum,
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_newest_is_set_aside_and_the_one_before_is_used(damage, unbroken, tmp_path):
    run = with_steps(unbroken, tmp_path, 1, 2)
    damage(run.items(2).parent)
    before = content(run.items(2).parent)
    run.train(*JOB, "steps=5", "max_num_checkpoints_to_keep=1")
    assert "The checkpoint of step 2 cannot be used" in run.log
    assert content(run.folder / "set_aside/2") == before
    assert run.values() == unbroken.values()[2:]
    assert run.saved_steps() == [4]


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
