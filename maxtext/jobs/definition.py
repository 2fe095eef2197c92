"""`JobDefinition`, the base class of every training job.

A subclass supplies the parts that differ between jobs, above all the objective and the data.
`make_job` combines them with the model, the optimizer and the step's config into a `Job`.
"""

import abc
import dataclasses
import logging
import time
from collections.abc import Mapping, Sequence
from typing import ClassVar

import optax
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
from maxtext.jobs.reference import Reference
from maxtext.jobs.setup import Setup
from maxtext.jobs.streamed import StreamedDocuments, documents
from maxtext.models.family import Family
from maxtext.models.model import Model
from maxtext.run.config import RunConfig
from maxtext.run.job import Job
from maxtext.training.loop import Hook
from maxtext.training.objectives.base import Objective
from maxtext.training.objectives.frozen import REFERENCE, Frozen

# What a user's subclass may override.
PUBLIC_PARTS = "objective", "needs_reference", "optimizer", "dataset", "hooks", "families"
log = logging.getLogger(__name__)


class JobDefinition(abc.ABC):
    """The parts of a training job. Subclass it, and override the ones that you want to replace.

    The packaged jobs are subclasses too. When you name your class with the key `custom_job`, it is
    laid over the job of the command, such as `sft` or `dpo`. That job supplies every part that you
    do not override, and `super()` reaches it.

    An annotated class attribute with a default, such as `gamma: float = 2.0`, is an option. It can
    be set with `custom_options.gamma=3`, and is then recorded like any other key.

    Attributes:
      families: More values for the key `decoder_block`, each made by `derive_family`.
    """

    families: ClassVar[Mapping[str, Family]] = {}

    @abc.abstractmethod
    def objective(self, setup: Setup, model: Model, frozen: Mapping[str, Frozen]) -> Objective:
        """Returns the loss function.

        Args:
          setup: The run's keys and tokenizer.
          model: The model that is trained.
          frozen: The models that are not trained: `"reference"` if `needs_reference` says so, and
            `"teacher"` in `distill`.
        """

    def needs_reference(self, setup: Setup) -> bool:
        """Returns whether the objective needs a frozen copy of the weights that the run began with.

        Under LoRA that copy takes no memory.
        """
        return False

    def optimizer(
        self, setup: Setup, model: Model, learning_rate: optax.Schedule
    ) -> optax.GradientTransformation:
        """Returns the optimizer, which may be any Optax transformation.

        It is given gradients that are already clipped, and its state is sharded and saved.
        `learning_rate` is the schedule that the keys describe.
        """
        return training.optimizer(setup.config, model, learning_rate)

    def dataset(self, setup: Setup, split: Split, batch_size: int) -> Dataset:
        """Returns the rows of the split `"train"` or `"eval"`, for batches of `batch_size` rows.

        Set `dataset_type=custom` if your data set does not build on that of `super()`. The jobs
        `dpo` and `rl` make their own batches, so they do not take another data set.
        """
        return self.corpus(setup, split).dataset(batch_size)

    def hooks(self, setup: Setup) -> Sequence[Hook]:
        """Returns the hooks to call after each step. They run before it is evaluated and saved."""
        return []

    # The methods below are private to the packaged jobs.

    def frozen(self, setup: Setup, mesh: Mesh) -> dict[str, Frozen]:
        """Returns the models that the objective runs and does not train, by name."""
        return {REFERENCE: Reference(setup, mesh).frozen()} if self.needs_reference(setup) else {}

    def corpus(self, setup: Setup, split: Split) -> Corpus:
        """Returns the data files of a split. `prepare` and `inspect` use this without a model."""
        return documents(setup, split)

    def nominal_batch_size(self, c: Config, split: Split, devices: int) -> int:
        """Returns the global batch size on this many devices, even if no mesh could split it."""
        return batches.nominal_batch_size(c, split, devices)

    def smaller_microbatch(self, c: Config) -> str:
        """Returns `key=value`s that keep the batch size with smaller microbatches, or "".

        Messages about a lack of memory suggest them.
        """
        parts = batches.least_divisor(int(c.per_device_batch_size))
        return batches.split_microbatch(c, parts) if parts else ""

    def warn(self, config: Config) -> None:  # noqa: B027
        """Warns of settings that may be mistakes. Errors belong in `configs.rules`."""

    def choose_sizes(self, setup: Setup) -> None:  # noqa: B027
        """Sets the keys that depend on the data. It is called before `make_job` and `corpus`."""

    def describe(self, setup: Setup, job: Job) -> None:  # noqa: B027
        """Logs what a run is about to do."""

    def prepare_run(self, setup: Setup, job: Job, run: RunConfig) -> RunConfig:
        """Returns the run's config with the job's own additions. `maxtext plan` never calls it."""
        return run

    def steps(self, config: Config, loader: Loader) -> int:
        """Returns the total number of steps of the run."""
        return total_steps(config, loader)

    def loader(self, setup: Setup, split: Split, mesh: Mesh) -> Loader:
        """Returns the loader of a split's batches."""
        size = batches.batch_size(setup.config, split, mesh)
        return make_loader(setup.config, self.dataset(setup, split, size), size, mesh)

    def make_job(self, setup: Setup, mesh: Mesh) -> Job:
        """Builds the job on the current mesh. It opens the data only if it must count the steps."""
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
        optimizer = training.with_options(config, self.optimizer(setup, model, step.learning_rate))
        pipeline.check_rows(model.config, loader.batch_rows // step.microbatches)
        return diloco.with_replicas(config, Job(model, objective, optimizer, step, loader, frozen))


@dataclasses.dataclass(frozen=True)
class Invocation:
    """The argument of every command's function: its config, and how it was started.

    Attributes:
      config: The value of every key.
      job: The training job that the command runs or works on.
      command_line: The command as a shell would take it, without hf_access_token.
      began: The `time.monotonic()` at which the command started.
      given: The names of the keys that the user set, even if to their default values.
      owns_process: True on the command line, and False in a call from a user's Python program.
    """

    config: Config
    job: JobDefinition
    command_line: str = ""
    began: float = dataclasses.field(default_factory=time.monotonic)
    given: frozenset[str] = frozenset()
    owns_process: bool = True


def make_loader(c: Config, rows: Dataset, batch_size: int, mesh: Mesh) -> Loader:
    """Returns a loader of these rows, with as many threads as the keys ask for."""
    workers, requests = data.loader_threads(c)
    if isinstance(rows, StreamedDocuments):  # Its rows are in memory, and make no requests.
        return StreamLoader(rows, batch_size, c.max_target_length, mesh, workers)
    return Loader(rows, batch_size, c.max_target_length, mesh, workers, requests)


def total_steps(c: Config, loader: Loader) -> int:
    """Returns the number of steps that the keys set, or else the number of batches in the data."""
    if (steps := training.given_steps(c)) > 0:
        return steps
    if loader.batches_left(0) >= 2**31:
        raise UserError("steps=-1 follows the data, which has no end here; set steps")
    log.info("num_epoch=%d takes %d steps", c.num_epoch, loader.batches_left(0))
    return int(loader.batches_left(0))
