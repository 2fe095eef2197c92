"""A teacher's top k logits, as a batch carries them in offline distillation."""

from typing import Any, NamedTuple

TEACHER = "teacher"  # Their name in `Batch.extras`.
TAIL_TEMPERATURES = 8, 4, 3, 2, 1.5, 1, 0.5, 0.25  # Part of the stored format of teacher logits.


class TopK(NamedTuple):
    """What is kept of a teacher's logits for each slot. MaxText's files have only the first two.

    Attributes:
      ids: [rows, length, k], the likeliest tokens.
      logits: [rows, length, k], their logits.
      logsumexp: [rows, length, 1], of all of the logits.
      target_logit: [rows, length, 1], the logit of the slot's target.
      tail: [rows, length, 8], the logsumexp of the tokens outside the top k at each of
        TAIL_TEMPERATURES. None if k is the whole vocabulary.
    """

    ids: Any
    logits: Any
    logsumexp: Any = None
    target_logit: Any = None
    tail: Any = None
