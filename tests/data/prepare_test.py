"""The token cache: made once, by any number of processes, and again when its inputs change."""

import os
import shlex
import threading
import time
from pathlib import Path

import pytest

from maxtext.data.cache import prepare, token_cache
from maxtext.data.readers.documents import Reading
from maxtext.data.text.tokenizers import Tokenizer, TokenizerConfig
from maxtext.errors import UserError
from maxtext.io import storage
from maxtext.jobs.corpus import Documents
from maxtext.jobs.setup import Setup
from maxtext.runtime.cluster import Place
from tests import corpora, helpers

TEXTS = corpora.texts(120)
BYTES = ["dataset_type=files", "tokenizer_type=bytes"]


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    monkeypatch.setattr(prepare, "PART_SIZE", 1000)
    for index in range(4):
        corpora.write(tmp_path / f"data/{index}.jsonl", TEXTS[30 * index :][:30])
    tokenizer = Tokenizer(TokenizerConfig("bytes", add_bos=False, add_eos=False))
    return prepare.Recipe(storage.find(f"{tmp_path}/data"), Reading(), tokenizer)


def content(tokens):
    return bytes(tokens.read_tokens(0, tokens.tokens).tolist()).decode()


def parts_in(root):
    return {path.name: path.stat().st_ino for path in Path(root).glob("*/*-*.json")}


@pytest.mark.parametrize("unit_bytes", [1, 10**9], ids=["a unit for each file", "one unit"])
def test_hosts_that_start_together_share_the_work(unit_bytes, recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(prepare, "UNIT_BYTES", unit_bytes)
    made, write_part = [], prepare.write_part
    monkeypatch.setattr(prepare, "write_part", lambda *a: made.append(a[1].name) or write_part(*a))
    together, make_unit, results = threading.Barrier(2), prepare._Preparation._make_unit, []

    def in_step(*arguments):  # As hosts of one speed are.
        together.wait(30)
        return make_unit(*arguments)

    def host(index):
        results.append(
            prepare.prepare(recipe, f"{tmp_path}/cache", Place(index, 2), lambda _: None)
        )

    monkeypatch.setattr(prepare._Preparation, "_make_unit", in_step)
    hosts = [threading.Thread(target=host, args=[index]) for index in range(2)]
    for action in threading.Thread.start, threading.Thread.join:
        list(map(action, hosts))
    assert list(map(content, results)) == ["".join(TEXTS)] * 2
    assert len(made) == len(set(made)) > 10


def test_a_host_does_the_share_of_one_that_never_came(recipe, tmp_path):
    shown = []
    assert content(prepare.prepare(recipe, str(tmp_path), Place(1, 3), shown.append)) == "".join(
        TEXTS
    )
    assert shown[-1] == pytest.approx(1)


def test_a_killed_preparation_keeps_its_parts_and_two_runs_can_finish_it(tmp_path):
    line = '{"text": "' + "some words " * 400 + '"}\n'
    (tmp_path / "big.jsonl").write_text(line * 30_000)
    root = tmp_path / "cache"
    arguments = "prepare", *BYTES, f"train_files={tmp_path}/big.jsonl", f"data_cache_dir={root}"
    first = helpers.start(*arguments)
    while not parts_in(root) and first.poll() is None:
        time.sleep(0.002)
    first.kill()
    helpers.finish(first)
    kept = parts_in(root)
    assert kept
    assert not list(root.glob("*/manifest.json"))
    for process in [helpers.start(*arguments) for _ in range(2)]:
        assert "30,000 documents, 132,060,000 tokens" in helpers.finish(process).succeeded().log
    assert kept.items() < parts_in(root).items()


def test_the_cache_is_reused_until_an_input_changes(tmp_path):
    path, root = corpora.write(tmp_path / "data/a.jsonl", ["one", "", "two"]), tmp_path / "cache"

    def caches(*extra):
        arguments = *BYTES, f"train_files={path}", f"data_cache_dir={root}", *extra
        caches.log = helpers.maxtext("prepare", *arguments).succeeded().log
        return len(os.listdir(root))

    assert caches() == caches("max_target_length=7", "data_shuffle_seed=3") == 1
    assert "2 documents, 10 tokens" in caches.log
    assert "1 empty documents skipped" in caches.log
    assert caches("add_bos=False") == 2
    assert caches("max_documents=1") == 3
    assert "1 documents, 5 tokens" in caches.log
    written = path.stat().st_mtime_ns
    os.utime(corpora.write(path, ["one", "", "six"]), ns=(written, written))
    assert caches() == 4
    assert os.listdir(path.parent) == ["a.jsonl"]


def test_a_job_stops_for_a_slow_corpus_and_prints_a_command_that_works(recipe, tmp_path):
    keys = *BYTES, f"train_files={tmp_path}/data/*", "hf_access_token=hf_secret", "add_eos=False"
    config = helpers.config(*keys, f"data_cache_dir={tmp_path}/my cache")
    with pytest.raises(UserError, match=r"would take about .* max_documents=N") as error:
        Documents(Setup(config), "train").open(timeout_seconds=0)
    command = str(error.value).splitlines()[-1]
    assert "hf_secret" not in command
    helpers.maxtext(*shlex.split(command)[1:]).succeeded()
    assert Documents(Setup(config), "train").open(timeout_seconds=0)[0][1].cache.documents == 120


def test_a_damaged_cache_is_named(recipe, tmp_path):
    folder = prepare.prepare(recipe, str(tmp_path), Place(), lambda _: None).folder
    os.truncate(f"{folder}/00000-00001.tokens", 5)
    with pytest.raises(UserError, match=r"is damaged \(00000-00001.tokens\)"):
        token_cache.TokenCache(folder)
