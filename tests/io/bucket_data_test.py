"""Rows from a bucket equal those from a disk, and come by few requests that are open together."""

import dataclasses
import itertools
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest
from array_record.python.array_record_module import ArrayRecordWriter

from maxtext.data.cache import prepare, team, token_cache, usage
from maxtext.data.cache.recipe import Recipe
from maxtext.data.datasets import token_stream
from maxtext.data.datasets.layout import RowLayout
from maxtext.data.datasets.teacher_rows import TeacherRows
from maxtext.data.datasets.token_stream import TokenStream
from maxtext.data.loader import Loader
from maxtext.data.readers.array_record_ranges import RangeReader
from maxtext.data.readers.documents import Reading
from maxtext.data.streaming import order
from maxtext.errors import UserError
from maxtext.io import storage
from maxtext.jobs.builders import data
from maxtext.jobs.pretrain import Pretraining
from maxtext.jobs.setup import Setup
from maxtext.jobs.sft import SupervisedFineTuning
from maxtext.runtime.cluster import Place
from tests import corpora, helpers
from tests import huggingface as hf

FIXTURES = Path(__file__).parents[1] / "fixtures"
# The fixtures hold these, in parts of 5,000.
DOCUMENTS = [[(i * j) % 1000 for j in range(1, 100 + 7 * i)] for i in range(40)]
LAYOUT = RowLayout(64, packing=False, shuffle_seed=0)
DELAY = 0.1  # Long enough for all requests that can be open together to be so.


def same(ours, theirs):
    jax.tree.map(np.testing.assert_array_equal, jax.device_get(ours), jax.device_get(theirs))


def rows_of(stream):
    return [[chain.tolist() for chain in stream.row(index)] for index in range(stream.count)]


def names(requests, method="GET"):
    return [request.name for request in requests if request.method == method]


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    monkeypatch.setattr(prepare, "PART_SIZE", 5000)
    source = corpora.write(tmp_path / "ids.jsonl", DOCUMENTS)
    return Recipe(storage.find(str(source)), Reading(), None)


def opened(recipe, root, place=Place()):  # noqa: B008
    return prepare.prepare(recipe, str(root), place, lambda _: None)


@pytest.fixture
def expected(recipe, tmp_path):
    return rows_of(TokenStream(opened(recipe, tmp_path / "local"), LAYOUT, 1))


def upload_fixture(name, recipe, bucket, tmp_path):
    """Puts a stored cache where the recipe looks for it, and returns its prefix."""
    shutil.copytree(FIXTURES / name, recipe.folder(f"{tmp_path}/upload"))
    bucket.upload(tmp_path / "upload")
    bucket.log()
    return recipe.folder("")[1:]


@pytest.mark.parametrize(
    ("job", "keys", "blocks", "limit"),
    [
        (Pretraining, [], 1000, 16),
        (Pretraining, ["grain_num_threads=6", "grain_worker_count=2"], 1000, 12),
        (Pretraining, [], 100, 16),
        (Pretraining, ["packing=False", "per_device_batch_size=3"], 1000, 16),
        (Pretraining, ["train_files={0}/a.jsonl,1;{0}/b.jsonl,2"], 1000, 16),
        (SupervisedFineTuning, ["use_sft=True"], 1000, 16),
    ],
    ids=["packed", "two workers", "blocks of documents", "unpacked", "a mixture", "examples"],
)
def test_a_loader_keeps_as_many_requests_open_as_its_keys_say(
    job, keys, blocks, limit, strict_bucket, tmp_path, monkeypatch
):
    monkeypatch.setattr(token_stream, "MAX_BLOCKS", blocks)
    monkeypatch.setattr(prepare, "PART_SIZE", 10_000)
    for first, name in enumerate("ab"):
        rows = [{"tokens": [first, *range(i, i + 5 + i % 9)]} for i in range(200)]
        hf.write_rows(tmp_path / f"{name}.jsonl", rows)

    def loader(root):
        config = helpers.config(
            *("dataset_type=files", f"train_files={tmp_path}/a.jsonl", f"data_cache_dir={root}"),
            *("max_target_length=64", "per_device_batch_size=1", "grain_num_threads=16"),
            *(key.format(tmp_path) for key in keys),
        )
        return job().loader(Setup(config), "train", helpers.mesh(fsdp=8))

    local, remote = loader(tmp_path / "cache"), loader(strict_bucket.root)
    assert remote.rows.identity() == local.rows.identity() and local.requests == 1
    strict_bucket.set_rules(delay=DELAY)
    strict_bucket.log()
    same(list(remote.batches(3, 2)), list(local.batches(3, 2)))
    requests, most_open = strict_bucket.log()
    assert most_open == limit
    pieces = sum(len(local.rows.row(3 + index)) for index in range(2 * local.batch_size))
    assert len(requests) <= pieces + 3  # A few blocks lie in two parts.


def test_stored_logits_in_a_bucket_get_requests_whatever_the_cache_is(strict_bucket):
    config = helpers.config(f"offline_data_dir={strict_bucket.root}/a", "grain_num_threads=7")
    assert data.open_requests(config) == 7


def test_a_loader_that_is_closed_early_makes_no_more_requests(strict_bucket, recipe):
    stream = TokenStream(opened(recipe, strict_bucket.root), LAYOUT, 100)
    strict_bucket.set_rules(delay=DELAY)
    strict_bucket.log()
    batches = Loader(stream, 8, 64, helpers.mesh(), requests=4).batches(0, 100)
    next(batches)
    batches.close()
    assert len(strict_bucket.log()[0]) <= 8 + 2 * 4


def test_opening_asks_for_all_parts_together_and_lists_none(strict_bucket, recipe, monkeypatch):
    monkeypatch.setattr(prepare, "PART_SIZE", 1)
    opened(recipe, strict_bucket.root)
    strict_bucket.set_rules(delay=DELAY)
    strict_bucket.log()
    TokenStream(opened(recipe, strict_bucket.root), LAYOUT, 1)
    requests, most_open = strict_bucket.log()
    of_parts = [name for name in names(requests) if "manifest.json" not in name]
    assert {name.rpartition(".")[2] for name in of_parts} == {"crc", "tokens"}
    assert len(of_parts) == len(set(of_parts)) and most_open >= len(DOCUMENTS)


@pytest.mark.parametrize("stored", ["token_cache_v1", "token_cache_v2"])
def test_many_parts_take_one_request_each_once_and_then_a_summary(
    stored, strict_bucket, recipe, expected, tmp_path, monkeypatch
):
    monkeypatch.setattr(token_cache, "MANY_PARTS", 2)
    prefix = upload_fixture(stored, recipe, strict_bucket, tmp_path)
    parts = [name for name in strict_bucket.names() if name.endswith(".tokens")]

    def start(place, layout=LAYOUT):
        strict_bucket.log()
        stream = TokenStream(opened(recipe, strict_bucket.root, place), layout, 1)
        requests = strict_bucket.log()[0]
        of_parts = [name for name in names(requests) if name.startswith(f"{prefix}/0")]
        return stream, sorted(of_parts), len(set(names(requests, "POST")))

    assert start(Place(1, 2))[1:] == (parts, 0)
    assert start(Place(0, 2))[1:] == (parts, 1)
    stream, *requests = start(Place(1, 2))
    assert requests == [[], 0] and rows_of(stream) == expected
    assert start(Place(), dataclasses.replace(LAYOUT, shuffle_seed=1))[1:] == ([], 0)
    for other in {"length": 65}, {"truncate": True}, {"packing": True}:
        assert start(Place(), dataclasses.replace(LAYOUT, **other))[1:] == (parts, 1)


def test_a_stored_summary_opens_and_a_damaged_one_is_made_again(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(token_cache, "MANY_PARTS", 2)
    monkeypatch.setattr(token_stream, "MAX_BLOCKS", 16)
    folder = Path(shutil.copytree(FIXTURES / "token_cache_v2", recipe.folder(str(tmp_path))))
    expected = rows_of(TokenStream(opened(recipe, tmp_path), LAYOUT, 1))
    shutil.rmtree(folder / "summaries")
    shutil.copytree(FIXTURES / "token_cache_summary_v1", folder / "summaries")
    with monkeypatch.context() as patch:
        patch.delattr(token_cache.TokenCache, "all_lengths")
        assert rows_of(TokenStream(opened(recipe, tmp_path), LAYOUT, 1)) == expected
    (path,) = (folder / "summaries").iterdir()
    whole = path.read_bytes()
    for at in range(0, len(whole), 23):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        assert rows_of(TokenStream(opened(recipe, tmp_path), LAYOUT, 1)) == expected


def test_a_cache_that_is_read_only_opens_without_a_summary(
    strict_bucket, recipe, expected, tmp_path, monkeypatch
):
    monkeypatch.setattr(token_cache, "MANY_PARTS", 2)
    monkeypatch.setattr(token_cache.log, "warning", (warnings := []).append)
    upload_fixture("token_cache_v1", recipe, strict_bucket, tmp_path)
    strict_bucket.set_rules(forbidden=["POST"])
    assert rows_of(TokenStream(opened(recipe, strict_bucket.root), LAYOUT, 1)) == expected
    assert ["summary cannot be stored" in warning for warning in warnings] == [True]


@pytest.mark.parametrize("many", [2, 100], ids=["many parts", "few parts"])
@pytest.mark.parametrize("damage", ["deleted", "cut short", "a length", "a token"])
def test_damage_in_a_bucket_is_mended(
    damage, many, strict_bucket, recipe, expected, tmp_path, monkeypatch
):
    monkeypatch.setattr(token_cache, "MANY_PARTS", many)
    shutil.copytree(FIXTURES / "token_cache_v2", folder := recipe.folder(f"{tmp_path}/upload"))
    whole = (path := Path(folder, "00000-00001.tokens")).read_bytes()
    at = {"a length": len(whole) - 8}.get(damage, 100)
    path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
    if damage == "cut short":
        os.truncate(path, 5)
    elif damage == "deleted":
        path.unlink()
    strict_bucket.upload(tmp_path / "upload")
    strict_bucket.set_rules(write_seconds=0)
    assert rows_of(TokenStream(opened(recipe, strict_bucket.root), LAYOUT, 1)) == expected
    assert strict_bucket.get(str(path.relative_to(tmp_path / "upload"))) == whole


def test_wrong_lengths_that_add_up_stop_the_run_that_has_their_summary(
    strict_bucket, recipe, expected, tmp_path, monkeypatch
):
    monkeypatch.setattr(token_cache, "MANY_PARTS", 2)
    strict_bucket.set_rules(write_seconds=0)
    name = upload_fixture("token_cache_v2", recipe, strict_bucket, tmp_path) + "/00000-00001.tokens"
    whole = strict_bucket.get(name)
    strict_bucket.put(name, whole[:-8] + whole[-4:] + whole[-8:-4])
    TokenStream(opened(recipe, strict_bucket.root), LAYOUT, 1)
    with pytest.raises(UserError, match="It is mended; run the command again"):
        rows_of(TokenStream(opened(recipe, strict_bucket.root), LAYOUT, 1))
    assert rows_of(TokenStream(opened(recipe, strict_bucket.root), LAYOUT, 1)) == expected


def on_threads(work, places):
    with ThreadPoolExecutor(len(places)) as hosts:
        return list(hosts.map(work, places))


def written_once(bucket):
    """Returns the names that were written since the last look, of which none may be repeated."""
    written = names(bucket.log()[0], "POST")
    assert len(written) == len(set(written))
    return sorted(name for name in written if "_stage_" not in name)


@pytest.mark.parametrize("indices", [[0, 1, 2, 3], [1, 3]], ids=["all", "two never come"])
@pytest.mark.parametrize("files", [1, 10], ids=["one unit", "ten units"])
def test_hosts_that_prepare_together_write_each_name_once(
    files, indices, strict_bucket, tmp_path, monkeypatch
):
    monkeypatch.setattr(prepare, "PART_SIZE", 700)
    monkeypatch.setattr("maxtext.data.cache.recipe.UNIT_BYTES", 1)
    monkeypatch.setattr(team, "ARRIVAL_SECONDS", 60 if len(indices) == 4 else 1)
    for index in range(files):
        corpora.write(tmp_path / f"data/{index}.jsonl", DOCUMENTS[index::files])
    recipe = Recipe(storage.find(f"{tmp_path}/data"), Reading(), None)
    places = [Place(index, 4) for index in indices]
    caches = on_threads(lambda place: opened(recipe, strict_bucket.root, place), places)
    assert written_once(strict_bucket) == strict_bucket.names()
    alone = opened(recipe, tmp_path / "alone")
    assert {cache.digest for cache in caches} == {alone.digest}
    for name, content in helpers.content(tmp_path / "alone").items():
        assert strict_bucket.get(str(name)) == content


def test_a_host_that_died_at_its_work_is_waited_for_no_longer_than_its_life(
    strict_bucket, recipe, monkeypatch
):
    monkeypatch.setattr(team, "LIFE_SECONDS", 1)
    team.Team(f"{recipe.folder(strict_bucket.root)}/preparing", Place(0, 2))._announce()
    assert opened(recipe, strict_bucket.root, Place(1, 2)).documents == len(DOCUMENTS)
    written_once(strict_bucket)


@pytest.mark.parametrize("stored", ["token_cache_v1", "token_cache_v2"])
def test_hosts_that_mend_together_write_each_name_once(
    stored, strict_bucket, recipe, expected, tmp_path
):
    strict_bucket.set_rules(write_seconds=0)
    lost = upload_fixture(stored, recipe, strict_bucket, tmp_path) + "/00000-00001.tokens"
    strict_bucket.delete(lost)

    def host(place):
        return rows_of(TokenStream(opened(recipe, strict_bucket.root, place), LAYOUT, 1))

    assert on_threads(host, [Place(index, 3) for index in range(3)]) == [expected] * 3
    assert lost in written_once(strict_bucket)
    assert sum(name.endswith(".crc") for name in strict_bucket.names()) == 3


@pytest.mark.parametrize(
    ("options", "count", "size"),
    [
        ("group_size:1", 5, 100_000),
        ("group_size:3,brotli", 7, 40_000),
        ("group_size:1,snappy", 3, 10),
        ("group_size:1,uncompressed", 20_000, 1),  # Its footer spans blocks.
        ("group_size:1", 0, 0),
    ],
)
def test_array_records_are_read_by_ranges(options, count, size, strict_bucket, tmp_path):
    rng, writer = np.random.default_rng(0), ArrayRecordWriter(str(tmp_path / "a"), options)
    records = [rng.bytes(size) for _ in range(count)]
    for record in records:
        writer.write(record)
    writer.close()
    strict_bucket.upload(tmp_path)
    reader = RangeReader(*storage.find(f"{strict_bucket.root}/a"))
    assert reader.num_records() == count
    for index in [*range(count)[:4], *range(count)[-2:]]:
        strict_bucket.log()
        assert reader.read([index]) == [records[index]]
        ((request,), _) = strict_bucket.log()
        assert request.size < 3 * size + 200


def test_damage_to_an_array_record_file_in_a_bucket_is_found(strict_bucket, tmp_path):
    writer = ArrayRecordWriter(str(tmp_path / "a"), "group_size:1")
    writer.write(record := bytes(range(200)))
    writer.close()
    whole, refused = (tmp_path / "a").read_bytes(), 0
    last = len(whole) - 2**16
    flips = itertools.chain(range(64, 450, 9), range(last, last + 111, 3))
    damaged = [whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :] for at in flips]
    for index, content in enumerate([*damaged, whole[:-1], whole[:last], b""]):
        strict_bucket.put(str(index), content)
        try:
            reader = RangeReader(*storage.find(f"{strict_bucket.root}/{index}"))
            assert reader.read([0]) == [record]
        except RuntimeError:
            refused += 1
    assert refused > len(damaged) * 0.8  # The rest is padding.


def test_stored_logits_are_read_row_by_row_and_together(strict_bucket):
    local = FIXTURES / "teacher_logits_v2"
    manifest = json.loads((local / "teacher_logits.json").read_text())
    length, vocabulary = manifest["max_target_length"], manifest["vocab_size"]
    strict_bucket.upload(local)

    def batches(folder, requests):
        rows = TeacherRows(folder, length, vocabulary, None, 100, 0)
        strict_bucket.log()
        return list(Loader(rows, 8, length, helpers.mesh(fsdp=8), 1, requests).batches(0, 2))

    expected = batches(str(local), 1)
    strict_bucket.set_rules(delay=DELAY)
    same(batches(strict_bucket.root, 6), expected)
    requests, most_open = strict_bucket.log()
    parts = len(list(local.glob("*.array_record")))
    assert most_open == 6 and len(requests) == 16 + parts - 1


@pytest.mark.parametrize("scheme", ["gs", "s3"])
def test_a_stream_from_a_bucket_has_the_rows_of_one_from_a_disk(
    scheme, new_bucket, tmp_path, monkeypatch
):
    monkeypatch.setattr(order, "PIECE_SIZE", 2000)
    path, bucket = corpora.write(tmp_path / "data/a.jsonl", corpora.texts(100)), new_bucket(scheme)
    bucket.upload(tmp_path)

    def streamed(root, *keys):
        places = f"train_files={root}/data", f"data_cache_dir={root}/cache"
        config = helpers.config("dataset_type=files", "stream_data=True", *places, *keys)
        with usage.scope():
            rows = Pretraining().dataset(Setup(config), "train", 1)
            yield [chain.tolist() for chain in rows.row(0)]
            yield [chain.tolist() for index in range(300) for chain in rows.row(index)]

    assert list(streamed(bucket.root)) == list(streamed(tmp_path))
    assert sum(name.endswith(".piece") for name in bucket.names()) > 4
    next(changing := streamed(bucket.root, "add_eos=False"))
    bucket.put("data/a.jsonl", path.read_bytes().replace(b"cat", b"dog"))
    with pytest.raises(UserError, match=f"{bucket.root}/data/a.jsonl has changed"):
        next(changing)
