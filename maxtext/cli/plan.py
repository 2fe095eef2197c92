"""`maxtext plan`"""

from maxtext.configs.schema import Config
from maxtext.trainers.plan import plan
from maxtext.trainers.post_train.distillation import train_distill
from maxtext.trainers.post_train.sft import train_sft
from maxtext.trainers.pre_train import train


def main(config: Config) -> None:
    job = train_distill if config.is_distillation else train_sft if config.use_sft else train
    plan(config, job.make_job)
