"""Fine-tuning: predict the assistant's tokens of whole examples, each from its parent."""

import logging

from jax.sharding import Mesh

from maxtext.configs.schema import Config
from maxtext.trainers import devices, program, runner
from maxtext.trainers.inputs import Inputs, with_room_for_tags
from maxtext.trainers.job import Job
from maxtext.training.objectives import next_token

log = logging.getLogger(__name__)


def train(config: Config) -> None:
    if not (config.load_parameters_path or config.load_full_state_path):
        log.warning("load_parameters_path is not set, so a new run starts from random weights")
    runner.run(config, make_job)


def make_job(config: Config, mesh: Mesh) -> Job:
    config = with_room_for_tags(config)
    model = devices.build_model(config, mesh)
    return Job(config, mesh, model, next_token(model, config.z_loss_multiplier), Inputs(config))


if __name__ == "__main__":
    program.run_as_module("sft", train)
