"""The function of every command that trains."""

import logging

from maxtext.configs.resumed_keys import newest_checkpoint
from maxtext.configs.run_folder import run_folder, run_name
from maxtext.jobs.builders import devices, room
from maxtext.jobs.builders.run import require_own_folder, run_config
from maxtext.jobs.definition import Invocation
from maxtext.jobs.setup import Setup
from maxtext.run import runner

log = logging.getLogger(__name__)


def train(invocation: Invocation) -> None:
    """Trains the invocation's job, or resumes its run."""
    config, definition = invocation.config, invocation.job
    definition.warn(config)
    require_own_folder(config)
    with devices.on_mesh(config) as mesh:
        setup = Setup(config, may_download=True, resumed=newest_checkpoint(config))
        log.info("Run: %s, in %s", run_name(config), run_folder(config))
        definition.choose_sizes(setup)
        job = definition.make_job(setup, mesh)
        room.require_room_to_train(setup.config, job)
        definition.describe(setup, job)
        runner.run(job, run_config(invocation, setup, job))
