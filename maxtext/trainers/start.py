"""Where a run starts: its own newest checkpoint, else weights or a state from elsewhere."""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

import jax

from maxtext.checkpoints import record
from maxtext.checkpoints.directory import MARKER, CheckpointDirectory
from maxtext.configs import loader, schema, training
from maxtext.configs.schema import Config
from maxtext.errors import UserError
from maxtext.io import storage
from maxtext.models.weights import Tree
from maxtext.runtime import cluster
from maxtext.trainers import pretrained
from maxtext.training.step import State

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Start:
    step: int = 0
    rows: int = 0  # The data position.
    state: State | None = None  # None: a fresh optimizer,
    params: Tree | None = None  # on these weights or on new ones.
    origin: dict[str, Any] = dataclasses.field(default_factory=dict)  # See `Record`.
    unusable: dict[int, str] = dataclasses.field(default_factory=dict)  # The run's own, and why.


def find_start(
    config: Config, abstract: State, now: record.Record, load_parameters: Callable[[], Tree]
) -> Start:
    """`now` describes this job. Reads checkpoints, and compiles nothing of the model."""
    if config.load_parameters_path and config.load_full_state_path:
        raise UserError("load_parameters_path and load_full_state_path are both set; choose one")
    unusable: dict[int, str] = {}
    shelf = CheckpointDirectory(training.save_config(config).folder)
    steps = shelf.steps() if config.enable_checkpointing else []
    for step in steps:
        if not shelf.is_marked(step):
            unusable[step] = (
                f"it lacks {MARKER}, so it may be incomplete (if it is whole, make that file)"
            )
    for step in (step for step in steps if step not in unusable):
        try:
            start = _resume(config, shelf.items(step), abstract, now)
        except record.Damaged as damage:
            unusable[step] = str(damage)
        else:
            return dataclasses.replace(start, unusable=unusable)
    # On gs:// a save is written in place, so a first one that was cut short looks like this too.
    if unusable and not (
        storage.is_remote(shelf.folder) and len(steps) == 1 and not shelf.is_marked(steps[0])
    ):
        causes = "".join(f"\n  {step}: {cause}" for step, cause in list(unusable.items())[:5])
        raise UserError(
            f"no checkpoint in {shelf.folder} can be used, so nothing was written. Restore one "
            f"from a copy, or choose another run_name.{causes}"
        )
    start = _from_elsewhere(config, abstract, now.data, load_parameters)
    return dataclasses.replace(start, unusable=unusable)


def set_aside(config: Config, unusable: dict[int, str]) -> None:
    if not unusable:
        return
    cluster.barrier()  # Every process has looked at them.
    for step, cause in unusable.items() if jax.process_index() == 0 else ():
        place = CheckpointDirectory(training.save_config(config).folder).set_aside(step)
        log.warning(
            "The checkpoint of step %d cannot be used: %s. It is now in %s", step, cause, place
        )
    cluster.barrier()


def _resume(config: Config, items: str, abstract: State, now: record.Record) -> Start:
    found, batch_size = record.read_record(items), now.batch_size
    if found:
        _compare_configs(found.config, now.config, items)
    if found and found.batch_size != batch_size:
        log.warning(
            f"A step had {found.batch_size} rows and now has {batch_size}, so the run will "
            "differ from an unbroken one. To keep it, set per_device_batch_size="
            f"{config.per_device_batch_size * found.batch_size / batch_size:g}"
        )
    rows = _position(found, now.data, items, may_restart=config.restart_data)
    state = _restore(items, f"run_name={config.run_name}", dict(abstract), found)
    log.info("Resuming from %s", items)
    return Start(int(state["step"]), rows, state, origin=found.origin if found else {})


def _from_elsewhere(
    config: Config, abstract: State, data: dict[str, Any], load_parameters: Callable[[], Tree]
) -> Start:
    if config.load_full_state_path:
        items = record.items_folder(config.load_full_state_path)
        state = _restore(
            items, "load_full_state_path", dict(abstract), found := record.read_record(items)
        )
        log.info("Starting from the weights, optimizer state and step of %s", items)
        rows = _position(found, data, items, may_restart=True)
        return Start(int(state["step"]), rows, state, origin=found.origin if found else {})
    if config.load_parameters_path:
        return Start(params=load_parameters(), origin=pretrained.origin(config))
    return Start()


def _restore(items: str, origin: str, abstract: dict[str, Any], found: record.Record | None) -> Any:
    from maxtext.checkpoints.restore import Checkpoint

    return Checkpoint(items, origin).restore(abstract, found.checksum if found else None)


def _differences(old: dict[str, Any], new: dict[str, Any]) -> dict[str, str]:
    keys = [key for key in new if key in old and old[key] != new[key]]
    return {key: f"{key} was {old[key]!r} and is {new[key]!r}" for key in keys}


def _compare_configs(saved: dict[str, Any], keys: dict[str, Any], items: str) -> None:
    # A key that the saving release lacked had its default's meaning.
    fixed = {key: getattr(loader.defaults(), key) for key in schema.MODEL_KEYS}
    changes = _differences(fixed | saved, keys)
    if fatal := [text for key, text in changes.items() if key in fixed]:
        raise UserError(
            f"{items} was trained with another architecture: {'; '.join(fatal)}. "
            "Give the old values to resume it, or choose another run_name"
        )
    if changes:
        log.warning("Keys changed since the checkpoint: %s", "; ".join(changes.values()))


def _position(
    saved: record.Record | None, data: dict[str, Any], items: str, may_restart: bool
) -> int:
    if saved is None:
        log.warning("%s has no data position of ours: the data starts from its first row", items)
        return 0
    if saved.data == data:
        return saved.rows
    changes = _differences(saved.data, data)
    if "tokenizer" in changes:
        cause = "the tokenizer has changed (or add_bos, or add_eos)"
    elif changes.keys() & {"tokens", "teacher_logits"} or saved.data.keys() != data.keys():
        cause = "the data has changed"
    else:
        cause = "the rows have changed: " + "; ".join(changes.values())
    if not may_restart:
        raise UserError(
            f"{cause} since {items} was saved, so its place in the data no longer holds. Undo the "
            "change, or choose another run_name, or set restart_data=True to go on with these "
            "weights from the first row"
        )
    log.warning("Since %s was saved, %s: the data starts from its first row", items, cause)
    return 0
