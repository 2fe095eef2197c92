"""The public Python API. Every name here is also an attribute of the package `maxtext`.

Importing it loads JAX, but starts no device and changes no setting of the process.
"""

from maxtext.data.batch import Batch
from maxtext.data.sequences import build_forest
from maxtext.errors import UserError
from maxtext.jobs.definition import JobDefinition
from maxtext.models.families._derived import derive_family
from maxtext.models.layers.base import LayerConfig
from maxtext.models.layers.dense import Dense
from maxtext.models.weights import Weight
from maxtext.python_api.language_model import LanguageModel
from maxtext.python_api.training import Run, train
from maxtext.training.loop import Hook
from maxtext.training.losses.logprobs import token_logprobs
from maxtext.training.objectives.base import LossSums, Objective

__all__ = [
    "Batch",
    "Dense",
    "Hook",
    "JobDefinition",
    "LanguageModel",
    "LayerConfig",
    "LossSums",
    "Objective",
    "Run",
    "UserError",
    "Weight",
    "build_forest",
    "derive_family",
    "token_logprobs",
    "train",
]
