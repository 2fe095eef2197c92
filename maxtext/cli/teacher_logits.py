"""`maxtext teacher-logits`"""

from maxtext.trainers.post_train.distillation.write_logits import write_logits as main

__all__ = ["main"]
