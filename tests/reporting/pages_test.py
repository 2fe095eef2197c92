"""The run page, in headless Chromium."""

import dataclasses
import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from maxtext.cli import commands
from maxtext.jobs.pretrain import Pretraining
from maxtext.reporting.losses import Loss
from maxtext.runtime import hardware
from maxtext.training.objectives.base import Objective
from tests import helpers
from tests.io import servers
from tests.reporting.browsing import DESKTOP, HOSTILE, PHONE, opened, resize

FIXTURES = Path(__file__).parents[1] / "fixtures"
TRAINING, EVALUATION = "Training cross entropy", "Evaluation cross entropy"
SCHEDULE = "learning_rate_schedule_steps=8"
NONE = "\N{EN DASH}"  # In a cell without a value.


def report(path, *runs):
    folders = (getattr(run, "folder", run) for run in runs)
    helpers.maxtext("report", *folders, f"output_file={path}").succeeded()
    return path


def chart(page, title):
    return page.locator(f"[data-title='{title}']")


def hover(page, title, share):
    plot = chart(page, title).locator(".plot")
    left, right = (float(plot.locator(".rule").first.get_attribute(x)) for x in ("x1", "x2"))
    plot.hover(position={"x": left + share * (right - left), "y": 80})
    return chart(page, title).locator(".tip").inner_text()


def marked(page, kind):
    marks = chart(page, TRAINING).locator(f".{kind}")
    return marks.evaluate_all("marks => marks.map(mark => +mark.dataset.step)")


def texts(locator):
    return [" ".join(text.split()) for text in locator.all_inner_texts()]


def columns(page):
    """The table of runs, by the headings of its columns."""
    rows = [texts(row.locator("th, td")) for row in page.locator("#summary tr").all()]
    return {heading: list(cells) for heading, *cells in zip(*rows, strict=True)}


def differences(page):
    return dict(zip(*(texts(page.locator(f"#differences {x}")) for x in ("dt", "dd")), strict=True))


def with_losses(run, folder, losses):
    """A run with the first start of another, and these losses."""
    folder.mkdir()
    (folder / "journal.jsonl").write_text((run.folder / "journal.jsonl").read_text().split("\n")[0])
    with (folder / "metrics.jsonl").open("w") as file:
        for step, loss in enumerate(losses):
            file.write(f'{{"step": {step}, "learning/loss": {loss}, "learning/lm_loss": {loss}}}\n')
    return folder


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    run = helpers.Run(tmp_path_factory.mktemp("runs"), HOSTILE)
    keys = "eval_interval=2", "eval_steps=1", SCHEDULE, "prompt=</script>"
    return run.train(*keys, "steps=4").train(*keys, "steps=8")


def test_one_run(browser, run, tmp_path):
    with opened(browser, report(tmp_path / "page.html", run)) as page:
        assert page.inner_text("h1") == f"{HOSTILE} finished"
        assert page.locator(".chart .curve").count() == page.locator(".chart").count() == 6
        loss = chart(page, TRAINING)
        assert len(loss.locator(".curve").get_attribute("points").split()) == 8
        assert (loss.locator(".restart").count(), marked(page, "checkpoint")) == (1, [0, 3, 7])
        assert loss.locator("text").count() > 6
        assert hover(page, TRAINING, 5 / 7) == f"{run.values()[5]:.5g} at step 5"
        assert hover(page, TRAINING, 3 / 7) == f"{run.values()[3]:.5g} at step 3, checkpoint"
        chart(page, "Learning rate").locator("button").click()
        assert "NaN" not in page.inner_html(".charts")
        assert "in 2 starts" in page.inner_text("#time")
        assert "'prompt=</script>' steps=8" in page.inner_text(".command pre")
        keys = page.locator(".keys dt").all_text_contents()
        assert keys == sorted(keys) and {"adam_b1", "vocab_size"} < set(keys)


def test_the_marks_are_the_checkpoints_that_the_folder_has(browser, tmp_path):
    run = helpers.Run(tmp_path)
    run.train(SCHEDULE, "steps=8", "checkpoint_period=1", "max_num_checkpoints_to_keep=6")
    saves = run.folder / "checkpoints"
    (saves / "7").rename(saves / "7.orbax-checkpoint-tmp")  # A kill during a local save.
    (saves / "5/commit_success.txt").unlink()  # The same in a bucket.
    (saves / "3/_CHECKPOINT_METADATA").unlink()
    (saves / "2/_CHECKPOINT_METADATA").write_text("{")
    with opened(browser, report(tmp_path / "page.html", run)) as page:
        assert marked(page, "checkpoint") == [4, 6]
        assert marked(page, "missing") == [0, 1, 2, 3, 5, 7]
        real, missing = (page.locator(kind).first for kind in (".checkpoint", ".missing"))
        assert real.text_content() == "run: checkpoint of step 4"
        fill = "mark => getComputedStyle(mark).fill"
        assert real.evaluate(fill) != missing.evaluate(fill)
        assert re.search(r"Checkpoints\s+4, 6\n", page.inner_text("#run-1"))
        assert "As it stands it resumes this run, after step 6." in page.inner_text(".effect")


def test_the_newest_of_very_many_checkpoints_is_marked(browser, run, tmp_path):
    folder = with_losses(run, tmp_path / "run", [2.5] * 402)
    for step in range(402):
        (folder / f"checkpoints/{step}/items").mkdir(parents=True)
        (folder / f"checkpoints/{step}/commit_success.txt").touch()
        (folder / f"checkpoints/{step}/_CHECKPOINT_METADATA").write_text("{}")
    with opened(browser, report(tmp_path / "page.html", folder)) as page:
        assert marked(page, "checkpoint") == list(range(2, 402, 3))
        assert "Up to 200 of each are marked" in page.inner_text("#charts")


def test_keys_that_changed_at_a_resume_are_listed_with_the_step(browser, tmp_path):
    a = helpers.Run(tmp_path, "a").train(SCHEDULE).train(SCHEDULE, "steps=8", "learning_rate=0.02")
    b = helpers.Run(tmp_path, "b").train(SCHEDULE, "steps=8", "learning_rate=0.02")
    with opened(browser, report(tmp_path / "page.html", a, b)) as page:
        assert chart(page, TRAINING).locator(".curve").count() == 2
        assert f"b: {b.values()[1]:.5g} at step 1" in hover(page, TRAINING, 1 / 7)
        assert differences(page).keys() == {"learning_rate", "metrics_file", "steps"}
        assert differences(page)["learning_rate"] == "0.01, then 0.02 from step 4 a 0.02 b"
        changes = ["learning_rate: 0.01 → 0.02, from step 4", "steps: 4 → 8, from step 4"]
        assert texts(page.locator(".resumed li")) == changes
        assert "It does not repeat the run" in page.inner_text("#run-1 .effect")
        assert "it repeats the run" in page.inner_text("#run-2 .effect")


def test_each_start_shows_what_changed_since_the_one_before(browser, tmp_path):
    run, evaluating = helpers.Run(tmp_path).train(SCHEDULE), ("eval_interval=2", "eval_steps=1")
    for _ in range(2):
        run.train(SCHEDULE, *evaluating, "steps=8", "save_checkpoint_on_completion=False")
    with opened(browser, report(tmp_path / "page.html", run)) as page:
        page.click(".starts > summary")
        assert [texts(row.locator("li")) for row in page.locator(".starts tbody tr").all()] == [
            [],
            [
                *("eval_interval: -1 → 2", "eval_steps: -1 → 1"),
                *("save_checkpoint_on_completion: true → false", "steps: 4 → 8"),
            ],
            ["Nothing"],
        ]


def test_a_run_without_checkpoints_is_not_said_to_resume(browser, tmp_path):
    keys = SCHEDULE, "enable_checkpointing=False"
    run = helpers.Run(tmp_path).train(*keys).train(*keys, "steps=8")
    with opened(browser, report(tmp_path / "page.html", run)) as page:
        effect = page.inner_text(".effect")
        assert "resume" not in effect and "would start from the beginning" in effect
        # The second start made every step again, so nothing of the first is left to differ.
        assert "it repeats the run" in effect
        assert page.locator(".resumed, .checkpoint, .missing").count() == 0


def test_the_cause_of_a_failure_is_under_the_title(browser, run, tmp_path):
    failed = helpers.Run(run.root, "failed")
    cause = failed.attempt("learning_rate=1e20").log.partition("maxtext: error: ")[2].strip()
    assert re.match(r"\w+ is (nan|inf) at step", cause)
    with opened(browser, report(tmp_path / "page.html", failed)) as page:
        assert texts(page.locator("h1, h1 + .cause")) == ["failed failed", cause]
    with opened(browser, report(tmp_path / "page.html", run, failed)) as page:
        assert texts(page.locator("h1 + .cause")) == [f"failed failed: {cause}"]


def test_a_distilled_run_is_compared_by_its_own_cross_entropy(browser, run, tmp_path):
    distilled, teacher = helpers.Run(run.root, "distilled"), run.items(7)
    keys = distilled.arguments(f"teacher_overrides.load_parameters_path={teacher}")
    helpers.maxtext("distill", *keys).succeeded()
    own, blended = distilled.values("distill/hard_loss")[-1], distilled.values()[-1]
    with opened(browser, report(tmp_path / "page.html", run, distilled)) as page:
        assert columns(page)[TRAINING] == [f"{run.values()[-1]:.3f}", f"{own:.3f}"]
        assert columns(page)["Distillation loss"] == [NONE, f"{blended:.3f}"]
        assert f"distilled: {own:.5g} at step 3" in hover(page, TRAINING, 3 / 7)
        assert chart(page, "Distillation loss").locator(".curve").count() == 1


@dataclasses.dataclass(frozen=True)
class Preference(Objective):
    """Stands for an objective to come, whose loss is on a scale that a key sets."""

    inner: Objective
    is_declared: bool

    def __call__(self, params, batch, context):
        sums = self.inner(params, batch, context)
        return dataclasses.replace(sums, loss=sums.loss / 10, metrics={})

    def losses(self):
        own = Loss("Preference loss", keys=["adam_b*"], per="pair")
        return [own] if self.is_declared else super().losses()


class Preferring(Pretraining):
    def objective(self, setup, model, frozen):
        is_declared = not setup.config.run_name.startswith("unsaid")
        return Preference(super().objective(setup, model, frozen), is_declared)


def test_another_objective_is_compared_only_as_it_declares(browser, run, tmp_path, monkeypatch):
    row = commands.Trainer(
        "prefer", "A toy.", definition=f"{__name__}:Preferring", is_meant_by=lambda _: False
    )
    monkeypatch.setitem(commands.COMMANDS, row.name, row)
    others = [helpers.Run(run.root, name) for name in ("p", "q", "r", "unsaid_1", "unsaid_2")]
    for other in others:
        keys = ["adam_b1=0.8"] if other.name == "r" else []
        helpers.maxtext("prefer", *other.arguments(*keys, "enable_checkpointing=False")).succeeded()
    with opened(browser, report(tmp_path / "page.html", run, *others)) as page:
        lines = {
            texts(one.locator("figcaption > span"))[0]: one.locator(".curve").count()
            for one in page.locator(".chart").all()[:6]
        }
        assert lines == {
            TRAINING: 1,
            EVALUATION: 1,
            "Preference loss adam_b1=0.9": 2,
            "Preference loss adam_b1=0.8": 1,
            "Training loss of unsaid_1": 1,
            "Training loss of unsaid_2": 1,
        }
        last = [f"{other.values()[-1]:.3f}" for other in others[:2]]
        assert columns(page)["Preference loss adam_b1=0.9"] == [NONE, *last, NONE, NONE, NONE]
        assert columns(page)["Trained on"] == ["2,048 tokens", *["1,024 pairs"] * 3, NONE, NONE]


@pytest.mark.parametrize("version", [1, 2])
def test_the_journals_of_every_release_open(browser, version, tmp_path):
    runs = (FIXTURES / f"journal_v{version}" / name for name in ("plain", "distilled"))
    with opened(browser, report(tmp_path / "page.html", *runs)) as page:
        curves = [chart(page, x).locator(".curve").count() for x in (TRAINING, "Distillation loss")]
        assert curves == [2, 1]
        assert "learning_rate: 0.01 → 0.02, from step 2" in texts(page.locator(".resumed li"))


@pytest.mark.parametrize("count", [12, 32])
def test_many_runs_can_be_told_apart_and_their_values_fit_the_screen(browser, run, count, tmp_path):
    names = [f"a_sweep_over_the_seeds_of_the_weights_{index}" for index in range(count)]
    folders = [with_losses(run, tmp_path / name, [9, i, 1]) for i, name in enumerate(names)]
    with opened(browser, report(tmp_path / "page.html", *folders)) as page:
        look = "all => all.map(x => getComputedStyle(x)).map(x => x.stroke + x.strokeDasharray)"
        looks = chart(page, TRAINING).locator(".curve").evaluate_all(look)
        assert len(set(looks)) == count
        assert page.locator(".pick line").evaluate_all(look) == looks
        for size in DESKTOP, PHONE:
            resize(page, size)
            for share in 0, 0.5, 1:
                tip = hover(page, TRAINING, share)
                left_out = re.search(r"and (\d+) more", tip)
                assert tip.count(" at step ") + int(left_out[1] if left_out else 0) == count
                box = chart(page, TRAINING).locator(".tip").bounding_box()
                assert 0 <= box["x"] <= size["width"] - box["width"]
                assert 0 <= box["y"] <= size["height"] - box["height"]
        page.locator(".pick").nth(10).click()
        assert hover(page, TRAINING, 0.5) == f"{names[10]}: 10 at step 1"
        assert chart(page, TRAINING).locator(".faded").count() == count - 1


def test_an_evaluation_before_training_lies_inside_its_chart(browser, run, tmp_path):
    folder = with_losses(run, tmp_path / "short", [3, 2])
    first = '{"step": -1, "eval/avg_loss": 4}\n'
    (folder / "metrics.jsonl").write_text(first + (folder / "metrics.jsonl").read_text())
    with opened(browser, report(tmp_path / "page.html", folder)) as page:
        left = float(page.locator(".plot .rule").first.get_attribute("x1"))
        points = page.locator(".plot .point").evaluate_all(
            "all => all.map(x => x.cx.baseVal.value)"
        )
        assert len(points) == 3
        assert min(points) == left


def test_the_keyboard_reaches_every_step(browser, run, tmp_path):
    folder = with_losses(run, tmp_path / "run", range(1000, 1501))
    with opened(browser, report(tmp_path / "page.html", folder)) as page:
        seen = []
        for key in "ArrowRight", "ArrowRight", "ArrowRight", "End", "ArrowLeft", "PageUp", "Home":
            chart(page, TRAINING).locator(".plot").press(key)
            seen.append(chart(page, TRAINING).locator(".tip").inner_text())
        assert seen == [f"{1000 + step} at step {step}" for step in (0, 1, 2, 500, 499, 448, 0)]


def test_an_axis_writes_all_its_thousands_alike(browser, run, tmp_path):
    folder = with_losses(run, tmp_path / "run", [3000, 12_000])
    with opened(browser, report(tmp_path / "page.html", folder)) as page:
        labels = chart(page, TRAINING).locator("text.y").all_text_contents()
        assert labels == ["4k", "6k", "8k", "10k", "12k"]


def test_a_log_axis_has_labels_in_each_third_whatever_its_range(browser, run, tmp_path):
    folder = with_losses(run, tmp_path / "run", np.geomspace(50, 0.6, 1001))
    with opened(browser, report(tmp_path / "page.html", folder)) as page:
        chart(page, TRAINING).locator("button").click()
        labels = chart(page, TRAINING).locator("text.y").all_text_contents()
        assert labels == ["1", "3", "10", "30"]
        assert chart(page, TRAINING).locator("text.x").last.text_content() == "1000"  # On the edge.
        places = """([low, high]) => {
          const { y, marks } = verticalScale([low, high], true, false);
          return marks.map((mark) => (BOTTOM - y(mark)) / (BOTTOM - TOP));
        }"""
        random = np.random.default_rng(0)
        for low, decades in 10 ** random.uniform((-9, -4), (5, 1.3), (300, 2)):
            shares = page.evaluate(places, [low, low * 10**decades])
            assert {int(3 * share) for share in shares} >= {0, 1, 2}, (low, decades)
            assert np.diff(shares).min() > 11 / 166, (low, decades)  # A label's height.


def test_a_million_steps_of_a_running_job_keep_their_spike(browser, run, tmp_path):
    losses = (77 if step == 654_321 else 2.5 for step in range(10**6))
    folder = with_losses(run, tmp_path / "run", losses)
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 1000000, "learning/lo')
    path = report(tmp_path / "page.html", folder)
    assert path.stat().st_size < 5e6
    with opened(browser, path) as page:
        assert "running" in page.inner_text("h1")
        assert "to 77, at step 654,321" in hover(page, TRAINING, 0.654321)


def test_a_run_with_mfu(browser, run, tmp_path, monkeypatch):
    peak = 0.002
    monkeypatch.setitem(hardware._CHIPS, "cpu", hardware.Chip(peak, 0, 1e9))
    known = helpers.Run(run.root, "known").train(SCHEDULE)
    mfu = 100 * np.array(known.values("perf/per_device_tflops_per_sec")) / peak
    with opened(browser, report(tmp_path / "page.html", known)) as page:
        assert f"{np.median(mfu):.1f}% MFU" in texts(page.locator(".tiles div"))
        assert float(hover(page, "MFU, %", 2 / 3).split()[0]) == pytest.approx(mfu[2], rel=1e-4)
        assert "TFLOP/s" not in page.inner_text("#charts")
        assert "There is no MFU" not in page.inner_text("#charts")
    with opened(browser, report(tmp_path / "page.html", known, run)) as page:
        assert columns(page)["MFU"] == [f"{np.median(mfu):.1f}%", NONE]
        assert chart(page, "TFLOP/s per device").locator(".curve").count() == 2


def test_a_run_of_two_processes(browser, tmp_path):
    run = helpers.Run(tmp_path)
    for result in helpers.finish_all(helpers.start_ranks([0, 1], 2, "train", *run.arguments())):
        result.succeeded()
    with opened(browser, report(tmp_path / "page.html", run)) as page:
        assert page.inner_text("h1") == "run finished"
        assert len(chart(page, TRAINING).locator(".curve").get_attribute("points").split()) == 4
        assert hover(page, TRAINING, 2 / 3) == f"{run.values()[2]:.5g} at step 2"
        assert marked(page, "checkpoint") == [0, 3]
        assert f"{4 * 2 * 32} tokens trained on" in texts(page.locator(".tiles div"))
        assert "in 1 start\n" in page.inner_text("#time")
        assert "2 \N{MULTIPLICATION SIGN} cpu, in 2 processes" in page.inner_text("#run-1")
        assert "by each of 2 processes" in page.inner_text(".effect")


def test_a_run_on_gs(browser, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("GOOGLE_", "TENSORSTORE_"))]:
        monkeypatch.delenv(name)
    with servers.Gcs().running() as server:
        bucket, run = servers.Bucket(server), helpers.Run(tmp_path)

        def maxtext(*arguments):  # A process keeps its client, so each is a new one.
            process = helpers.start(*arguments, **server.variables | {"JAX_NUM_CPU_DEVICES": 1})
            helpers.finish(process).succeeded()

        keys = f"base_output_directory={bucket.root}", "max_num_checkpoints_to_keep=2"
        for steps in 2, 4:
            maxtext("train", *run.arguments(*keys, SCHEDULE, f"steps={steps}"))
        bucket.put("run/checkpoints/4/items/_METADATA", b"{}")  # A save that was cut short.
        maxtext("report", f"{bucket.root}/run", f"output_file={bucket.root}/page.html")
        (tmp_path / "page.html").write_bytes(bucket.get("page.html"))
    with opened(browser, tmp_path / "page.html") as page:
        assert page.inner_text("h1") == "run finished"
        assert (marked(page, "checkpoint"), marked(page, "missing")) == ([1, 3], [0])
        for step in 0, 2:
            assert hover(page, TRAINING, step / 3) == f"{run.values()[step]:.5g} at step {step}"
        assert texts(page.locator(".resumed li")) == ["steps: 2 → 4, from step 2"]
        assert f"{bucket.root}/run" in page.inner_text("#run-1")


def test_metrics_without_a_journal_and_a_journal_without_metrics(browser, run, tmp_path):
    for file in "journal.jsonl", "metrics.jsonl":
        (tmp_path / file[0]).mkdir()
        shutil.copyfile(run.folder / file, tmp_path / file[0] / file)
    later = json.dumps(
        {"event": "start", "format_version": 99, "step": 8, "seconds": {}, "time": 0}
    )
    with (tmp_path / "j/journal.jsonl").open("a") as file:
        file.write(later)
    with opened(browser, report(tmp_path / "page.html", tmp_path / "j", tmp_path / "m")) as page:
        assert columns(page)["Training loss"] == [NONE, f"{run.values()[-1]:.3f}"]
        assert page.inner_text("#runs").count("no journal that this release can read") == 2


def test_the_experts_load(browser, run, tmp_path):
    keys = "decoder_block=mixtral", "num_experts=4", "num_experts_per_tok=2", "sparse_matmul=False"
    mixture = helpers.Run(tmp_path).train(*keys, "capacity_factor=1", "load_balance_loss_weight=1")
    stored, damaged = (with_losses(run, tmp_path / name, [1]) for name in ("stored", "damaged"))
    shutil.copyfile(FIXTURES / "expert_load_v1/expert_load.json", stored / "expert_load.json")
    (damaged / "expert_load.json").write_text('{"format_version": 1, "layers": [0], "tok')
    with opened(browser, report(tmp_path / "page.html", mixture, stored, damaged, run)) as page:
        for title in "Balance loss", "Busiest expert, times the mean load":
            assert chart(page, title).locator(".curve").count() == 1
        dropped = 100 * mixture.values("learning/moe_dropped")[0]
        assert f"{dropped:.5g}" in hover(page, "Choices dropped by capacity_factor, %", 0)
        new, old, broken = page.locator("#experts .card").all()
        assert "Steps 0 to 3" in new.inner_text()
        cells = [path.get_attribute("d").count("M") for path in old.locator("path").all()]
        assert cells == [0, 29, 16, 24, 17, 9, 1]
        assert "expert 9 of layer 5, at 4.02 times the mean" in " ".join(old.inner_text().split())
        assert "expert_load.json is damaged" in broken.inner_text()
        resize(page, PHONE)
    with opened(browser, report(tmp_path / "dense.html", run)) as page:
        assert page.locator("#experts").count() == 0
