"""The loss on held-out rows."""

import time
from collections.abc import Callable, Iterable, Iterator

import jax

from maxtext.data.batch import Batch
from maxtext.models.weights import Tree
from maxtext.reporting.reporter import EvalTotals
from maxtext.runtime import cluster
from maxtext.training.objectives import Outcome


def evaluate(
    eval_step: Callable[[Tree, Batch], Outcome], params: Tree, batches: Iterable[Batch]
) -> Iterator[EvalTotals]:
    """Yields the running totals after each batch."""
    loss = weight = z_loss = 0.0
    for batch in batches:
        cluster.heartbeat("evaluating")
        started = time.perf_counter()
        outcome = jax.device_get(eval_step(params, batch))
        loss += float(outcome.loss)
        weight += float(outcome.weight)
        z_loss += float(outcome.z_loss)
        yield EvalTotals(loss, weight, z_loss, time.perf_counter() - started)
