"""`storage` behaves alike for local files, gs:// and s3://."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import pytest

from maxtext.errors import UserError
from maxtext.io import concurrency, storage


class Folder:
    """A local folder, with the methods of `servers.Bucket`."""

    def __init__(self, path):
        self.path, self.root = path, str(path)

    def names(self):
        return sorted(str(p.relative_to(self.path)) for p in self.path.rglob("*") if p.is_file())

    def version(self, name):
        return str((self.path / name).stat().st_mtime_ns)

    def get(self, name):
        return (self.path / name).read_bytes()

    def put(self, name, content):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_bytes(content)


@pytest.fixture(params=["local", "gs", "s3"])
def place(request, new_bucket, tmp_path):
    return Folder(tmp_path) if request.param == "local" else new_bucket(request.param)


@pytest.fixture(params=["gs", "s3"])
def bucket(request, new_bucket):
    return new_bucket(request.param)


def found(place, pattern):
    files = storage.find(f"{place.root}/{pattern}")
    return [file.path.removeprefix(f"{place.root}/") for file in files]


def python(code):
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    command = [sys.executable, "-c", code]
    return subprocess.run(
        command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
    )


def test_reads_and_writes(place):
    path = f"{place.root}/a b/c::d.bin"
    storage.write(path, b"old")
    storage.write(path, b"0123456789")
    assert (place.names(), place.get("a b/c::d.bin")) == (["a b/c::d.bin"], b"0123456789")
    for start, stop in (None, None), (2, 5), (7, None), (None, 3), (8, 99), (4, 4):
        assert storage.read(path, start, stop) == b"0123456789"[start:stop]
    with storage.find(path)[0].open() as file:
        assert (file.read(2), file.seek(8), file.read()) == (b"01", 8, b"89")
    with pytest.raises(FileNotFoundError):
        storage.read(f"{place.root}/absent")


def test_many_ranges_are_read_at_once(bucket):
    bucket.put("a", b"0123456789")
    ranges = [(f"{bucket.root}/a", *bounds) for bounds in [(2, 5), (8, 99), (10, 12)]]
    *contents, missing = storage.read_ranges([*ranges, (f"{bucket.root}/b", 0, 1)])
    assert contents == [b"234", b"89", b""] and isinstance(missing, FileNotFoundError)


def test_an_empty_file(place):
    storage.write(path := f"{place.root}/empty", b"")
    assert storage.read(path) == storage.read(path, 0, 100) == b""
    with storage.find(path)[0].open() as file:
        assert file.read(4) == b""


def test_a_file_is_replaced_whole_or_not_at_all(place):
    place.put("file", b"old")
    with pytest.raises(KeyboardInterrupt), storage.writing(f"{place.root}/file") as partial:
        Path(partial).write_bytes(b"half")
        raise KeyboardInterrupt
    assert (place.names(), place.get("file")) == (["file"], b"old")
    with storage.writing(f"{place.root}/file") as partial:
        Path(partial).write_bytes(b"new")
        assert place.get("file") == b"old"
    assert (place.names(), place.get("file")) == (["file"], b"new")


def test_listings_show_what_others_have_written_since(place):
    folder = f"{place.root}/run"
    assert (storage.exists(folder), storage.children(folder)) == (False, [])
    place.put("run/1/x", b"x")
    assert storage.children(folder) == ["1"]
    assert not storage.exists(f"{folder}/10")
    place.put("run/10", b"x")
    assert sorted(storage.children(folder)) == ["1", "10"]
    assert storage.exists(f"{folder}/1") and storage.exists(f"{folder}/10")
    assert storage.is_folder(f"{folder}/1") and not storage.is_folder(f"{folder}/10")


def test_find_takes_a_file_a_folder_or_a_glob(place):
    data = ["d/a.txt", "d/b.csv", "d/sub/c.txt", "d/x1.txt", "d/x[1].txt"]
    for name in *data, "d/_SUCCESS", "d/.git/config", "d2/a.txt":
        place.put(name, b"x")
    assert found(place, "d") == found(place, "d/") == data
    assert found(place, "d/*.txt") == ["d/a.txt", "d/x1.txt", "d/x[1].txt"]
    assert found(place, "d*/a.txt") == ["d/a.txt", "d2/a.txt"]
    assert found(place, "d/**/c.*") == ["d/sub/c.txt"]
    assert found(place, "d/x[1].txt") == found(place, "d/x[1]*") == ["d/x[1].txt"]
    assert found(place, "d/[ab].*") == ["d/a.txt", "d/b.csv"]
    assert found(place, "d/a") == found(place, "e/*") == []


def test_a_file_has_the_same_identity_however_it_is_found(place):
    """It names the token cache, so it must change with the content, and with nothing else."""
    place.put("d/a.txt", b"abc")
    expected = f"{place.root}/d/a.txt", 3, place.version("d/a.txt")
    for pattern in "d", "d/a.txt", "d/*":
        (file,) = storage.find(f"{place.root}/{pattern}")
        assert dataclasses.astuple(file) == expected


def test_a_file_is_removed_if_it_is_there(place):
    for name in "a", "ab":
        place.put(name, b"x")
    for _ in range(2):
        storage.remove(f"{place.root}/a")
    assert place.names() == ["ab"]


def test_a_folder_moves_without_its_neighbours(place):
    for name in "steps/1/a", "steps/1/items/b", "steps/10/a":
        place.put(name, name.encode())
    storage.move(f"{place.root}/steps/1", f"{place.root}/aside/1")
    assert place.names() == ["aside/1/a", "aside/1/items/b", "steps/10/a"]
    assert place.get("aside/1/items/b") == b"steps/1/items/b"


@pytest.mark.parametrize("in_pieces", [False, True])
def test_a_log_goes_on_after_a_restart(place, in_pieces):
    path = f"{place.root}/log"
    place.put("log.bak", b"not a piece")
    for lines in [b"1", b"2"], [b"3"]:
        log = storage.Log(path, in_pieces)
        for line in lines:
            log.append(line)
            log.flush()
    expected = [b"12", b"3"] if in_pieces and storage.is_remote(path) else [b"123"]
    assert [storage.read(file.path) for file in storage.pieces(path)] == expected


def test_a_long_log_is_not_uploaded_again(bucket):
    log = storage.Log(f"{bucket.root}/log", in_pieces=True)
    for content in bytes(2**22 + 1), b"more":
        log.append(content)
        log.flush()
    assert (bucket.names(), bucket.get("log.00001")) == (["log", "log.00001"], b"more")


def test_the_marker_of_a_folder_is_not_a_file(new_bucket):
    bucket = new_bucket("s3")
    bucket.put("d/", b"")
    bucket.put("d/a", b"x")
    assert (found(bucket, "d"), storage.children(f"{bucket.root}/d")) == (["d/a"], ["a"])


def test_a_missing_bucket_is_refused(bucket):
    storage.require_writable(f"{bucket.root}/new", "key")
    provider = {"gs": "Google Cloud", "s3": "AWS"}[bucket.server.scheme]
    with pytest.raises(UserError, match=f"cannot reach the bucket of .*-absent/new.*{provider}"):
        storage.require_writable(f"{bucket.root}-absent/new", "key")


def test_a_local_folder_that_cannot_be_made_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=r"output_dir: cannot make .*file/new"):
        storage.require_writable(f"{tmp_path}/file/new", "output_dir")


def test_a_folder_is_locked_for_one_job_at_a_time(tmp_path):
    for _ in range(2):
        with (
            storage.exclusive(str(tmp_path)),
            pytest.raises(UserError, match="another job is running"),
            storage.exclusive(str(tmp_path)),
        ):
            pass


@pytest.mark.parametrize("scheme", ["az", "hf", "https", "file", "s3a"])
def test_other_schemes_are_refused(scheme):
    with pytest.raises(UserError, match=f"{scheme}://a/b is neither a local path nor a gs://"):
        storage.absolute(f"{scheme}://a/b")


def test_s3_without_its_extra_is_refused():
    hide = "import sys; sys.modules['s3fs'] = None; from maxtext.io import storage; "
    last_line = python(hide + "storage.exists('s3://a/b')").stderr.splitlines()[-1]
    assert "UserError: s3:// paths need the `s3` extra: run `pip install '.[s3]'`" in last_line


def test_local_files_do_not_load_fsspec(tmp_path):
    use = f"storage.write('{tmp_path}/a', b'a'); print(len(storage.find('{tmp_path}')), end=' ')"
    code = f"import sys; from maxtext.io import storage; {use}; print('fsspec' in sys.modules)"
    assert python(code).stdout == "1 False\n"


def test_a_pool_of_requests_reads_from_every_kind_of_place(place):
    place.put("a", bytes(range(20)))
    with concurrency.request_pool(2) as pool:
        found = pool.map(lambda at: storage.read(f"{place.root}/a", at, at + 1), range(21))
        assert b"".join(found) == bytes(range(20))
