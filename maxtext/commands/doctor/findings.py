"""What a check finds, and how the findings of several processes become one."""

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any

from maxtext.runtime.connection import listed


class Status(enum.StrEnum):
    """From the best to the worst."""

    OK = "ok"
    SKIPPED = "skipped"
    STOPPED = "stopped"  # Because of another process.
    FAILED = "failed"
    HUNG = "hung"
    WRONG = "wrong"

    @property
    def severity(self) -> int:
        """Its place in that order."""
        return list(Status).index(self)


@dataclasses.dataclass
class Finding:
    """One row of the table.

    Attributes:
      name: what was checked. Every process gives a check the same name.
      status: how it went.
      detail: the result in words.
      figures: the result for programs. If there are "seconds", the slowest process's are reported.
      log: the end of the log of a child process that failed, or the stacks of one that hung.
    """

    name: str
    status: Status
    detail: str
    figures: dict[str, Any] = dataclasses.field(default_factory=dict)
    log: str = ""

    def __post_init__(self) -> None:
        self.status = Status(self.status)  # JSON brings it as text.

    @property
    def is_fault(self) -> bool:
        """Whether the machine fails by it."""
        return self.status not in (Status.OK, Status.SKIPPED)


def verdict(is_right: bool) -> Status:
    """Returns the status of a result that was compared with the right one."""
    return Status.OK if is_right else Status.WRONG


def merged(by_process: Sequence[Sequence[Finding]]) -> list[Finding]:
    """Returns the worst or slowest finding of each name, which says in which processes it arose."""
    by_name: dict[str, dict[int, Finding]] = {}
    for rank, own in enumerate(by_process):
        for finding in own:
            by_name.setdefault(finding.name, {})[rank] = finding
    results = []
    for by_rank in by_name.values():
        worst = max(by_rank.values(), key=_badness)
        if worst.is_fault and len(by_process) > 1:
            ranks = [rank for rank, x in by_rank.items() if x.status == worst.status]
            worst = dataclasses.replace(worst, detail=f"{listed(ranks)}: {worst.detail}")
        results.append(worst)
    return results


def _badness(finding: Finding) -> tuple[int, float]:
    return finding.status.severity, finding.figures.get("seconds", 0)
