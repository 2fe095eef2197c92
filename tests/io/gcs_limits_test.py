"""`storage` under the limits of the real Google Cloud Storage: rights, rates and real folders."""

import asyncio
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

from maxtext import errors
from maxtext.checkpoints.directory import CheckpointDirectory
from maxtext.errors import UserError
from maxtext.io import buckets, storage


@pytest.fixture
def with_folders(strict_bucket, monkeypatch):
    """A bucket with a hierarchical namespace, behind gcsfs's default client."""
    from tests.io import hierarchical  # gcsfs reads the environment on import.

    hierarchical.install(monkeypatch.setattr)
    client = hierarchical.ExtendedGcsFileSystem(
        token="anon", use_listings_cache=False, skip_instance_cache=True
    )
    monkeypatch.setitem(vars(buckets.GCS), "client", client)
    strict_bucket.set_rules(hierarchical=True)
    return strict_bucket


def test_an_interrupted_save_is_set_aside_in_a_hierarchical_namespace(with_folders):
    bucket = with_folders
    directory = CheckpointDirectory(f"{bucket.root}/team/run/checkpoints")
    bucket.put("team/run/checkpoints/5/items/a", b"first")
    with pytest.raises(OSError, match="HNS rename failed: 400 The parent folder does not exist"):
        buckets.GCS.client.mv(f"{directory.folder}/5", f"{bucket.root}/team/run/set_aside/5")
    bucket.set_rules(prefix="team/")
    assert directory.set_aside(5) == f"{bucket.root}/team/run/set_aside/5"
    assert directory.steps() == []
    bucket.put("team/run/checkpoints/5/items/b", b"second")
    directory.set_aside(5)
    bucket.set_rules(prefix="")
    assert bucket.names() == ["team/run/set_aside/5.1/items/b", "team/run/set_aside/5/items/a"]


def test_folders_that_outlast_their_objects_are_no_checkpoints_and_no_files(with_folders):
    bucket, directory = with_folders, CheckpointDirectory(f"{with_folders.root}/run")
    for name in "1/items/a", "2/commit_success.txt", "3/_CHECKPOINT_METADATA":
        bucket.put(f"run/{name}", b"x")
    storage.remove(f"{directory.folder}/1/items/a")
    assert "run/1/items/" in bucket.folders()
    assert sorted(storage.children(directory.folder)) == ["1", "2", "3"]
    assert directory.steps() == [3, 2]
    assert storage.find(f"{directory.folder}/1") == storage.find(f"{directory.folder}/1/*") == []
    assert [file.size for file in storage.find(f"{directory.folder}/*/*")] == [1, 1]


def test_credentials_for_one_prefix_can_write_there_and_nowhere_else(strict_bucket):
    strict_bucket.set_rules(prefix="team/")
    storage.require_writable(f"{strict_bucket.root}/team/run", "key")
    with pytest.raises(UserError, match=r"key: cannot write to gs://.*/other .*Permission denied"):
        storage.require_writable(f"{strict_bucket.root}/other", "key")
    strict_bucket.set_rules(prefix="")
    assert strict_bucket.names() == []


def test_credentials_that_only_read_are_refused(strict_bucket):
    strict_bucket.put("run/a", b"x")
    strict_bucket.set_rules(forbidden=["POST", "DELETE"])
    assert storage.children(f"{strict_bucket.root}/run") == ["a"]
    with pytest.raises(UserError, match="credentials must allow creating objects there"):
        storage.require_writable(f"{strict_bucket.root}/run", "key")


def test_credentials_that_cannot_delete_draw_a_warning(strict_bucket, monkeypatch):
    monkeypatch.setattr(buckets.log, "warning", (warnings := []).append)
    strict_bucket.set_rules(forbidden=["DELETE"])
    storage.require_writable(f"{strict_bucket.root}/run", "key")
    assert ["can be deleted or written again" in warning for warning in warnings] == [True]


def test_processes_that_check_one_folder_together_write_no_name_twice(strict_bucket):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(storage.require_writable, [f"{strict_bucket.root}/run"] * 8, ["key"] * 8))
    writes = [request for request in strict_bucket.log()[0] if request.method == "POST"]
    assert len({request.name for request in writes if request.status == 200}) == len(writes) == 8


def test_a_log_is_uploaded_only_with_news_and_never_too_often(strict_bucket):
    log = storage.Log(f"{strict_bucket.root}/log", in_pieces=True)
    for line in b"1", b"2":
        log.append(line)
        log.flush()
        log.flush()
    assert [r.status for r in strict_bucket.log()[0] if r.method == "POST"] == [200, 200]
    assert strict_bucket.get("log") == b"12"


@pytest.mark.parametrize(
    ("status", "words"), [(429, "takes one write a second to a name"), (503, ", 503")]
)
def test_a_write_that_the_client_gives_up_is_one_line(
    strict_bucket, monkeypatch, caplog, status, words
):
    from gcsfs import retry

    monkeypatch.setattr(retry, "asyncio", types.SimpleNamespace(sleep=lambda _: asyncio.sleep(0)))
    strict_bucket.set_rules(write_status=status)
    with pytest.raises(OSError) as raised:
        storage.write(path := f"{strict_bucket.root}/a", b"x")
    assert errors.describe(raised.value).startswith(path) and words in errors.describe(raised.value)
    assert not caplog.records


def test_more_requests_are_open_at_once_than_the_client_allows_by_itself(strict_bucket):
    strict_bucket.put("a", bytes(range(200)))
    strict_bucket.set_rules(delay=0.5)
    ranges = [(f"{strict_bucket.root}/{'a' if at else 'b'}", at, at + 1) for at in range(200)]
    missing, *found = storage.read_ranges(ranges)
    assert isinstance(missing, FileNotFoundError) and b"".join(found) == bytes(range(1, 200))
    assert strict_bucket.log()[1] > 100
