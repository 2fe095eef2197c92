"""Resolves a user's path to one checkpoint. The path may name a step, a run, or a run's best."""

import functools
import logging

from maxtext.checkpoints.directory import BEST, CHECKPOINTS, CheckpointDirectory
from maxtext.checkpoints.record import Damaged, holds_arrays, items_folder
from maxtext.errors import UserError
from maxtext.io import storage

_JOURNAL = "journal.jsonl"  # Every run of ours has one, even if it saves nothing.
log = logging.getLogger(__name__)


def find_items(path: str) -> str:
    """Returns the folder of a checkpoint's arrays.

    The path is that folder, its step's folder, a run's folder or its `checkpoints`, which mean the
    newest complete checkpoint, or the run's `best`. Any other path is returned, for its reader
    to refuse.

    Raises:
      UserError: if the path is a run's, and that has no such checkpoint.
    """
    folder = items_folder(path)
    if holds_arrays(folder):
        return folder
    parent, _, name = folder.rpartition("/")
    if _is_run(folder):
        return _newest(f"{folder}/{CHECKPOINTS}", _lacks_checkpoints(folder))
    if name == CHECKPOINTS and _is_run(parent):
        return _newest(folder, _lacks_checkpoints(parent))
    is_best = name == BEST and (_is_run(parent) or CheckpointDirectory(folder).steps())
    if is_best and not _is_huggingface(folder):
        return _newest(folder, _lacks_best(parent))
    return folder


def _is_run(folder: str) -> bool:
    has_journal = bool(storage.pieces(f"{folder}/{_JOURNAL}"))
    has_parts = has_journal or storage.is_folder(f"{folder}/{CHECKPOINTS}")
    return has_parts and not _is_huggingface(folder)


def _is_huggingface(folder: str) -> bool:
    """Other trainers name their folders `best` too, or keep `checkpoints` beside a model."""
    return storage.exists(f"{folder}/config.json")


def _newest(folder: str, if_none: str) -> str:
    directory = CheckpointDirectory(folder)
    for step in directory.steps():
        try:
            if directory.is_marked(step):
                directory.read(step)
                return items_folder(f"{folder}/{step}")
            cause = "it is not complete"
        except Damaged as damage:
            cause = str(damage)
        _warn_once(f"Passing over {folder}/{step}: {cause}")
    raise UserError(if_none)


@functools.cache
def _warn_once(message: str) -> None:
    """A command opens its weights several times: for their keys, their tokenizer and so on."""
    log.warning(message)


def _lacks_checkpoints(run: str) -> str:
    return (
        f"the run {run} has no complete checkpoint. Wait for its first save; a run with "
        "enable_checkpointing=False makes none"
    )


def _lacks_best(run: str) -> str:
    return (
        f"the run {run} has no best checkpoint, as no evaluation has saved one. Name the run's own "
        "folder, for its newest checkpoint; or train with eval_fraction, or with eval_files and "
        "eval_interval, and with keep_best_checkpoint=True"
    )
