"""The router of a mixture of experts: chooses each token's experts, and weights them."""

import dataclasses
import math
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from maxtext.models.flax_nnx import nnx
from maxtext.models.layers.base import LayerOptions
from maxtext.models.layers.dense import adapter_product, declare_adapter
from maxtext.models.remat import CHOICES
from maxtext.models.weights import Role, Weight
from maxtext.parallel import matmul

_TINY = 1e-20  # Added to a sum of sigmoids, which may be 0.


@dataclasses.dataclass(frozen=True)
class RouterConfig:
    """How a token's experts are chosen and weighted.

    Attributes:
      chosen: how many experts a token takes.
      score: turns the logits into scores.
      renormalize: divide the scores of the chosen experts by their sum.
      scale: multiplies the weights, last of all.
      bias: "logits" is learnt, and added to the logits. "choice" is added to the scores only to
        choose among them; it has no gradient, and `training/balancing.py` moves it.
      groups: the experts form so many consecutive groups.
      chosen_groups: a token takes its experts from the best so many groups.
      group_leaders: a group's score is the sum of so many of its best experts' scores.
    """

    chosen: int
    score: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool = True
    scale: float = 1.0
    bias: Literal["", "logits", "choice"] = ""
    groups: int = 1
    chosen_groups: int = 1
    group_leaders: int = 2


class Routing(NamedTuple):
    """Where tokens go, of N experts.

    Attributes:
      choices: int32 [B, T, chosen], the experts of each token. N stands for none.
      weights: float32 [B, T, chosen], of those experts' outputs.
      shares: float32 [B, T, N], each token's scores over their sum.
    """

    choices: jax.Array
    weights: jax.Array
    shares: jax.Array


class Router(nnx.Module):
    """Scores the experts for each token, in float32. It is never quantised."""

    def __init__(self, config: RouterConfig, experts: int, width: int) -> None:
        self.config, shape, std = config, (width, experts), width**-0.5
        kernel = Weight(shape, ("embed", None), Role.ROUTER, inputs=1, std=std, truncated=True)
        self.kernel, self.lora_scale = nnx.Param(kernel), 0.0
        if config.bias:
            role = Role.BIAS if config.bias == "logits" else Role.BALANCE
            # The steps that move a balancing bias are too fine for bfloat16.
            bias = Weight((experts,), (None,), role, keeps_float32=role is Role.BALANCE)
            self.bias = nnx.Param(bias)

    def choose_adapters(self, path: str, options: LayerOptions) -> None:
        """Adds an adapter, if the router's path in its block is among `lora_modules`."""
        if path in (options.lora_modules or ()):
            (width, experts), rank = self.kernel.get_value().shape, options.lora_rank
            self.lora_a, self.lora_b = declare_adapter({"embed": width}, {None: experts}, rank)
            self.lora_scale = options.lora_scale

    def __call__(self, x: jax.Array, is_real: jax.Array) -> Routing:
        """Routes x, [B, T, E]. A token goes nowhere unless `is_real`, bool [B, T], says so."""
        config, kernel = self.config, self.kernel[...].astype(jnp.float32)
        # An accelerator would round both operands, and so choose other experts where two are close.
        with jax.default_matmul_precision("highest"):
            if self.lora_scale:
                kernel += self.lora_scale * adapter_product(self.lora_a, self.lora_b)
            logits = matmul.dense(x.astype(jnp.float32), kernel, 1)
        if config.bias == "logits":
            logits += self.bias[...]
        scores = jax.nn.softmax(logits) if config.score == "softmax" else jax.nn.sigmoid(logits)
        # Kept for the backward pass. Made again with other rounding, a near tie could go the other
        # way, and the gradient would then be that of experts which the token never met.
        choices = checkpoint_name(self._choose(jax.lax.stop_gradient(scores)), CHOICES)
        weights = jnp.take_along_axis(scores, choices, -1)
        if config.renormalize:
            weights /= weights.sum(-1, keepdims=True) + _TINY
        choices = jnp.where(is_real[..., None], choices, scores.shape[-1])
        shares = scores / (scores.sum(-1, keepdims=True) + _TINY)
        return Routing(choices, weights * config.scale, shares)

    def _choose(self, scores: jax.Array) -> jax.Array:
        config = self.config
        if config.bias == "choice":
            scores += jax.lax.stop_gradient(self.bias[...])
        if config.chosen_groups < config.groups:
            by_group = scores.reshape(*scores.shape[:-1], config.groups, -1)
            group_scores = jax.lax.top_k(by_group, config.group_leaders)[0].sum(-1)
            best = jax.lax.top_k(group_scores, config.chosen_groups)[1]
            is_kept = (best[..., None] == jnp.arange(config.groups)).any(-2)
            scores = jnp.where(is_kept[..., None], by_group, -jnp.inf).reshape(scores.shape)
        return jax.lax.top_k(scores, config.chosen)[1]


def counts(choices: jax.Array, experts: int) -> jax.Array:
    """Returns float32 [B, N]: how many tokens of each row chose each expert."""
    return (choices[..., None] == jnp.arange(experts)).sum((1, 2)).astype(jnp.float32)


def balance_loss(routing: Routing, is_real: jax.Array) -> jax.Array:
    """Returns [B]: N times the sum over experts of their share of choices times their mean score.

    The means are over a row's real tokens. An even load gives the number of experts that a token
    takes.
    """
    experts = routing.shares.shape[-1]
    tokens = jnp.maximum(is_real.sum(1, keepdims=True), 1)
    mean_shares = jnp.where(is_real[..., None], routing.shares, 0).sum(1) / tokens
    return experts * (counts(routing.choices, experts) / tokens * mean_shares).sum(-1)


def within_capacity(choices: jax.Array, experts: int, factor: float) -> jax.Array:
    """Returns the choices without those that come after an expert is full, as MaxText drops them.

    In each row, an expert takes `factor` times its even share of the row's slots.
    """
    _, length, chosen = choices.shape
    capacity = int(max(factor * math.ceil(length * chosen / experts), factor))
    has_chosen = (choices[..., None] == jnp.arange(experts)).any(2)
    place = jnp.take_along_axis(jnp.cumsum(has_chosen, 1), choices, -1, mode="clip")
    return jnp.where(place <= capacity, choices, experts)
