"""`maxtext sft`"""

from maxtext.trainers.post_train.sft.train_sft import train as main

__all__ = ["main"]
