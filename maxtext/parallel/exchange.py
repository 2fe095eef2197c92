"""Expert parallelism: sends tokens to the devices with their experts, and brings the results back.

This runs under shard_map. A token is sent once to each device that has any of its experts. In the
worst case all tokens go to one device, and buffers for that would be as many times larger than a
balanced load as there are devices. So the buffers have room for a little more than a balanced load,
and tokens that do not fit go in further rounds of all-to-all. None is dropped.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from maxtext.parallel import sorting

AXIS = "expert"
SLACK = 1.5  # A round has room for so many times the even load.


class Tokens(NamedTuple):
    """Tokens, with where they go.

    Attributes:
      x: [..., E].
      choices: int32 [..., k], distinct experts for each token. The number of experts means none.
      weights: float32 [..., k], of those experts' outputs.
    """

    x: jax.Array
    choices: jax.Array
    weights: jax.Array


# Runs a device's own experts. It takes their parameters, tokens [T, ...] and the most choices that
# name one of them, and returns each token's weighted sum, [T, E].
RunExperts = Callable[[Any, Tokens, int], jax.Array]


@dataclasses.dataclass(frozen=True)
class _Rounds:
    """What one device may send to another in a round.

    Attributes:
      run: the experts of a device.
      experts: on each device.
      tokens: the most that are sent.
      choices: the most that those tokens make among the receiver's experts.
    """

    run: RunExperts
    experts: int
    tokens: int
    choices: int

    def wanted(self, choices: jax.Array) -> jax.Array:
        """Returns int32 [T, devices]: how many of each token's experts each device has."""
        devices = jnp.arange(jax.lax.axis_size(AXIS))
        return ((choices // self.experts)[..., None] == devices).sum(1, dtype=jnp.int32)

    def next(self, waiting: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns what the next round sends of what is waiting, as bools, and what it leaves."""
        is_waiting = waiting > 0
        fits = (is_waiting.cumsum(0) <= self.tokens) & (waiting.cumsum(0) <= self.choices)
        return is_waiting & fits, jnp.where(fits, 0, waiting)

    def send(
        self, choices: jax.Array, is_sent: jax.Array, params: Any, x: jax.Array, weights: jax.Array
    ) -> jax.Array:
        """Makes a round, and returns what its receivers add to each token's sum."""
        devices = is_sent.shape[1]
        placement = self._placement(choices // self.experts, is_sent)
        sent = Tokens(
            sorting.spread(x, placement),
            choices.at[placement.tokens].get(mode="fill", fill_value=devices * self.experts),
            sorting.spread(weights, placement),
        )
        received = own_choices(_all_to_all(sent), self.experts)
        sums = self.run(params, received, devices * self.choices)
        return sorting.collect(_all_to_all(sums), placement)

    def _placement(self, receivers: jax.Array, is_sent: jax.Array) -> sorting.Placement:
        """Places tokens in a buffer with an equal part for each device. `receivers` is [T, k]."""
        none = is_sent.shape[1] * self.tokens
        places = jnp.where(is_sent, is_sent.cumsum(0) - 1 + jnp.arange(0, none, self.tokens), none)
        rows = jnp.take_along_axis(places, receivers, 1, mode="fill", fill_value=none)
        is_repeated = jnp.tril(receivers[:, :, None] == receivers[:, None], -1).any(2)
        return sorting.placed_at(jnp.where(is_repeated, none, rows), none)

    def repeat(self, waiting: jax.Array, add_round: Callable[..., Any], total: Any) -> Any:
        """Calls `add_round(is_sent, total)` until no device has a token waiting."""

        def with_verdict(waiting: jax.Array, total: Any) -> Any:
            return jax.lax.pmax(waiting.max(), AXIS) > 0, waiting, total

        def turn(carry: Any) -> Any:
            is_sent, waiting = self.next(carry[1])
            return with_verdict(waiting, add_round(is_sent, carry[2]))

        return jax.lax.while_loop(lambda carry: carry[0], turn, with_verdict(waiting, total))[2]


def mix(run: RunExperts, params: Any, tokens: Tokens, experts: int) -> jax.Array:
    """Returns the weighted sums of this device's tokens. Each device has so many experts."""
    (count, chosen), devices = tokens.choices.shape, jax.lax.axis_size(AXIS)
    most = min(chosen, experts)  # Of one token's choices, on one device.
    choices = min(count * most, max(most, math.ceil(SLACK * count * chosen / devices)))
    # The chance that a token which chooses at random has no expert on a given device.
    missed = math.comb((devices - 1) * experts, chosen) / math.comb(devices * experts, chosen)
    rounds = _Rounds(run, experts, min(count, math.ceil(SLACK * count * (1 - missed))), choices)
    is_sent, waiting = rounds.next(rounds.wanted(tokens.choices))
    inputs = params, tokens.x, tokens.weights
    sums = rounds.send(tokens.choices, is_sent, *inputs)
    if (rounds.tokens, rounds.choices) == (count, count * most):
        return sums
    return _add_later_rounds(rounds, tokens.choices, waiting, inputs, sums)


def own_choices(tokens: Tokens, experts: int) -> Tokens:
    """Returns the tokens with only their choices among this device's experts, counted from 0."""
    choices = tokens.choices - jax.lax.axis_index(AXIS) * experts
    return tokens._replace(choices=jnp.where(choices < 0, experts, jnp.minimum(choices, experts)))


def _all_to_all(tree: Any) -> Any:
    return jax.lax.all_to_all(tree, AXIS, 0, 0, tiled=True)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _add_later_rounds(
    rounds: _Rounds, choices: jax.Array, waiting: jax.Array, inputs: Any, sums: jax.Array
) -> jax.Array:
    """Adds to `sums` the results of as many more rounds as the waiting tokens need.

    Their number is not known when tracing, so no activations are kept: the backward pass runs the
    rounds again.
    """
    return rounds.repeat(waiting, lambda sent, y: y + rounds.send(choices, sent, *inputs), sums)


def _forward(rounds: _Rounds, *operands: Any) -> Any:
    return _add_later_rounds(rounds, *operands), operands[:-1]


def _backward(rounds: _Rounds, saved: Any, d_sums: jax.Array) -> Any:
    choices, waiting, inputs = saved

    def add_round(is_sent: jax.Array, total: Any) -> Any:
        _, backward = jax.vjp(functools.partial(rounds.send, choices, is_sent), *inputs)
        return jax.tree.map(jnp.add, total, _only_floats(backward(d_sums)))

    zeros = jax.tree.map(jnp.zeros_like, _only_floats(inputs))
    return None, None, rounds.repeat(waiting, add_round, zeros), d_sums


def _only_floats(tree: Any) -> Any:
    """Returns the tree with None for its integers, such as quantised weights."""
    return jax.tree.map(lambda x: x if jnp.issubdtype(x.dtype, jnp.floating) else None, tree)


_add_later_rounds.defvjp(_forward, _backward)
