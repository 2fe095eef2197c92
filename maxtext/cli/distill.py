"""`maxtext distill`"""

from maxtext.trainers.post_train.distillation.train_distill import train as main

__all__ = ["main"]
