"""`maxtext plan`"""

from maxtext.configs.schema import Config
from maxtext.trainers.plan import plan
from maxtext.trainers.pre_train.train import make_job


def main(config: Config) -> None:
    plan(config, make_job)
