"""The keys of the two mesh axes for slow links: a pipeline's stages, and DiLoCo's replicas."""

from typing import Annotated

from pydantic import Field

from maxtext.keys import Amount, BelowOne, Count, Fraction, Keys, Shards, Size, SizeOrAuto


class Pipelining(Keys):
    """Pipeline parallelism"""

    num_layers_per_pipeline_stage: Size
    """Layers that a stage runs before it sends its output on. 1 is one cycle of unlike layers."""
    num_pipeline_repeats: SizeOrAuto
    """Times that a microbatch goes round the stages. -1: as often as the layers need."""
    pipeline_parallel_layers: Annotated[int, Field(ge=-1, lt=2**31)]
    """Layers in the pipeline; for the others, its axis acts as fsdp. -1: all that repeat."""
    num_pipeline_microbatches: Shards
    """Parts of the rows that follow each other through the stages. -1: one for each stage."""


class Diloco(Keys):
    """DiLoCo"""

    enable_diloco: bool
    """Let replicas train apart, and combine their weights only every diloco_sync_period steps."""
    diloco_sync_period: Size
    """Steps between two updates of the outer weights."""
    diloco_outer_lr: Amount
    """The learning rate of the outer optimizer, which is SGD with Nesterov momentum."""
    diloco_outer_momentum: BelowOne
    """Its momentum."""
    enable_streaming_diloco: bool
    """Combine one fragment of the weights at a time, spread evenly over the period."""
    num_diloco_fragments: Annotated[int, Field(ge=2, le=2**12)] | None
    """For streaming: the first has all but the layers, which are dealt out among the others."""
    use_sequential_layers: bool
    """For streaming: give each fragment a run of consecutive layers."""
    num_communication_overlapping_steps: Count
    """For streaming: steps until the replicas take an outer update. It saves no time here."""
    communication_overlapping_alpha: Fraction
    """For streaming: the share of its own weights that a replica then keeps."""
