"""Streamed rows are a function of the files and the seed, wherever a run starts."""

import collections
import contextlib
import itertools
import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import hypothesis
import pytest
from hypothesis import strategies as st

from maxtext.data.cache import usage
from maxtext.data.streaming import order, pieces, reading
from maxtext.data.streaming.piece_cache import PieceCache
from maxtext.errors import UserError
from maxtext.io import storage
from maxtext.jobs.pretrain import Pretraining
from maxtext.jobs.setup import Setup
from tests import corpora, helpers

KINDS = "jsonl", "parquet", "csv", "tfrecord", "arrow", "array_record"


@pytest.fixture(scope="module", autouse=True)
def small_pieces():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(order, "UNIT_BYTES", 500)
        patch.setattr(order, "PIECE_SIZE", 400)
        patch.setattr(reading, "PAUSES", (0, 0))
        yield


def write_corpus(folder, counts=(30, 2, 1, 17, 40, 9)):
    """Returns the texts. Each starts with the numbers of its file and of its place there."""
    written = []
    for number, (count, kind) in enumerate(zip(counts, itertools.cycle(KINDS))):
        texts = [f"{number}:{text}" for text in corpora.texts(count, longest=12, seed=number)]
        corpora.write(folder / f"{number}.{kind}", texts, kind)
        written += texts
    return written


def keys(folder, *more):
    places = f"train_files={folder}/data", f"data_cache_dir={folder}/cache"
    return ["dataset_type=files", "stream_data=True", "stream_window=3", *places, *more]


@contextlib.contextmanager
def opened(*arguments):
    with usage.scope():
        yield Pretraining().loader(Setup(helpers.config(*arguments)), "train", helpers.mesh())


def read(loader, position=0):
    """Returns the rows from a position on, and the bookmarks that a save there would store."""
    rows, marks = [], []
    while loader.batches_left(at := position + len(rows)):
        marks.append(json.loads(json.dumps(loader.bookmarks(at))))
        rows.append([chain.tolist() for chain in loader.rows.row(at)])
    return rows, marks


def rows_of(*arguments):
    with opened(*arguments) as loader:
        return read(loader)[0]


def pairs(chains):
    return collections.Counter(pair for chain in chains for pair in itertools.pairwise(chain))


@pytest.fixture
def tokenised(monkeypatch):
    """The documents that the tokenizer has been given."""
    seen, encode = [], pieces.StreamRecipe.tokenised

    def counting(self, items):
        seen.extend(items)
        return encode(self, items)

    monkeypatch.setattr(pieces.StreamRecipe, "tokenised", counting)
    return seen


@hypothesis.settings(max_examples=15)
@hypothesis.given(
    counts=st.lists(st.integers(1, 25), min_size=1, max_size=7),
    window=st.integers(1, 4),
    options=st.sampled_from(["packing=True", "packing=False", "enable_data_shuffling=False"]),
    share=st.floats(0, 0.99),
)
def test_each_epoch_has_every_target_once_and_any_row_can_be_the_first(
    tmp_path_factory, counts, window, options, share
):
    folder = tmp_path_factory.mktemp("stream")
    documents = [[254, *text.encode(), 255] for text in write_corpus(folder / "data", counts)]
    arguments = keys(folder, f"stream_window={window}", options, "num_epoch=2")
    with opened(*arguments) as loader:
        rows, marks = read(loader)
    assert pairs(chain for row in rows for chain in row) == pairs(documents * 2)
    assert all(0 < sum(len(chain) - 1 for chain in row) <= 32 for row in rows)
    shutil.rmtree(folder / "cache")
    with opened(*arguments) as loader:
        loader.go_to(marks[position := int(share * len(rows))])
        assert read(loader, position)[0] == rows[position:]


def test_the_order_follows_the_seed_and_mixes_the_files(tmp_path):
    texts = write_corpus(tmp_path / "data")
    whole = keys(tmp_path, "packing=False", "max_target_length=128")

    def order_of(*more):
        return [bytes(chain[1:-1]).decode() for (chain,) in rows_of(*whole, *more)]

    first, second = (both := order_of("num_epoch=2"))[: len(texts)], both[len(texts) :]
    assert first == order_of("grain_worker_count=3", "stream_cache_gb=0")
    assert len({tuple(own) for own in (texts, first, second, order_of("data_shuffle_seed=1"))}) == 4
    assert len({text[0] for text in first[:9]}) >= 3
    assert order_of("enable_data_shuffling=False") == texts


def test_a_mixture_resumes_without_tokenising_what_came_before(tmp_path, tokenised):
    write_corpus(tmp_path / "a", [60] * 3)
    corpora.write(tmp_path / "b/a.jsonl", ["zzzzzzzzzzzzzzzzzzzzzzzzzzzzzz"] * 50)
    arguments = keys(tmp_path, f"train_files={tmp_path}/a,0.75;{tmp_path}/b,0.25")
    with opened(*arguments) as loader:
        rows, marks = read(loader)
    of_b = [any(ord("z") in chain for chain in row) for row in rows]
    assert all(sum(of_b[i : i + 4]) == 1 for i in range(len(rows) - 3))
    assert sum(len(chain) - 1 for row in itertools.compress(rows, of_b) for chain in row) == 50 * 31
    shutil.rmtree(tmp_path / "cache")
    before, position = len(tokenised), len(rows) - 5
    with opened(*arguments) as loader:
        loader.go_to(marks[position])
        assert read(loader, position)[0] == rows[position:]
    assert len(tokenised) - before < before / 3


def test_the_cache_serves_later_runs_within_its_limit_and_may_be_damaged(tmp_path, tokenised):
    texts = write_corpus(tmp_path / "data")
    rows, files = rows_of(*keys(tmp_path)), sorted(tmp_path.glob("cache/*/*.piece"))
    assert rows_of(*keys(tmp_path)) == rows
    assert len(tokenised) == len(texts)
    files[0].write_bytes(files[1].read_bytes())
    content = files[2].read_bytes()
    files[2].write_bytes(content[:250] + bytes([content[250] ^ 1]) + content[251:])
    assert rows_of(*keys(tmp_path)) == rows
    assert len(texts) < len(tokenised) < len(texts) + 12
    assert rows_of(*keys(tmp_path, "stream_cache_gb=0.00001")) == rows
    assert 5_000 < sum(path.stat().st_size for path in tmp_path.glob("cache/*/*.piece")) <= 10_000
    place = f"data_cache_dir={tmp_path}/cache"
    assert "streamed" in helpers.maxtext("cache", place).succeeded().out
    helpers.maxtext("cache", "remove", files[0].parent.name, place).succeeded()
    assert not files[0].parent.exists()


@pytest.mark.parametrize("lanes", [1, 4])
def test_hosts_tokenise_each_piece_once_and_stand_in_for_one_that_is_late(
    tmp_path, tokenised, monkeypatch, lanes
):
    write_corpus(tmp_path / "data", [30] * 4)
    with opened(*keys(tmp_path)) as loader:
        recipe = next(iter(loader.rows.positions(0)))._pieces._recipe
    in_step = threading.Barrier(2)

    def host(rank, folder, meet=in_step.wait):
        own = pieces.Pieces(recipe, PieceCache(f"{tmp_path}/{folder}", 0, rank, 2), 256)
        with contextlib.closing(own):
            for piece in range(6):
                window = own.of_window([order.Lane(unit, piece) for unit in range(lanes)])
                yield [(x.tokens.tolist(), len(x.lengths)) for x in window]
                meet()

    with ThreadPoolExecutor(2) as hosts:
        first, second = hosts.map(list, [host(0, "shared"), host(1, "shared")])
    assert first == second
    assert len(tokenised) == sum(count for window in first for _, count in window)
    assert len(list(tmp_path.glob("shared/*.piece"))) < 6 * lanes
    monkeypatch.setattr(pieces, "PATIENCE_SECONDS", 0)
    assert list(host(0, "alone", meet=lambda: None)) == first


def test_a_read_that_fails_is_tried_again(tmp_path, monkeypatch):
    write_corpus(tmp_path / "data")
    rows = rows_of(*keys(tmp_path, "stream_cache_gb=0"))
    calls, is_unchanged = collections.Counter(), storage.File.is_unchanged

    def failing_at_times(file):
        calls[file] += 1
        if calls[file] in (2, 3):
            raise ConnectionResetError
        return is_unchanged(file)

    monkeypatch.setattr(storage.File, "is_unchanged", failing_at_times)
    assert rows_of(*keys(tmp_path)) == rows


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["", " "], "has no document to train on: 2 are empty"),
        ([[1, 2, 300]], "a.jsonl holds token id 300, and vocab_size=256"),
        (["a", 7], "a.jsonl, line 2: expected text"),
    ],
)
def test_bad_data_is_named(values, message, tmp_path):
    corpora.write(tmp_path / "data/a.jsonl", values)
    with pytest.raises(UserError, match=message):
        rows_of(*keys(tmp_path, "num_epoch=1000000"))


def test_a_run_saves_and_stops_at_a_lost_file_and_then_goes_on_to_the_end(tmp_path, monkeypatch):
    write_corpus(tmp_path / "data", [24] * 4)
    arguments = keys(tmp_path, "steps=100", "stream_window=1", "stream_cache_gb=0")
    whole, run = helpers.Run(tmp_path, "whole").train(*arguments), helpers.Run(tmp_path)
    last = len(whole.values()) - 1
    assert f"The data ran out after step {last}" in whole.log
    assert whole.saved_steps()[-1] == last
    victim = sorted(tmp_path.glob("data/*"))[order.Order(4, 1, 1, 0).start().lanes[0].unit - 1]
    make = pieces.Pieces._make

    def after_losing_it(self, lane):
        with contextlib.suppress(FileNotFoundError):
            victim.rename(tmp_path / "away")
        return make(self, lane)

    with monkeypatch.context() as patch:
        patch.setattr(pieces.Pieces, "_make", after_losing_it)
        assert f"{victim} cannot be read" in run.attempt(*arguments).refusal()
    assert 0 < run.saved_steps()[-1] == len(run.values()) - 1 < last
    assert "1 of the files of" in run.attempt(*arguments).refusal()
    shutil.copy(tmp_path / "away", victim)
    assert f"({victim} has changed, or is new)" in run.attempt(*arguments).refusal()
    assert run.train(*arguments, "stream_changed_files=True").values() == whole.values()
    assert "The data ran out" in run.train(*arguments).log


def test_a_file_that_changes_while_it_is_read_is_named(tmp_path):
    path = corpora.write(tmp_path / "data/a.jsonl", corpora.texts(100))
    with opened(*keys(tmp_path)) as loader:
        loader.rows.row(0)
        os.utime(path, (1, 1))
        with pytest.raises(UserError, match=f"{path} has changed since the run began"):
            read(loader)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train eval_fraction=0.1", "name them in eval_files"),
        ("train steps=-1", "set steps"),
        ("sft", "is for documents"),
        ("prepare", "tokenises only while a run trains"),
    ],
)
def test_refusals(command, message, tmp_path):
    name, *more = command.split()
    arguments = helpers.Run(tmp_path).arguments(*keys(tmp_path, *more))
    assert message in helpers.maxtext(name, *arguments).refusal()
