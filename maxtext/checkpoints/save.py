"""Writes a run's checkpoints to `checkpoints/STEP/items`, and prunes the old ones."""

import dataclasses
import logging
from typing import Any

import orbax.checkpoint as ocp

from maxtext.checkpoints.checksum import checksum
from maxtext.checkpoints.config import SaveConfig
from maxtext.checkpoints.record import Record
from maxtext.errors import RunError
from maxtext.io import orbax_s3

log = logging.getLogger(__name__)


class Saver:
    """Saves a run's state with Orbax. A save that fails raises RunError."""

    def __init__(self, config: SaveConfig) -> None:
        self._folder, self._step = config.folder, -1
        orbax_s3.enable(config.folder)
        handlers = ocp.handlers.DefaultCheckpointHandlerRegistry()
        handler = ocp.PyTreeCheckpointHandler(
            use_ocdbt=config.use_ocdbt, use_zarr3=config.use_zarr3
        )
        handlers.add("items", ocp.args.PyTreeSave, handler)
        options = ocp.CheckpointManagerOptions(
            enable_async_checkpointing=config.in_background,
            preservation_policy=ocp.checkpoint_managers.LatestN(config.keep),
            **orbax_s3.manager_options(config.folder),
        )
        self._manager = ocp.CheckpointManager(
            config.folder, options=options, handler_registry=handlers
        )

    def save(self, step: int, state: Any, record: Record) -> None:
        """Saves the state and its record, with checksums. Every process must call it.

        A background save returns as soon as the state has been copied off its devices.
        """
        self.wait()
        self._step = step
        log.info("Saving step %d to %s/%d", step, self._folder, step)
        weights = checksum(state["params"])
        whole = (weights + checksum(state | {"params": None})) % 2**32
        record = dataclasses.replace(record, checksum=whole, weights_checksum=weights)
        items = ocp.args.Composite(items=ocp.args.PyTreeSave(state))
        try:
            self._manager.save(step, args=items, force=True, custom_metadata=record.to_metadata())
        except (OSError, ValueError) as error:
            raise self._failure(error) from None

    def check(self) -> None:
        """Raises RunError if a background save has failed. It never waits for one."""
        try:
            self._manager.check_for_errors()
        except (OSError, ValueError) as error:
            raise self._failure(error) from None

    def wait(self) -> None:
        """Blocks until the background save, if there is one, has finished."""
        try:
            self._manager.wait_until_finished()
        except (OSError, ValueError) as error:  # TensorStore reports failed writes as ValueError.
            raise self._failure(error) from None

    def close(self) -> None:
        """Waits for the last save, and stops Orbax's threads."""
        self.wait()
        self._manager.close()

    def _failure(self, error: Exception) -> RunError:
        return RunError(
            f"the checkpoint of step {self._step} could not be written to {self._folder}; "
            f"earlier ones are intact. The cause: {str(error)[:500]}"
        )
