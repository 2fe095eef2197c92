"""What a report makes of journals, without a browser. Never make the fixtures again."""

import contextlib
import json
import resource
import shutil
from pathlib import Path

import pytest

from maxtext.reporting import losses, trackers
from maxtext.reporting.pages import history, like_losses, settings
from tests import helpers

FIXTURES = Path(__file__).parents[1] / "fixtures"
TRAINING, EVALUATION = "Training cross entropy", "Evaluation cross entropy"


def stored(version, name):
    return history.read(f"{name}_{version}", str(FIXTURES / f"journal_v{version}" / name), [])


def metric(version, name, key):
    lines = (FIXTURES / f"journal_v{version}" / name / "metrics.jsonl").read_text().splitlines()
    return [record[key] for record in map(json.loads, lines) if key in record]


def groups(*runs):
    return {(x.name, x.detail): sorted(x.lines) for x in like_losses.grouped(runs)}


@contextlib.contextmanager
def files_end_at(size):
    """Writes beyond this size are cut short and fail, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_runs_of_every_release_are_compared_by_like_losses():
    runs = [stored(version, name) for version in (1, 2) for name in ("plain", "distilled")]
    assert groups(*runs) == {
        (TRAINING, ""): [0, 1, 2, 3],
        (EVALUATION, ""): [0, 1, 2, 3],
        **{
            (name, f'teacher_overrides.load_parameters_path="v{v}/plain/checkpoints/3/items"'): [i]
            for name in ("Distillation loss", "KL from the teacher")
            for v, i in ((1, 1), (2, 3))
        },
    }
    lines = like_losses.grouped(runs)[0].lines
    assert lines[0].values.tolist() == metric(1, "plain", "learning/loss")
    assert lines[1].values.tolist() == metric(1, "distilled", "distill/hard_loss")


@pytest.mark.parametrize("name", ["plain", "distilled"])
def test_version_1_gets_the_losses_that_version_2_stores(name):
    old, new = (losses.declared(stored(version, name).facts) for version in (1, 2))
    assert [(x.name, x.metric, list(x.keys), x.per) for x in old] == [
        (x.name, x.metric, x.keys, x.per) for x in new
    ]


def test_another_blend_has_its_own_chart_but_shares_the_rest():
    first, second = stored(2, "distilled"), stored(2, "distilled")
    second.facts["config"]["distill_alpha"] = 0.9
    assert groups(first, second) == {
        **{(name, ""): [0, 1] for name in (TRAINING, EVALUATION, "KL from the teacher")},
        ("Distillation loss", "distill_alpha=0.5"): [0],
        ("Distillation loss", "distill_alpha=0.9"): [1],
    }


def test_a_loss_that_changed_at_a_resume_is_split_at_that_step():
    run = stored(1, "plain")
    run.facts["config"]["z_loss_multiplier"] = 0.1
    found = {x.name: x for x in like_losses.grouped([run])}
    before, after = found[TRAINING], found[f"{TRAINING}, with z-loss"]
    assert (before.lines[0].steps.tolist(), after.lines[0].steps.tolist()) == ([0, 1], [2, 3])
    assert (before.latest, after.latest) == ({}, {0: metric(1, "plain", "learning/loss")[-1]})


def test_losses_under_other_tokenizers_are_kept_apart_and_other_data_is_noted(tmp_path):
    runs = []
    for name, text in ("a", "one text "), ("b", "another text "):
        (tmp_path / f"{name}.txt").write_text(text * 200)
        files = "dataset_type=files", f"train_files={tmp_path}/{name}.txt"
        run = helpers.Run(tmp_path, name).train(*files, "enable_checkpointing=False")
        runs.append(history.read(name, str(run.folder), []))
    assert groups(*runs) == {(TRAINING, "on different data"): [0, 1]}
    first, second = (run.starts[0] for run in runs)
    second.facts["config"] = dict(first.facts["config"])  # As if one file had been edited.
    tokens = ["digest of the training tokens"]
    assert list(settings.differences([[first], [second]])) == tokens
    assert [change.name for change in settings.changes(first, second)] == tokens
    del first.facts["data"]  # As in version 1.
    assert settings.changes(first, second) == []
    runs[1].facts["vocabulary"] = "another"
    runs[1].facts["config"]["tokenizer_type"] = "tiktoken"
    assert groups(*runs) == {
        (TRAINING, 'tokenizer_type="bytes"'): [0],
        (TRAINING, 'tokenizer_type="tiktoken"'): [1],
    }


def test_a_new_key_of_a_later_release_is_no_change_but_other_devices_are():
    run = stored(1, "plain")
    run.facts["config"] |= {"a_new_key": 1, "learning_rate": 0.01, "steps": 2}
    run.facts["devices"]["count"] = 4
    assert run.changes == [settings.Change("devices", 2, "1 x cpu", "4 x cpu")]


def test_a_start_that_made_no_step_changes_nothing_in_the_run(tmp_path):
    shutil.copytree(
        FIXTURES / "journal_v2/distilled", tmp_path / "run", copy_function=shutil.copyfile
    )
    journal = tmp_path / "run/journal.jsonl"
    start = json.loads(journal.read_text().splitlines()[0])
    start["config"]["distill_alpha"] = 0.9
    journal.write_text(journal.read_text() + json.dumps(start | {"step": 1}))
    run = history.read("run", str(tmp_path / "run"), [])
    assert (run.changes, run.is_repeatable) == ([], False)
    assert len(groups(run)) == 4


def test_a_torn_last_line_does_not_spoil_the_next_start(tmp_path):
    run = helpers.Run(tmp_path).train("learning_rate_schedule_steps=4", "steps=2")
    files = [tmp_path / "run.jsonl", run.folder / "metrics.jsonl", run.folder / "journal.jsonl"]
    for path in files:
        with path.open("a") as file:
            file.write('{"torn": "li')
    run.train("learning_rate_schedule_steps=4")
    for path in files:
        before, after = path.read_text().split('{"torn": "li\n')
        assert json.loads(after.splitlines()[0])["step"] == 2
        assert all(map(json.loads, (before + after).splitlines()))
    assert [start.first_step for start in history.read("", str(run.folder), []).starts] == [0, 2]


def test_a_full_disk_leaves_no_torn_line_and_spoils_no_later_record(tmp_path):
    path = tmp_path / "metrics.jsonl"
    path.write_text('{"torn')
    with files_end_at(6):
        tracker = trackers.JsonLines(str(path), "run", in_pieces=False)
    for step in range(4):
        if step % 2:
            tracker.write(step, {})
        else:
            with files_end_at(path.stat().st_size + 9), pytest.raises(OSError, match="too large"):
                tracker.write(step, {})
    torn, *lines = path.read_text().splitlines()
    assert (torn, [json.loads(line)["step"] for line in lines]) == ('{"torn', [1, 3])


def test_a_page_that_cannot_be_written_is_one_message(tmp_path):
    run, page = FIXTURES / "journal_v2/plain", tmp_path / "page.html"
    page.write_text("the last report")
    with files_end_at(1000):
        full = helpers.maxtext("report", run, f"output_file={page}")
    assert full.status == 1
    assert full.log.startswith(f"maxtext: error: {page}: File too large;")
    assert helpers.content(tmp_path) == {Path("page.html"): b"the last report"}
    for path in page / "below.html", tmp_path / f"{'long' * 99}.html", "/proc/page.html":
        result = helpers.maxtext("report", run, f"output_file={path}")
        assert result.status in (1, 2) and result.out == ""
        assert result.log.startswith("maxtext: error: ") and result.log.count("\n") == 1
