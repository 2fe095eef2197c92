"""Where a run starts: its own newest checkpoint, else weights or a state from elsewhere."""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

from maxtext import storage
from maxtext.checkpoints import record
from maxtext.configs import loader, schema, training
from maxtext.configs.schema import Config
from maxtext.errors import UserError
from maxtext.models.weights import Tree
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


def find_start(
    config: Config,
    abstract: State,
    data: dict[str, Any],
    batch_size: int,
    load_parameters: Callable[[], Tree],
) -> Start:
    """`data` is what the rows depend on. Reads checkpoints, and compiles nothing of the model."""
    if config.load_parameters_path and config.load_full_state_path:
        raise UserError("load_parameters_path and load_full_state_path are both set; choose one")
    if own := _own_checkpoint(config):
        found = record.read_record(own)
        if found:
            _compare_configs(found.config, config, own)
        if found and found.batch_size != batch_size:
            log.warning(
                f"A step had {found.batch_size} rows and now has {batch_size}, so the run will "
                "differ from an unbroken one. To keep it, set per_device_batch_size="
                f"{config.per_device_batch_size * found.batch_size / batch_size:g}"
            )
        rows = _position(found, data, own, may_restart=config.restart_data)
        state = _restore(own, f"run_name={config.run_name}", dict(abstract))
        log.info("Resuming from %s", own)
        return Start(int(state["step"]), rows, state, origin=found.origin if found else {})
    if config.load_full_state_path:
        items = record.items_folder(config.load_full_state_path)
        state = _restore(items, "load_full_state_path", dict(abstract))
        log.info("Starting from the weights, optimizer state and step of %s", items)
        rows = _position(found := record.read_record(items), data, items, may_restart=True)
        return Start(int(state["step"]), rows, state, origin=found.origin if found else {})
    if config.load_parameters_path:
        return Start(params=load_parameters(), origin=pretrained.origin(config))
    return Start()


def _own_checkpoint(config: Config) -> str | None:
    folder = training.save_config(config).folder
    if not config.enable_checkpointing or not storage.exists(folder):
        return None
    from maxtext.checkpoints.save import newest_items

    return newest_items(folder)


def _restore(items: str, origin: str, abstract: dict[str, Any]) -> Any:
    from maxtext.checkpoints.restore import Checkpoint

    return Checkpoint(items, origin).restore(abstract)


def _differences(old: dict[str, Any], new: dict[str, Any]) -> dict[str, str]:
    keys = [key for key in new if key in old and old[key] != new[key]]
    return {key: f"{key} was {old[key]!r} and is {new[key]!r}" for key in keys}


def _compare_configs(saved: dict[str, Any], config: Config, items: str) -> None:
    # A key that the saving release lacked had its default's meaning.
    fixed = {key: getattr(loader.defaults(), key) for key in schema.MODEL_KEYS}
    changes = _differences(fixed | saved, training.recorded(config))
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
    elif "tokens" in changes or saved.data.keys() != data.keys():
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
