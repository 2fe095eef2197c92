"""`maxtext inspect`"""

import jax
from rich.console import Console

from maxtext.configs import training
from maxtext.configs.schema import Config
from maxtext.reporting import inspection
from maxtext.trainers import devices
from maxtext.trainers.inputs import Inputs, with_room_for_tags


def main(config: Config) -> None:
    config = with_room_for_tags(config)
    inputs, console = Inputs(config), Console(highlight=False, markup=False, soft_wrap=True)
    devices.connect(config)
    summary = inspection.examples_summary if config.use_sft else inspection.summary
    sample = inspection.sample_trees if config.use_sft else inspection.sample_row
    for split in inputs.named_splits():
        batch_size = training.nominal_batch_size(config, split, jax.device_count())
        for source, stream in inputs.streams(split):
            console.print(f"{split}: {source.name} ({len(source.files)} files)", style="bold")
            console.print(summary(stream, batch_size))
            console.print(inspection.histogram(stream.cache, of_examples=config.use_sft))
            console.print(sample(stream, inputs.tokenizer))
