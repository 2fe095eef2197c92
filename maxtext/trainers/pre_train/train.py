"""Pre-training: predict the next token of shuffled, packed documents."""

from jax.sharding import Mesh

from maxtext.configs import data, training
from maxtext.configs.schema import Config
from maxtext.trainers import devices, program
from maxtext.trainers.inputs import Inputs
from maxtext.trainers.job import Job
from maxtext.training.objectives import next_token


def train(config: Config) -> None:
    # What is simply missing is said before any device is touched or any other host awaited.
    data.require_named(config, "train")
    training.run_name(config)
    with devices.on_mesh(config) as mesh:
        make_job(config, mesh).run()


def make_job(config: Config, mesh: Mesh) -> Job:
    one_chain_a_row = config.dataset_type == "synthetic" or not config.packing
    model = devices.build_model(config, mesh, one_chain_a_row)
    return Job(config, mesh, model, next_token(model, config.z_loss_multiplier), Inputs(config))


if __name__ == "__main__":
    program.run_as_module("train", train)
