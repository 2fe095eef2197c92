"""`maxtext cache` lists every cache of ours, and removes only those that are named and idle."""

import errno
import fcntl
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from maxtext.data.cache import catalog, usage
from maxtext.errors import UserError
from maxtext.io import storage
from maxtext.jobs.corpus import Documents
from maxtext.jobs.setup import Setup
from tests import corpora, helpers

FIXTURES = Path(__file__).parents[1] / "fixtures"
OLD, UNFINISHED, DAMAGED = "aaaa" + "0" * 20, "aaaa" + "1" * 20, "b" * 24


@pytest.fixture
def root(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def cache(root):
    return lambda *words: helpers.maxtext("cache", *words, f"data_cache_dir={root}")


@pytest.fixture
def keys(root, tmp_path):
    path = corpora.write(tmp_path / "a.jsonl", corpora.texts(20))
    return "dataset_type=files", f"train_files={path}", f"data_cache_dir={root}"


@pytest.fixture
def made(keys, root):
    helpers.maxtext("prepare", "tokenizer_type=bytes", *keys).succeeded()
    (folder,) = root.iterdir()
    return folder


@pytest.fixture
def others(made, root):
    shutil.copytree(FIXTURES / "token_cache_v1", root / OLD)
    shutil.copytree(FIXTURES / "token_cache_v2", root / UNFINISHED)
    (root / UNFINISHED / "manifest.json").unlink()
    shutil.copytree(FIXTURES / "token_cache_v2", root / DAMAGED)
    os.truncate(root / DAMAGED / "00000-00001.tokens", 5)


def table(result):
    lines = result.succeeded().out.partition("\n\n")[0].splitlines()[1:]
    return {line.split()[0]: " ".join(line.split()[1:]) for line in lines}


def test_it_lists_new_old_unfinished_and_damaged_caches(others, made, cache, root, tmp_path):
    before = helpers.content(root)
    rows = table(cache())
    size = sum(map(len, helpers.content(made).values()))
    assert rows.pop(made.name[:8]).startswith(f"{size / 1000:.1f} kB ready 20")
    assert f"documents  bytes      {tmp_path}/a.jsonl" in cache("list").out
    states = {name: row.split()[2] for name, row in rows.items()}
    assert states == {OLD[:8]: "ready", UNFINISHED[:8]: "unfinished", DAMAGED[:8]: "damaged"}
    assert helpers.content(root) == before


def test_it_removes_those_named_and_nothing_unless_all_names_are_right(others, made, cache, root):
    assert "several caches" in cache("remove", DAMAGED, "aaaa").refusal()
    assert "no token cache 'cccc'" in cache("remove", DAMAGED, "cccc").refusal()
    assert "too short" in cache("remove", "").refusal()
    assert "does not take" in cache(DAMAGED).refusal()
    assert len(os.listdir(root)) == 4
    cache("remove", made, "bbbb", UNFINISHED[:8], DAMAGED).succeeded()
    assert os.listdir(root) == [OLD]


def test_what_is_not_ours_is_neither_listed_nor_removed(made, cache, root, tmp_path):
    (root / OLD).mkdir()
    (root / OLD / "manifest.json").write_text("{}")
    (root / DAMAGED).symlink_to(shutil.copytree(made, tmp_path / "elsewhere"))
    shutil.copytree(made, root / "my_copy")
    (made / "notes.txt").write_text("mine")
    (made / "summaries").symlink_to(tmp_path / "elsewhere")
    assert list(table(cache())) == [made.name[:8]]
    before = helpers.content(tmp_path)
    for name in OLD, DAMAGED, "my_copy", "../elsewhere", root:
        assert "there is no token cache" in cache("remove", name).refusal()
    assert "but for files that are not" in cache("remove", made.name).succeeded().out
    gone = before.keys() - helpers.content(tmp_path).keys()
    assert {path.parts[1] for path in gone} == {made.name}
    assert sorted(os.listdir(made)) == ["notes.txt", "summaries"]


def test_a_cache_is_kept_while_a_command_reads_it(keys, made, cache):
    with usage.scope():
        Documents(Setup(helpers.config(*keys)), "train").identity()
        assert "in use" in table(cache())[made.name[:8]]
        assert "it is in use" in cache("remove", made.name).refusal()
    cache("remove", made.name).succeeded()


def test_a_killed_process_holds_nothing(made, cache):
    code = (
        "import sys; from maxtext.data.cache import usage; hold = usage.Hold(sys.argv[1]); "
        "print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": helpers.environment()}
    with subprocess.Popen([sys.executable, "-c", code, made], **pipes) as process:
        process.stdout.readline()
        assert "it is in use" in cache("remove", made.name).refusal()
        process.kill()
    cache("remove", made.name).succeeded()


def test_one_that_opens_a_cache_during_its_removal_waits_and_makes_it_again(
    keys, made, monkeypatch
):
    whole, remove, locking = helpers.content(made), storage.remove, threading.Event()
    flock, corpus = fcntl.flock, Documents(Setup(helpers.config(*keys)), "train")
    with ThreadPoolExecutor(1) as user:
        opening = []

        def noting(handle, kind):
            if kind == fcntl.LOCK_SH:
                locking.set()
            flock(handle, kind)

        def interrupted(path):
            if path == f"{made}/manifest.json":
                opening.append(user.submit(corpus.identity))
                assert locking.wait(30)
            remove(path)

        monkeypatch.setattr(fcntl, "flock", noting)
        monkeypatch.setattr(storage, "remove", interrupted)
        catalog.remove(str(made))
        assert opening[0].result()["documents"] == 20
    assert helpers.content(made) == whole and usage.is_in_use(str(made))


def test_a_disk_without_locks_serves_runs_and_refuses_removal(keys, made, cache, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    helpers.maxtext("prepare", "tokenizer_type=bytes", *keys).succeeded()
    assert "so it may be in use" in cache("remove", made.name).refusal()


def test_bad_data_leaves_no_cache(keys, root, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": 1}\n')
    with pytest.raises(UserError, match="expected text"):
        Documents(Setup(helpers.config(*keys)), "train").identity()
    assert os.listdir(root) == []


def test_the_stored_description_is_shown(root, cache):
    shutil.copytree(FIXTURES / "trained_tokenizer_v1", root / OLD)
    assert table(cache())[OLD[:8]].endswith("ready ? a tokenizer BPE of 260 /data/my.txt")
