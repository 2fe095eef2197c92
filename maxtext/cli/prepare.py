"""`maxtext prepare`"""

import logging
import math

from maxtext.configs.schema import Config
from maxtext.trainers.inputs import Inputs, with_room_for_tags

log = logging.getLogger(__name__)


def main(config: Config) -> None:
    inputs = Inputs(with_room_for_tags(config), timeout_seconds=math.inf)
    for split in inputs.named_splits():
        for _, stream in inputs.streams(split):
            log.info("Ready in %s", stream.cache.folder)
