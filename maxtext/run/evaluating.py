"""The hook that evaluates a run, and ends it at its target or when it no longer improves."""

import functools
import hashlib
import json
import logging
import time
from contextlib import closing

import jax

from maxtext.data.batch import Batch
from maxtext.models.weights import Tree
from maxtext.run.config import EvalConfig, RunContext
from maxtext.runtime import cluster
from maxtext.runtime.compiler_options import Options
from maxtext.training.evaluation import running_totals
from maxtext.training.loop import CompletedStep, Hook
from maxtext.training.objectives.base import LossSums, StepContext
from maxtext.training.state import State, model_params

log = logging.getLogger(__name__)


def data_digest(config: EvalConfig) -> str:
    """Returns a digest of what is evaluated on. Where it is equal, two losses can be compared."""
    loader = config.loader
    is_cut_short = config.max_batches < loader.batches_left(0)
    rows = config.max_batches * loader.batch_size if is_cut_short else "all"
    described = json.dumps([loader.rows.identity(), rows, *config.measure], sort_keys=True)
    return hashlib.sha256(described.encode()).hexdigest()[:16]


class Evaluating:
    """Evaluates when that is due, and enters the results on the run's scoreboard."""

    def __init__(self, config: EvalConfig, options: Options, run: RunContext) -> None:
        self._config, self._options, self._run = config, options, run
        self._programs: dict[int, jax.stages.Compiled] = {}  # By the length of the rows.

    def hook(self) -> Hook:
        """Returns it as a hook."""
        return Hook(self._after_step, self._config.is_periodic, self._before_first_step)

    def _before_first_step(self, state: State) -> None:
        if self._config.at_ends and not self._run.is_resumed:
            metrics = self._evaluate(state, self._run.steps.start - 1, is_before_training=True)
            self._run.scoreboard.add_first_evaluation(metrics)

    def _after_step(self, done: CompletedStep) -> bool:
        config, scoreboard = self._config, self._run.scoreboard
        is_periodic = config.is_periodic(done.step)
        if not (is_periodic or (done.is_last and config.at_ends)):
            return False
        metrics = self._evaluate(done.state, done.step)
        scoreboard.add_evaluation(done.step, metrics, is_periodic)
        if self._run.target.is_reached_by(metrics["eval/avg_loss"]):
            return True
        if not scoreboard.is_out_of_patience(config.patience):
            return False
        log.info(
            f"Stopping early, as the loss has not improved in early_stopping_patience="
            f"{config.patience} evaluations"
        )
        return True

    def _evaluate(
        self, state: State, step: int, is_before_training: bool = False
    ) -> dict[str, float]:
        run, loader = self._run, self._config.loader
        count = int(min(loader.batches_left(0), self._config.max_batches))
        evaluate = run.rollouts.evaluate if run.rollouts else self._sums
        eval_step = functools.partial(evaluate, model_params(state))
        with run.reporter.journal.doing("evaluating"), closing(loader.batches(0, count)) as batches:
            totals = running_totals(eval_step, batches, cluster.heartbeat)
            return run.reporter.evaluation(step, totals, is_before_training)

    def _sums(self, params: Tree, batch: Batch) -> LossSums:
        job, length = self._run.job, batch.tokens.shape[1]

        @jax.jit
        def eval_step(params: Tree, frozen: dict[str, Tree], batch: Batch) -> LossSums:
            return job.objective.evaluate(params, batch, StepContext(frozen=frozen))

        if length not in self._programs:
            started, journal = time.monotonic(), self._run.reporter.journal
            lowered = eval_step.lower(params, self._run.frozen, batch)
            self._programs[length] = lowered.compile(dict(self._options))
            journal.count("compiling", seconds := time.monotonic() - started)
            journal.count("evaluating", -seconds)
        return self._programs[length](params, self._run.frozen, batch)
