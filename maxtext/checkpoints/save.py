"""Writes a run's checkpoints to `checkpoints/STEP`, and prunes the old ones."""

import contextlib
import dataclasses
import logging
import math
import re
import shutil
import time
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from maxtext import errors
from maxtext.checkpoints import tokenizer_copy
from maxtext.checkpoints.checksum import checksums, is_on_cpus
from maxtext.checkpoints.config import SaveConfig
from maxtext.checkpoints.record import TOKENIZER_FOLDER, Record
from maxtext.io import orbax_s3, storage
from maxtext.models.params import leaves_by_path
from maxtext.runtime import hardware

_LARGE_BYTES = 250_000_000  # On a CPU, a larger state is saved without making a second copy.
_REMOVALS, _SECONDS_BETWEEN_REMOVALS = 10, 0.5
log = logging.getLogger(__name__)


class Saver:
    """Saves a run's state with Orbax. A save that fails raises RunError."""

    def __init__(self, config: SaveConfig, step: int, state: Any) -> None:
        """`step` is the first that will be saved, and `state` is like those that will be."""
        leaves = jax.tree.leaves(state)
        # On a CPU, the state and Orbax's buffers share one memory. During a background save the
        # next step cannot reuse the state's buffers, so it copies them, and competes for cores too.
        spares_memory = is_on_cpus(leaves[0]) and sum(x.nbytes for x in leaves) > _LARGE_BYTES
        self._spares_memory = spares_memory
        waits = spares_memory and not storage.is_remote(config.folder)
        if waits and config.in_background:
            log.info(
                "Steps wait for saves, as a CPU would need a second copy of the state to go on"
            )
        # Orbax refuses an array that is not under its limit.
        in_flight_gb = math.ceil(max(_LARGE_BYTES, *(x.nbytes + 1 for x in leaves)) / 1e7) / 100
        self._folder, self._step = config.folder, step
        self._tokenizer_digests = tokenizer_copy.digests(config.tokenizer_files)
        orbax_s3.enable(config.folder)
        handlers = ocp.handlers.DefaultCheckpointHandlerRegistry()
        handler = ocp.PyTreeCheckpointHandler(
            use_ocdbt=config.use_ocdbt and _suits_ocdbt(config.folder),
            use_zarr3=config.use_zarr3,
            save_concurrent_gb=in_flight_gb if spares_memory else None,
        )
        handlers.add("items", ocp.args.PyTreeSave, handler)
        handlers.add(TOKENIZER_FOLDER, _SaveTokenizer, _TokenizerHandler(config.tokenizer_files))
        options = ocp.CheckpointManagerOptions(
            enable_async_checkpointing=config.in_background and not waits,
            preservation_policy=ocp.checkpoint_managers.LatestN(config.keep),
            **orbax_s3.manager_options(config.folder),
        )
        with self._explaining_failure():
            self._manager = ocp.CheckpointManager(
                config.folder, options=options, handler_registry=handlers
            )

    def save(self, step: int, state: Any, record: Record) -> None:
        """Saves the state and its record, with checksums. Every process must call it.

        A background save returns as soon as the state has been copied off its devices.
        """
        self.wait()
        self._step = step
        if step in self._manager.all_steps():  # A resumed run has bettered its best at that step.
            self._manager.delete(step)
        log.info("Saving step %d to %s/%d", step, self._folder, step)
        # What a save allocates may split the step's free block, and the step then takes another.
        if self._spares_memory:
            hardware.release_freed_memory()
        metadata = self._with_checksums(record, state).to_metadata()
        parts = {
            "items": ocp.args.PyTreeSave(jax.tree.map(_alias, state)),
            TOKENIZER_FOLDER: _SaveTokenizer(),
        }
        with self._explaining_failure():
            arguments = ocp.args.Composite(**parts)
            self._manager.save(step, args=arguments, force=True, custom_metadata=metadata)

    def check(self) -> None:
        """Raises RunError if a background save has failed. It never waits for one."""
        with self._explaining_failure():
            self._manager.check_for_errors()

    def wait(self) -> None:
        """Blocks until the background save, if there is one, has finished."""
        with self._explaining_failure():
            self._manager.wait_until_finished()

    def close(self) -> None:
        """Waits for the last save, and stops Orbax's threads."""
        self.wait()
        with self._explaining_failure():
            self._manager.close()

    def _with_checksums(self, record: Record, state: Any) -> Record:
        leaves = leaves_by_path(state)
        sums = checksums(leaves)
        weights = [own for path, own in sums.items() if path.startswith("params/")]
        return dataclasses.replace(
            record,
            checksum=sum(own.plain for own in sums.values()) % 2**32,
            weights_checksum=sum(own.plain for own in weights) % 2**32,
            arrays={
                path: {"dtype": str(x.dtype), "shape": x.shape, "checksum": sums[path].ordered}
                for path, x in leaves.items()
            },
            tokenizer_files=self._tokenizer_digests,
        )

    @contextlib.contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except (jax.errors.JaxRuntimeError, MemoryError):  # These are not the storage's doing.
            raise
        except Exception as error:  # Orbax, TensorStore and the buckets' clients share no class.
            self._remove_unfinished()
            raise errors.RunError(
                f"the checkpoint of step {self._step} could not be written to {self._folder}; "
                f"earlier ones are intact. The cause: {errors.describe(errors.as_os_error(error))}"
            ) from None

    def _remove_unfinished(self) -> None:
        """Gives a full disk back what the failed save took, so that the journal can be ended."""
        temporary = f"{self._folder}/{self._step}.orbax-checkpoint-tmp"
        # The save's other writes may still be under way, and make the folder again.
        for _ in range(_REMOVALS):
            if storage.is_remote(temporary) or not storage.exists(temporary):
                return
            shutil.rmtree(temporary, ignore_errors=True)
            time.sleep(_SECONDS_BETWEEN_REMOVALS)


def _suits_ocdbt(folder: str) -> bool:
    """Returns whether Orbax can merge OCDBT's files there. It takes their path for a pattern."""
    if not (found := re.search(r"[][*?]", folder)):
        return True
    log.info(f"Saving a folder for each array, as Orbax cannot use OCDBT in a path with {found[0]}")
    return False


def _alias(array: jax.Array) -> jax.Array:
    """Returns another array on the same buffers, if they are a CPU's.

    Orbax leaves a NumPy view on each array that it saves. While that lives, the next step cannot
    reuse the buffer, and would copy it.
    """
    if not is_on_cpus(array):
        return array
    shards = [shard.data for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)


class _TokenizerHandler(ocp.AsyncCheckpointHandler):
    """Puts the tokenizer's files into a step's folder before Orbax marks that as complete."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self._files = files

    def finalize(self, directory: epath.Path) -> None:
        """Writes the files. Orbax calls it on one host, in the background if it saves there."""
        tokenizer_copy.write(str(directory), self._files)

    async def async_save(self, directory: epath.Path, *arguments: Any, **options: Any) -> list[Any]:
        """Leaves the work to `finalize`."""
        return []

    def save(self, directory: epath.Path, *arguments: Any, **options: Any) -> None:
        """Leaves the work to `finalize`."""

    def restore(self, directory: epath.Path, *arguments: Any, **options: Any) -> None:
        """Restores nothing: a tokenizer is loaded from the files as they lie."""


@ocp.args.register_with_handler(_TokenizerHandler, for_save=True)
@dataclasses.dataclass
class _SaveTokenizer(ocp.args.CheckpointArgs):
    """Asks Orbax to call `_TokenizerHandler`."""
