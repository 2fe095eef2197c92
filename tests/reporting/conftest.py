"""Headless Chromium, for the tests of the pages."""

import shutil

import pytest

QUIET = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright  # The folder's other tests do without it.

    path = shutil.which("chromium") or shutil.which("google-chrome")
    assert path, "these tests need chromium on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)
