"""`maxtext plan`"""

from maxtext.configs.schema import Config
from maxtext.trainers.plan import plan
from maxtext.trainers.post_train.sft import train_sft
from maxtext.trainers.pre_train import train


def main(config: Config) -> None:
    plan(config, (train_sft if config.use_sft else train).make_job)
