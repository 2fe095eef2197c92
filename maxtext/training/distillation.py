"""The objective of a student that learns from a teacher."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from maxtext.data.batch import Batch
from maxtext.models.model import Model, at_sources
from maxtext.models.weights import Tree
from maxtext.training.losses import divergence
from maxtext.training.objectives import Given, Objective, Outcome


@dataclasses.dataclass(frozen=True)
class Ramp:
    start: float
    end: float
    cosine: bool

    def __call__(self, done: Any) -> Any:
        done = (1 - jnp.cos(jnp.pi * done)) / 2 if self.cosine else done
        return self.start + (self.end - self.start) * done

    def stays(self, value: float) -> bool:
        return self.start == self.end == value


@dataclasses.dataclass(frozen=True)
class DistillationConfig:
    alpha: Ramp
    temperature: Ramp
    beta: Ramp
    layers: tuple[int, ...]  # Whose attention outputs are compared.
    cosine: bool  # Else by the mean square.
    z_multiplier: float
    teacher_precision: str


def distillation(config: DistillationConfig, student: Model, teacher: Model | None) -> Objective:
    """Without a teacher, the batches hold its top k logits."""
    layers = config.layers

    def objective(params: Tree, batch: Batch, given: Given) -> Outcome:
        alpha, temperature, beta = (
            ramp(given.progress) for ramp in (config.alpha, config.temperature, config.beta)
        )
        own, own_features = student.output_and_features(params, batch, given.keys, layers)
        theirs, feature_loss, weight = None, jnp.zeros(()), batch.weights.sum()
        if teacher and given.frozen:
            with jax.default_matmul_precision(config.teacher_precision):
                theirs, features = teacher.output_and_features(given.frozen, batch, None, layers)
            for pair in zip(own_features, features, strict=True):
                distances = at_sources(_distances(*pair, config.cosine), batch)
                feature_loss += beta * (batch.weights * distances).sum() / len(layers)
        blend = divergence.Blend(
            alpha, None if config.temperature.stays(1) else temperature, config.z_multiplier
        )
        sums = divergence.summed_loss(own, theirs, batch, blend)
        loss, z_loss = sums.pop("loss") + feature_loss, sums.pop("z_loss")
        sums |= {"total_loss": loss, "out_proj_feature_loss": feature_loss}
        settings = {"alpha": alpha, "temperature": temperature, "beta_feature": beta}
        sums |= {name: value * weight for name, value in settings.items()}
        return Outcome(loss, weight, z_loss, {f"distill/{name}": x for name, x in sums.items()})

    return objective


def _distances(own: jax.Array, theirs: jax.Array, cosine: bool) -> jax.Array:
    own, theirs = own.astype(jnp.float32), theirs.astype(jnp.float32)
    if cosine:
        return optax.cosine_distance(own, theirs, epsilon=1e-6)
    return jnp.square(own - theirs).mean(-1)
