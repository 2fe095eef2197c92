"""Fine-tuning: predict the assistant's tokens of whole examples, each from its parent."""

import logging

from maxtext.configs.schema import Config
from maxtext.errors import UserError
from maxtext.jobs.builders.data import Split
from maxtext.jobs.corpus import Corpus, Examples
from maxtext.jobs.pretrain import Pretraining
from maxtext.jobs.setup import Setup

log = logging.getLogger(__name__)


class SupervisedFineTuning(Pretraining):
    """`maxtext sft`: the loss of pre-training, on examples that carry their own weights."""

    def corpus(self, setup: Setup, split: Split) -> Corpus:
        return Examples(setup, split)

    def check_ready(self, config: Config) -> None:
        if not config.use_sft:
            raise UserError("use_sft=False is `maxtext train`; run that, or remove the key")
        if not (config.load_parameters_path or config.load_full_state_path):
            log.warning("load_parameters_path is not set, so a new run starts from random weights")
        super().check_ready(config)
