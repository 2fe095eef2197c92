"""The objective of a student that learns from a teacher."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from maxtext.data.batch import Batch
from maxtext.data.top_k import TEACHER
from maxtext.models.model import Model
from maxtext.models.weights import Tree
from maxtext.reporting.losses import Loss, of_distillation
from maxtext.reporting.reporter import perplexity
from maxtext.training.losses import divergence
from maxtext.training.objectives.base import LossSums, Objective, StepContext
from maxtext.training.objectives.next_token import NextToken

_LOGGED = (
    *("total_loss", "hard_loss", "soft_loss", "kl_div_T1"),
    *("student_perplexity", "teacher_perplexity"),
)


@dataclasses.dataclass(frozen=True)
class Ramp:
    """A value that moves from `start` to `end` over a run, along a line or half a cosine."""

    start: float
    end: float
    cosine: bool

    def __call__(self, progress: Any) -> Any:
        share = (1 - jnp.cos(jnp.pi * progress)) / 2 if self.cosine else progress
        return self.start + (self.end - self.start) * share

    def stays(self, value: float) -> bool:
        """Returns whether it has this value throughout."""
        return self.start == self.end == value


@dataclasses.dataclass(frozen=True)
class DistillationConfig:
    """The loss is `divergence.Blend`'s, plus beta times the distance between the features."""

    alpha: Ramp
    temperature: Ramp
    beta: Ramp
    layers: tuple[int, ...]  # Whose attention outputs are the features.
    cosine: bool  # Their distance is 1 - the cosine similarity; else the mean square.
    z_multiplier: float
    teacher_precision: str  # JAX's matmul precision in the teacher's forward pass.


@dataclasses.dataclass(frozen=True)
class Distillation(Objective):
    """Learns from the frozen model named TEACHER; or without one, from the batch's top k logits."""

    config: DistillationConfig
    student: Model
    teacher: Model | None

    def __call__(self, params: Tree, batch: Batch, context: StepContext) -> LossSums:
        config = self.config
        alpha, temperature, beta = (
            ramp(context.progress) for ramp in (config.alpha, config.temperature, config.beta)
        )
        student = self.student.forward(params, batch, context.dropout_keys, config.layers)
        teacher_output, feature_loss, weight = None, jnp.zeros(()), batch.row_weights.sum()
        if self.teacher:
            with jax.default_matmul_precision(config.teacher_precision):
                teacher = self.teacher.forward(context.frozen[TEACHER], batch, None, config.layers)
            teacher_output = teacher.output
            for own, theirs in zip(student.features, teacher.features, strict=True):
                distances = batch.at_sources(_distances(own, theirs, config.cosine))
                feature_loss += beta * (batch.weights * distances).sum() / len(config.layers)
        blend = divergence.Blend(
            alpha, None if config.temperature.stays(1) else temperature, config.z_multiplier
        )
        sums = divergence.summed_loss(student.output, teacher_output, batch, blend)
        loss, z_loss = sums.pop("loss") + feature_loss, sums.pop("z_loss")
        sums |= {"total_loss": loss, "out_proj_feature_loss": feature_loss}
        settings = {"alpha": alpha, "temperature": temperature, "beta_feature": beta}
        sums |= {name: value * weight for name, value in settings.items()}
        metrics = {f"distill/{name}": value for name, value in sums.items()}
        metrics["lm_loss"] = sums["hard_loss"]
        result = LossSums(loss, weight, metrics, {"z_loss": z_loss})
        return result.with_auxiliary(student, batch.row_weights)

    def evaluate(self, params: Tree, batch: Batch, context: StepContext) -> LossSums:
        """Returns the student's own cross entropy, which needs no teacher."""
        return NextToken(self.student, self.config.z_multiplier).evaluate(params, batch, context)

    def losses(self) -> list[Loss]:
        ramps = self.config.alpha, self.config.temperature, self.config.beta
        is_scheduled = any(ramp.start != ramp.end for ramp in ramps)
        return of_distillation(bool(self.config.z_multiplier), is_scheduled)

    def headline(self) -> None:
        return None

    def step_metrics(self, metrics: Mapping[str, float]) -> dict[str, float]:
        derived = {"distill/student_perplexity": perplexity(metrics["distill/hard_loss"])}
        if "distill/teacher_loss" in metrics:  # MaxText's stored logits cannot give it.
            derived["distill/teacher_perplexity"] = perplexity(metrics["distill/teacher_loss"])
        return derived

    def eval_metrics(self, metrics: Mapping[str, float]) -> dict[str, float]:
        loss = metrics["eval/avg_loss"] - metrics["eval/avg_z_loss"]
        return {"eval/hard_loss": loss, "eval/student_perplexity": perplexity(loss)}

    def log_line(self, metrics: Mapping[str, float]) -> str:
        names = (name for name in _LOGGED if f"distill/{name}" in metrics)
        shown = (f"{name}={metrics[f'distill/{name}']:.4g}" for name in names)
        return f"Distillation metrics | {' '.join(shown)}"


def _distances(own: jax.Array, theirs: jax.Array, cosine: bool) -> jax.Array:
    """Returns the distance [B, T] between two models' features, [B, T, E]."""
    own, theirs = own.astype(jnp.float32), theirs.astype(jnp.float32)
    if cosine:
        return optax.cosine_distance(own, theirs, epsilon=1e-6)
    return jnp.square(own - theirs).mean(-1)
