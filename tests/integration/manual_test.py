"""The manual: its quick commands, which follow a `<!-- tested -->` line; its links; its keys."""

import os
import re
import subprocess
import sys
from pathlib import Path

from maxtext.configs.pages import pages

ROOT = Path(__file__).parents[2]
PAGES = {path: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def test_the_quick_commands(tmp_path):
    blocks = {
        path.stem: re.findall(r"<!-- tested -->\n```(\w+)\n(.*?)```", text, re.DOTALL)
        for path, text in PAGES.items()
    }
    # The others go on from the run that training.md starts with.
    ordered = [*blocks.pop("training"), *(block for page in blocks.values() for block in page)]
    assert len(ordered) >= 8
    (tmp_path / "my.txt").write_text(PAGES[ROOT / "README.md"])
    variables = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    variables |= {"JAX_NUM_CPU_DEVICES": "1", "M_PER_DEVICE_BATCH_SIZE": "1", "XLA_FLAGS": ""}
    prelude = 'maxtext() { "$0" -m maxtext "$@"; }\n'
    for language, code in ordered:
        shell = ["bash", "-euc", prelude + code, sys.executable]
        command = shell if language == "sh" else [sys.executable, "-c", code]
        options = {"cwd": tmp_path, "env": os.environ | variables, "errors": "replace"}
        result = subprocess.run(command, capture_output=True, **options)
        assert result.returncode == 0, code + result.stderr


def test_links_between_pages_lead_somewhere():
    for path, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!https:|\.\./tests)([^)#]*)#?([^)]*)\)", text):
            target = Path(os.path.normpath(path.parent / file)) if file else path
            assert target.exists(), (path, file)
            titles = re.findall(r"^#+ (.*)", PAGES.get(target, ""), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in titles]
            assert not anchor or anchor in anchors, (path, file, anchor)


def test_the_path_through_the_code_names_files_that_exist():
    rows = re.findall(r"^\| \d \|.*", PAGES[ROOT / "docs/architecture.md"], re.MULTILINE)
    names = re.findall(r"`([\w/]+\.py)`", "".join(rows))
    assert len(names) > 30
    for name in names:
        assert (ROOT / ("maxtext" if "/" in name else "kernels/maxtext_kernels") / name).exists()


def test_the_pages_of_keys_are_up_to_date():
    for name, text in pages().items():
        assert PAGES[ROOT / "docs" / name] == text, "run: python -m maxtext.configs.pages docs"
