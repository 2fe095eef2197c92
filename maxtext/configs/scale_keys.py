"""The keys of pipeline parallelism and of DiLoCo. They are part of the schema."""

from typing import Annotated

from pydantic import Field

from maxtext.keys import Amount, BelowOne, Count, Fraction, Keys, Shards, Size, SizeOrAuto


class Pipelining(Keys):
    """Pipeline parallelism"""

    num_layers_per_pipeline_stage: Size
    """The number of layers that a stage runs before it passes its output on. In a model whose
    layers repeat a pattern, 1 means one whole pattern."""
    num_pipeline_repeats: SizeOrAuto
    """How many times a microbatch passes through all the stages. -1 derives it from the layers."""
    pipeline_parallel_layers: Annotated[int, Field(ge=-1, lt=2**31)]
    """The number of layers in the pipeline; -1 for all of the model's repeating layers. For any
    other layers, the stages act as FSDP shards."""
    num_pipeline_microbatches: Shards
    """The number of microbatches that follow each other through the stages. -1 means one per
    stage."""


class Diloco(Keys):
    """DiLoCo"""

    enable_diloco: bool
    """Train replicas independently, and combine their weights only every diloco_sync_period
    steps."""
    diloco_sync_period: Size
    """The number of steps between two synchronisations of the replicas."""
    diloco_outer_lr: Amount
    """The learning rate of the outer optimizer, which is SGD with Nesterov momentum."""
    diloco_outer_momentum: BelowOne
    """The momentum of the outer optimizer."""
    enable_streaming_diloco: bool
    """Synchronise one fragment of the weights at a time, spread evenly over diloco_sync_period."""
    num_diloco_fragments: Annotated[int, Field(ge=2, le=2**12)] | None
    """For streaming DiLoCo: the number of fragments. The first holds the weights outside the
    layers, such as the embedding, and the layers are divided among the others."""
    use_sequential_layers: bool
    """For streaming DiLoCo: give each fragment consecutive layers, instead of interleaved ones."""
    num_communication_overlapping_steps: Count
    """For streaming DiLoCo: the delay in steps before the replicas receive an outer update.
    Communication is not overlapped here, so it saves no time."""
    communication_overlapping_alpha: Fraction
    """For streaming DiLoCo: the fraction of its own weights that a replica keeps when it receives
    an outer update."""
