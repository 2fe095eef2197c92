"""Finds where a run starts: its own newest checkpoint, else weights or a state from elsewhere."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

from maxtext.checkpoints import base_weights, reading
from maxtext.checkpoints.directory import BEST, CheckpointDirectory
from maxtext.checkpoints.naming import find_items
from maxtext.checkpoints.record import MARKER, Base, Damaged, Record, read_record, step_folder
from maxtext.checkpoints.source import OrbaxSource
from maxtext.data.streaming import listing
from maxtext.errors import UserError
from maxtext.io import storage
from maxtext.models import params
from maxtext.models.weights import Tree
from maxtext.run import skipped_steps, stale_checkpoints
from maxtext.run.config import Origin, RunConfig, StartConfig
from maxtext.run.job import Job
from maxtext.training.state import State, model_params

_CAUSES_SHOWN = 5
log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Start:
    """Where a run starts.

    Attributes:
      step: the first step to make.
      rows: the data position.
      state: restored from a checkpoint. None means a fresh optimizer.
      params: for a fresh optimizer. None means random weights.
      origin: of the weights.
      record: of the run's own checkpoint, if it resumes from one of ours.
      base: where that checkpoint's frozen weights were found, if it leaves them out.
      unusable: the run's checkpoints that were passed over, by step, each with the cause.
    """

    step: int = 0
    rows: int = 0
    state: State | None = None
    params: Tree | None = None
    origin: Origin = dataclasses.field(default_factory=dict)
    record: Record | None = None
    base: Base | None = None
    unusable: dict[int, str] = dataclasses.field(default_factory=dict)


def find_start(job: Job, config: RunConfig, abstract: State, now: Record) -> Start:
    """Returns the run's start. `now` describes this job, to be compared with a checkpoint's record.

    It reads checkpoints, writes nothing, and compiles nothing of the model.
    """
    if not config.checkpointing:
        return _from_elsewhere(job, config, abstract, now)
    directory = CheckpointDirectory(config.checkpointing.storage.folder)
    steps = directory.steps()
    unmarked = [step for step in steps if not directory.is_marked(step)]
    cause = f"it lacks {MARKER}, so it may be incomplete (if it is whole, make that file)"
    unusable = dict.fromkeys(unmarked, cause)
    for step in steps:
        if step in unmarked:
            continue
        try:
            found = directory.read(step)
            saved = found.record if found else None
            start = _resume(job, config, directory.items(step), saved, abstract, now)
        except Damaged as damage:
            unusable[step] = str(damage)
        else:
            return dataclasses.replace(start, record=saved, unusable=unusable)
    # In a bucket a save is written in place, so a first one that was cut short is unmarked too.
    is_first_save = storage.is_remote(directory.folder) and len(steps) == len(unmarked) == 1
    if unusable and not is_first_save:
        causes = [f"\n  {step}: {cause}" for step, cause in unusable.items()]
        raise UserError(
            f"no checkpoint in {directory.folder} can be used, so nothing was written. Restore one "
            f"from a copy, or choose another run_name.{''.join(causes[:_CAUSES_SHOWN])}"
        )
    return dataclasses.replace(_from_elsewhere(job, config, abstract, now), unusable=unusable)


def set_aside(config: RunConfig, unusable: Mapping[int, str]) -> None:
    """Moves unusable checkpoints out of the run's way. Every process must call it."""
    if not (unusable and config.checkpointing):
        return
    warnings = {
        step: f"The checkpoint of step {step} cannot be used: {cause}. It is now in"
        for step, cause in unusable.items()
    }
    stale_checkpoints.set_aside(CheckpointDirectory(config.checkpointing.storage.folder), warnings)


def _resume(
    job: Job, config: RunConfig, items: str, saved: Record | None, abstract: State, now: Record
) -> Start:
    if saved:
        _compare_keys(saved.config, now.config, config.start, items)
    if saved and saved.batch_size != now.batch_size:
        per_device = saved.batch_size / job.step.microbatches / job.mesh.size
        log.warning(
            f"A step had {saved.batch_size} rows and now has {now.batch_size}, so the run will "
            f"differ from an unbroken one. To keep it, set per_device_batch_size={per_device:g}"
        )
    rows = _data_position(job, saved, now, items, config.start)
    state, base = _restore(job, config, items, f"run_name={config.name}", abstract, saved)
    log.info("Resuming from %s", items)
    return Start(int(state["step"]), rows, state, origin=saved.origin if saved else {}, base=base)


def _from_elsewhere(job: Job, config: RunConfig, abstract: State, now: Record) -> Start:
    if config.start.full_state_path:
        items = find_items(config.start.full_state_path)
        saved = read_record(items)
        if step_folder(step_folder(items)).endswith(f"/{BEST}"):
            raise UserError(
                f"{items} holds a run's best weights, without their optimizer; give it as "
                "load_parameters_path, and not as load_full_state_path"
            )
        state, _ = _restore(job, config, items, "load_full_state_path", abstract, saved)
        log.info("Starting from the weights, optimizer state and step of %s", items)
        rows = _data_position(
            job, saved, now, items, dataclasses.replace(config.start, restart_data=True)
        )
        return Start(int(state["step"]), rows, state, origin=saved.origin if saved else {})
    if config.start.load_parameters:
        values, origin = config.start.load_parameters()
        return Start(params=values, origin=origin)
    return Start()


def _restore(
    job: Job, config: RunConfig, items: str, named_by: str, abstract: State, saved: Record | None
) -> tuple[State, Base | None]:
    """Returns the checkpoint's state, and its base as it was found, if it leaves that out."""
    if not (saved and saved.base):
        return _read_state(job, config, items, named_by, abstract, saved), None
    own = base_weights.own_paths(job.model.weights, saved.base["has_embeddings"])
    part = {"params": params.select(model_params(abstract), own)}
    state = _read_state(job, config, items, named_by, abstract | {"params": part}, saved)
    source = OrbaxSource(items, config.start.hub_token, config.start.base_path)
    rest = params.flatten(job.model.weights).keys() - own
    try:
        frozen = reading.read(source, job.model, job.mesh, rest, has_adapters=True)
    except Damaged as damage:  # That is no reason to set this checkpoint aside.
        raise UserError(f"the base of {items} is damaged: {damage}") from None
    whole = params.unflatten(params.flatten(model_params(state)) | frozen)
    assert source.base
    return state | {"params": {"params": whole}}, saved.base | {
        "path": source.base.name,
        "revision": source.base.revision,
    }


def _read_state(
    job: Job, config: RunConfig, items: str, named_by: str, abstract: State, saved: Record | None
) -> State:
    """Returns the checkpoint's state. Only the history of spikes may differ from this run's."""
    from maxtext.checkpoints.restore import Checkpoint, OtherOptimizer

    checkpoint = Checkpoint(items, named_by)
    was = skipped_steps.stored_interval(checkpoint.shapes())
    wanted = skipped_steps.interval_of(abstract)
    as_stored = abstract if was == wanted else skipped_steps.with_interval(abstract, was)
    try:
        state = checkpoint.restore(dict(as_stored), job.model.stacking, saved)
    except OtherOptimizer:
        if saved:
            _refuse_other_optimizer(saved, config, items)
        raise
    if was == wanted:
        return state
    skipped_steps.warn_of_new_interval(was, wanted)
    return skipped_steps.with_interval(state, wanted)


def _refuse_other_optimizer(saved: Record, config: RunConfig, items: str) -> None:
    """Raises UserError if keys have changed that explain why the optimizer's state does not fit."""
    changes = _differences({**config.start.default_keys, **saved.config}, config.keys)
    if causes := [changes[key] for key in config.start.optimizer_keys if key in changes]:
        raise UserError(
            f"the optimizer's state in {items} does not fit this run: {'; '.join(causes)}. Give "
            "the old values to go on from it; or start a new optimizer on its weights, with "
            f"another run_name and load_parameters_path={items}"
        ) from None


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, str]:
    """Returns a phrase for each key that both have, with different values."""
    keys = [key for key in new if key in old and old[key] != new[key]]
    return {key: f"{key} was {old[key]!r} and is {new[key]!r}" for key in keys}


def _compare_keys(
    saved: Mapping[str, Any], keys: Mapping[str, Any], start: StartConfig, items: str
) -> None:
    """Raises UserError if a fixed key has changed, and warns of any other change."""
    changes = _differences({**start.default_keys, **saved}, keys)
    if fatal := [text for key, text in changes.items() if key in start.fixed_keys]:
        raise UserError(
            f"{items} was trained with another architecture: {'; '.join(fatal)}. "
            "Give the old values to resume it, or choose another run_name"
        )
    if changes:
        log.warning("Keys changed since the checkpoint: %s", "; ".join(changes.values()))


def _data_position(
    job: Job, saved: Record | None, now: Record, items: str, start: StartConfig
) -> int:
    """Returns the row at which the data goes on: the saved one, if the data is still the same.

    It takes the loader there.
    """
    if saved is None:
        log.warning("%s has no data position of ours: the data starts from its first row", items)
        return 0
    if saved.data == now.data:
        job.loader.go_to(saved.bookmarks)
        return saved.rows
    was, is_now = ({"eval_fraction": 0.0} | own.data for own in (saved, now))
    changes, files, fix = _differences(was, is_now), job.loader.changed_files(saved.data), ""
    if files and changes.keys() <= set(listing.CONTENT):
        if start.follows_changed_files:
            log.warning(f"Since {items} was saved, {files}. The data goes on at the same place")
            job.loader.go_to(saved.bookmarks)
            return saved.rows
        fix = ". If it was only mended or copied, stream_changed_files=True goes on in it"
    if "tokenizer" in changes:
        cause = "the tokenizer has changed (or add_bos, or add_eos)"
    elif saved.config.get("stream_data", False) != now.config.get("stream_data", False):
        cause = "stream_data has changed, and with it the order of the rows,"
    elif files:
        cause = f"the data has changed ({files})"
    elif was.keys() == is_now.keys() and changes.keys() <= now.config.keys():
        cause = "the rows have changed: " + "; ".join(changes.values())  # Only settings differ.
    else:
        cause = "the data has changed"
        if not saved.arrays:  # Written before version 3.
            cause += " (or this release corrects its tokens: see Upgrading in docs/data.md)"
    if not start.restart_data:
        raise UserError(
            f"{cause} since {items} was saved, so its place in the data no longer holds. Undo the "
            "change, or choose another run_name, or set restart_data=True to go on with these "
            f"weights from the first row{fix}"
        )
    log.warning("Since %s was saved, %s: the data starts from its first row", items, cause)
    return 0
