"""What a model is made of, and how a run computes it. No layer sees the run's config."""

import dataclasses
from typing import NamedTuple

from maxtext.models.layers.base import LayerConfig, LayerOptions, MixerConfig
from maxtext.models.layers.norm import NormConfig
from maxtext.models.remat import Policy
from maxtext.parallel.pipeline import Schedule


@dataclasses.dataclass(frozen=True)
class Names:
    """The names, in the parameter tree, of one residual branch of a block.

    Attributes:
      layer: of the mixer or the feed-forward.
      pre_norm: of the norm of its input; None for no norm.
      post_norm: of the norm of its output, before the residual is added; None for no norm.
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
    """A cycle of blocks that is repeated. A scan compiles the cycle once.

    Attributes:
      name: in the parameter tree. `params.py` shows the paths that these attributes make.
      cycle: the blocks.
      repeats: of the cycle.
      unscanned_name: replaces `name` in a model that is not scanned. Groups that share it number
        their blocks in one sequence.
      is_stacked: false for a single pass through the cycle, which is never scanned.
      is_one_layer: the cycle's blocks lie side by side as one layer, so their names must differ.
      block_name: if given, the cycle's block J lies under NAME_J, even if it is the only one.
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
    """The layers that a family puts between the embedding and the head.

    Attributes:
      groups: of blocks, in order.
      final_norm: after the last block.
      embedding_multiplier: of each token's embedding. A tied head does not have it.
      logit_multiplier: of the logits, before any cap.
      logit_cap: a logit y becomes cap * tanh(y / cap). 0 for no cap.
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
    """How hidden states become logits."""

    tied: bool  # To the embedding.
    normalize: bool  # Divide the logits by sqrt(E).
    dtype: str  # Of the matmul.
    rounding: str  # The weights are first rounded to this dtype.


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """Which blocks run as a pipeline: the first cycles of one group.

    Attributes:
      schedule: of a training step.
      group: its number in the decoder.
      cycles: those that a stage runs before it sends its output on.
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
    learned_positions: int  # 0: none.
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
        """Whether the stages split the pipelined stack by layers, and not as fsdp would."""
        if not (self.pipeline and self.scan_layers):
            return False
        return self.pipeline.all_cycles == self.decoder.groups[self.pipeline.group].repeats

    @property
    def layers(self) -> int:
        """The number of blocks in the model."""
        return sum(group.layers for group in self.decoder.groups)
