"""`maxtext`, with process 1 sleeping or raising at step 5, as the variable FAULT says."""

import os
import time

from maxtext.cli.main import run
from maxtext.reporting.reporter import Reporter

report = Reporter.step


def step(self, number, *others):
    if number == 5 and os.environ["JAX_PROCESS_ID"] == "1":
        time.sleep(1000) if os.environ["FAULT"] == "sleep" else 1 / 0
    report(self, number, *others)


Reporter.step = step
run()
