"""A process's place and its coordinator, from the variables that each launcher sets."""

import http.server
import shlex
import subprocess
import sys
import threading

import pytest
from jax._src.clusters import cloud_tpu_cluster

from maxtext import _compat
from maxtext.errors import UserError
from maxtext.runtime import cluster
from tests import helpers
from tests.runtime.machines import set_variables, slurm_task

SLURM = " ".join(f"{name}={x}" for name, x in slurm_task(1, 0, nodes=2, tasks=2).items())
ONE_TASK = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1"


@pytest.mark.parametrize(
    ("variables", "address"),
    [
        ("JAX_PROCESS_ID=2 JAX_NUM_PROCESSES=4 JAX_COORDINATOR_ADDRESS=a:1", "a:1"),
        ("JOB_COMPLETION_INDEX=2 JAX_NUM_PROCESSES=4 JAX_COORDINATOR_ADDRESS=a:1", "a:1"),
        ("OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=4 JAX_COORDINATOR_ADDRESS=a:1", "a:1"),
        (
            "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=0 "
            "OMPI_MCA_orte_hnp_uri=65536.0;tcp://127.0.0.1:9",
            "127.0.0.1:61456",
        ),
        (SLURM, "node1:61447"),
        (f"{SLURM} JAX_COORDINATOR_PORT=5", "node1:5"),
        # MaxText's scripts.
        ("NODE_RANK=2 NNODES=4 JAX_COORDINATOR_IP=10.0.0.1 JAX_COORDINATOR_PORT=5", "10.0.0.1:5"),
        ("NODE_RANK=2 NNODES=4 JAX_COORDINATOR_IP=fd00::1 JAX_COORDINATOR_PORT=5", "[fd00::1]:5"),
        # XPK on GPUs, on CPUs, and on one slice of TPUs and two.
        (
            "NODE_RANK=2 NNODES=4 JOB_COMPLETION_INDEX=2 JAX_COORDINATOR_PORT=6002 "
            "JAX_COORDINATOR_ADDRESS=w-slice-job-0-0.w",
            "w-slice-job-0-0.w:6002",
        ),
        (
            "JOB_INDEX=1 JOB_COMPLETION_INDEX=0 PROCESSES_IN_JOB=2 JAX_PROCESS_COUNT=4 "
            "JAX_COORDINATOR_ADDRESS=w-slice-job-0-0.w",
            "w-slice-job-0-0.w:1234",
        ),
        ("TPU_WORKER_ID=2 TPU_WORKER_HOSTNAMES=a,b,c,d", "a:8482"),
        (
            "TPU_WORKER_ID=0 TPU_WORKER_HOSTNAMES=c,d MEGASCALE_NUM_SLICES=2 MEGASCALE_SLICE_ID=1 "
            "MEGASCALE_COORDINATOR_ADDRESS=a:8080",
            "a:8482",
        ),
        # Several at once: tasks are counted before nodes, unless there is only one task.
        (f"{SLURM} NNODES=2 NODE_RANK=1 JAX_COORDINATOR_IP=a JAX_COORDINATOR_PORT=5", "a:5"),
        (f"{SLURM} NNODES=2", "node1:61447"),
        (f"{ONE_TASK} NNODES=4 NODE_RANK=2 JAX_COORDINATOR_ADDRESS=a:1", "a:1"),
        (f"{ONE_TASK} JAX_PROCESS_ID=2 JAX_NUM_PROCESSES=4 JAX_COORDINATOR_ADDRESS=a:1", "a:1"),
    ],
)
def test_a_process_finds_its_place(variables, address, monkeypatch):
    set_variables(monkeypatch, variables)
    assert cluster.locate(1) == (cluster.Place(2, 4), address)


@pytest.mark.parametrize(
    "variables",
    [
        "",
        "NNODES=1",
        "NNODES=1 NODE_RANK=0 JAX_COORDINATOR_ADDRESS=a",
        "JOB_COMPLETION_INDEX=3",  # One of a sweep.
        "SLURM_PROCID=0 SLURM_NTASKS=8",  # The batch script itself.
        f"{ONE_TASK} NNODES=4 JAX_COORDINATOR_ADDRESS=a:1",  # One step of it.
        f"{SLURM} JAX_PROCESS_ID=0 JAX_NUM_PROCESSES=1",
    ],
)
def test_a_process_that_is_alone(variables, monkeypatch):
    set_variables(monkeypatch, variables)
    assert cluster.locate(1)[0] == cluster.Place(0, 1)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ("JAX_PROCESS_ID=0 JAX_COORDINATOR_ADDRESS=a:1", "but not JAX_NUM_PROCESSES,"),
        ("NODE_RANK=0", "NODE_RANK is set, but not NNODES"),
        (f"{ONE_TASK} NODE_RANK=1", "NODE_RANK is set, but not NNODES"),
        ("JAX_COORDINATOR_ADDRESS=a:1 JOB_COMPLETION_INDEX=1", "not JAX_NUM_PROCESSES or NNODES"),
        ("JAX_COORDINATOR_IP=a JAX_COORDINATOR_PORT=1", "JAX_COORDINATOR_IP is set, but not"),
        ("NNODES=2 JAX_COORDINATOR_ADDRESS=a:1", "NNODES=2 is set, but NODE_RANK is not"),
        ("JAX_NUM_PROCESSES=2", "but JAX_PROCESS_ID is not"),
        ("NNODES=2 NODE_RANK=2", "do not place this process"),
        ("NNODES=2 NODE_RANK=1", "need JAX_COORDINATOR_ADDRESS=HOST:PORT"),
        ("NNODES=2 NODE_RANK=1 JAX_COORDINATOR_IP=a", "not 'a'"),
        ("JAX_PROCESS_COUNT=2 JOB_INDEX=0", "PROCESSES_IN_JOB must be"),
        ("TPU_SKIP_MDS_QUERY=1 TPU_WORKER_ID=3", "but not TPU_WORKER_HOSTNAMES"),
        ("TPU_WORKER_HOSTNAMES=a,b", "TPU_WORKER_ID must be"),
        ("TPU_WORKER_HOSTNAMES=a,b TPU_WORKER_ID=2", "does not fit a job of 2"),
        ("TPU_WORKER_HOSTNAMES=a MEGASCALE_NUM_SLICES=2 MEGASCALE_SLICE_ID=1", "needs MEGASCALE_"),
        (
            "NNODES=2 NODE_RANK=1 OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=8 "
            "OMPI_COMM_WORLD_LOCAL_RANK=0 OMPI_COMM_WORLD_LOCAL_SIZE=8",
            "its 8 tasks are all on this one",
        ),
    ],
)
def test_half_of_a_cluster_is_refused(variables, message, monkeypatch, tmp_path):
    set_variables(monkeypatch, variables)
    assert message in helpers.Run(tmp_path).attempt().refusal()
    assert not (tmp_path / "run/checkpoints").exists()


def test_the_key_that_the_refusal_names_runs_alone(monkeypatch, tmp_path):
    set_variables(monkeypatch, "NNODES=2")
    assert "skip_jax_distributed_system=True" in helpers.Run(tmp_path).attempt().refusal()
    helpers.Run(tmp_path).train("skip_jax_distributed_system=True", "enable_checkpointing=False")


@pytest.mark.parametrize("variables", ["NNODES=2", "JAX_COORDINATOR_ADDRESS=127.0.0.1:1"])
def test_a_command_that_does_not_train_runs_alone_and_says_so(variables, monkeypatch, tmp_path):
    set_variables(monkeypatch, variables)
    (tmp_path / "a.txt").write_text("some text")
    keys = "dataset_type=files", f"train_files={tmp_path}/a.txt", f"data_cache_dir={tmp_path}/cache"
    log = helpers.maxtext("prepare", *helpers.TINY, *keys).succeeded().log
    assert f"Running as a single process, as {variables.partition('=')[0]}" in log


def test_our_launcher_does_not_make_a_job_of_each_node():
    arguments = "launch", "--processes", 2, "train", "demo.yml"
    result = helpers.finish(helpers.start(*arguments, NNODES=2, NODE_RANK=1))
    assert "each node would train alone" in result.refusal()


@pytest.fixture
def tpu_host(monkeypatch):
    """A TPU host whose metadata server, on loopback, says that it is the second of two."""
    asked, answers = [], {"agent-worker-number": "1", "tpu-env": "ZONE: 'a'"}
    answers["worker-network-endpoints"] = "a:0:127.0.0.1,b:1:127.0.0.2"

    class Metadata(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path.rpartition("/")[2])
            self.send_response(200)
            self.end_headers()
            self.wfile.write(answers[asked[-1]].encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Metadata) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("GCE_METADATA_IP", f"127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(_compat, "tpu_chips", lambda: (4, "v6e"))
        monkeypatch.setattr(cloud_tpu_cluster, "running_in_cloud_tpu_vm", True)
        yield asked
        server.shutdown()


def test_only_the_metadata_server_knows_a_pod_without_variables(tpu_host, monkeypatch):
    set_variables(monkeypatch, "")
    assert cluster.locate(1) == (cluster.Place(1, 2), "127.0.0.1:8482")
    set_variables(monkeypatch, "JAX_COORDINATOR_ADDRESS=a:1")
    assert cluster.locate(1) == (cluster.Place(1, 2), "a:1")


@pytest.mark.parametrize(
    ("variables", "count"),
    [
        ("TPU_SKIP_MDS_QUERY=1", 1),
        ("TPU_WORKER_HOSTNAMES=localhost TPU_WORKER_ID=0", 1),
        ("TPU_WORKER_HOSTNAMES=a,b TPU_WORKER_ID=0 TPU_SKIP_MDS_QUERY=1", 2),
    ],
)
def test_a_tpu_host_that_its_variables_place_contacts_nothing(
    variables, count, tpu_host, monkeypatch
):
    set_variables(monkeypatch, variables)
    assert (cluster.locate(1)[0].count, tpu_host) == (count, [])


def test_a_metadata_server_that_cannot_be_reached_gets_one_message(tpu_host, monkeypatch):
    set_variables(monkeypatch, {"GCE_METADATA_IP": f"127.0.0.1:{helpers.free_port()}"})
    with pytest.raises(UserError, match="Set TPU_SKIP_MDS_QUERY=1"):
        cluster.locate(1)


@pytest.mark.parametrize(("first", "expected"), [("echo XPK Start: now", True), ("echo", False)])
def test_xpk_is_known_by_its_script_where_it_sets_no_variable(first, expected):
    ask = "from maxtext.runtime import launchers; print(launchers.is_xpk())"
    script = f"{first}; (sh -c {shlex.quote(shlex.join([sys.executable, '-c', ask]))}) & wait $!"
    out = subprocess.check_output(["bash", "-c", script], env=helpers.environment(), text=True)
    assert out.split()[-1] == str(expected)
