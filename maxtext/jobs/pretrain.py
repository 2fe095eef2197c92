"""Pre-training: predict the next token of shuffled, packed documents."""

from collections.abc import Mapping

from maxtext.jobs.definition import JobDefinition
from maxtext.jobs.setup import Setup
from maxtext.models.model import Model
from maxtext.training.objectives.base import Objective
from maxtext.training.objectives.frozen import Frozen
from maxtext.training.objectives.next_token import NextToken


class Pretraining(JobDefinition):
    """The job of `maxtext train`. All its parts except the objective are the defaults."""

    def objective(self, setup: Setup, model: Model, frozen: Mapping[str, Frozen]) -> Objective:
        return NextToken(model, setup.config.z_loss_multiplier)
