"""What a block asks of its two layers, and what it gives them."""

import abc
import dataclasses
from typing import Any, NamedTuple, Protocol

import jax
from flax import struct

from maxtext.models.layers.dropout import Dropout
from maxtext.models.layers.paging import CacheSize, Chunk, Forks, Step
from maxtext_kernels.limits import Problem
from maxtext_kernels.operands import TUNED_TILES, PassTiles

# Auxiliary losses by name, such as a router's balance loss. Each is [B]: one value for each row,
# so that a step's loss does not depend on how its rows are split into microbatches.
RowLosses = dict[str, Any]
LOAD = "expert_load"  # Under this name a mixture returns its `Load`, beside its losses.


class Load(NamedTuple):
    """How a mixture's N experts were used. Both are float32, and start with an axis of rows.

    Attributes:
      chosen: [..., N], the tokens that chose each expert.
      dropped: [...], those of the choices that were over an expert's capacity.
    """

    chosen: jax.Array
    dropped: jax.Array


@dataclasses.dataclass(frozen=True)
class LayerOptions:
    """How this run computes its layers, as with LoRA or quantisation. Pass it on to `Dense`."""

    quantization: str = ""  # "", "int8" or "fp8"
    lora_rank: int = 0  # 0: no adapters.
    lora_scale: float = 0.0
    attention_backend: str = "auto"
    tpu_tiles: PassTiles = TUNED_TILES  # Of attention.
    balance_weight: float = 0.0  # Of each mixture's balance loss, so that they add up to a mean.
    capacity_factor: float = 0.0  # Times its even share is the most that an expert takes. 0: all.
    # The modules of a block that have adapters: see `models/targets.py`. None: all but routers.
    lora_modules: frozenset[str] | None = None
    weight_qtype: str = ""  # "", "int8" or "nf4": of the frozen matrices. See `quantized.py`.
    weight_tile: int = 0  # The inputs that share a scale there. 0: all.


@struct.dataclass
class Context:
    """What a layer may know about the batch.

    Attributes:
      positions: Each token's position in its own sequence, [rows, length].
      mask: As in `Batch`. A layer that mixes tokens must obey it. It is None when generating.
      is_real: False for padding, [rows, length].
      dropout: with the keys of this block.
      place: when decoding, where in the cache these tokens go. A `Chunk` is [1, T], and a `Step`
        is [R, 1].
      prepared: whatever the block's mixer made in `MixerConfig.prepare`.
      is_causal: as in `Batch`.
    """

    positions: jax.Array
    mask: Any
    is_real: jax.Array
    dropout: Dropout
    place: Chunk | Step | None = None
    prepared: Any = None
    is_causal: bool = struct.field(default=False, pytree_node=False)


class Layer(Protocol):
    """An NNX module whose parameters are declared as `nnx.Param(Weight(...))`."""

    def __call__(self, x: jax.Array, context: Context) -> tuple[jax.Array, RowLosses]:
        """Returns the output, [B, T, E] as x is, and any auxiliary losses."""
        ...


class Mixer(Layer, Protocol):
    """A layer in which a token reads its ancestors, and so needs a cache to decode."""

    def decode(
        self, x: jax.Array, context: Context, cache: Any, layer: jax.Array
    ) -> tuple[jax.Array, Any]:
        """Returns the output for the tokens at `context.place`, and the cache with them added.

        The cache is that of several equal layers, of which this is number `layer`.
        """
        ...


class LayerConfig(abc.ABC):
    """Describes a layer of a block, and builds it. A subclass must be a frozen dataclass."""

    @property
    def routed_experts(self) -> int:
        """How many experts the layer chooses among; 0 unless it is a mixture."""
        return 0

    @abc.abstractmethod
    def build(self, width: int, options: LayerOptions) -> Layer:
        """Returns the layer, an `nnx.Module`, for a model of this width.

        Its parameters must be `Dense` layers, or `nnx.Param`s of `Weight`s. It is called as
        `layer(x, context)`, with x of shape [rows, length, width] and a `Context`. It returns its
        output, of the same shape, and a dict of auxiliary losses, which is usually empty. Each of
        those has one value for each row, and is added to the loss.
        """

    @abc.abstractmethod
    def multiply_adds(self, width: int, length: int) -> float:
        """Returns the forward pass's multiply-adds for one token, from which the MFU follows.

        `length` is that of a row, for a layer whose work depends on it.
        """


class MixerConfig(LayerConfig):
    """Describes a mixer."""

    @abc.abstractmethod
    def build(self, width: int, options: LayerOptions) -> Mixer:
        """Returns the mixer, for a model of this width."""

    @abc.abstractmethod
    def cache_shapes(self, width: int, options: LayerOptions, size: CacheSize, dtype: str) -> Any:
        """Returns the cache that `decode` takes, as a pytree of sharded `ShapeDtypeStruct`s.

        Its arrays start as zeros. Each holds all the layers, so that a loop updates it in place.
        """

    @abc.abstractmethod
    def fork(self, cache: Any, forks: Forks) -> Any:
        """Returns the cache in which each target can go on from where its source is."""

    def prepare(self, context: Context) -> Context:
        """Returns the context for all blocks with this mixer. It is made once for each batch."""
        return context

    def attention_problem(
        self, rows: int, length: int, dtype: str, is_causal: bool
    ) -> Problem | None:
        """Returns what the mixer asks of the attention op in training, or None if it asks nothing.

        A job checks the backend against it before compiling, and names the backend in its log.
        `rows` are those of one device, and `is_causal` is that of the batches.
        """
        return None

    def kernel_remark(self, options: LayerOptions) -> str:
        """Returns a line for the log about a kernel of its own, beside the attention op's."""
        return ""

    def check_mesh(self) -> None:
        """Raises UserError if the mixer cannot be sharded over the current mesh."""
