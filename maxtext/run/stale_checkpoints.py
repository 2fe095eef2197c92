"""Moves checkpoints out of a run's way, while the other processes wait."""

import logging
from collections.abc import Mapping

import jax

from maxtext.checkpoints.directory import CheckpointDirectory
from maxtext.runtime import cluster

log = logging.getLogger(__name__)


def set_aside(directory: CheckpointDirectory, warnings: Mapping[int, str]) -> None:
    """Moves the steps that `warnings` names. Every process must call it, with the same steps.

    Each step's warning is logged, followed by the checkpoint's new place.
    """
    if not warnings:
        return
    cluster.barrier()  # Every process has looked at them.
    if jax.process_index() == 0:
        for step, warning in warnings.items():
            log.warning("%s %s", warning, directory.set_aside(step))
    cluster.barrier()
