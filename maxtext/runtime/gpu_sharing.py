"""Shares the GPUs of a node among its tasks, so that each GPU is used exactly once."""

import collections
import os
import re
import socket

from maxtext.errors import UserError, shorten
from maxtext.runtime import accelerators, launchers
from maxtext.runtime.peers import Peers


def local_device_ids(views_differ: bool | None = None) -> list[int] | None:
    """Returns the ordinals of the GPUs that this process should take, or None for all it sees.

    Under Slurm or Open MPI, tasks that see the same GPUs take equal parts of them. Raises UserError
    if those do not divide. It does not start JAX's backend.

    `views_differ` is what `compare_views` has found. If it is None, the machine's files decide.
    """
    if given := os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        if not re.fullmatch(r" *\d+ *(, *\d+ *)*", given):
            raise UserError(f"JAX_LOCAL_DEVICE_IDS={shorten(given)} must be a list such as 0,1")
        return list(map(int, given.split(",")))
    task = launchers.task_on_node()
    if not task or task.count == 1 or launchers.place().count == 1:
        return None
    found = accelerators.visible()
    if not (found.gpus and accelerators.cuda_plugins()):
        # JAX uses another maker's GPUs, which we cannot count; or the CPU, and ignores this.
        return [task.index]
    if _has_its_own(found, task.count) if views_differ is None else views_differ:
        return None
    if found.gpus % task.count:
        raise UserError(
            f"the {task.count} tasks on this node cannot take equal parts of its {found.gpus} "
            "GPUs. Start one task on each node, or one for each GPU; or name each task's GPUs in "
            "JAX_LOCAL_DEVICE_IDS"
        )
    each = found.gpus // task.count
    return list(range(task.index * each, (task.index + 1) * each))


def compare_views(peers: Peers) -> bool | None:
    """Returns whether the tasks on this node differ in CUDA_VISIBLE_DEVICES. All must call it.

    Open MPI knows nothing of GPUs, so only that variable can give a task its own. If it is not set,
    the result is None.
    """

    def by_rank(views: list[list[str | None]]) -> str:
        on_host = collections.defaultdict(set)
        for host, listed in views:
            on_host[host].add(listed)
        return "".join("1" if len(on_host[host]) > 1 else "0" for host, _ in views)

    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    differ = peers.combine([socket.gethostname(), listed], by_rank)[peers.index] == "1"
    return None if listed is None else differ


def _has_its_own(found: accelerators.Accelerators, tasks: int) -> bool:
    """Returns whether the launcher has already given each task its own GPUs, and hides the rest."""
    is_partitioned = os.environ.get("CUDA_VISIBLE_DEVICES", "").startswith("MIG-")
    if 0 < found.gpus_on_bus < found.gpus * tasks and not is_partitioned:
        return False  # The machine has too few for that.
    # The first counts the GPUs of all the node's tasks. Only sbatch sets the second.
    is_its_share = os.environ.get("SLURM_GPUS_ON_NODE") == str(found.gpus * tasks)
    for_a_task = os.environ.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2]  # As in h100:2.
    return is_its_share or for_a_task == str(found.gpus) or found.gpus < tasks
