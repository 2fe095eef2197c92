"""A model's loss on held-out data, by the loader and the objective that a run evaluates with."""

import dataclasses
import functools
import math
from collections.abc import Collection
from contextlib import closing

import jax
from jax.sharding import Mesh

from maxtext.data.batch import Batch
from maxtext.data.loader import Loader
from maxtext.data.trees import Forest
from maxtext.errors import Overflow, UserError
from maxtext.io import storage
from maxtext.jobs.builders import data
from maxtext.jobs.builders.model import build_model
from maxtext.jobs.pretrain import Pretraining
from maxtext.jobs.setup import Setup
from maxtext.jobs.sft import SupervisedFineTuning
from maxtext.models.weights import Tree
from maxtext.parallel import axes
from maxtext.reporting import console
from maxtext.runtime import cluster
from maxtext.training.evaluation import running_totals
from maxtext.training.objectives.base import LossSums, StepContext
from maxtext.training.objectives.next_token import NextToken

NAMES = "loss", "perplexity", "accuracy", "tokens"
_MULTIPLE = 128  # Of the length of a row that is shortened.
# Up to so many rows are read ahead, to find the longest.
_FEW_ROWS, _FEW_ROWS_IN_A_BUCKET = 4096, 64
_LARGEST_EXPONENT = 700  # math.exp overflows a little above this.


def measure(setup: Setup, given: Collection[str], mesh: Mesh) -> dict[str, float]:
    """Returns the `NAMES`. The loss is the mean cross entropy in nats, with no z-loss."""
    job = SupervisedFineTuning() if setup.config.use_sft else Pretraining()
    loader = _without_padding(setup, job.loader(setup, "eval", mesh), given)
    c = setup.config
    model = build_model(c, mesh, loader.abstract_batch().is_causal)
    params = setup.load_parameters(model, mesh)
    count = int(min(loader.batches_left(0), c.eval_steps if c.eval_steps > 0 else math.inf))
    step, totals = functools.partial(_sums, NextToken(model), params), dict[str, float]()
    with console.progress("Evaluating") as show, closing(loader.batches(0, count)) as batches:
        for done, (totals, _) in enumerate(running_totals(step, batches, cluster.heartbeat), 1):  # noqa: B007
            show(done / count)
    if not (weight := totals.get("weight")):
        raise UserError("the held-out data has no token to predict; a document needs two or more")
    if not math.isfinite(loss := totals["loss"] / weight):
        raise Overflow("the log-probabilities")
    perplexity = math.exp(min(loss, _LARGEST_EXPONENT))
    values = loss, perplexity, totals["correct"] / weight, weight if weight % 1 else int(weight)
    return dict(zip(NAMES, values, strict=True))


@functools.partial(jax.jit, static_argnums=0)
def _sums(objective: NextToken, params: Tree, batch: Batch) -> LossSums:
    return objective.evaluate(params, batch, StepContext())


def _without_padding(setup: Setup, loader: Loader, given: Collection[str]) -> Loader:
    """Returns a loader of the same rows, with batches shrunk so that little padding is computed."""
    c, count, shards = setup.config, int(loader.rows.count), axes.size(*axes.ROWS)
    size, length = loader.batch_size, loader.length
    is_chosen = c.eval_steps > 0 or any(key.endswith("per_device_batch_size") for key in given)
    if loader.mesh.devices.flat[0].platform == "cpu" and not is_chosen:
        size = shards  # More rows at once would be no faster.
    if count <= (_FEW_ROWS_IN_A_BUCKET if storage.is_remote(data.cache_folder(c)) else _FEW_ROWS):
        longest = max((_slots(loader.rows.row(index)) for index in range(count)), default=0)
        multiple = math.lcm(_MULTIPLE, axes.size("context"))
        length = min(length, max(multiple, longest + -longest % multiple))
    size = min(size, max(shards, count + -count % shards))
    return dataclasses.replace(loader, batch_size=size, length=length)


def _slots(row: list) -> int:
    """Returns the slots that a row's forests fill, or its chains, whose last tokens fill none."""
    return sum(len(own.tokens) if isinstance(own, Forest) else len(own) - 1 for own in row)
