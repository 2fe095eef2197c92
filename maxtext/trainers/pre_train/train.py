"""Pre-training: predict the next token of shuffled, packed documents."""

from jax.sharding import Mesh

from maxtext.configs import data
from maxtext.configs.schema import Config
from maxtext.trainers import devices, program, runner
from maxtext.trainers.inputs import Inputs, with_room_for_tags
from maxtext.trainers.job import Job
from maxtext.training.objectives import next_token


def train(config: Config) -> None:
    runner.run(config, make_job)


def make_job(config: Config, mesh: Mesh) -> Job:
    config = with_room_for_tags(config)
    model = devices.build_model(config, mesh, data.has_one_chain_a_row(config))
    return Job(config, mesh, model, next_token(model, config.z_loss_multiplier), Inputs(config))


if __name__ == "__main__":
    program.run_as_module("train", train)
