"""What a job defines, and how its `Job` is put together from that and the shared keys."""

import abc
import dataclasses
import logging
import time
from collections.abc import Mapping

from jax.sharding import Mesh

from maxtext.configs.data_keys import Split
from maxtext.configs.schema import Config
from maxtext.data.dataset import Dataset
from maxtext.data.loader import Loader
from maxtext.data.streaming.loader import StreamLoader
from maxtext.errors import UserError
from maxtext.jobs.builders import automatic, batches, data, diloco, pipeline, training
from maxtext.jobs.builders.model import build_model, check_sharding
from maxtext.jobs.corpus import Corpus
from maxtext.jobs.setup import Setup
from maxtext.jobs.streamed import StreamedDocuments, documents
from maxtext.models.model import Model
from maxtext.run.config import RunConfig
from maxtext.run.job import Frozen, Job
from maxtext.training.objectives.base import Objective

log = logging.getLogger(__name__)


class JobDefinition(abc.ABC):
    """A kind of job. Only `objective` is required: by default it trains on documents."""

    @abc.abstractmethod
    def objective(self, setup: Setup, model: Model, frozen: Mapping[str, Frozen]) -> Objective:
        """Returns the loss of the model, given the job's frozen models."""

    def frozen(self, setup: Setup, mesh: Mesh) -> dict[str, Frozen]:
        """Returns the models that the objective runs and does not train, by name."""
        return {}

    def corpus(self, setup: Setup, split: Split) -> Corpus:
        """Returns a split's files. `maxtext prepare` and `maxtext inspect` open just this."""
        return documents(setup, split)

    def dataset(self, setup: Setup, split: Split, batch_size: int) -> Dataset:
        """Returns a split's rows, for steps of `batch_size` rows."""
        return self.corpus(setup, split).dataset(batch_size)

    def warn(self, config: Config) -> None:  # noqa: B027
        """Logs what a user may not have meant, as training starts. Refusals are `configs.rules`."""

    def choose_sizes(self, setup: Setup) -> None:  # noqa: B027
        """Settles any keys that depend on the data. It comes before the job or a corpus is made."""

    def describe(self, setup: Setup, job: Job) -> None:  # noqa: B027
        """Logs what a run is about to do."""

    def prepare_run(self, setup: Setup, job: Job, run: RunConfig) -> RunConfig:
        """Returns the run's config with the job's own additions. `maxtext plan` never calls it."""
        return run

    def steps(self, config: Config, loader: Loader) -> int:
        """Returns the steps of the whole run."""
        return total_steps(config, loader)

    def loader(self, setup: Setup, split: Split, mesh: Mesh) -> Loader:
        """Returns the loader of a split's batches."""
        size = batches.batch_size(setup.config, split, mesh)
        return make_loader(setup.config, self.dataset(setup, split, size), size, mesh)

    def make_job(self, setup: Setup, mesh: Mesh) -> Job:
        """Returns the job, on the current mesh. It opens the data only to count the steps."""
        loader = self.loader(setup, "train", mesh)
        setup.config = automatic.with_dtype(setup.config, setup.resumed_keys)
        frozen = self.frozen(setup, mesh)
        others = [own.abstract_params(mesh) for own in frozen.values()]
        config = automatic.with_remat_policy(setup.config, loader, others, setup.resumed_keys)
        setup.config = config
        model = build_model(config, mesh, loader.abstract_batch().is_causal)
        objective = self.objective(setup, model, frozen)
        check_sharding(config, model, mesh)
        step = training.step_config(config, model, mesh, self.steps(config, loader))
        optimizer = training.optimizer(config, model, step.learning_rate)
        pipeline.check_rows(model.config, loader.batch_rows // step.microbatches)
        return diloco.with_replicas(config, Job(model, objective, optimizer, step, loader, frozen))


@dataclasses.dataclass(frozen=True)
class Invocation:
    """What a command's function is called with.

    Attributes:
      config: the keys.
      job: the job that the command runs, or is about.
      command_line: as it was typed, for a shell, without the secret key.
      began: the `time.monotonic()` at which the command started.
      given: the names of the keys that the user gave, even with their default values.
    """

    config: Config
    job: JobDefinition
    command_line: str = ""
    began: float = dataclasses.field(default_factory=time.monotonic)
    given: frozenset[str] = frozenset()


def make_loader(c: Config, rows: Dataset, batch_size: int, mesh: Mesh) -> Loader:
    """Returns a loader of these rows, with as many threads as the keys ask for."""
    workers, requests = data.loader_threads(c)
    if isinstance(rows, StreamedDocuments):  # Its rows are in memory, and make no requests.
        return StreamLoader(rows, batch_size, c.max_target_length, mesh, workers)
    return Loader(rows, batch_size, c.max_target_length, mesh, workers, requests)


def total_steps(c: Config, loader: Loader) -> int:
    """Returns the steps of the whole run: those that the keys give, or all that the data has."""
    if (steps := training.given_steps(c)) > 0:
        return steps
    if loader.batches_left(0) >= 2**31:
        raise UserError("steps=-1 follows the data, which has no end here; set steps")
    log.info("num_epoch=%d takes %d steps", c.num_epoch, loader.batches_left(0))
    return int(loader.batches_left(0))
