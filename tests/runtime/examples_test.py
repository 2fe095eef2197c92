"""The examples for Slurm and JobSet give every process its place and its GPUs, in one mesh."""

import re
from pathlib import Path

import yaml

from maxtext.configs import loader
from maxtext.jobs.builders.devices import mesh_config
from maxtext.parallel.mesh import make_mesh
from maxtext.runtime import accelerators, cluster
from tests.runtime import machines

EXAMPLES = Path(__file__).parents[2] / "examples"


def start(processes, arguments, monkeypatch):
    """Returns the coordinator and the mesh of processes, each a node's number and its variables."""
    monkeypatch.setattr(accelerators, "cuda_plugins", lambda: [13])
    addresses, devices = set(), {}
    for rank, (node, variables) in enumerate(processes):
        machines.set_variables(monkeypatch, variables)
        place, address = cluster.locate(1)
        assert place == cluster.Place(rank, len(processes))
        addresses.add(address)
        for gpu in machines.taken(cluster.local_device_ids()):
            assert (node, gpu) not in devices
            devices[node, gpu] = machines.Gpu(len(devices), node, rank)
    gpus = list(devices.values())
    mesh = make_mesh(mesh_config(loader.load(arguments, {}).config, gpus), gpus)
    for copy in mesh.devices[0]:  # Its shards of the weights are all on one node.
        assert len({gpu.slice_index for gpu in copy.flat}) == 1
    (address,) = addresses
    return address, {axis: size for axis, size in mesh.shape.items() if size > 1}


def test_the_slurm_example(tmp_path, monkeypatch):
    monkeypatch.setattr(accelerators, "_ROOT", machines.make(tmp_path))
    text = (EXAMPLES / "train.sbatch").read_text()
    assert '\nsrun maxtext "$@"' in text
    nodes, gpus = (int(re.search(rf"--{x}=(\d+)", text)[1]) for x in ("nodes", "gpus-per-node"))
    ways = list(map(int, re.findall(r"--ntasks-per-node=(\d+)", text)))
    assert ways == [8, 1]
    for tasks in ways:
        processes = [
            (node, machines.slurm_task(node, task, nodes, tasks, gpus))
            for node in range(nodes)
            for task in range(tasks)
        ]
        assert start(processes, [], monkeypatch) == ("node1:61447", {"data": nodes, "fsdp": gpus})


def test_the_jobset_example(tmp_path, monkeypatch):
    jobset = yaml.safe_load((EXAMPLES / "jobset.yaml").read_text())
    (replicated,) = jobset["spec"]["replicatedJobs"]
    job = replicated["template"]["spec"]
    (container,) = job["template"]["spec"]["containers"]
    gpus, pods = container["resources"]["limits"]["nvidia.com/gpu"], job["parallelism"]
    assert (gpus, job["completions"], job["completionMode"]) == (8, pods, "Indexed")
    assert (replicated["replicas"], container["command"]) == (1, ["maxtext", "train"])
    monkeypatch.setattr(accelerators, "_ROOT", machines.make(tmp_path, gpus, container=True))
    shared = {variable["name"]: variable.get("value", "uid") for variable in container["env"]}
    processes = [(pod, shared | {"JOB_COMPLETION_INDEX": pod}) for pod in range(pods)]
    address, shape = start(processes, container["args"], monkeypatch)
    name = jobset["metadata"]["name"]
    assert address.partition(":")[0] == f"{name}-{replicated['name']}-0-0.{name}"  # The first pod.
    assert shape == {"data": pods, "fsdp": gpus}
