"""Whole commands on gs:// and on s3://, against servers on loopback."""

import json
import shutil

import pytest
from orbax.checkpoint._src.serialization import tensorstore_utils

from maxtext.io import orbax_s3
from maxtext.reporting import trackers
from tests import corpora, helpers
from tests import huggingface as hf
from tests.io import servers

SCHEDULE = "checkpoint_period=1", "learning_rate_schedule_steps=4"


@pytest.fixture(params=["gs", "s3"])
def bucket(request, new_bucket):
    return new_bucket(request.param)


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    """An unbroken run on synthetic data, with a checkpoint of every step."""
    return helpers.Run(tmp_path_factory.mktemp("local")).train(*SCHEDULE)


def inputs(root):
    return [
        *("dataset_type=tfds", f"dataset_path={root}/tfds", "tokenizer_type=sentencepiece"),
        *(f"tokenizer_path={root}/tokenizer", *SCHEDULE),
    ]


@pytest.fixture(scope="module")
def local_on_files(tmp_path_factory):
    """An unbroken run on the files in its root's `files` folder."""
    root = tmp_path_factory.mktemp("on_files")
    corpora.write_tfds(root / "files/tfds")
    corpora.write_sentencepiece(root / "files/tokenizer")
    return helpers.Run(root).train(*inputs(root / "files"))


def saved_steps(bucket, folder):
    marks = [name.split("/") for name in bucket.names() if name.startswith(f"{folder}/")]
    return sorted({int(parts[folder.count("/") + 1]) for parts in marks})


def test_a_run_in_a_bucket_equals_a_local_one(bucket, local_on_files, tmp_path):
    local, root = local_on_files, bucket.root
    bucket.upload(local.root / "files")
    bucket.put("run.yml", b"base_config: base.yml\nmax_num_checkpoints_to_keep: 2\n")
    remote = [
        f"{root}/run.yml",
        *local.arguments(*inputs(root), f"base_output_directory={root}/out", "profiler=xplane"),
        *(f"data_cache_dir={root}/cache", f"metrics_file={root}/metrics.jsonl"),
    ]
    helpers.maxtext("train", *remote, "steps=2").succeeded()
    # A new process, which has nothing of the first start in any client's memory.
    log = helpers.finish(helpers.start("train", *remote)).succeeded().log
    assert f"Resuming from {root}/out/run/checkpoints/1" in log
    records = map(json.loads, bucket.get("metrics.jsonl").splitlines())
    assert [record["learning/loss"] for record in records] == local.values()
    assert saved_steps(bucket, "out/run/checkpoints") == [2, 3]
    names = bucket.names()
    for part in "events.out.tfevents", ".xplane.pb", "manifest.json", "journal.jsonl.00001":
        assert any(part in name for name in names)
    assert servers.S3.SECRET not in log and ".aws/config" not in log
    assert not [name for name in names if servers.S3.SECRET.encode() in bucket.get(name)]

    (tmp_path / "in.jsonl").write_text('{"text": "the cat sat"}')
    arguments = "score", f"input_file={tmp_path}/in.jsonl", "dtype=float32"
    weights = f"load_parameters_path={root}/out/run/checkpoints/3/items"
    helpers.maxtext(*arguments, weights, f"output_file={root}/out.jsonl").succeeded()
    # A checkpoint that is copied out of a bucket is an ordinary one.
    for name in names:
        if name.startswith("out/run/checkpoints/3/"):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(bucket.get(name))
    for items in local.items(3), tmp_path / "out/run/checkpoints/3/items":
        weights = f"load_parameters_path={items}"
        helpers.maxtext(*arguments, weights, f"output_file={tmp_path}/out.jsonl").succeeded()
        assert bucket.get("out.jsonl") == (tmp_path / "out.jsonl").read_bytes()


def test_data_files_and_wrong_names(bucket, tmp_path):
    corpora.write(tmp_path / "files/more/a.parquet", corpora.texts(30), "parquet")
    corpora.write(tmp_path / "files/more/b.array_record", corpora.texts(20), "array_record")
    bucket.upload(tmp_path / "files")
    prepare = "prepare", "dataset_type=files", "tokenizer_type=bytes"
    result = helpers.maxtext(*prepare, f"train_files={bucket.root}/more")
    assert "50 documents" in result.succeeded().log
    assert "no file matches" in helpers.maxtext(*prepare, f"train_files={bucket.root}/x*").refusal()
    missing = helpers.Run(tmp_path).attempt(f"base_output_directory={bucket.root}-absent")
    assert "cannot reach the bucket" in missing.refusal()


def test_teacher_logits_and_a_report(bucket, local, tmp_path):
    root = bucket.root
    keys = f"teacher_overrides.load_parameters_path={local.items(0)}", "top_k=4"
    keys += f"offline_data_dir={root}/logits", f"base_output_directory={root}/out"
    # These checkpoints are the other kind: a file for each array, saved in the foreground.
    keys += "checkpoint_storage_use_ocdbt=False", "async_checkpointing=False"
    arguments = helpers.Run(tmp_path).arguments(*keys, "learning_rate_schedule_steps=4")
    helpers.maxtext("teacher-logits", *arguments).succeeded()
    for steps in 2, 4:
        log = helpers.maxtext("distill", *arguments, f"steps={steps}").succeeded().log
    assert f"Resuming from {root}/out/run/checkpoints/1" in log
    helpers.maxtext("report", f"{root}/out/run", f"output_file={root}/page.html").succeeded()
    page = bucket.get("page.html").decode()
    assert "in 2 starts" in page
    assert '"x": [0, 1, 2, 3]' in page
    assert '"checkpoints": [0, 1, 3], "missing": []' in page


def test_a_torn_last_line_of_a_metrics_file_stays_on_its_own(bucket):
    bucket.put("metrics.jsonl", b'{"torn')
    for step in 0, 1:
        tracker = trackers.JsonLines(f"{bucket.root}/metrics.jsonl", "run", in_pieces=False)
        tracker.write(step, {})
        tracker.close()
    torn, *lines = bucket.get("metrics.jsonl").splitlines()
    assert (torn, [json.loads(line)["step"] for line in lines]) == (b'{"torn', [0, 1])


def test_a_page_for_a_bucket_that_is_not_there_is_refused(bucket, local):
    result = helpers.maxtext("report", local.folder, f"output_file={bucket.root}-absent/a.html")
    assert "cannot reach the bucket" in result.refusal()


def test_a_save_that_was_cut_short_is_set_aside(bucket, local, tmp_path):
    cut = tmp_path / "files/run/checkpoints"
    for step in 1, 2:
        shutil.copytree(local.items(step).parent, cut / str(step))
    (cut / "2/commit_success.txt").unlink()
    bucket.upload(tmp_path / "files")
    run = helpers.Run(tmp_path / "again").train(*SCHEDULE, f"base_output_directory={bucket.root}")
    assert run.values() == local.values()[2:]
    for name, expected in helpers.content(cut / "2").items():
        assert bucket.get(f"run/set_aside/2/{name}") == expected
    assert "run/checkpoints/2/commit_success.txt" in bucket.names()


def test_a_hugging_face_folder_in_and_out(bucket, tmp_path):
    local = hf.export(hf.LLAMA, tmp_path / "files/in", "export_shard_bytes=50000")
    bucket.upload(tmp_path / "files")
    keys = f"load_parameters_path={bucket.root}/in", f"output_dir={bucket.root}/out"
    helpers.maxtext("export", *keys, "export_shard_bytes=50000").succeeded()
    for name, expected in helpers.content(local).items():
        assert (bucket.get(f"out/{name}") == expected) != (name.name == "README.md")


def test_a_gguf_file_in_a_bucket(bucket, tmp_path):
    hf.export(hf.LLAMA, f"{bucket.root}/out", "export_format=gguf")
    local = hf.export(hf.LLAMA, tmp_path / "out", "export_format=gguf")
    assert bucket.get("out/model.gguf") == (local / "model.gguf").read_bytes()


def test_two_hosts_share_a_checkpoint_on_s3(new_bucket, local, tmp_path):
    """Each writes its own shards, and process 0 must list those of the other to merge them."""
    bucket, run = new_bucket("s3"), helpers.Run(tmp_path)
    keys = *SCHEDULE, f"base_output_directory={bucket.root}"
    arguments = run.arguments(*keys, "per_device_batch_size=4", "steps=2")
    for result in helpers.finish_all(helpers.start_ranks([0, 1], 2, "train", *arguments)):
        result.succeeded()
    assert any("checkpoints/1/items/ocdbt.process_1/" in name for name in bucket.names())
    assert f"Resuming from {bucket.root}/run/checkpoints/1" in run.train(*keys).log
    assert run.values() == pytest.approx(local.values(), rel=1e-4)


def test_an_orbax_that_cannot_reach_s3_is_refused_at_once(new_bucket, tmp_path, monkeypatch):
    monkeypatch.delattr(tensorstore_utils, "build_kvstore_tspec")
    orbax_s3._adapt_orbax.cache_clear()
    bucket = new_bucket("s3")
    refusal = helpers.Run(tmp_path).attempt(f"base_output_directory={bucket.root}").refusal()
    assert "checkpoints on s3:// do not work" in refusal and "local folder or on gs://" in refusal
    assert bucket.names() == []
