"""Everything on gs://, against an emulator on loopback."""

import json
import shutil
import socket
import time
import urllib.parse
import urllib.request

import pytest

from tests import corpora, helpers
from tests import huggingface as hf


class Bucket:
    def __init__(self, port):
        self.url, host = f"http://127.0.0.1:{port}", f"127.0.0.1:{port}"
        # The second half keeps every client from looking for credentials or a metadata server.
        self.variables = {
            "STORAGE_EMULATOR_HOST": self.url,
            "TENSORSTORE_GCS_HTTP_URL": self.url,
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "dummy",
            "FSSPEC_GCS": '{"token": "anon"}',
            "NO_GCE_CHECK": "true",
            "GCSFS_NO_TELEMETRY": "1",
            **{f"GCE_METADATA_{name}": host for name in ("ROOT", "HOST", "IP")},
        }

    def request(self, path, data=None):
        with urllib.request.urlopen(self.url + path, data) as response:
            return response.read()

    def names(self):
        return [item["name"] for item in json.loads(self.request("/storage/v1/b/runs/o"))["items"]]

    def read(self, name):
        return self.request(
            f"/download/storage/v1/b/runs/o/{urllib.parse.quote(name, '')}?alt=media"
        )

    def upload(self, folder):
        for path in filter(lambda path: path.is_file(), folder.rglob("*")):
            name = urllib.parse.quote(str(path.relative_to(folder)), "")
            url = f"{self.url}/upload/storage/v1/b/runs/o?uploadType=media&name={name}"
            headers = {"Content-Type": "application/octet-stream"}
            urllib.request.urlopen(urllib.request.Request(url, path.read_bytes(), headers)).close()

    def maxtext(self, *arguments):
        return helpers.finish(helpers.start(*arguments, **self.variables))


@pytest.fixture
def bucket(monkeypatch):
    monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS", raising=False)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    arguments = (
        "-q",
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--in-memory",
        "--default-bucket",
        "runs",
    )
    server, bucket = (
        helpers.start("start", *arguments, module="tests.integration.gcs_emulator"),
        Bucket(port),
    )
    try:
        for _ in range(300):
            try:
                bucket.request("/storage/v1/b/runs")
                break
            except OSError:
                time.sleep(0.1)
        yield bucket
    finally:
        server.kill()
        server.communicate()


def test_a_run_on_gcs_equals_a_local_one(bucket, tmp_path):
    files = corpora.write_tfds(tmp_path / "files/tfds").parent
    corpora.write_sentencepiece(files / "tokenizer")
    corpora.write(files / "more/a.parquet", corpora.texts(30), "parquet")
    corpora.write(files / "more/b.array_record", corpora.texts(20), "array_record")
    bucket.upload(files)

    def inputs(root):
        return [
            *("dataset_type=tfds", f"dataset_path={root}/tfds", "tokenizer_type=sentencepiece"),
            *(f"tokenizer_path={root}/tokenizer", "learning_rate_schedule_steps=4"),
        ]

    local = helpers.Run(tmp_path).train(*inputs(files))
    remote = [
        *local.arguments(*inputs("gs://runs"), "base_output_directory=gs://runs/out"),
        *(
            "data_cache_dir=gs://runs/cache",
            "metrics_file=gs://runs/metrics.jsonl",
            "profiler=xplane",
        ),
        *("checkpoint_period=1", "max_num_checkpoints_to_keep=2"),
    ]
    bucket.maxtext("train", *remote, "steps=2").succeeded()
    assert (
        "Resuming from gs://runs/out/run/checkpoints/1"
        in bucket.maxtext("train", *remote).succeeded().log
    )
    records = map(json.loads, bucket.read("metrics.jsonl").splitlines())
    assert [record["learning/loss"] for record in records] == local.values()
    names = bucket.names()
    assert {n.split("/")[3] for n in names if n.endswith("items/_METADATA")} == {"2", "3"}
    for part in "events.out.tfevents", ".xplane.pb", "manifest.json":
        assert any(part in name for name in names)

    (tmp_path / "in.jsonl").write_text('{"text": "the cat sat"}')
    arguments = "score", f"input_file={tmp_path}/in.jsonl", "dtype=float32"
    weights = "load_parameters_path=gs://runs/out/run/checkpoints/3/items"
    bucket.maxtext(*arguments, weights, "output_file=gs://runs/out.jsonl").succeeded()
    weights = f"load_parameters_path={local.items(3)}"
    helpers.maxtext(*arguments, weights, f"output_file={tmp_path}/out.jsonl").succeeded()
    assert bucket.read("out.jsonl") == (tmp_path / "out.jsonl").read_bytes()

    folder = "dataset_type=files", "tokenizer_type=bytes", "train_files=gs://runs/more"
    assert "50 documents" in bucket.maxtext("prepare", *folder).succeeded().log
    assert (
        "no file matches"
        in bucket.maxtext("prepare", *folder, "train_files=gs://runs/x*").refusal()
    )
    missing = bucket.maxtext("train", *local.arguments("base_output_directory=gs://absent"))
    assert "cannot reach the bucket" in missing.refusal()


def test_teacher_logits_and_a_report_on_gcs(bucket, tmp_path):
    teacher = helpers.Run(tmp_path, "teacher").train("steps=1")
    keys = f"teacher_overrides.load_parameters_path={teacher.items(0)}", "top_k=4"
    keys += "offline_data_dir=gs://runs/logits", "base_output_directory=gs://runs/out"
    arguments = helpers.Run(tmp_path).arguments(*keys, "learning_rate_schedule_steps=4")
    bucket.maxtext("teacher-logits", *arguments).succeeded()
    for steps in 2, 4:
        bucket.maxtext("distill", *arguments, f"steps={steps}").succeeded()
    bucket.maxtext("report", "gs://runs/out/run", "output_file=gs://runs/page.html").succeeded()
    page = bucket.read("page.html").decode()
    assert "in 2 starts" in page
    assert '"x": [0, 1, 2, 3]' in page


def test_a_save_that_was_cut_short_on_gcs_is_set_aside(bucket, tmp_path):
    keys = "checkpoint_period=1", "learning_rate_schedule_steps=4"
    local, cut = helpers.Run(tmp_path).train(*keys), tmp_path / "files/run/checkpoints"
    for step in 1, 2:
        shutil.copytree(local.items(step).parent, cut / str(step))
    (cut / "2/commit_success.txt").unlink()
    bucket.upload(tmp_path / "files")
    run = helpers.Run(tmp_path / "again")
    bucket.maxtext("train", *run.arguments(*keys, "base_output_directory=gs://runs")).succeeded()
    assert run.values() == local.values()[2:]
    for name, expected in helpers.content(cut / "2").items():
        assert bucket.read(f"run/set_aside/2/{name}") == expected


def test_a_hugging_face_folder_on_gcs_in_and_out(bucket, tmp_path):
    local = hf.export(hf.LLAMA, tmp_path / "files/in", "export_shard_bytes=50000")
    bucket.upload(tmp_path / "files")
    keys = "load_parameters_path=gs://runs/in", "output_dir=gs://runs/out"
    bucket.maxtext("export", *keys, "export_shard_bytes=50000").succeeded()
    for name, expected in helpers.content(local).items():
        assert bucket.read(f"out/{name}") == expected
