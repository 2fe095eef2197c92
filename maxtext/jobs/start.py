"""The weights that a run starts from. Its checkpoints name them, so that export can find them."""

import os
from typing import Any

from jax.sharding import Mesh

from maxtext.checkpoints.checksum import checksum
from maxtext.checkpoints.source import open_weights
from maxtext.errors import UserError
from maxtext.io import storage
from maxtext.jobs.setup import Setup
from maxtext.jobs.untrained_tokens import warn_of_untrained_tokens
from maxtext.models import params
from maxtext.models.model import Model
from maxtext.models.weights import Role, Tree
from maxtext.run.config import Origin
from maxtext.run.job import Job
from maxtext.runtime import cluster


class StartUnknown(Exception):
    """The weights that a checkpoint's run started from cannot be had. The message says why."""


def load_start(setup: Setup, job: Job) -> tuple[Tree, Origin]:
    """Returns a new run's first parameters, and the origin for its checkpoints to record."""
    values = setup.load_parameters(job.model, job.mesh)
    if setup.tokenizer:
        warn_of_untrained_tokens(job, values, setup.tokenizer)
    start = {"path": setup.weights.name, "checksum": _checksum(job.model, values)}
    return values, setup.weights.origin | {"start": start}


def recover_start(setup: Setup, model: Model, mesh: Mesh) -> Tree:
    """Returns the first parameters of the run that wrote `setup.weights`. All processes call it.

    Raises:
      StartUnknown: if they were not recorded, are gone, or have changed since.
    """
    keys, origin = setup.weights.keys, setup.weights.origin
    if keys and not (
        origin or keys.get("load_parameters_path") or keys.get("load_full_state_path")
    ):
        return model.initial_params(keys["init_weights_seed"], mesh)
    start = origin.get("start") or {"path": _path_as_typed(keys)}
    gone = StartUnknown(f"the weights that its run started from, {start['path']}, cannot be read")
    source = None
    try:
        if start["path"]:
            source = open_weights(start["path"], setup.config.hf_access_token)
            source.vocab_size(0)  # A checkpoint is first looked at here.
    except (UserError, OSError):
        source = None
    if cluster.gather(source is None).any():
        raise gone if start["path"] else StartUnknown("the weights before training are not known")
    try:
        values = setup.load_parameters(model, mesh, source)
    except (UserError, OSError):
        raise gone from None
    if "checksum" in start and start["checksum"] != _checksum(model, values):
        raise StartUnknown(f"{start['path']} no longer holds the weights that its run started from")
    return values


def _path_as_typed(keys: dict[str, Any]) -> str:
    """Returns the load_parameters_path of a checkpoint that records no start; "" if it is lost.

    A relative path that leads nowhere from here must not be taken for a name on the hub. Such a
    name is also the tokenizer's path, where a local folder would have been made absolute.
    """
    path = keys.get("load_parameters_path", "")
    is_usable = (
        os.path.exists(path) or storage.is_remote(path) or path == keys.get("tokenizer_path")
    )
    return path if is_usable else ""


def _checksum(model: Model, values: Tree) -> int:
    """Covers only the blocks' matrices, as adapters and new tokens may be made, and not read."""
    return checksum(params.select(values, params.with_role(model.weights, Role.MATRIX)))
