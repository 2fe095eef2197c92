"""Pre-training: predict the next token of shuffled, packed documents."""

from jax.sharding import Mesh

from maxtext.configs.schema import Config
from maxtext.trainers import devices, job, program
from maxtext.trainers.inputs import Inputs, with_room_for_tags
from maxtext.training.objectives import next_token


def train(config: Config) -> None:
    job.run(config, make_job)


def make_job(config: Config, mesh: Mesh) -> job.Job:
    config = with_room_for_tags(config)
    one_chain_a_row = config.dataset_type == "synthetic" or not config.packing
    model = devices.build_model(config, mesh, one_chain_a_row)
    return job.Job(config, mesh, model, next_token(model, config.z_loss_multiplier), Inputs(config))


if __name__ == "__main__":
    program.run_as_module("train", train)
