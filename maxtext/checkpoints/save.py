"""A run's own checkpoints: `checkpoints/STEP/items`."""

import dataclasses
import logging
from typing import Any

import orbax.checkpoint as ocp

from maxtext.checkpoints.checksum import checksum
from maxtext.checkpoints.config import SaveConfig
from maxtext.checkpoints.record import Record
from maxtext.errors import RunError

log = logging.getLogger(__name__)


class Saver:
    def __init__(self, config: SaveConfig) -> None:
        self._folder, self._step = config.folder, -1
        handlers = ocp.handlers.DefaultCheckpointHandlerRegistry()
        handler = ocp.PyTreeCheckpointHandler(
            use_ocdbt=config.use_ocdbt, use_zarr3=config.use_zarr3
        )
        handlers.add("items", ocp.args.PyTreeSave, handler)
        options = ocp.CheckpointManagerOptions(
            enable_async_checkpointing=config.in_background,
            preservation_policy=ocp.checkpoint_managers.LatestN(config.keep),
        )
        self._manager = ocp.CheckpointManager(
            config.folder, options=options, handler_registry=handlers
        )

    def save(self, step: int, state: Any, record: Record) -> None:
        """In the background it returns once the state has been copied off its devices."""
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
        """Raises as soon as a save in the background has failed, and never waits for one."""
        try:
            self._manager.check_for_errors()
        except (OSError, ValueError) as error:
            raise self._failure(error) from None

    def wait(self) -> None:
        try:
            self._manager.wait_until_finished()
        except (OSError, ValueError) as error:  # TensorStore reports failed writes as ValueError.
            raise self._failure(error) from None

    def close(self) -> None:
        self.wait()
        self._manager.close()

    def _failure(self, error: Exception) -> RunError:
        return RunError(
            f"the checkpoint of step {self._step} could not be written to {self._folder}; "
            f"earlier ones are intact. The cause: {str(error)[:500]}"
        )
