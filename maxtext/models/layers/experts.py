"""The experts of a mixture: gated MLPs, each of which sees only the tokens that chose it."""

import dataclasses

import jax
import jax.numpy as jnp

from maxtext.models.flax_nnx import nnx
from maxtext.models.layers.base import LayerOptions
from maxtext.models.layers.mlp import ACTIVATIONS
from maxtext.models.weights import Role, Weight

_GELU_SLOPE = 1.702  # x sigmoid(1.702 x) is close to gelu(x).


@dataclasses.dataclass(frozen=True)
class ExpertsConfig:
    """Several gated MLPs of one shape.

    Attributes:
      count: of the experts.
      hidden_width: of each.
      activations: of the gate, and of the projection that it multiplies.
      bias: on all three projections.
      limit: if not None, gpt-oss's unit takes the place of the activations. With g at most the
        limit and u within it, that is g sigmoid(1.702 g) (u + 1).
    """

    count: int
    hidden_width: int
    activations: tuple[str, ...] = ("silu", "linear")
    bias: bool = False
    limit: float | None = None


class Experts(nnx.Module):
    """The experts' weights: wi_0 and wi_1 are [N, E, M], and wo is [N, M, E]."""

    def __init__(self, config: ExpertsConfig, width: int, options: LayerOptions) -> None:
        self.experts = config
        embed, hidden = ("embed", width), ("mlp", config.hidden_width)
        for name, (into, size_in), (out_of, size_out) in (
            ("wi_0", embed, hidden),
            ("wi_1", embed, hidden),
            ("wo", hidden, embed),
        ):
            # MaxText's initial values, for which the experts and the outputs count as inputs.
            shape, std = (config.count, size_in, size_out), (config.count * size_out) ** -0.5
            weight = Weight(shape, ("expert", into, out_of), Role.EXPERTS, std=std, truncated=True)
            setattr(self, name, nnx.Param(weight))
            if config.bias:
                bias = Weight((config.count, size_out), ("expert", out_of), Role.BIAS)
                setattr(self, f"{name}_bias", nnx.Param(bias))

    def mix(self, x: jax.Array, choices: jax.Array, weights: jax.Array) -> jax.Array:
        """Returns the weighted sum of each token's experts' outputs, [B, T, E] as x is.

        Args:
          x: the tokens.
          choices: int32 [B, T, k], distinct experts for each token. N stands for none.
          weights: float32 [B, T, k].
        """
        count, flat = self.experts.count, choices.ravel()
        order = jnp.argsort(flat)
        sizes, owners = jnp.bincount(flat, length=count + 1)[:count], flat[order]

        def project(name: str, rows: jax.Array) -> jax.Array:
            y = jax.lax.ragged_dot(rows, getattr(self, name)[...].astype(x.dtype), sizes)
            if self.experts.bias:
                y += getattr(self, f"{name}_bias")[...].at[owners].get(mode="clip").astype(x.dtype)
            return y

        rows = x.reshape(-1, x.shape[-1])[order // choices.shape[-1]]
        y = project("wo", self._activate(project("wi_0", rows), project("wi_1", rows)))
        y = y[jnp.argsort(order)].reshape(*choices.shape, -1)
        return (
            jnp.where((choices < count)[..., None], y * weights[..., None], 0)
            .sum(2)
            .astype(x.dtype)
        )

    def _activate(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        if (limit := self.experts.limit) is not None:
            gate, up = jnp.minimum(gate, limit), jnp.clip(up, -limit, limit)
            return gate * jax.nn.sigmoid(_GELU_SLOPE * gate) * (up + 1)
        of_gate, of_up = (ACTIVATIONS[name] for name in self.experts.activations)
        return of_gate(gate) * of_up(up)
