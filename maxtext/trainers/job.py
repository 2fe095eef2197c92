"""A job: a model, an objective and rows. `runner` trains one, and `plan` only compiles it."""

import dataclasses
from collections.abc import Callable

import jax
from jax.sharding import Mesh

from maxtext.configs import training
from maxtext.configs.schema import Config
from maxtext.data.loader import abstract_batch
from maxtext.models.model import Model
from maxtext.models.weights import Tree
from maxtext.trainers.inputs import Inputs
from maxtext.trainers.teacher import Teacher
from maxtext.training.objectives import Objective
from maxtext.training.step import State, abstract_state, make_step


@dataclasses.dataclass(frozen=True)
class Job:
    config: Config
    mesh: Mesh
    model: Model
    objective: Objective
    inputs: Inputs
    teacher: Teacher | None = None

    def with_steps(self, steps: int) -> "Job":
        return dataclasses.replace(self, config=self.config.model_copy(update={"steps": steps}))

    @property
    def batch_size(self) -> int:
        return training.batch_size(self.config, "train", self.mesh)

    @property
    def tflops(self) -> float:
        """Of one step, over all devices. A teacher makes only the forward third."""
        length = self.config.max_target_length
        teachers = self.teacher.model.flops_per_row(length) / 3 if self.teacher else 0
        return self.batch_size * (self.model.flops_per_row(length) + teachers) / 1e12

    def abstract_state(self) -> State:
        params = self.model.abstract_params(self.mesh)
        return abstract_state(training.step_config(self.config, self.mesh), params)

    def abstract_frozen(self) -> Tree | None:
        return self.teacher.model.abstract_params(self.mesh) if self.teacher else None

    def lower(self, abstract: State) -> jax.stages.Lowered:
        batch = abstract_batch(self.inputs.empty_batch(), self.batch_size, self.mesh)
        step = make_step(training.step_config(self.config, self.mesh), self.objective, abstract)
        return step.lower(abstract, batch, self.abstract_frozen())


MakeJob = Callable[[Config, Mesh], Job]
