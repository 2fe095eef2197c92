"""The MLP, gated or plain."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
from jax.ad_checkpoint import checkpoint_name

from maxtext.models.flax_nnx import nnx
from maxtext.models.layers.base import Context, LayerConfig, LayerOptions, RowLosses
from maxtext.models.layers.dense import Dense, Dimensions, apply_each
from maxtext.models.layers.dropout import Site
from maxtext.models.layers.norm import Norm, NormConfig
from maxtext.parallel.axes import constrain
from maxtext.parallel.matmul import on_single_cpu
from maxtext_kernels import cpu_rowwise

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "linear": lambda x: x,
    "silu": jax.nn.silu,
    "gelu": jax.nn.gelu,  # The tanh form.
    "exact_gelu": functools.partial(jax.nn.gelu, approximate=False),
    "sigmoid": jax.nn.sigmoid,
    "relu": jax.nn.relu,
}


@dataclasses.dataclass(frozen=True)
class MlpConfig(LayerConfig):
    """An MLP with one input projection for each activation: ("silu", "linear") is SwiGLU."""

    hidden_width: int
    activations: tuple[str, ...]
    bias: bool = False
    input_norm: NormConfig | None = None  # For a family whose checkpoints keep it inside the MLP.

    def build(self, width: int, options: LayerOptions) -> "Mlp":
        return Mlp(self, width, options)

    def multiply_adds(self, width: int, length: int) -> float:
        return width * self.hidden_width * (len(self.activations) + 1)


class Mlp(nnx.Module):
    """Multiplies the activated projections elementwise, and projects the result back."""

    def __init__(self, config: MlpConfig, width: int, options: LayerOptions) -> None:
        self.config = config
        embed: Dimensions = {"embed": width}
        hidden: Dimensions = {"mlp": config.hidden_width}
        if config.input_norm:
            self.mlp_layer_norm = Norm(width, config.input_norm)
        count = len(config.activations)
        self.names = ("wi",) if count == 1 else tuple(f"wi_{index}" for index in range(count))
        for name in self.names:
            setattr(self, name, Dense(embed, hidden, options, bias=config.bias, truncated=True))
        self.wo = Dense(hidden, embed, options, bias=config.bias, truncated=True)

    def __call__(self, x: jax.Array, context: Context) -> tuple[jax.Array, RowLosses]:
        if self.config.input_norm:
            x = self.mlp_layer_norm(x)
        projections = apply_each([getattr(self, name) for name in self.names], x)
        hidden = self._activate(list(map(_named, projections, self.names)))
        hidden = constrain(hidden, "batch", "length", "mlp")
        return checkpoint_name(self.wo(context.dropout(hidden, Site.MLP)), "mlpwo"), {}

    def _activate(self, projections: list[jax.Array]) -> jax.Array:
        if self.config.activations == ("silu", "linear") and on_single_cpu():
            gate, up = (x.reshape(-1, self.config.hidden_width) for x in projections)
            return cpu_rowwise.swiglu(gate, up).reshape(projections[0].shape)
        pairs = zip(self.config.activations, projections, strict=True)
        first, *others = (ACTIVATIONS[activation](x) for activation, x in pairs)
        return math.prod(others, start=first)


def _named(y: jax.Array, name: str) -> jax.Array:
    """Tags an input projection's output with the name that remat policies know it by."""
    return checkpoint_name(y, f"mlp{name}" if name in ("wi_0", "wi_1") else "mlpwi")
