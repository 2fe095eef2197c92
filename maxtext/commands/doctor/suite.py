"""Makes the checks of `doctor` in order, and reports them."""

import contextlib
import dataclasses
import tempfile
import time
from collections.abc import Collection, Iterator
from pathlib import Path

from maxtext.commands import child
from maxtext.commands.doctor import report, software, training
from maxtext.commands.doctor.children import Children
from maxtext.commands.doctor.findings import Finding, Status
from maxtext.errors import RunError
from maxtext.io import storage
from maxtext.reporting import console
from maxtext.runtime import cluster
from maxtext.runtime.peers import Peers

CHECKS = "matmul", "collectives", "attention", "experts", "training", "mfu"
_MEETING_SECONDS = 300


@dataclasses.dataclass(frozen=True)
class DoctorConfig:
    """The options of `maxtext doctor`."""

    checks: Collection[str]
    hardware: str
    timeout_seconds: float
    base_output_directory: str
    output_file: str
    alone: bool


def run(config: DoctorConfig) -> None:
    """Makes the checks. Process 0 writes the JSON after each, and the table at the end.

    Raises:
      RunError: if a result is wrong, or a check has failed or hung.
      Stopped: if a signal ended it early.
    """
    began, findings = time.monotonic(), list[Finding]()
    with contextlib.ExitStack() as cleanup:
        peers = _meet(config)
        cleanup.callback(peers.close)
        console.set_leader(peers.index == 0)

        def write(is_finished: bool) -> None:
            if peers.index == 0:
                report.write(config.output_file, findings, time.monotonic() - began, is_finished)

        if peers.index == 0:
            storage.require_writable(config.output_file.rpartition("/")[0] or "/", "output_file")
            if config.base_output_directory:
                storage.require_writable(config.base_output_directory, "base_output_directory")
            cleanup.callback(report.print_table, findings)
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        keys = [f"hardware={config.hardware}", f"jax_cache_dir={scratch}/compiled"]
        keys.append(f"skip_jax_distributed_system={config.alone}")
        signals = cleanup.enter_context(child.noting_signals())
        children = Children(peers, scratch, keys, config.timeout_seconds, signals)
        for found in _check(config, children):
            findings += found
            write(is_finished=False)
        write(is_finished=True)
    ending = f"in {time.monotonic() - began:.0f} s. The details are in {config.output_file}"
    if faults := [finding.name for finding in findings if finding.is_fault]:
        raise RunError(f"this machine did not pass: {'; '.join(faults)}. It was checked {ending}")
    if peers.index == 0:
        print(f"Passed {ending}")


def _meet(config: DoctorConfig) -> Peers:
    """Waits for the other processes, which must have the same versions and make the same checks."""
    place, address = (cluster.Place(), "") if config.alone else cluster.locate(_MEETING_SECONDS)
    facts = software.versions() | {"checks": str(config.checks), "hardware": config.hardware}
    connections = cluster.meet(place, address, _MEETING_SECONDS, facts) if place.count > 1 else {}
    return Peers(place, address, connections, config.timeout_seconds + _MEETING_SECONDS)


def _check(config: DoctorConfig, children: Children) -> Iterator[list[Finding]]:
    """Yields the findings of each child."""
    yield children.share(software.describe())
    probes = ["devices", *(name for name in ("matmul", "collectives") if name in config.checks)]
    yield (found := children.probe("devices", ",".join(probes)))
    figures = {finding.name: finding.figures for finding in found}
    if not (devices := figures.get("devices")):
        yield [Finding("all else", Status.SKIPPED, "JAX did not start")]
        return
    if "attention" in config.checks:
        for backend, obstacle in devices["backends"].items():
            name = f"attention {backend}"
            if obstacle:
                yield [Finding(name, Status.SKIPPED, f"it {obstacle}")]
            else:
                yield children.probe(name, f"attention:{backend}")
    if "experts" in config.checks:
        yield children.probe("experts", "experts")
    if "training" in config.checks:
        yield training.check_resuming(children, devices, config.base_output_directory)
    if "mfu" in config.checks:
        yield training.check_utilisation(children, devices, figures.get("matmul", {}).get("tflops"))
