"""Ends a run at target_eval_loss, and recognises a run that ended so when it is started again."""

import dataclasses
import logging

from maxtext.checkpoints.record import Record
from maxtext.runtime import cluster

_REACHED = "reached_eval_loss"  # Among the keys of the final checkpoint.
log = logging.getLogger(__name__)


@dataclasses.dataclass
class Target:
    """The evaluation loss at or below which a run ends; 0 for none."""

    loss: float
    _reached: float | None = None

    def is_reached_by(self, loss: float) -> bool:
        """Returns whether an evaluation ends the run. All processes call it; process 0 decides."""
        if not (self.loss and cluster.gather(loss <= self.loss)[0, 0]):
            return False
        log.info(f"The evaluation loss, {loss:.6g}, has reached target_eval_loss={self.loss:g}")
        self._reached = loss
        return True

    def recorded(self) -> dict[str, float]:
        """Returns what a checkpoint adds to its keys: the loss that ended the run, if one has."""
        return {} if self._reached is None else {_REACHED: self._reached}

    def was_reached_in(self, record: Record, step: int) -> bool:
        """Returns whether a step's checkpoint ended its run within this target, and says so."""
        if not self.loss or (loss := record.config.get(_REACHED)) is None or loss > self.loss:
            return False
        log.info(
            f"This run is already finished: after step {step} its evaluation loss was {loss:.6g}, "
            f"within target_eval_loss={self.loss:g}. Lower that, or set it to 0, to go on"
        )
        return True
