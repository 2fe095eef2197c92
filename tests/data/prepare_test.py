"""The token cache: made once, by any number of processes, and again when its inputs change."""

import contextlib
import functools
import itertools
import os
import shlex
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import pytest

from maxtext.data.cache import prepare, token_cache
from maxtext.data.cache.recipe import Recipe
from maxtext.data.cache.team import Team
from maxtext.data.readers.documents import Reading
from maxtext.data.text.tokenizers import Tokenizer, TokenizerConfig
from maxtext.errors import UserError
from maxtext.io import storage
from maxtext.jobs import corpus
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
    return Recipe(storage.find(f"{tmp_path}/data"), Reading(), tokenizer)


def content(tokens):
    return bytes(tokens.read_tokens(0, tokens.tokens).tolist()).decode()


def parts_in(root):
    return {path.name: path.stat().st_ino for path in Path(root).glob("*/*-*.json")}


def together(recipe, root, places, timeout_seconds=float("inf")):
    """Prepares on a thread for each place. None gets far before all have begun."""
    begun = threading.Barrier(len(places))

    def host(place):
        wait = functools.cache(lambda: begun.wait(30))
        return prepare.prepare(recipe, root, place, lambda _: wait(), timeout_seconds)

    with ThreadPoolExecutor(len(places)) as hosts:
        return list(hosts.map(host, places))


@pytest.mark.parametrize("unit_bytes", [1, 10**9], ids=["a unit for each file", "one unit"])
def test_hosts_that_start_together_share_the_work(unit_bytes, recipe, tmp_path, monkeypatch):
    monkeypatch.setattr("maxtext.data.cache.recipe.UNIT_BYTES", unit_bytes)
    made, write_part = [], prepare.write_part
    monkeypatch.setattr(prepare, "write_part", lambda *a: made.append(a[1].name) or write_part(*a))
    results = together(recipe, f"{tmp_path}/cache", [Place(index, 2) for index in range(2)])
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


@pytest.mark.parametrize("sharers", [1, 2])
def test_the_estimate_is_divided_only_among_hosts_that_see_the_folder(
    sharers, recipe, tmp_path, monkeypatch
):
    def estimate(root, place):
        ticks = itertools.count()
        monkeypatch.setattr(prepare, "time", types.SimpleNamespace(monotonic=lambda: next(ticks)))
        with pytest.raises(prepare.TooSlow) as slow:
            prepare.prepare(recipe, root, place, lambda _: None, timeout_seconds=0)
        return slow.value.seconds

    alone, root = estimate(f"{tmp_path}/alone", Place()), f"{tmp_path}/cache"
    with contextlib.ExitStack() as others:
        for index in range(1, sharers):
            others.enter_context(Team(f"{recipe.folder(root)}/preparing", Place(index, 64)))
        assert estimate(root, Place(0, 64)) == pytest.approx(alone / sharers)


def test_the_processes_of_one_node_divide_a_cache_that_other_nodes_cannot_see(
    recipe, tmp_path, monkeypatch
):
    made, write_part = [], prepare.write_part

    def noting(folder, part, documents):
        made.append((threading.get_ident(), part.name))
        write_part(folder, part, documents)

    monkeypatch.setattr(prepare, "write_part", noting)
    caches = together(recipe, f"{tmp_path}/cache", [Place(index, 8) for index in (2, 3)])
    assert list(map(content, caches)) == ["".join(TEXTS)] * 2
    threads, names = zip(*made, strict=True)
    assert len(names) == len(set(names)) > 10
    assert abs(2 * threads.count(threads[0]) - len(threads)) <= 2


def test_a_connected_job_takes_its_place_from_jax_and_not_from_the_variables(monkeypatch):
    monkeypatch.setenv("JAX_PROCESS_ID", "1")
    monkeypatch.setenv("JAX_NUM_PROCESSES", "2")
    assert corpus.own_place() == Place(1, 2)
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(jax, "process_index", lambda: 5)
    monkeypatch.setattr(jax, "process_count", lambda: 8)
    assert corpus.own_place() == Place(5, 8)
