"""Checks what the methods of a user's job return, before anything is compiled."""

import dataclasses
import json
import logging
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from maxtext.configs import data_keys, loader, schema
from maxtext.configs.data_keys import Split
from maxtext.configs.schema import Config
from maxtext.data.batch import Batch
from maxtext.data.dataset import Dataset
from maxtext.errors import UserError, shorten
from maxtext.io import user_code
from maxtext.jobs.definition import JobDefinition
from maxtext.jobs.setup import Setup
from maxtext.models.model import Model
from maxtext.models.weights import Tree
from maxtext.run.config import RunConfig
from maxtext.run.job import Job
from maxtext.training.loop import CompletedStep, Hook
from maxtext.training.objectives.base import LossSums, Objective, StepContext
from maxtext.training.objectives.frozen import REFERENCE, Frozen
from maxtext.training.optimizers.random_keys import storing_key_data

# The keys that only a packaged part reads, by the name of that part.
_KEYS_OF_PARTS = {
    "objective": ("z_loss_multiplier", "distill_", "dpo.dpo_", "dpo.orpo_", "rl.loss_", "rl.grpo_"),
    "optimizer": ("opt_type", "adam", "muon_", "mu_dtype"),
    "dataset": (*schema.Data.model_fields,),
}
_METRICS_OF_A_STEP = {
    *("loss", "weight", "total_weights", "current_learning_rate"),
    *("raw_grad_norm", "grad_norm", "param_norm"),
}
log = logging.getLogger(__name__)


class CheckedJob(JobDefinition):
    """Comes before a user's class among a job's bases, and checks what that class returns."""

    _code: user_code.UserCode
    _own_parts: Sequence[str]

    def objective(self, setup: Setup, model: Model, frozen: Mapping[str, Frozen]) -> Objective:
        objective = super().objective(setup, model, frozen)  # type: ignore[safe-super]
        self._require(isinstance(objective, Objective), "objective", "an Objective", objective)
        c = setup.config
        if c.reference_parameters_path and not (REFERENCE in frozen or c.use_dpo or c.use_grpo):
            raise UserError(
                f"reference_parameters_path is set, but {self._name}.needs_reference does not "
                "return True; change one of them"
            )
        return objective

    def optimizer(
        self, setup: Setup, model: Model, learning_rate: optax.Schedule
    ) -> optax.GradientTransformation:
        optimizer = super().optimizer(setup, model, learning_rate)
        if isinstance(optimizer, optax.MultiSteps):
            optimizer = optimizer.gradient_transformation()
        is_optax = isinstance(optimizer, optax.GradientTransformation)
        self._require(is_optax, "optimizer", "an Optax transformation", optimizer)
        return storing_key_data(optimizer) if "optimizer" in self._own_parts else optimizer

    def dataset(self, setup: Setup, split: Split, batch_size: int) -> Dataset:
        c = setup.config
        if "dataset" not in self._own_parts:
            if c.dataset_type == "custom":
                raise UserError(f"dataset_type=custom, but {self._name} has no method `dataset`")
            return super().dataset(setup, split, batch_size)
        if data_keys.item_name(c) in ("pair", "prompt") or c.stream_data:
            raise UserError(
                f"{self._name}.dataset cannot replace the data of `dpo`, `rl` or stream_data=True. "
                "Remove it; or use `train` with dataset_type=custom, and an objective of your own"
            )
        _ = setup.tokenizer  # Checkpoints record its type, which opening it settles.
        rows = super().dataset(setup, split, batch_size)
        has_members = all(hasattr(rows, name) for name in ("count", "row", "pack", "identity"))
        self._require(has_members, "dataset", "an object with count, row, pack and identity", rows)
        return _CheckedDataset(rows, setup.config.vocab_size)

    def hooks(self, setup: Setup) -> Sequence[Hook]:
        hooks = super().hooks(setup)
        are_hooks = isinstance(hooks, Sequence) and all(isinstance(own, Hook) for own in hooks)
        self._require(are_hooks, "hooks", "a list of maxtext.Hook", hooks)
        return list(map(_checked_hook, hooks))

    def make_job(self, setup: Setup, mesh: Mesh) -> Job:
        self._name_replaced_keys(setup.config)
        job = super().make_job(setup, mesh)
        if "objective" in self._own_parts:
            _check_objective(job, f"the objective of {self._name}")
        return job

    def prepare_run(self, setup: Setup, job: Job, run: RunConfig) -> RunConfig:
        """Records a checksum of the code, so that a run which resumes with other code says so."""
        keys = {**run.keys, "custom_job_checksum": self._code.checksum}
        run = super().prepare_run(setup, job, dataclasses.replace(run, keys=keys))
        if not (run.evaluation and "objective" in self._own_parts):
            return run
        # Another class, or other options, give losses that cannot be compared with the best so far.
        measure = [*run.evaluation.measure, self._name, setup.config.custom_options]
        evaluation = dataclasses.replace(run.evaluation, measure=measure)
        return dataclasses.replace(run, evaluation=evaluation)

    @property
    def _name(self) -> str:
        return type(self).__name__

    def _require(self, is_right: bool, method: str, wanted: str, returned: Any) -> None:
        if not is_right:
            raise UserError(f"{self._name}.{method} must return {wanted}, not {shorten(returned)}")

    def _name_replaced_keys(self, c: Config) -> None:
        """Logs the keys whose packaged part is replaced, as nothing may read them now."""
        changed = set(loader.changed_names(c, Config)) - {"dataset_type", "restart_data"}
        for part, starts in _KEYS_OF_PARTS.items():
            keys = sorted(key for key in changed if key.startswith(starts))
            if keys and part in self._own_parts:
                log.info(
                    f"Unused, unless {self._name}.{part} reads them or calls super(): "
                    + ", ".join(keys)
                )


def _checked_hook(hook: Hook) -> Hook:
    def after_step(done: CompletedStep) -> bool:
        result = hook.after_step(done)
        if result is None:
            return False
        if np.shape(result) or np.asarray(result).dtype != bool:
            raise UserError(
                f"a hook returned {shorten(result)}. It must return True to end the run, and else "
                "False or None"
            )
        if result and not (done.is_last or hook.needs_state(done.step)):
            raise UserError(f"a hook cannot end the run at step {done.step}: needs_state is False")
        if result:
            log.info(f"A hook ends the run after step {done.step}")
        return bool(result)

    return dataclasses.replace(hook, after_step=after_step)


def _check_objective(job: Job, name: str) -> None:
    """Traces an objective, and raises UserError if it leaves out a part of the model's training."""
    model, batch = job.model, job.loader.abstract_batch()
    params = model.abstract_params(job.mesh)

    def run(keys: jax.Array, params: Tree, batch: Batch, frozen: dict[str, Tree]) -> LossSums:
        sums = job.objective(params, batch, StepContext(keys, jnp.zeros(()), frozen))
        _require_scalars(sums, name)
        return sums

    keys = jax.ShapeDtypeStruct(batch.tokens.shape[:1], jnp.uint32)
    trace = jax.make_jaxpr(run, return_shape=True)
    program, sums = trace(keys, params, batch, job.abstract_frozen())
    inputs = (variable for equation in program.eqns for variable in equation.invars)
    if model.config.dropout_rate and not any(x is program.jaxpr.invars[0] for x in inputs):
        raise UserError(
            f"dropout_rate would not act, as {name} does not pass context.dropout_keys to "
            "model.forward; pass them, or set dropout_rate=0"
        )
    forward = jax.eval_shape(model.forward, params, batch)
    if forward.row_losses.keys() - sums.metrics.keys() or (forward.loads and not sums.loads):
        raise UserError(
            f"{name} leaves out the model's auxiliary losses, such as the experts' balance. Return "
            "`sums.with_auxiliary(forward, batch.row_weights)`"
        )


def _require_scalars(sums: Any, name: str) -> None:
    if not isinstance(sums, LossSums):
        raise UserError(f"{name} must return LossSums(loss, weight), not {type(sums).__name__}")
    if taken := {name.removeprefix("learning/") for name in sums.metrics} & _METRICS_OF_A_STEP:
        raise UserError(f"{name} has a metric {min(taken)!r}, as the trainer has; rename it")
    for field, value in [("loss", sums.loss), ("weight", sums.weight), *sums.metrics.items()]:
        if jnp.shape(value):
            raise UserError(
                f"{name} must return {field} as a sum over the batch, which is a scalar, and not "
                f"with the shape {list(jnp.shape(value))}"
            )


@dataclasses.dataclass(frozen=True)
class _CheckedDataset:
    """A user's data set, whose batches are checked on the loader's threads."""

    rows: Dataset
    vocab_size: int

    @property
    def count(self) -> float:
        count = self.rows.count
        if not (count == math.inf or (isinstance(count, numbers.Integral) and count > 0)):
            raise self._error(f"count must be a whole number from 1 up, not {shorten(count)}")
        return count

    def row(self, index: int) -> list[Any]:
        return self.rows.row(index)

    def identity(self) -> dict[str, Any]:
        """Returns the identity as a checkpoint will give it back, with lists for tuples."""
        identity = self.rows.identity()
        try:
            return dict(json.loads(json.dumps(identity, allow_nan=False)))
        except (TypeError, ValueError) as error:
            raise self._error(f"identity must return a dict that JSON can hold: {error}") from None

    def pack(self, rows: Sequence[Any], length: int, /) -> Batch:
        batch = self._packed(rows, length)
        if not rows:
            return batch
        shapes, expected = (_shapes(own) for own in (batch, self._packed([], length)))
        if shapes != expected:
            raise self._error(
                f"pack must give every batch the arrays of pack([], length), which are {expected}, "
                f"but one has {shapes}. With build_forest, set both length and sequences"
            )
        for ids in batch.tokens, batch.targets[batch.weights != 0]:
            if ids.size and not 0 <= ids.min() <= ids.max() < self.vocab_size:
                worst = ids.min() if ids.min() < 0 else ids.max()
                raise self._error(f"pack gave token {worst}, outside vocab_size={self.vocab_size}")
        return batch

    def _packed(self, rows: Sequence[Any], length: int) -> Batch:
        batch = self.rows.pack(rows, length)
        if not isinstance(batch, Batch):
            raise self._error(f"pack must return a Batch, not {type(batch).__name__}")
        batch = jax.tree.map(_as_jax_takes_it, batch)
        has_rows = all(x.shape[:1] == (len(rows),) for x in jax.tree.leaves(batch))
        if not has_rows or batch.tokens.shape != (len(rows), length):
            raise self._error(
                f"pack was given {len(rows)} rows and the length {length}, and made arrays of the "
                f"shapes {[list(x.shape) for x in jax.tree.leaves(batch)]}"
            )
        return batch

    def _error(self, cause: str) -> UserError:
        return UserError(f"{type(self.rows).__name__}.{cause}")


def _as_jax_takes_it(values: Any) -> np.ndarray:
    """Narrows NumPy's 64-bit types, as the step is compiled for what the devices will hold."""
    array = np.asarray(values)
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)


def _shapes(batch: Batch) -> dict[str, str]:
    """Returns each array's dtype and its shape after the rows."""
    return {
        jax.tree_util.keystr(keys, simple=True, separator="."): f"{x.dtype}{list(x.shape[1:])}"
        for keys, x in jax.tree.leaves_with_path(batch)
    }
