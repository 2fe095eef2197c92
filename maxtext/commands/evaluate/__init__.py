"""`maxtext eval`: a model's loss on files, and its scores on lm-evaluation-harness's tasks."""

from maxtext.commands.evaluate.command import evaluate

__all__ = ["evaluate"]
