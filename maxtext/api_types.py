"""The types of the objects that the Python API passes to your code, for type annotations.

You never make one of these yourself. Only the members that docs/api.md lists are public.
"""

from maxtext.data.dataset import Dataset
from maxtext.data.text.tokenizers import Tokenizer
from maxtext.jobs.setup import Setup
from maxtext.models.architecture import Architecture
from maxtext.models.config import BlockConfig
from maxtext.models.layers.base import Context, LayerOptions
from maxtext.models.model import Forward, Model
from maxtext.training.loop import CompletedStep
from maxtext.training.objectives.base import StepContext
from maxtext.training.objectives.frozen import Frozen

__all__ = [
    "Architecture",
    "BlockConfig",
    "CompletedStep",
    "Context",
    "Dataset",
    "Forward",
    "Frozen",
    "LayerOptions",
    "Model",
    "Setup",
    "StepContext",
    "Tokenizer",
]
