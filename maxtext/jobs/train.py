"""The function of every command that trains."""

from maxtext.configs.resumed_keys import newest_checkpoint
from maxtext.jobs.builders import devices, room
from maxtext.jobs.builders.run import require_own_folder, run_config
from maxtext.jobs.definition import Invocation
from maxtext.jobs.setup import Setup
from maxtext.run import runner


def train(invocation: Invocation) -> None:
    """Trains the invocation's job, or resumes its run."""
    config, definition = invocation.config, invocation.job
    definition.warn(config)
    require_own_folder(config)
    with devices.on_mesh(config) as mesh:
        setup = Setup(config, may_download=True, resumed=newest_checkpoint(config))
        job = definition.make_job(setup, mesh)
        room.require_room_to_train(setup.config, job)
        runner.run(job, run_config(invocation, setup, job))
