"""The gated delta rule, one token at a time. The other forms are tested against it."""

import jax
import jax.numpy as jnp

from maxtext_kernels.delta.operands import Forest, Tokens


def step(states: jax.Array, token: Tokens) -> tuple[jax.Array, jax.Array]:
    """Returns the output [..., H, Dv] of one token, and the states [..., H, Dk, Dv] after it."""
    query, key, value, log_decay, rate = token.with_key_heads(states.shape[-3])
    states = states * jnp.exp(log_decay)[..., None, None]
    update = rate[..., None] * (value - (key[..., None] * states).sum(-2))
    states = states + key[..., None] * update[..., None, :]
    return (query[..., None] * states).sum(-2), states


def delta_rule(tokens: Tokens, forest: Forest) -> jax.Array:
    """Returns the outputs, [B, T, H, Dv]. It keeps the state of every token."""
    return jax.vmap(_of_row)(tokens, forest.parents)


def _of_row(tokens: Tokens, parents: jax.Array) -> jax.Array:
    def visit(states: jax.Array, index: jax.Array) -> tuple[jax.Array, jax.Array]:
        output, state = step(states[parents[index]], Tokens(*(x[index] for x in tokens)))
        return states.at[index].set(state), output

    length, heads, value_size = tokens.values.shape
    # The last state stays zero. It is that of parent -1.
    states = jnp.zeros((length + 1, heads, tokens.keys.shape[-1], value_size))
    return jax.lax.scan(visit, states, jnp.arange(length))[1]
