"""Fine-tuning: predict the assistant's tokens of whole examples, each from its parent."""

from maxtext.configs.data_keys import Split
from maxtext.configs.schema import Config
from maxtext.jobs import briefing, sizes
from maxtext.jobs.corpus import Corpus, Examples
from maxtext.jobs.pretrain import Pretraining
from maxtext.jobs.setup import Setup
from maxtext.run.job import Job


class SupervisedFineTuning(Pretraining):
    """`maxtext sft`: the loss of pre-training, on examples that carry their own weights."""

    def corpus(self, setup: Setup, split: Split) -> Corpus:
        return Examples(setup, split)

    def choose_sizes(self, setup: Setup) -> None:
        sizes.choose_sizes(setup)

    def describe(self, setup: Setup, job: Job) -> None:
        if isinstance(rows := job.loader.rows, Examples):  # A custom job may have other rows.
            briefing.describe_examples(setup.config, rows.summary())
        batch = f"{job.loader.batch_size:,} x {job.loader.length:,} tokens"
        briefing.describe_run(setup.config, job, batch)

    def warn(self, config: Config) -> None:
        briefing.warn_of_random_weights(config)
