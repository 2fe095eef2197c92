"""The settings of a run: where it starts, and when it evaluates, saves and reports."""

import ctypes
import dataclasses
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Protocol

from maxtext.checkpoints.config import SaveConfig
from maxtext.checkpoints.record import Record
from maxtext.data.batch import Batch
from maxtext.data.loader import Loader
from maxtext.models.weights import Tree
from maxtext.reporting.reporter import Reporter
from maxtext.run.frozen_base import BaseConfig, FrozenBase
from maxtext.run.job import Job
from maxtext.run.results import Scoreboard
from maxtext.run.target import Target
from maxtext.runtime.compiler_options import Options
from maxtext.runtime.step_file import StepFile
from maxtext.training.loop import Hook
from maxtext.training.objectives.base import LossSums

Origin = dict[str, Any]  # See `Record.origin`.


@dataclasses.dataclass(frozen=True)
class StartConfig:
    """Where a run starts if it has no checkpoint of its own, and what a resumed run may change.

    Attributes:
      seed: The seed of the random weights, used if neither of the next two is set.
      load_parameters: Returns pretrained parameters, and a record of where they came from.
      full_state_path: A checkpoint from which to take the parameters, optimizer state and step.
      fixed_keys: The keys in `RunConfig.keys` that must not change when the run resumes.
      restart_data: Whether to start the data again if it has changed since the checkpoint.
      follows_changed_files: Whether to keep the position if only streamed files' content changed.
      default_keys: The value to assume for each key that an older checkpoint does not record.
      optimizer_keys: The keys that decide the structure of the optimizer's state, for messages.
      base_path: Another place to look for the frozen weights that a LoRA checkpoint leaves out.
      hub_token: The Hugging Face token for downloading those weights.
    """

    seed: int = 0
    load_parameters: Callable[[], tuple[Tree, Origin]] | None = None
    full_state_path: str = ""
    fixed_keys: Collection[str] = ()
    restart_data: bool = False
    follows_changed_files: bool = False
    default_keys: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    optimizer_keys: Collection[str] = ()
    base_path: str = ""
    hub_token: str = dataclasses.field(default="", repr=False)


@dataclasses.dataclass(frozen=True)
class CheckpointConfig:
    """When a run saves. It always does on SIGTERM, SIGHUP and Ctrl-C."""

    storage: SaveConfig
    period: int  # After each step that is a multiple of this.
    period_seconds: float  # Also each time so many have passed; 0 for never.
    on_start: bool  # Count step 0 as a multiple.
    on_completion: bool
    keeps_best: bool = False  # Also save the weights whenever their evaluated loss is the lowest.
    base: BaseConfig | None = None  # Leave out a LoRA run's frozen weights.


@dataclasses.dataclass(frozen=True)
class EvalConfig:
    """When a run evaluates, and on what."""

    loader: Loader
    interval: int  # Not positive for none.
    first_step: int
    max_batches: float  # `math.inf` for all.
    target_loss: float = 0  # The run ends once the loss is at or below it; 0 for never.
    at_ends: bool = False  # Also before the run's first step, and after its last.
    patience: int = 0  # The run ends after so many evaluations without improvement; 0 for never.
    min_delta: float = 0  # An improvement must be larger than this.
    measure: Sequence[Any] = ()  # All that decides the loss, besides the data and the weights.

    def is_periodic(self, step: int) -> bool:
        """Returns whether the interval asks for an evaluation after this step."""
        since = step - self.first_step
        return self.interval > 0 and since >= 0 and since % self.interval == 0


@dataclasses.dataclass(frozen=True)
class ProfileConfig:
    """Which steps of each start are traced: `steps` of them, after the first `skipped`."""

    skipped: int
    steps: int
    cuda_runtime: ctypes.CDLL | None = None  # Marks them for Nsight Systems, in place of a trace.


@dataclasses.dataclass(frozen=True)
class WandbConfig:
    """The run's names on Weights & Biases."""

    project: str
    run_name: str


@dataclasses.dataclass(frozen=True)
class ReportConfig:
    """Where metrics go, besides the log and the run's own files.

    Attributes:
      log_period: steps between uploads to a bucket, and between lines under a progress bar.
      metrics_file: gets each step's metrics too; empty for none.
      metric_files: write the metrics to the run's `metrics` folder too, a file a `log_period`.
      config_text: for config.yml in the run's folder; empty for no such file.
      tensorboard: write its events.
      wandb: None for no Weights & Biases.
      goodput_seconds: between two reports of goodput; 0 for none.
      final_goodput: report it at the end.
      command_line: for the journal. It holds no secret.
      began: the `time.monotonic()` at which the command started.
      vocabulary: for the journal. Where it is equal, two runs' tokens mean the same.
    """

    log_period: int = 100
    metrics_file: str = ""
    metric_files: bool = False
    config_text: str = ""
    tensorboard: bool = False
    wandb: WandbConfig | None = None
    goodput_seconds: float = 0
    final_goodput: bool = False
    command_line: str = ""
    began: float = dataclasses.field(default_factory=time.monotonic)
    vocabulary: str = ""


class Rollouts(Protocol):
    """Turns prompts into training batches, by sampling from the current weights, as in RL.

    The loaders of such a job yield only prompts. Every process must call each method.
    """

    def batch(self, params: Tree, prompts: Any, step: int) -> tuple[Batch, dict[str, float]]:
        """Returns a step's batch, and metrics to report with it."""

    def evaluate(self, params: Tree, prompts: Any) -> LossSums:
        """Returns the sums for some held-out prompts."""

    def before_saving(self, step: int) -> None:
        """Stores whatever a run that resumes after this step could not make again."""


@dataclasses.dataclass(frozen=True)
class RunContext:
    """What the hooks of a run are built from, once it knows which step it starts at.

    Attributes:
      job: The job that is trained.
      steps: The steps that this launch will make.
      is_resumed: Whether the run continues from a checkpoint of its own.
      frozen_base: Removes LoRA's frozen weights from what is saved; None to save everything.
      frozen: The parameters of the job's frozen models, by name.
      origin: Where the run's first weights came from.
      record: Returns the metadata for a checkpoint after a given step.
      target: The evaluation loss at which the run ends.
      scoreboard: The run's results so far.
      reporter: Writes the log lines, the metrics and the journal.
      cleanup: Is closed after the last step, or after an error.
      rollouts: Makes the batches in RL; None in any other job.
    """

    job: Job
    steps: range
    is_resumed: bool
    frozen_base: FrozenBase | None
    frozen: Mapping[str, Tree]
    origin: Origin
    record: Callable[[int], Record]
    target: Target
    scoreboard: Scoreboard
    reporter: Reporter
    cleanup: ExitStack
    rollouts: Rollouts | None = None


MakeHook = Callable[[RunContext], Hook]


@dataclasses.dataclass(frozen=True)
class RunConfig:
    """The settings of one run of a job.

    Attributes:
      name: The run's name, for trackers and messages.
      folder: The folder for everything that the run writes.
      keys: The config as checkpoints and trackers record it. The runner only compares it.
      checkpointing: When to save. With None the run neither saves nor resumes.
      compiler_options: XLA options for the training and evaluation steps.
      step_file: A training step that was compiled ahead of time.
      reuses_first_batch: Whether every step trains on the data's first batch.
      job_hooks: Those of `JobDefinition.hooks`. They run before a step is evaluated and saved.
      hooks: Functions that make more hooks, which run after a step is evaluated and saved.
      rollouts: Makes the `Rollouts`, for a job that trains on its own completions.
      owns_process: False inside a user's program, which a second Ctrl-C must not kill.
    """

    name: str
    folder: str
    keys: Mapping[str, Any]
    start: StartConfig = dataclasses.field(default_factory=StartConfig)
    reports: ReportConfig = dataclasses.field(default_factory=ReportConfig)
    checkpointing: CheckpointConfig | None = None
    evaluation: EvalConfig | None = None
    profiling: ProfileConfig | None = None
    compiler_options: Options = dataclasses.field(default_factory=dict)
    step_file: StepFile | None = None
    reuses_first_batch: bool = False
    job_hooks: Sequence[Hook] = ()
    hooks: Sequence[MakeHook] = ()
    rollouts: Callable[[RunContext], Rollouts] | None = None
    owns_process: bool = True
