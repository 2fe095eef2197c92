"""The frozen dataclasses that describe a model: its blocks, its head, and how it is computed.

Layers read only these, and never the run's `Config`.
"""

import dataclasses
from typing import NamedTuple

from maxtext.models.layers.base import LayerConfig, LayerOptions, MixerConfig
from maxtext.models.layers.norm import NormConfig
from maxtext.models.remat import Policy
from maxtext.parallel.pipeline import Schedule


@dataclasses.dataclass(frozen=True)
class Names:
    """The names in the parameter tree of one residual branch of a block.

    Attributes:
      layer: The name of the mixer or the feed-forward layer.
      pre_norm: The name of the norm before the layer; None for no norm.
      post_norm: The name of the norm between the layer and the residual sum; None for no norm.
    """

    layer: str
    pre_norm: str | None
    post_norm: str | None = None


@dataclasses.dataclass(frozen=True)
class BlockConfig:
    """One transformer block: two layers, each with a norm before it and a residual around it.

    Attributes:
      mixer: The `LayerConfig` of the layer in which tokens read each other, such as attention.
      feed_forward: The `LayerConfig` of the layer after it, such as an MLP.
      mixer_names: In the parameter tree. The defaults are those of MaxText's Llama.
    """

    mixer: MixerConfig
    feed_forward: LayerConfig
    norm: NormConfig
    mixer_names: Names = Names("self_attention", "pre_self_attention_layer_norm")
    feed_forward_names: Names = Names("mlp", "post_self_attention_layer_norm")
    output_dropout: bool = True
    residual_multiplier: float = 1.0  # Of each layer's output, before it is added to its input.

    @property
    def names(self) -> set[str]:
        """The names of its layers and norms in the parameter tree."""
        branches = self.mixer_names, self.feed_forward_names
        return {name for branch in branches for name in dataclasses.astuple(branch) if name}


@dataclasses.dataclass(frozen=True)
class Group:
    """A sequence of blocks, the cycle, that is repeated. A scan compiles the cycle only once.

    Llama has one group with a cycle of one block. A model that alternates local and global
    attention has a longer cycle. `params.py` shows the paths that the names below make.

    Attributes:
      name: The group's name in the parameter tree.
      cycle: The blocks that are repeated.
      repeats: How many times the cycle is run.
      unscanned_name: Replaces `name` with scan_layers=False. Groups that share it number their
        blocks in one sequence.
      is_stacked: False for a cycle that runs once, and is never scanned.
      is_one_layer: Whether the cycle's blocks share one node of the parameter tree, so that the
        names of their layers must differ.
      block_name: If set, block J of the cycle is stored under NAME_J, even if it is the only one.
    """

    name: str
    cycle: tuple[BlockConfig, ...]
    repeats: int
    unscanned_name: str | None = None
    is_stacked: bool = True
    is_one_layer: bool = False
    block_name: str | None = None

    @property
    def layers(self) -> int:
        """The number of blocks in the group."""
        return len(self.cycle) * self.repeats


@dataclasses.dataclass(frozen=True)
class DecoderConfig:
    """The layers that a model family puts between the embedding and the output layer.

    Attributes:
      groups: The groups of blocks, in order.
      final_norm: The norm after the last block.
      embedding_multiplier: Scales each token's embedding, but not a tied output layer.
      logit_multiplier: Scales the logits, before any cap.
      logit_cap: A logit y becomes cap * tanh(y / cap). 0 for no cap.
    """

    groups: tuple[Group, ...]
    final_norm: NormConfig
    embedding_multiplier: float = 1.0
    logit_multiplier: float = 1.0
    logit_cap: float = 0.0

    @property
    def mixtures(self) -> list[int]:
        """The numbers of the blocks whose feed-forward layer is a mixture of experts."""
        blocks = [block for group in self.groups for block in group.cycle * group.repeats]
        return [layer for layer, block in enumerate(blocks) if block.feed_forward.routed_experts]


@dataclasses.dataclass(frozen=True)
class HeadConfig:
    """The head, or output layer, which turns hidden states into logits."""

    tied: bool  # Whether it shares its weights with the embedding.
    normalize: bool  # Divide the logits by sqrt(E).
    dtype: str  # The dtype of its matmul.
    rounding: str  # The weights are first rounded to this dtype.


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """Which blocks run under pipeline parallelism: the first cycles of one group.

    Attributes:
      schedule: The numbers of stages, repeats and microbatches in a training step.
      group: The index of that group in `DecoderConfig.groups`.
      cycles: How many cycles a stage runs before it passes its output on.
    """

    schedule: Schedule
    group: int
    cycles: int

    @property
    def all_cycles(self) -> int:
        """The cycles that lie in the pipeline."""
        return self.schedule.stages * self.schedule.repeats * self.cycles


class Target(NamedTuple):
    """A matrix that LoRA may adapt. See `targets.py`."""

    layer: int
    module: str


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    """A whole model. The fields from `options` on say only how it is stored and computed."""

    width: int
    vocab_size: int
    learned_positions: int  # The size of the table of position embeddings; 0 for none.
    decoder: DecoderConfig
    head: HeadConfig
    options: LayerOptions
    one_hot_lookup: bool
    dropout_rate: float
    dtype: str
    weight_dtype: str
    scan_layers: bool
    unroll: bool  # Unroll each scan fully.
    remat: Policy | None  # None keeps all of a block for the backward pass.
    linen: bool  # Run the stack under Linen, and not under NNX.
    lora_targets: frozenset[Target] | None = None  # None: all matrices but the routers'.
    pipeline: Pipeline | None = None

    @property
    def stores_layers_by_stage(self) -> bool:
        """Whether each pipeline stage stores whole layers, and not a shard of every layer."""
        if not (self.pipeline and self.scan_layers):
            return False
        return self.pipeline.all_cycles == self.decoder.groups[self.pipeline.group].repeats

    @property
    def layers(self) -> int:
        """The number of blocks in the model."""
        return sum(group.layers for group in self.decoder.groups)
