"""Loads the weights that a run starts from, and records where they were, for `maxtext export`."""

import logging
import os
from typing import Any

from jax.sharding import Mesh

from maxtext.checkpoints.checksum import checksum
from maxtext.checkpoints.source import WeightSource, open_weights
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

log = logging.getLogger(__name__)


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
    if "init_weights_seed" not in keys:
        raise StartUnknown(f"{setup.weights.name} does not say what it was trained from")
    if not (origin or keys.get("load_parameters_path") or keys.get("load_full_state_path")):
        return model.initial_params(keys["init_weights_seed"], mesh)
    start = origin.get("start", {})
    if not (path := start.get("path") or _path_as_typed(keys)):
        raise StartUnknown("the weights that the run started from cannot be found")
    log.info("Reading %s, which the run started from, to measure its update", path)
    gone = StartUnknown(f"the weights that the run started from, {path}, cannot be read")
    source = _open(path, setup.config.hf_access_token)
    if cluster.gather(source is None).any():
        raise gone
    try:
        values = setup.load_parameters(model, mesh, source)
    except (UserError, OSError):
        raise gone from None
    if start and start.get("checksum") != _checksum(model, values):
        raise StartUnknown(f"{path} no longer holds the weights that the run started from")
    return values


def _open(path: str, hub_token: str) -> WeightSource | None:
    """Returns the weights at a path, or None if there are none."""
    try:
        source = open_weights(path, hub_token)
        source.require_present()
    except (UserError, OSError):
        return None
    return source


def _path_as_typed(keys: dict[str, Any]) -> str:
    """Returns the load_parameters_path of a checkpoint that records no start; "" if it is lost.

    A relative path that leads nowhere from here must not be taken for a name on the hub. Such a
    name is also the tokenizer's path, where a local folder would have been made absolute.
    """
    path = keys.get("load_parameters_path", "")
    is_on_hub = path == keys.get("tokenizer_path")
    return path if os.path.exists(path) or storage.is_remote(path) or is_on_hub else ""


def _checksum(model: Model, values: Tree) -> int:
    """Covers only the blocks' matrices, as adapters and new tokens may be made, and not read."""
    matrices = params.with_role(model.weights, Role.MATRIX, Role.EXPERTS, Role.ROUTER)
    return checksum(params.select(values, matrices))
