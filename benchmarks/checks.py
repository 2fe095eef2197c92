"""Runs a `maxtext` command, and prints the share of its time that went to looking for damage."""

import collections
import functools
import pkgutil
import threading
import time
from collections.abc import Callable
from typing import Any

from maxtext.cli.main import run

# Each function is named where it is called, as that is the name to replace.
CHECKS = {
    "reading the token cache": ["data.cache.part:PartReader.read"],
    "checksums for saving": ["checkpoints.save:Saver._with_checksums"],
    "checks on loading": [
        "checkpoints.restore:checksums",
        "checkpoints.tokenizer_copy:TokenizerCopy.check",
        "checkpoints.reading:require_finite",
        "checkpoints.huggingface.read:_is_finite",
        "jobs.start:checksum",
    ],
}


def timed(function: Callable, label: str, totals: dict[str, float]) -> Callable:
    """Returns the function, made to add its seconds to `totals[label]`."""

    @functools.wraps(function)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        # Other threads run beside the step, and cost it only the processor time that they take.
        is_main = threading.current_thread() is threading.main_thread()
        clock = time.perf_counter if is_main else time.thread_time
        started = clock()
        try:
            return function(*arguments, **options)
        finally:
            totals[label] += clock() - started

    return wrapper


def main() -> None:
    """Runs the command that the arguments spell."""
    started, totals = time.perf_counter(), collections.defaultdict[str, float](float)
    for label, names in CHECKS.items():
        for name in names:
            module, _, path = f"maxtext.{name}".partition(":")
            owner_name, _, attribute = path.rpartition(".")
            owner = pkgutil.resolve_name(f"{module}:{owner_name}")
            setattr(owner, attribute, timed(getattr(owner, attribute), label, totals))
    try:
        run()
    finally:
        whole = time.perf_counter() - started
        for label, seconds in (totals | {"all checks": sum(totals.values())}).items():
            print(f"{label:26}{seconds:7.3f} s of {whole:.1f} s: {seconds / whole:.2%}")


if __name__ == "__main__":
    main()
