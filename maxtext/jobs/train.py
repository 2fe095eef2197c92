"""The function of every command that trains."""

import contextlib
from typing import Any

from maxtext.checkpoints.directory import CheckpointDirectory
from maxtext.checkpoints.record import Damaged, read_record
from maxtext.configs.schema import Config
from maxtext.jobs.builders import devices
from maxtext.jobs.builders.run import check_run_keys, run_config, run_folder
from maxtext.jobs.definition import Invocation
from maxtext.jobs.setup import Setup
from maxtext.run import runner


def train(invocation: Invocation) -> None:
    """Trains the invocation's job, or resumes its run."""
    config, definition = invocation.config, invocation.job
    definition.check_ready(config)
    check_run_keys(config)
    with devices.on_mesh(config) as mesh:
        setup = Setup(config, may_download=True, resumed=_resumed_keys(config))
        job = definition.make_job(setup, mesh)
        runner.run(job, run_config(invocation, setup, job))


def _resumed_keys(c: Config) -> dict[str, Any]:
    """Returns the keys of the run's newest readable checkpoint, if the run names stored weights."""
    if c.enable_checkpointing and (c.load_parameters_path or c.load_full_state_path):
        directory = CheckpointDirectory(f"{run_folder(c)}/checkpoints")
        for step in directory.steps():
            with contextlib.suppress(Damaged):  # Resuming reports it.
                if saved := read_record(directory.items(step)):
                    return saved.config
    return {}
