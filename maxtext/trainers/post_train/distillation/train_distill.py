"""Distillation: predict what a teacher predicts, as well as the next token."""

from jax.sharding import Mesh

from maxtext.configs import data
from maxtext.configs.distillation import loss_config
from maxtext.configs.schema import Config
from maxtext.trainers import devices, program, runner, teacher
from maxtext.trainers.inputs import Inputs, with_room_for_tags
from maxtext.trainers.job import Job
from maxtext.training.distillation import distillation


def train(config: Config) -> None:
    if not config.offline_data_dir:
        teacher.require_weights(config)
    runner.run(config, make_job)


def make_job(config: Config, mesh: Mesh) -> Job:
    config = with_room_for_tags(config)
    student = devices.build_model(config, mesh, data.has_one_chain_a_row(config))
    if config.offline_data_dir:
        from maxtext.trainers.post_train.distillation.offline import OfflineInputs

        objective = distillation(loss_config(config, student.config, None), student, None)
        return Job(config, mesh, student, objective, OfflineInputs(config))
    inputs = Inputs(config)
    other = teacher.build_teacher(config, inputs.tokenizer, mesh)
    loss = loss_config(config, student.config, other.model.config)
    return Job(config, mesh, student, distillation(loss, student, other.model), inputs, other)


if __name__ == "__main__":
    program.run_as_module("distill", train)
