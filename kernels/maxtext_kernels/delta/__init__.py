"""The gated delta rule on forests. The trainer uses it; it is not in the public API.

Each head has a state S, [Dk, Dv], which is zero above a root. A token takes its parent's, and does

    S = decay * S
    S = S + rate * outer(key, value - key @ S)
    output = query @ S

`reference.py` is just that. `xla.py` and the C++ compute it in chunks, with matmuls, and take any
forest: forks may lie anywhere, and nest to any depth. A call must be on one device, or under
`shard_map`.
"""

from types import ModuleType

import jax

from maxtext_kernels.delta import cpu, xla
from maxtext_kernels.delta.operands import Forest, Tokens
from maxtext_kernels.target import current_target

__all__ = ["Forest", "Tokens", "choose", "convolve", "delta_rule"]

_BACKENDS: dict[str, ModuleType] = {"cpu": cpu, "xla": xla}


def choose(attention_backend: str) -> str:
    """Returns "cpu" where attention may take the C++ too, and otherwise "xla"."""
    is_allowed = attention_backend in ("auto", "cpu")
    return "cpu" if is_allowed and current_target().platform == "cpu" else "xla"


def delta_rule(tokens: Tokens, forest: Forest, backend: str) -> jax.Array:
    """Returns the outputs, float32 [B, T, H, Dv]. It is differentiable."""
    return _BACKENDS[backend].delta_rule(tokens, forest)


def convolve(x: jax.Array, filters: jax.Array, forest: Forest, backend: str) -> jax.Array:
    """Returns each channel of x, [B, T, C], convolved along each token's path. All are float32.

    `filters` are [taps, C]. The last tap is on the token itself, the one before on its parent, and
    so on. Above a root, x is zero.
    """
    return _BACKENDS[backend].convolve(x, filters, forest)
