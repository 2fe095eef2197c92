"""`maxtext`, with the FAULT at step 5: process 1 sleeps or raises, or the disk is full."""

import os
import resource
import time
from pathlib import Path

from maxtext.cli.main import run
from maxtext.reporting.reporter import Reporter

report = Reporter.step


def step(self, number, *others):
    if number == 5 and os.environ["FAULT"] == "full":
        while not list(
            Path(os.environ["FOLDER"]).glob("checkpoints/0")
        ):  # That save is to succeed.
            time.sleep(0.1)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    elif number == 5 and os.environ["JAX_PROCESS_ID"] == "1":
        time.sleep(1000) if os.environ["FAULT"] == "sleep" else 1 / 0
    report(self, number, *others)


Reporter.step = step
run()
