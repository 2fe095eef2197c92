"""`maxtext`, keeping a step in flight as it does on an accelerator."""

from maxtext.cli.main import run
from maxtext.run import runner

runner._keeps_a_step_in_flight = lambda job, config: True
run()
