"""Keeps a LoRA run's frozen weights out of its checkpoints, which record where they are instead."""

import dataclasses
import logging
from collections.abc import Callable, Mapping
from typing import Any

from maxtext.checkpoints import base_weights
from maxtext.checkpoints.config import SaveConfig
from maxtext.checkpoints.directory import CheckpointDirectory
from maxtext.checkpoints.record import Base, Record
from maxtext.checkpoints.source import OrbaxSource, WeightSource
from maxtext.models import params
from maxtext.models.weights import Tree
from maxtext.run import stale_checkpoints

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class BaseConfig:
    """Where a new run's frozen weights are to be found.

    Attributes:
      has_embeddings: the embedding and the head are trained, and so are in every checkpoint.
      source: returns the weights that checkpoints refer to. None keeps one copy in the run.
    """

    has_embeddings: bool
    source: Callable[[], WeightSource] | None = None


class FrozenBase:
    """Takes the frozen weights out of what is saved."""

    def __init__(
        self, config: BaseConfig, weights: Tree, resumed: Base | None, copy: SaveConfig
    ) -> None:
        """`resumed` is the base so far, and `copy` is where a copy would go. All must call it."""
        self._has_embeddings, self._base, self._copy = config.has_embeddings, resumed, copy
        self._own = base_weights.own_paths(weights, config.has_embeddings)
        if config.source and not resumed:  # Now, while its files are those that were loaded.
            self._base = base_weights.reference_to(config.source(), config.has_embeddings)
            log.info(
                "Checkpoints hold the adapter, and refer to %s for the rest", self._base["path"]
            )

    def split(self, state: Mapping[str, Any], record: Record) -> tuple[dict[str, Any], Record]:
        """Returns the state without the base, and the record that names it. All must call it."""
        self._base = self._base or self._save_copy(state, record)
        own = {"params": params.select(state["params"]["params"], self._own)}
        return {**state, "params": own}, dataclasses.replace(record, base=self._base)

    def _save_copy(self, state: Mapping[str, Any], record: Record) -> Base:
        from maxtext.checkpoints.save import Saver

        directory = CheckpointDirectory(self._copy.folder)
        # There is one already if a start was killed before its first checkpoint.
        warnings = dict.fromkeys(directory.steps(), "An earlier copy of the base is now in")
        stale_checkpoints.set_aside(directory, warnings)
        log.info("Checkpoints hold the adapter, and the run keeps one copy of the frozen weights")
        weights = {"step": state["step"], "params": state["params"]}
        saver = Saver(self._copy, 0, weights)
        saver.save(0, weights, record)
        saver.close()
        copy = OrbaxSource(directory.items(0))
        return base_weights.reference_to(copy, self._has_embeddings, is_copy=True)
