"""A mixture of experts, as a block's feed-forward layer."""

import dataclasses

import jax
import jax.numpy as jnp

from maxtext.models.flax_nnx import nnx
from maxtext.models.layers import router
from maxtext.models.layers.base import (
    LOAD,
    Context,
    Layer,
    LayerConfig,
    LayerOptions,
    Load,
    RowLosses,
)
from maxtext.models.layers.dense import Dense
from maxtext.models.layers.experts import Experts, ExpertsConfig
from maxtext.models.layers.mlp import MlpConfig
from maxtext.models.layers.router import Router, RouterConfig

BALANCE_LOSS = "moe_lb_loss"


@dataclasses.dataclass(frozen=True)
class MixtureConfig(LayerConfig):
    """Experts, and the router that chooses among them."""

    experts: ExpertsConfig
    router: RouterConfig

    @property
    def routed_experts(self) -> int:
        return self.experts.count

    def build(self, width: int, options: LayerOptions) -> "Mixture":
        return Mixture(self, width, options)

    def multiply_adds(self, width: int, length: int) -> float:
        """Counts the router, and the experts that a token takes."""
        return width * (self.experts.count + 3 * self.router.chosen * self.experts.hidden_width)


class Mixture(Experts):
    """Sends each real token to its experts. The router lies among their weights, as `gate`."""

    def __init__(self, config: MixtureConfig, width: int, options: LayerOptions) -> None:
        super().__init__(config.experts, width, options)
        self.balance_weight, self.capacity_factor = options.balance_weight, options.capacity_factor
        self.gate = Router(config.router, config.experts.count, width)

    def __call__(self, x: jax.Array, context: Context) -> tuple[jax.Array, RowLosses]:
        routing, count = self.gate(x, context.is_real), self.experts.count
        kept = routing.choices
        if self.capacity_factor and context.place is None:  # Decoding has no rows of one length.
            kept = router.within_capacity(kept, count, self.capacity_factor)
        dropped = (kept != routing.choices).sum((1, 2), dtype=jnp.float32)
        loss = jnp.zeros(len(x))
        if self.balance_weight:
            loss = self.balance_weight * router.balance_loss(routing, context.is_real)
        load = Load(router.counts(routing.choices, count), dropped)
        return self.mix(x, kept, routing.weights), {BALANCE_LOSS: loss, LOAD: load}


@dataclasses.dataclass(frozen=True)
class SharedMixtureConfig(LayerConfig):
    """A mixture, beside an MLP that every token takes."""

    routed: MixtureConfig
    shared: MlpConfig | None

    @property
    def routed_experts(self) -> int:
        return self.routed.routed_experts

    def build(self, width: int, options: LayerOptions) -> Layer:
        return SharedMixture(self, width, options)

    def multiply_adds(self, width: int, length: int) -> float:
        return sum(x.multiply_adds(width, length) for x in (self.routed, self.shared) if x)


class SharedMixture(nnx.Module):
    """Adds the outputs of the mixture and of the shared MLP."""

    def __init__(self, config: SharedMixtureConfig, width: int, options: LayerOptions) -> None:
        self.has_shared = config.shared is not None
        self.MoeBlock_0 = config.routed.build(width, options)
        if config.shared:
            self.shared_experts = config.shared.build(width, options)

    def __call__(self, x: jax.Array, context: Context) -> tuple[jax.Array, RowLosses]:
        y, losses = self.MoeBlock_0(x, context)
        return y + self.shared_experts(x, context)[0] if self.has_shared else y, losses


@dataclasses.dataclass(frozen=True)
class GatedMixtureConfig(SharedMixtureConfig):
    """A mixture, beside a shared MLP whose output is scaled by a learned gate for each token."""

    shared: MlpConfig

    def build(self, width: int, options: LayerOptions) -> Layer:
        return GatedMixture(self, width, options)


class GatedMixture(nnx.Module):
    """Adds the output of the shared MLP, times the sigmoid of its gate, to the mixture's."""

    def __init__(self, config: GatedMixtureConfig, width: int, options: LayerOptions) -> None:
        self.routed_experts = config.routed.build(width, options)
        self.shared_expert = config.shared.build(width, options)
        self.shared_expert_gate = Dense({"embed": width}, {None: 1}, options, truncated=True)

    def __call__(self, x: jax.Array, context: Context) -> tuple[jax.Array, RowLosses]:
        y, losses = self.routed_experts(x, context)
        gate = jax.nn.sigmoid(self.shared_expert_gate(x))
        return y + gate * self.shared_expert(x, context)[0], losses
