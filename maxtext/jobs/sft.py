"""Fine-tuning: predict the assistant's tokens of whole examples, each from its parent."""

import logging

from maxtext.configs.data_keys import Split
from maxtext.configs.run_folder import run_folder, run_name
from maxtext.configs.schema import Config
from maxtext.jobs import briefing
from maxtext.jobs.builders import room, sizes
from maxtext.jobs.corpus import Corpus, Examples
from maxtext.jobs.pretrain import Pretraining
from maxtext.jobs.setup import Setup
from maxtext.run.job import Job

log = logging.getLogger(__name__)


class SupervisedFineTuning(Pretraining):
    """`maxtext sft`: the loss of pre-training, on examples that carry their own weights."""

    def corpus(self, setup: Setup, split: Split) -> Corpus:
        return Examples(setup, split)

    def choose_sizes(self, setup: Setup) -> None:
        sizes.choose_sizes(setup)

    def describe(self, setup: Setup, job: Job) -> None:
        examples = job.loader.rows
        assert isinstance(examples, Examples)
        log.info("Run: %s, in %s", run_name(setup.config), run_folder(setup.config))
        briefing.describe_examples(setup.config, examples.summary())
        briefing.describe_steps(setup.config, job)
        log.info("Memory: %s", room.describe(setup.config, job))

    def warn(self, config: Config) -> None:
        if not (config.load_parameters_path or config.load_full_state_path):
            log.warning("load_parameters_path is not set, so a new run starts from random weights")
