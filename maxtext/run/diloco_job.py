"""A job whose replicas train apart, by DiLoCo."""

import dataclasses

import jax
import jax.numpy as jnp

from maxtext.models.weights import Tree
from maxtext.run.job import AfterStep, Job
from maxtext.training import diloco
from maxtext.training.state import State, model_params, trained_part
from maxtext.training.step import step_function


@dataclasses.dataclass(frozen=True)
class DilocoJob(Job):
    """A job under DiLoCo. `optimizer` is each replica's inner optimizer."""

    outer: diloco.DilocoConfig = dataclasses.field(kw_only=True)

    def abstract_state(self) -> State:
        single = super().abstract_state()
        trained = trained_part(model_params(single), self.step.trained)
        return diloco.abstract_state(self.outer, single, trained)

    def initial_state(self, abstract: State, params: Tree) -> State:
        trained = trained_part(params, self.step.trained)
        replicas = diloco.initial_replicas(abstract["opt_state"], self.optimizer, trained)
        step = jax.jit(lambda: jnp.int32(0), out_shardings=abstract["step"].sharding)()
        return State(step=step, params={"params": params}, opt_state=replicas)

    def jitted_step(self, abstract: State) -> jax.stages.Wrapped:
        single = step_function(self.step, self.objective, self.optimizer, super().abstract_state())
        return diloco.make_inner_step(single, abstract)

    def after_step(self, abstract: State) -> AfterStep:
        return diloco.Exchange(self.outer, self.model.stacking, abstract)
