"""A `Job` is a model, an objective, an optimizer and data.

`runner.run` trains one, and `maxtext plan` only compiles its step.
"""

import dataclasses
from collections.abc import Callable, Mapping

import jax
import optax
from jax.sharding import Mesh

from maxtext.data.batch import Batch
from maxtext.data.loader import Loader
from maxtext.models.model import Model
from maxtext.models.weights import Tree
from maxtext.training import state
from maxtext.training.objectives.base import Objective
from maxtext.training.objectives.frozen import Frozen
from maxtext.training.state import State
from maxtext.training.step import Metrics, StepConfig, make_step

# (step, state, metrics) -> (state, metrics). It may donate the state's arrays.
AfterStep = Callable[[int, State, Metrics], tuple[State, Metrics]]


@dataclasses.dataclass(frozen=True)
class Job:
    """Everything that defines a training step. It holds no arrays.

    Attributes:
      model: The model that is trained.
      objective: The loss function.
      optimizer: Any Optax transformation. It is given gradients that are already clipped.
      step: The settings of the step, such as clipping and gradient accumulation.
      loader: The source of the training batches. It also holds the mesh.
      frozen: The models that are run and not trained, by name. The objective finds their parameters
        in `StepContext.frozen`.
    """

    model: Model
    objective: Objective
    optimizer: optax.GradientTransformation
    step: StepConfig
    loader: Loader
    frozen: Mapping[str, Frozen] = dataclasses.field(default_factory=dict)

    @property
    def mesh(self) -> Mesh:
        """The devices that the job runs on."""
        return self.loader.mesh

    @property
    def tflops(self) -> float:
        """The TFLOPs of one step over all devices. A frozen model adds only its forward pass."""
        loader, depth = self.loader, self.loader.depth
        frozen = sum(own.model.flops_per_row(depth) / 3 for own in self.frozen.values())
        paths = loader.batch_rows * (loader.length / depth)
        return paths * (self.model.flops_per_row(depth) + frozen) / 1e12

    def abstract_state(self) -> State:
        """Returns the shapes and shardings of the state."""
        params, step = self.model.abstract_params(self.mesh), self.step
        return state.abstract_state(
            params, self.optimizer, step.trained, step.offload_optimizer, step.shard_optimizer
        )

    def abstract_frozen(self) -> dict[str, Tree]:
        """Returns the shapes and shardings of each frozen model's parameters."""
        return {name: own.abstract_params(self.mesh) for name, own in self.frozen.items()}

    def initial_state(self, abstract: State, params: Tree) -> State:
        """Returns the state before the first step, with these parameters."""
        return state.initial_state(abstract, params, self.optimizer, self.step.trained)

    def jitted_step(self, abstract: State) -> jax.stages.Wrapped:
        """Returns the step, `(state, batch, frozen) -> (state, metrics)`. It donates the state."""
        return make_step(self.step, self.objective, self.optimizer, abstract)

    def after_step(self, abstract: State) -> AfterStep:
        """Returns a function to run after each jitted step. Only DiLoCo has work to do there."""
        return lambda step, state, metrics: (state, metrics)

    def trace(self, abstract: State, batch: Batch | None = None) -> jax.stages.Traced:
        """Traces the step for the shape of `batch`, or by default for the loader's largest."""
        step = self.jitted_step(abstract)
        return step.trace(abstract, batch or self.loader.abstract_batch(), self.abstract_frozen())

    def lower(self, abstract: State, batch: Batch | None = None) -> jax.stages.Lowered:
        """Returns the result of `trace`, lowered and ready to compile."""
        return self.trace(abstract, batch).lower()
