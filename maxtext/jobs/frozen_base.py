"""Decides, by lora.keep_base, where a LoRA run's checkpoints find the frozen weights."""

import logging

from maxtext.checkpoints.source import OrbaxSource
from maxtext.errors import UserError
from maxtext.jobs.setup import Setup
from maxtext.run.frozen_base import BaseConfig

log = logging.getLogger(__name__)


def base_config(setup: Setup) -> BaseConfig | None:
    """Returns where the frozen weights are kept, or None if every checkpoint is to hold them.

    Only the hub keeps a version for good. A folder may be deleted or changed, and another run's
    checkpoint pruned, so `auto` copies those once.
    """
    c = setup.config
    mode = getattr(c, "lora.keep_base")
    has_base = c.load_parameters_path or c.load_full_state_path
    if mode == "always" or not (getattr(c, "lora.enable_lora") and has_base):
        return None
    has_embeddings = c.parallel_threads or getattr(c, "lora.train_embeddings")
    if setup.resumed_keys or not c.load_parameters_path:  # A resumed run goes on as it began.
        return BaseConfig(has_embeddings)
    if mode == "never" and not setup.weights.is_verifiable:
        raise UserError(
            f"lora.keep_base=never needs a base that can be verified, and {setup.weights.name} "
            "has no checksum for each array; remove the key, and the run will keep one copy"
        )
    if mode == "never" and isinstance(setup.weights, OrbaxSource):
        log.warning(
            f"With lora.keep_base=never this run is lost without {setup.weights.name}, which its "
            "own run may prune or replace if that goes on. Remove the key to keep one copy"
        )
    is_referred_to = mode == "never" or setup.weights.revision
    return BaseConfig(has_embeddings, (lambda: setup.weights) if is_referred_to else None)
