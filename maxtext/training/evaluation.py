"""Sums an objective over held-out batches."""

import time
from collections.abc import Callable, Iterable, Iterator

import jax

from maxtext.data.batch import Batch
from maxtext.training.objectives.base import LossSums


def running_totals(
    eval_step: Callable[[Batch], LossSums],
    batches: Iterable[Batch],
    heartbeat: Callable[[str], None],
) -> Iterator[tuple[dict[str, float], float]]:
    """Yields, after each batch, the sums so far by name, and the seconds that the batch took.

    The names are "loss", "weight" and those of the objective's metrics.
    """
    totals: dict[str, float] = {}
    for batch in batches:
        heartbeat("evaluating")
        started = time.perf_counter()
        sums = jax.device_get(eval_step(batch))
        named = sums.metrics | {"loss": sums.loss, "weight": sums.weight}
        totals = {name: totals.get(name, 0.0) + float(value) for name, value in named.items()}
        yield totals, time.perf_counter() - started
