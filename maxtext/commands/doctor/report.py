"""The results of `doctor`: a table, and JSON that is fit to publish."""

import dataclasses
import json
import math
import os
import re
from collections.abc import Sequence
from typing import Any

from maxtext.commands.doctor.findings import Finding
from maxtext.io import storage
from maxtext.reporting import environment

FORMAT_VERSION = 1
_PEERS = {"cudnn": "cuDNN", "xla": "XLA"}
_LEAST_SECRET_LENGTH = 6  # A shorter value, such as "false", is a setting.


def public(value: Any) -> Any:
    """Returns JSON data without this process's secrets and home folder, and with no NaN."""
    if isinstance(value, dict):
        return {key: public(x) for key, x in value.items()}
    if isinstance(value, list):
        return list(map(public, value))
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if not isinstance(value, str):
        return value
    for name, secret in os.environ.items():
        if environment.is_secret(name) and len(secret) >= _LEAST_SECRET_LENGTH:
            value = value.replace(secret, f"<{name}>")
    value = re.sub(r"://[^/\s]*@", "://<user>@", value)
    home = os.path.expanduser("~").rstrip("/")
    return re.sub(rf"(?<![\w/]){re.escape(home)}(?![\w.-])", "~", value) if home else value


def with_peers(findings: Sequence[Finding]) -> list[Finding]:
    """Returns the findings, with each attention kernel's speed compared to cuDNN's and XLA's."""
    timed = {(x.figures["backend"], x.figures["mask"]): x for x in findings if "mask" in x.figures}

    def compared(finding: Finding) -> Finding:
        own, detail, ratios = finding.figures, finding.detail, {}
        for backend, name in _PEERS.items():
            peer = timed.get((backend, own.get("mask")))
            if peer and own["backend"] not in (backend, "xla"):
                ratios[f"times_{backend}"] = ratio = peer.figures["seconds"] / own["seconds"]
                detail += f"; {ratio:.2f}x {name}"
        return dataclasses.replace(finding, detail=detail, figures=own | ratios)

    return list(map(compared, findings))


def write(path: str, findings: Sequence[Finding], seconds: float, is_finished: bool) -> None:
    """Writes the findings so far as JSON."""
    content = {
        "format_version": FORMAT_VERSION,
        "finished": is_finished,
        "passed": is_finished and not any(finding.is_fault for finding in findings),
        "seconds": round(seconds, 1),
        "findings": list(map(dataclasses.asdict, with_peers(findings))),
    }
    storage.write(path, (json.dumps(public(content), indent=1) + "\n").encode())


def print_table(findings: Sequence[Finding]) -> None:
    """Prints a row for each finding. Off a terminal, no row is wrapped."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for heading in "Check", "Status":
        table.add_column(heading, no_wrap=True)
    table.add_column("Result", overflow="fold")
    for finding in with_peers(findings):
        status = Text(finding.status.upper(), "bold red") if finding.is_fault else finding.status
        table.add_row(Text(finding.name), status, Text(finding.detail))
    console = Console()
    if not console.is_terminal:
        console = Console(width=10_000)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()), flush=True)
