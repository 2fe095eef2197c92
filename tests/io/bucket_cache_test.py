"""In a bucket, leases keep a cache from being removed while it is used."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from maxtext.data.cache import leases, usage
from maxtext.jobs.corpus import Documents
from maxtext.jobs.setup import Setup
from tests import corpora, helpers


@pytest.fixture
def open_corpus(strict_bucket, tmp_path):
    strict_bucket.set_rules(write_seconds=0)
    path = corpora.write(tmp_path / "a.jsonl", corpora.texts(50))

    def make(root=strict_bucket.root):
        keys = "dataset_type=files", f"train_files={path}", f"data_cache_dir={root}"
        corpus = Documents(Setup(helpers.config(*keys, "eval_fraction=0.2")), "eval")
        return [[chain.tolist() for chain in corpus.row(i)] for i in range(corpus.count)]

    return make


@pytest.fixture
def name(open_corpus, strict_bucket, tmp_path):
    with usage.scope():
        assert open_corpus() == open_corpus(tmp_path / "local")
    return strict_bucket.names()[0].partition("/")[0]


@pytest.fixture
def cache(strict_bucket):
    return lambda *words: helpers.maxtext("cache", *words, f"data_cache_dir={strict_bucket.root}")


def test_a_cache_is_kept_while_it_is_used(name, open_corpus, cache, strict_bucket):
    strict_bucket.put(f"{name}/notes.txt", b"mine")
    with usage.scope():
        open_corpus()
        assert "ready  in use" in cache().succeeded().out
        assert "it is in use" in cache("remove", name).refusal()
    assert "ready  20" in cache().succeeded().out
    cache("remove", name[:8]).succeeded()
    assert strict_bucket.names() == [f"{name}/notes.txt"]


@pytest.mark.parametrize(("lives", "status"), [(0.5, 2), (1.01, 0)])
def test_the_lease_of_a_killed_process_ends(lives, status, name, cache, strict_bucket):
    at = int((time.time() - lives * leases.LIFE_SECONDS) * 1e9)
    strict_bucket.put(f"{name}/leases/using_0_at_{at}", b"")
    assert cache("remove", name).status == status
    assert bool(strict_bucket.names()) == bool(status)


def test_a_lease_is_renewed(strict_bucket, monkeypatch):
    monkeypatch.setattr(leases, "LIFE_SECONDS", 0.1)
    with leases.using(strict_bucket.root, is_first=False):
        first = set(strict_bucket.names())
        while first & set(strict_bucket.names()):
            time.sleep(0.02)
        assert strict_bucket.names()
    assert not strict_bucket.names()


def test_a_user_waits_for_a_removal(name, strict_bucket, monkeypatch):
    monkeypatch.setattr(leases, "_PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(leases.log, "warning", lambda *words: said.append(words))
    folder, said = f"{strict_bucket.root}/{name}", []
    with ThreadPoolExecutor(1) as user:
        with usage.alone(folder):
            hold = user.submit(usage.Hold, folder)
            while not (said or hold.done()):
                time.sleep(0.01)
            assert not hold.done()
        assert usage.is_in_use(folder)
        hold.result().release()


def test_a_reader_that_may_not_write_is_told_that_it_is_unseen(
    name, open_corpus, strict_bucket, monkeypatch
):
    monkeypatch.setattr(leases.log, "warning", (warnings := []).append)
    strict_bucket.set_rules(forbidden=["POST"])
    with usage.scope():
        assert open_corpus()
    assert ["cannot be marked as in use" in warning for warning in warnings] == [True]
