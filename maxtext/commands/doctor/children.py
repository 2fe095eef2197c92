"""Runs each check in a child process with a time limit, so that a crash or a hang is a finding.

Under a launcher, every process of `doctor` starts the same child at the same time, and those
children form one JAX job. `doctor` itself never opens a device, because only one process can hold
it, and the children need it.
"""

import dataclasses
import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path

from maxtext import errors
from maxtext.commands import child
from maxtext.commands.doctor import findings, report
from maxtext.commands.doctor.findings import Finding, Status
from maxtext.runtime import watchdog
from maxtext.runtime.peers import Peers

WAITING = "waiting for the other processes"
_LOG_CHARACTERS = 6000
log = logging.getLogger(__name__)


@dataclasses.dataclass
class Children:
    """Runs the child processes of `doctor`, in step with the other hosts.

    Attributes:
      peers: the other processes of `doctor`.
      scratch: a local folder, for logs and caches.
      keys: go to every child.
      timeout_seconds: for one child.
      signals: gets each signal to stop.
    """

    peers: Peers
    scratch: Path
    keys: Sequence[str]
    timeout_seconds: float
    signals: Sequence[int]
    # The flags that an earlier child has found its compiler to take. The next need not try them.
    _flags: dict[str, str] = dataclasses.field(default_factory=dict)

    def probe(self, name: str, probes: str) -> list[Finding]:
        """Runs probes (see `probe.py`), and returns what all processes have found."""
        path = self.scratch / f"{name}.jsonl"
        path.write_text("")
        own = str(path), str(self.timeout_seconds), probes, "steps=1"
        status, text = self._run(name, "maxtext.commands.doctor.probe", own)
        entries = list(map(json.loads, path.read_text().splitlines()))
        for entry in entries:
            self._flags |= entry.get("variables", {})
        found = [Finding(**entry["finding"]) for entry in entries if "finding" in entry]
        doing = ["starting", *(entry["doing"] for entry in entries if "doing" in entry)][-1]
        return self.share(found + self._failure(name, status, text, doing))

    def train(self, name: str, keys: Sequence[str]) -> tuple[list[Finding], str]:
        """Runs `maxtext train`. Returns its failure in any process, and its log in this one."""
        status, text = self._run(name, "maxtext", ["train", *keys])
        doing = "training" if "completed step" in text else "starting or compiling"
        return self.share(self._failure(name, status, text, doing)), text

    def share(self, own: Sequence[Finding]) -> list[Finding]:
        """Returns the findings of all processes, without this one's secrets. All must call it."""

        def merge(by_process: list[list[dict]]) -> list[dict]:
            parsed = [[Finding(**x) for x in theirs] for theirs in by_process]
            return list(map(dataclasses.asdict, findings.merged(parsed)))

        sent = report.public(list(map(dataclasses.asdict, own)))
        return [Finding(**x) for x in self.peers.combine(sent, merge)]

    def _run(self, name: str, module: str, arguments: Sequence[str]) -> tuple[int | None, str]:
        """Returns a child's status, or None if it ran out of time; and its log."""
        log.info("Checking %s", name)
        # An M_<KEY> variable is meant for the user's own runs, and the error file for this process.
        ours = {x: y for x, y in os.environ.items() if x[:2] != "M_" and x != errors.ERROR_FILE}
        variables = ours | self.peers.variables | self._flags
        command, path = ["-m", module, *arguments, *self.keys], self.scratch / "child.log"
        with path.open("wb") as output:
            status = child.run_python(
                command, variables, output, self.timeout_seconds, self.signals
            )
        if self.signals:
            raise errors.Stopped(self.signals[0], f"{name} and the later checks were not made")
        return status, path.read_text(errors="replace")

    def _failure(self, name: str, status: int | None, text: str, doing: str) -> list[Finding]:
        """Returns the finding of a child that did not end well, or nothing."""
        if status == 0:
            return []
        text = report.public(text)  # Before it is cut, which could leave a part of a secret.
        if status is None:
            kind = Status.HUNG
            cause = f"it was ended after timeout_seconds={self.timeout_seconds:g}"
        else:
            kind, cause = Status.FAILED, child.describe_failure(status, text)
        if self.peers.count > 1 and (doing == WAITING or status in watchdog.BLAMELESS_STATUSES):
            kind = Status.STOPPED
        # A probe's stacks follow this mark, with the innermost calls first.
        stacks = "".join(text.partition("Timeout (")[1:]) if status is None else ""
        excerpt = stacks[:_LOG_CHARACTERS] if stacks else text[-_LOG_CHARACTERS:]
        return [Finding(f"{name}, its process", kind, f"{doing}: {cause}", log=excerpt)]
