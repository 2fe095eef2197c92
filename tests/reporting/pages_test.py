"""Both pages, in headless Chromium."""

import contextlib
import json
import re
import shutil
import subprocess
import urllib.parse
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from tests import helpers

HOSTILE = "<img src=x onerror=alert(1)><!--<script>"
QUIET = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("google-chrome")
    assert path, "these tests need chromium on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@contextlib.contextmanager
def opened(browser, path):
    """Afterwards, checks what must hold for every page."""
    page, seen = browser.new_page(viewport={"width": 1200, "height": 900}), []
    for event in "console", "pageerror", "dialog":
        page.on(event, lambda thing: seen.append(str(thing)))
    page.on("request", lambda request: seen.append(request.url))
    page.goto(path.as_uri())
    yield page
    for link in page.eval_on_selector_all("a", "links => links.map(a => a.getAttribute('href'))"):
        if link.startswith("#"):
            assert page.locator(f"[id='{link[1:]}']").count() == 1, link
        else:
            assert (path.parent / urllib.parse.unquote(link)).is_file(), link
    assert page.locator("img").count() == 0
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert seen == [path.as_uri()]


def report(path, *runs):
    helpers.maxtext("report", *(run.folder for run in runs), f"output_file={path}").succeeded()
    return path


def hover(page, metric, share):
    chart = page.locator(f"[data-metric='{metric}']")
    box = chart.locator("svg").bounding_box()
    chart.locator("svg").hover(position={"x": 48 + share * (box["width"] - 60), "y": 80})
    return chart.locator(".tip").inner_text()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    run = helpers.Run(tmp_path_factory.mktemp("runs"), HOSTILE)
    keys = "eval_interval=2", "eval_steps=1", "learning_rate_schedule_steps=8", "prompt=</script>"
    return run.train(*keys, "steps=4").train(*keys, "steps=8")


def test_one_run(browser, run, tmp_path):
    with opened(browser, report(tmp_path / "page.html", run)) as page:
        assert page.inner_text("h1") == f"{HOSTILE} finished"
        assert page.locator(".chart .curve").count() == page.locator(".chart").count() == 6
        loss = page.locator("[data-metric='learning/loss']")
        assert len(loss.locator(".curve").get_attribute("points").split()) == 8
        assert (loss.locator(".restart").count(), loss.locator(".checkpoint").count()) == (1, 3)
        assert loss.locator("text").count() > 6
        assert hover(page, "learning/loss", 5 / 7) == f"{run.values()[5]:.5g} at step 5"
        page.click("[data-metric='learning/current_learning_rate'] button")
        assert "NaN" not in page.inner_html(".charts")
        assert "in 2 starts" in page.inner_text("#time")
        assert "'prompt=</script>' steps=8" in page.inner_text(".command pre")


def test_two_runs_are_overlaid_with_the_keys_that_differ(browser, run, tmp_path):
    other = helpers.Run(run.root, "other").train("learning_rate=0.02")
    with opened(browser, report(tmp_path / "page.html", run, other)) as page:
        assert page.locator("[data-metric='learning/loss'] .curve").count() == 2
        assert f"{HOSTILE}: " in hover(page, "learning/loss", 0)
        assert re.search(r"learning_rate\s+0.01\s+0.02", page.inner_text("#differences"))
        assert "vocab_size" not in page.inner_text("#differences")


def test_a_million_steps_of_a_running_job_keep_their_spike(browser, run, tmp_path):
    long = helpers.Run(tmp_path)
    long.folder.mkdir()
    (long.folder / "journal.jsonl").write_text(
        (run.folder / "journal.jsonl").read_text().split("\n")[0]
    )
    with (long.folder / "metrics.jsonl").open("w") as file:
        for step in range(10**6):
            file.write(f'{{"step": {step}, "learning/loss": {77 if step == 654_321 else 2.5}}}\n')
        file.write('{"step": 1000000, "learning/lo')
    path = report(tmp_path / "page.html", long)
    assert path.stat().st_size < 5e6
    with opened(browser, path) as page:
        assert "running" in page.inner_text("h1")
        assert "to 77, at step 654,321" in hover(page, "learning/loss", 0.654321)


def test_the_smoke_page(browser, tmp_path):
    earlier = [{"api": "nnx", "name": "02_synthetic", "loss": 1.0, "step_seconds": 1e-6}]
    (tmp_path / "old.json").write_text(json.dumps({"format_version": 1, "results": earlier}))
    keys = "filter=01,02", f"previous={tmp_path}/old.json", f"train_files=/{HOSTILE}", *helpers.SIZE
    result = helpers.maxtext("smoke", *keys, f"base_output_directory={tmp_path}")
    assert result.status == 1
    with opened(browser, Path(result.out.partition("See ")[2].strip())) as page:
        assert page.inner_text(".tiles").count("1/2 passed") == 2
        for name in "Branch", "Commit", "Date", "Hardware", "jaxlib", "Orbax", "enable_nnx=False":
            assert name in page.inner_text("#environment")
        assert f"no file matches /{HOSTILE}" in page.inner_text("#nnx-01_base .log")
        assert re.fullmatch(
            r"[\d.]+x slower changed from 1.0000", " ".join(page.locator("mark").all_inner_texts())
        )
        row = page.locator(".results tr").last
        assert abs(float(row.locator("td").last.inner_text())) < 1e-3
        row.locator("a").last.click()
        page.wait_for_selector("#nnx-02_synthetic .log")
        command, log = (page.inner_text(f"#nnx-02_synthetic {x}") for x in (".command pre", ".log"))
    again = subprocess.run(command, shell=True, capture_output=True, text=True, check=True).stderr
    assert re.findall(r" loss: \S+", again) == re.findall(r" loss: \S+", log) != []
