"""A child process of `doctor`: starts JAX as a run would, and runs some probes on the devices.

It appends a line of JSON to a file for each finding, and for each thing that it is about to do. If
it then crashes or hangs, the parent still has the findings so far, and knows what it was doing.

Its arguments are that file, its time limit in seconds, the probes, and keys for the config.
"""

import dataclasses
import faulthandler
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from maxtext.commands.doctor import attention, devices, experts
from maxtext.commands.doctor.children import WAITING
from maxtext.commands.doctor.findings import Finding
from maxtext.configs import loader
from maxtext.errors import exit_status
from maxtext.jobs.builders.devices import on_mesh
from maxtext.reporting import console
from maxtext.runtime import cluster

_PROBES: dict[str, Callable[..., Iterator[Finding]]] = {
    "devices": devices.describe,
    "matmul": devices.matmul,
    "collectives": devices.collectives,
    "attention": attention.probe,
    "experts": experts.probe,
}


def main(path: str, seconds: str, probes: str, keys: Sequence[str]) -> None:
    """Runs probes, which are given as in "devices,matmul" or "attention:xla"."""

    def write(**entry: Any) -> None:
        with open(path, "a") as file:
            file.write(json.dumps(entry) + "\n")

    faulthandler.dump_traceback_later(0.9 * float(seconds))  # For the log of a hang.
    console.start_logging(is_leader=True)
    config = loader.load(keys).config
    with (
        cluster.supervised(config.skip_jax_distributed_system),
        on_mesh(config),
        jax.set_mesh(None),
    ):
        write(variables=devices.flag_variables())
        for probe in probes.split(","):
            name, *arguments = probe.split(":")
            for finding in _PROBES[name](lambda doing: write(doing=doing), *arguments):
                write(finding=dataclasses.asdict(finding))
        write(doing=WAITING)
        cluster.barrier()


if __name__ == "__main__":
    sys.exit(exit_status(lambda: main(sys.argv[1], sys.argv[2], sys.argv[3], sys.argv[4:])))
