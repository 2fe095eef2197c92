"""What started this process, and its place in the job, from the environment alone.

Several launchers' variables may be set at once. The first of these that applies is used:

1. JAX's own, which the user or `maxtext launch` has set for this very process.
2. Open MPI's, else Slurm's, if it has started several tasks. They count tasks, so they also hold
   where a script has exported NNODES.
3. NNODES and NODE_RANK, as MaxText's scripts and XPK set them for one process on each GPU node.
4. XPK's for CPU nodes.
5. GKE's for TPU hosts.

Variables that describe only half of a job are refused: its processes would each train alone, and
all in one folder.
"""

import contextlib
import dataclasses
import os
import re
from pathlib import Path

from maxtext import _compat
from maxtext.errors import UserError, shorten

MAX_PROCESSES = 2**16
# By JAX's name for a launcher of tasks: the variables with a task's index and their number.
_TASK_VARIABLES = {
    "ompi": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    "slurm": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
}
_COORDINATORS = "JAX_COORDINATOR_ADDRESS", "JAX_COORDINATOR_IP"
_DEFAULT_PORTS = {"xpk_cpu": "1234", "tpu": "8482"}  # MaxText's, and JAX's.
_TO_RUN_ALONE = "or, to run alone, add skip_jax_distributed_system=True"


class HalfOfAJob(UserError):
    """The variables give a rank, a count or a coordinator without the rest."""


@dataclasses.dataclass(frozen=True)
class Place:
    """A process's rank, the number of processes in its job, and the name of their launcher."""

    index: int = 0
    count: int = 1
    launcher: str = dataclasses.field(default="", compare=False)


def place() -> Place:
    """Returns this process's place. Raises UserError if the variables describe half of a job."""
    if _get("JAX_NUM_PROCESSES"):
        # Kubernetes sets JOB_COMPLETION_INDEX in each pod of a JobSet's job.
        in_pod = _get("JOB_COMPLETION_INDEX") and "JAX_PROCESS_ID" not in os.environ
        return _read(
            "", "JOB_COMPLETION_INDEX" if in_pod else "JAX_PROCESS_ID", "JAX_NUM_PROCESSES"
        )
    task = _task()
    if task and task.count > 1:
        if (on_node := task_on_node()) and on_node.count == task.count:
            require_single_node(f"its {task.count} tasks are all on this one")
        return task
    if _get("NNODES") and (_get("NODE_RANK") or not task):  # A lone step of a larger allocation.
        return _read("nodes", "NODE_RANK", "NNODES")
    if _get("JAX_PROCESS_COUNT"):
        return _of_xpk_cpu_job()
    if hosts := _tpu_hosts():
        return _of_tpu_host(len(hosts))
    _refuse_parts_without_a_count(has_task=bool(task))
    return task or Place()


def task_on_node() -> Place | None:
    """Returns this task's index among the tasks on its node, if Open MPI or Slurm says so."""
    if not (task := _task()):
        return None
    if task.launcher == "ompi":
        index, count = _get("OMPI_COMM_WORLD_LOCAL_RANK"), _get("OMPI_COMM_WORLD_LOCAL_SIZE")
    else:
        index, count = _get("SLURM_LOCALID"), _slurm_tasks_on_node()
    if not (index.isdecimal() and count.isdecimal()):
        return None
    return Place(int(index), int(count), task.launcher)


def require_single_node(cause: str) -> None:
    """Raises UserError if NNODES and NODE_RANK describe several nodes, which `cause` rules out."""
    nodes = _get("NNODES")
    if _get("NODE_RANK") and nodes.isdecimal() and int(nodes) > 1:
        raise UserError(
            f"NNODES={nodes} and NODE_RANK describe a job on several nodes, but {cause}, so each "
            "node would train alone. Start one plain process on each node, which takes all of its "
            "GPUs, or unset NNODES"
        )


def coordinator(here: Place) -> str:
    """Returns process 0's HOST:PORT, as the variables give it.

    The port may be missing, and the result is empty if they name no host.
    """
    address = next(filter(None, map(_get, _COORDINATORS)), "")
    if not address and here.launcher == "tpu":
        address = (_get("MEGASCALE_COORDINATOR_ADDRESS") or _tpu_hosts()[0]).partition(":")[0]
    if address == _get("JAX_COORDINATOR_IP") and address.count(":") > 1 and "[" not in address:
        address = f"[{address}]"
    port = _get("JAX_COORDINATOR_PORT") or _DEFAULT_PORTS.get(here.launcher)
    has_port = ":" in address.rpartition("]")[2]
    return f"{address}:{port}" if address and port and not has_port else address


def is_xpk() -> bool:
    """Returns whether XPK has started this process.

    It sets no variable on a TPU host, so look for its script among the process's ancestors too.
    """
    if _get("REPLICATED_JOB_NAME") == "slice-job":
        return True
    pid = os.getppid()
    with contextlib.suppress(OSError):
        while pid:
            if b"echo XPK Start:" in Path(f"/proc/{pid}/cmdline").read_bytes():
                return True
            pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
    return False


def _get(name: str) -> str:
    return os.environ.get(name, "")


def _read(launcher: str, index_name: str, count_name: str) -> Place:
    index, count = _get(index_name), _get(count_name)
    if not index and count == "1":
        return Place(0, 1, launcher)
    if not index:
        raise HalfOfAJob(
            f"{count_name}={count} is set, but {index_name} is not, so this process has no rank. "
            f"Give each process its own, from 0; {_TO_RUN_ALONE}"
        )
    if not (index.isdecimal() and count.isdecimal() and int(index) < int(count) <= MAX_PROCESSES):
        raise UserError(
            f"{index_name}={index} and {count_name}={count} do not place this process: both "
            f"must be whole numbers up to {MAX_PROCESSES:,}, the first less than the second"
        )
    return Place(int(index), int(count), launcher)


def _number(name: str, default: str = "") -> int:
    if not (text := _get(name) or default).isdecimal():
        raise UserError(f"{name} must be a whole number to place this process, not {shorten(text)}")
    return int(text)


def _task() -> Place | None:
    for launcher, (index_name, count_name) in _TASK_VARIABLES.items():
        if _get(count_name):
            return _read(launcher, index_name, count_name)
    return None


def _slurm_tasks_on_node() -> str:
    """Returns this node's entry in a list such as "8(x3),4", or nothing if Slurm gives none."""
    listed = _get("SLURM_STEP_TASKS_PER_NODE") or _get("SLURM_TASKS_PER_NODE")
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", listed)
    counts = [count for count, nodes in runs for _ in range(int(nodes or 1))]
    node = _number("SLURM_NODEID", "0")
    return counts[node] if node < len(counts) else ""


def _in_groups(launcher: str, group: int, size: int, member: int, count: int) -> Place:
    index = group * size + member
    if not (member < size and index < count <= MAX_PROCESSES):
        raise UserError(
            f"the launcher's variables make this host {member} of the {size} in slice {group}, "
            f"which does not fit a job of {count} processes; correct them"
        )
    return Place(index, count, launcher)


def _of_xpk_cpu_job() -> Place:
    names = "JOB_INDEX", "PROCESSES_IN_JOB", "JOB_COMPLETION_INDEX", "JAX_PROCESS_COUNT"
    return _in_groups("xpk_cpu", *map(_number, names))


def _tpu_hosts() -> list[str]:
    """Returns the hosts of this TPU slice, in order, if the variables name them."""
    listed = _get("TPU_PROCESS_ADDRESSES") or _get("TPU_WORKER_HOSTNAMES")
    if path := _get("TPU_PROCESS_ADDRESSES_PATH"):
        try:
            listed = Path(path).read_text().strip()
        except OSError as error:
            raise UserError(f"TPU_PROCESS_ADDRESSES_PATH={path}: {error.strerror}") from None
    return listed.split(",") if listed else []


def _of_tpu_host(hosts: int) -> Place:
    slices = _number("MEGASCALE_NUM_SLICES", "1")
    own_slice = _number("MEGASCALE_SLICE_ID") if slices > 1 else 0
    worker = _number("TPU_WORKER_ID") if hosts > 1 else 0
    if slices > 1 and not any(map(_get, ["MEGASCALE_COORDINATOR_ADDRESS", *_COORDINATORS])):
        raise UserError(f"MEGASCALE_NUM_SLICES={slices} needs MEGASCALE_COORDINATOR_ADDRESS")
    return _in_groups("tpu", own_slice, hosts, worker, slices * hosts)


def _refuse_parts_without_a_count(has_task: bool) -> None:
    counts = {"JAX_PROCESS_ID": "JAX_NUM_PROCESSES", "NODE_RANK": "NNODES"}
    if has_task:  # It is the only task, unless a rank says otherwise.
        counts = {name: count for name, count in counts.items() if _get(name) != "0"}
    elif not _compat.tpu_chips()[0]:  # A TPU pod's metadata has the count.
        counts |= dict.fromkeys(_COORDINATORS, "JAX_NUM_PROCESSES or NNODES")
    if "TPU_SKIP_MDS_QUERY" in os.environ:  # Then nothing else will name the other hosts.
        lone = {"TPU_WORKER_ID": "0", "MEGASCALE_NUM_SLICES": "1"}
        counts |= {name: "TPU_WORKER_HOSTNAMES" for name, x in lone.items() if _get(name) != x}
    for name, count in counts.items():
        if _get(name):
            raise HalfOfAJob(
                f"{name} is set, but not {count}, so every process would train alone. Set the "
                f"number of processes too; {_TO_RUN_ALONE}"
            )
