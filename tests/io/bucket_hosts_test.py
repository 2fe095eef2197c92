"""Several real processes on one bucket that has the limits of Google Cloud Storage."""

import collections
import json

import pytest

from tests import corpora, helpers
from tests import huggingface as hf

SCHEDULE = "checkpoint_period=1", "learning_rate_schedule_steps=4", "max_num_checkpoints_to_keep=2"
DEFAULT_CLIENT = {"GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "true"}


def on_hosts(bucket, count, *arguments, **variables):
    """Runs a command as the processes of one job, and returns their logs."""
    port, processes = helpers.free_port(), []
    for rank in range(count):
        own = bucket.server.variables_of(rank) | DEFAULT_CLIENT | variables
        processes += helpers.start_ranks([rank], count, *arguments, port=port, **own)
    return [result.succeeded().log for result in helpers.finish_all(processes)]


def writers(bucket):
    """Returns who wrote each name since the last look. No name may have had two."""
    found = collections.defaultdict(set)
    for request in bucket.log()[0]:
        if request.method == "POST":
            found[request.name].add(request.client)
    assert {name: clients for name, clients in found.items() if len(clients) > 1} == {}
    return {name: client for name, (client,) in found.items()}


def losses(bucket, name):
    return [json.loads(line)["learning/loss"] for line in bucket.get(name).splitlines()]


def test_prepare_alone_shares_the_work_by_the_launchers_variables(strict_bucket, tmp_path):
    line = '{"text": "' + "some words " * 400 + '"}\n'
    (tmp_path / "big.jsonl").write_text(line * 10_000)  # Three parts.
    keys = "dataset_type=files", "tokenizer_type=bytes", f"train_files={tmp_path}/big.jsonl"
    logs = on_hosts(strict_bucket, 3, "prepare", *keys, f"data_cache_dir={strict_bucket.root}")
    assert "10,000 documents" in logs[0]
    made = {name: host for name, host in writers(strict_bucket).items() if name.endswith(".tokens")}
    assert [made[name] for name in sorted(made)] == ["0", "1", "2"] * 2  # With their index.
    # Two manifests, the list of a unit's parts, about.json and the time of the last use.
    assert len(strict_bucket.names()) == 2 * 3 * 3 + 5


def test_two_hosts_prepare_train_save_and_resume(strict_bucket, tmp_path):
    bucket, root = strict_bucket, f"{strict_bucket.root}/team"
    corpora.write(tmp_path / "files/team/a.jsonl", corpora.texts(200))
    bucket.upload(tmp_path / "files")
    run, keys = helpers.Run(tmp_path), ["dataset_type=files", "tokenizer_type=bytes", *SCHEDULE]
    run.train(*keys, f"train_files={tmp_path}/files/team/a.jsonl")
    keys += [f"train_files={root}/a.jsonl", f"data_cache_dir={root}/cache"]
    keys += [f"base_output_directory={root}/out", f"metrics_file={root}/metrics.jsonl"]
    arguments = "train", *run.arguments(*keys, "per_device_batch_size=4")
    bucket.set_rules(prefix="team/")
    bucket.log()
    on_hosts(bucket, 2, *arguments, "steps=2")
    written = writers(bucket)
    assert {host for name, host in written.items() if "/preparing/" in name} == {"0", "1"}
    assert {host for name, host in written.items() if "/checkpoints/1/" in name} == {"0", "1"}
    bucket.set_rules(write_seconds=0)  # Orbax waits seconds in each save, for its own writes.
    assert f"Resuming from {root}/out/run/checkpoints/1" in on_hosts(bucket, 2, *arguments)[0]
    assert not [name for name in writers(bucket) if "/cache/" in name and "/leases/" not in name]
    assert losses(bucket, "team/metrics.jsonl") == pytest.approx(run.values(), rel=1e-4)


@pytest.mark.parametrize(
    ("source", "mesh"), [(hf.LLAMA, []), (hf.FAMILIES["qwen3_moe"], ["ici_expert_parallelism=2"])]
)
def test_each_host_fetches_its_own_share_of_a_hugging_face_folder(
    source, mesh, strict_bucket, tmp_path
):
    strict_bucket.upload(source)
    strict_bucket.log()
    keys = f"load_parameters_path={strict_bucket.root}", f"output_dir={tmp_path}/out"
    on_hosts(strict_bucket, 2, "export", *keys, *mesh, JAX_NUM_CPU_DEVICES=2)
    fetched = collections.Counter()
    for request in strict_bucket.log()[0]:
        fetched[request.client] += request.size * (request.name == "model.safetensors")
    size = (source / "model.safetensors").stat().st_size
    assert fetched.keys() == {"0", "1"} and max(fetched.values()) < 0.6 * size
    expected = helpers.content(hf.export(source, tmp_path / "alone"))
    written = helpers.content(tmp_path / "out")
    differing = [name.name for name in written | expected if written[name] != expected[name]]
    assert differing == ["README.md"]  # It names the source.


def test_a_run_resumes_and_prunes_in_a_hierarchical_namespace(strict_bucket, tmp_path):
    bucket, run = strict_bucket, helpers.Run(tmp_path)
    bucket.set_rules(hierarchical=True, write_seconds=0)
    keys = run.arguments(*SCHEDULE, f"base_output_directory={bucket.root}")

    def start(*more):
        client = {"module": "tests.io.hierarchical", **DEFAULT_CLIENT}
        return helpers.finish(helpers.start("train", *keys, *more, **client)).succeeded().log

    start("steps=2")
    bucket.delete("run/checkpoints/1/commit_success.txt")  # As if that save had been cut short.
    bucket.put("run/checkpoints/2/items/a", b"")
    bucket.delete("run/checkpoints/2/items/a")  # Its folders stay.
    log = start()
    assert f"Resuming from {bucket.root}/run/checkpoints/0" in log
    assert f"It is now in {bucket.root}/run/set_aside/1" in log and "step 2 cannot" not in log
    steps = {
        name for name in bucket.folders() if name.count("/") == 3 and "tensorboard" not in name
    }
    assert steps == {"run/checkpoints/2/", "run/checkpoints/3/", "run/set_aside/1/"}
    first, *others = run.values()
    assert [first, *others[1:]] == helpers.Run(tmp_path, "unbroken").train(*SCHEDULE).values()
