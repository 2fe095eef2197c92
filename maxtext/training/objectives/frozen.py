"""A model that an objective runs and does not train, such as a teacher or a reference model."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.sharding import Mesh

from maxtext.data.batch import Batch
from maxtext.models import params as trees
from maxtext.models.model import Model, Output
from maxtext.models.weights import Tree
from maxtext.training.objectives.base import StepContext

REFERENCE = "reference"  # The name of the weights that a run started from.


@dataclasses.dataclass(frozen=True)
class Frozen:
    """A model that the objective runs and does not train. It holds no arrays.

    Attributes:
      name: The step finds its parameters under this name in `StepContext.frozen`.
      model: What is run.
      load: Returns its own parameters.
      own_paths: The paths of those parameters, or None for all. It shares the others with the
        trained model, which does not change them.
      recorded: What the run's checkpoints must record about it, beside the keys.
    """

    name: str
    model: Model
    load: Callable[[], Tree]
    _: dataclasses.KW_ONLY
    own_paths: frozenset[str] | None = None
    recorded: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def abstract_params(self, mesh: Mesh) -> Tree:
        """Returns the shapes and shardings of its own parameters."""
        whole = self.model.abstract_params(mesh)
        return whole if self.own_paths is None else trees.select(whole, self.own_paths)

    def output(self, params: Tree, batch: Batch, context: StepContext) -> Output:
        """Runs the frozen model on a batch. The result has no gradient.

        Pass it the objective's own three arguments. It needs the trained model's `params` because
        it shares every weight that is not trained, such as the base model under LoRA.
        """
        own = context.frozen[self.name]
        if self.own_paths is not None:
            own = trees.select(trees.merge(params, own), trees.flatten(self.model.weights))
        return self.model.output(jax.lax.stop_gradient(own), batch)
