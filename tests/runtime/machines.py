"""Stand-ins for a machine with GPUs: its files, its launcher's variables and JAX's devices.

As a program, it runs `maxtext` on the machine whose files are in the folder MACHINE.
"""

import dataclasses
import os
from pathlib import Path

from maxtext.cli import main
from maxtext.runtime import accelerators

_PREFIXES = (
    *("SLURM_", "OMPI_", "TPU_", "MEGASCALE_", "CUDA_", "KUBERNETES_", "BUILD_WORKSPACE_"),
    *("JAX_COORDINATOR_", "JAX_PROCESS_", "JAX_NUM_PROCESSES", "JAX_LOCAL_", "NNODES", "NODE_RANK"),
)


def set_variables(monkeypatch, variables):
    """Replaces every launcher's variables with these: a dict, or text such as "A=1 B=2"."""
    for name in [name for name in os.environ if name.startswith(_PREFIXES)]:
        monkeypatch.delenv(name)
    if isinstance(variables, str):
        variables = dict(pair.split("=", 1) for pair in variables.split())
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))


def make(root, cards=8, files=None, denied=0, driver="580.65.06", container=False):
    """Writes what Linux shows of NVIDIA cards. `files` are in /dev, and a cgroup denies some."""

    def write(path, text=""):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text + "\n")

    for card in range(cards):
        for function, kind in enumerate(["0x030200", "0x040300"]):  # The GPU, and its sound.
            write(f"sys/bus/pci/devices/0000:{card:02}:00.{function}/vendor", "0x10de")
            write(f"sys/bus/pci/devices/0000:{card:02}:00.{function}/class", kind)
        if driver:
            write(f"proc/driver/nvidia/gpus/0000:{card:02}:00.0/information")
    if driver:
        name = "NVIDIA UNIX Open Kernel Module for x86_64"
        write(
            "proc/driver/nvidia/version", f"NVRM version: {name}  {driver}  \nGCC version: 12.2.0"
        )
    for number in range((cards if driver else 0) if files is None else files):
        write("dev/nvidiactl")
        if number < denied:  # Even root cannot open this.
            (root / f"dev/nvidia{number}").symlink_to("nowhere")
        else:
            write(f"dev/nvidia{number}")
    if container:
        write(".dockerenv")
    return root


def slurm_task(node, task, nodes, tasks, gpus=8, gpus_per_task=None):
    """What Slurm 22.05's `srun` sets for a task. `tasks` and `gpus` are for each node."""
    seen = range(task * gpus_per_task, (task + 1) * gpus_per_task) if gpus_per_task else range(gpus)
    return {
        "SLURM_JOB_ID": 7,
        "SLURM_PROCID": node * tasks + task,
        "SLURM_LOCALID": task,
        "SLURM_NODEID": node,
        "SLURM_NTASKS": nodes * tasks,
        "SLURM_STEP_NUM_TASKS": nodes * tasks,
        "SLURM_STEP_NUM_NODES": nodes,
        "SLURM_STEP_NODELIST": f"node[1-{nodes}]",
        "SLURM_STEP_TASKS_PER_NODE": f"{tasks}(x{nodes})",
        "SLURM_GPUS_ON_NODE": gpus,
        "SLURM_STEP_GPUS": ",".join(map(str, seen)),
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, seen)),
    }


def taken(ordinals, cards=8):
    """The machine's own numbers of the GPUs that JAX takes, given `local_device_ids`."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    seen = list(map(int, listed.split(","))) if listed else list(range(cards))
    return seen if ordinals is None else [seen[ordinal] for ordinal in ordinals]


@dataclasses.dataclass(frozen=True)
class Gpu:
    """A device as XLA reports it: every host is a slice."""

    id: int
    slice_index: int
    process_index: int
    platform = "gpu"
    device_kind = "NVIDIA H100 80GB HBM3"


def gpus(*on_each_host):
    hosts = [host for host, count in enumerate(on_each_host) for _ in range(count)]
    return [Gpu(number, host, host) for number, host in enumerate(hosts)]


if __name__ == "__main__":
    accelerators._ROOT = Path(os.environ["MACHINE"])
    main.run()
