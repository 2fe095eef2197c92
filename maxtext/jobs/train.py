"""The entry point of every command that trains: builds the job, and hands it to the runner."""

import contextlib
import logging

from maxtext.checkpoints.directory import CHECKPOINTS, CheckpointDirectory
from maxtext.checkpoints.naming import find_items
from maxtext.checkpoints.record import Record, items_folder
from maxtext.configs.resumed_keys import newest_checkpoint
from maxtext.configs.run_folder import run_folder
from maxtext.errors import UserError
from maxtext.jobs.builders import devices, room
from maxtext.jobs.definition import Invocation
from maxtext.jobs.run_config import require_own_folder, run_config
from maxtext.jobs.setup import Setup
from maxtext.run import runner

log = logging.getLogger(__name__)


def train(invocation: Invocation) -> None:
    """Trains the invocation's job, or resumes its run."""
    config, definition = invocation.config, invocation.job
    definition.warn(config)
    require_own_folder(config)
    with devices.on_mesh(config) as mesh:
        resumed = newest_checkpoint(config)
        # From here on use `setup.config`: the weights, the data and the devices change some keys.
        setup = Setup(config, may_download=True, resumed=resumed)
        _require_weights(setup)
        if resumed:
            _warn_of_newer_weights(config.load_parameters_path, resumed.record)
        definition.choose_sizes(setup)
        job = definition.make_job(setup, mesh)
        room.require_room_to_train(setup.config, job, definition.smaller_microbatch(setup.config))
        definition.describe(setup, job)
        runner.run(job, definition.prepare_run(setup, job, run_config(invocation, setup, job)))


def _require_weights(setup: Setup) -> None:
    """Raises UserError if a new run cannot find the weights of load_parameters_path.

    This comes early, because without the weights the config lacks their architecture, and later
    errors would mislead. A run that has checkpoints of its own does not need them.
    """
    c = setup.config
    own = CheckpointDirectory(f"{run_folder(c)}/{CHECKPOINTS}")
    if c.load_parameters_path and not (c.enable_checkpointing and own.steps()):
        setup.weights.require_present()


def _warn_of_newer_weights(path: str, resumed: Record) -> None:
    """Warns if load_parameters_path now means a newer checkpoint than this run started from."""
    started = resumed.origin.get("start", {}).get("path")
    if not (path and started and path == resumed.config.get("load_parameters_path")):
        return
    with contextlib.suppress(UserError, OSError):  # A resumed run does not need those weights.
        now = find_items(path)
        # Only STEP/items is compared, as the folders may have moved.
        if now != items_folder(path) and now.split("/")[-2:] != started.split("/")[-2:]:
            log.warning(
                f"{path} now means {now}, but this run started from {started}, and goes on with "
                "its own weights. To start from the newer ones, choose another run_name"
            )
