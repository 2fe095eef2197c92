"""Differentiable log-probabilities, on which any new loss is plain `jax.numpy`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from maxtext.errors import UserError, shorten
from maxtext.models.model import Output
from maxtext.parallel import axes
from maxtext.training.losses import cross_entropy, tiled_logits


def token_logprobs(
    output: Output | tuple[jax.Array, jax.Array],
    targets: ArrayLike,
    wanted: ArrayLike | None = None,
    temperature: float = 1.0,
) -> jax.Array:
    """Returns the log-probability of each target token, without ever holding all of the logits.

    The logits are computed for a tile of tokens at a time, in the forward and the backward pass, so
    the memory does not grow with tokens times vocabulary. The price is one more matmul with the
    output layer. The function works under `jax.jit` and `jax.grad`, with or without a mesh. On a
    mesh of your own, made current by `jax.set_mesh`, each device takes some of the rows and all of
    the output layer.

    Args:
      output: The output of `Model.forward`. For a model of your own, pass the pair
        `(hidden, head)`: the last hidden states, [rows, length, width], and the kernel of the
        output layer, [width, vocabulary]. The logits are `hidden @ head`.
      targets: Token ids, [rows, length].
      wanted: Booleans, [rows, length]. The other tokens get 0, and their logits are not computed.
        Use it for padding, and for any target that is not a token id, such as -100, which
        would otherwise get NaN.
      temperature: Divides the logits.

    Returns:
      Natural logarithms in float32, [rows, length]. They are differentiable by the hidden states
      and by the kernel.
    """
    output, targets = _as_output(output), jnp.asarray(targets)
    wanted = None if wanted is None else jnp.asarray(wanted, bool)
    _check_arguments(output, targets, wanted, temperature)
    if temperature != 1:  # The logits are never whole, so what they are made of is divided.
        hidden = (output.hidden.astype(jnp.float32) / temperature).astype(output.hidden.dtype)
        output = dataclasses.replace(output, hidden=hidden, cap=output.cap / temperature)
    mesh = jax.sharding.get_abstract_mesh()
    is_users_mesh = not (axes.is_our_mesh() or mesh.empty or mesh.are_all_axes_manual)
    logprobs = (_split_by_rows if is_users_mesh else _tiled_logprobs)(output, targets, wanted)
    is_no_token = (targets < 0) | (targets >= output.kernel.shape[0 if output.tied else 1])
    return jnp.where(is_no_token if wanted is None else is_no_token & wanted, jnp.nan, logprobs)


def _axes_for_rows(rows: int) -> tuple[str, ...]:
    """Returns the axes of a user's mesh that so many rows can be split over."""
    mesh, names = jax.sharding.get_abstract_mesh(), list[str]()
    for name, size in mesh.shape.items():
        if name not in mesh.manual_axes and rows % size == 0:
            names, rows = [*names, name], rows // size
    return tuple(names)


def _split_by_rows(output: Output, targets: jax.Array, wanted: jax.Array | None) -> jax.Array:
    """Runs on a user's mesh: each device takes some of the rows, and the whole head."""
    rows = jax.P(_axes_for_rows(len(targets)))
    specs = dataclasses.replace(output, hidden=rows, kernel=jax.P()), rows, rows

    def split(*arguments: Any) -> jax.Array:
        function = jax.shard_map(_tiled_logprobs, in_specs=specs, out_specs=rows, check_vma=False)
        return function(*arguments)

    if not jax.sharding.get_abstract_mesh().explicit_axes:
        return split(output, targets, wanted)
    # Explicit axes would refuse to move the rows to where `specs` wants them.
    like_hidden = jax.P(*jax.typeof(output.hidden).sharding.spec[:2])
    return jax.sharding.auto_axes(split, out_sharding=like_hidden)(output, targets, wanted)


def _as_output(output: Output | tuple[jax.Array, jax.Array]) -> Output:
    if isinstance(output, Output):
        return output
    if type(output) is not tuple or len(output) != 2:
        raise UserError(
            "token_logprobs takes `model.forward(...).output` or the pair (hidden, head), and not "
            f"logits or {shorten(type(output).__name__)}"
        )
    hidden, head = map(jnp.asarray, output)
    if hidden.ndim != 3 or head.ndim != 2 or hidden.shape[2] != head.shape[0]:
        raise UserError(
            "token_logprobs needs hidden states [rows, length, width] and a head [width, "
            f"vocabulary], not {list(hidden.shape)} and {list(head.shape)}. If the head is the "
            "embedding, pass its transpose"
        )
    both_narrow = hidden.dtype == head.dtype == jnp.bfloat16
    dtype = jnp.bfloat16 if both_narrow else jnp.float32
    return Output(hidden.astype(dtype), head.astype(dtype), tied=False)


def _check_arguments(
    output: Output, targets: jax.Array, wanted: jax.Array | None, temperature: float
) -> None:
    shape = output.hidden.shape[:2]
    for name, array in ("targets", targets), ("wanted", wanted):
        if array is not None and array.shape != shape:
            raise UserError(
                f"token_logprobs needs {name} of shape {list(shape)}, one for each hidden state, "
                f"not {list(array.shape)}"
            )
    if not jnp.issubdtype(targets.dtype, jnp.integer):
        raise UserError(f"token_logprobs needs token ids as targets, not {targets.dtype}")
    if isinstance(temperature, jax.Array) or not temperature > 0:
        raise UserError("token_logprobs needs a temperature that is a Python number above 0")


@jax.custom_vjp
def _tiled_logprobs(output: Output, targets: jax.Array, wanted: jax.Array | None) -> jax.Array:
    values = tiled_logits.per_token(cross_entropy.tile, [output], targets, 0.0, wanted)
    return -values["loss"][..., 0]


_Inputs = tuple[Output, jax.Array, jax.Array | None]


def _forward(
    output: Output, targets: jax.Array, wanted: jax.Array | None
) -> tuple[jax.Array, _Inputs]:
    return _tiled_logprobs(output, targets, wanted), (output, targets, wanted)


def _backward(inputs: _Inputs, cotangent: jax.Array) -> tuple[Output, None, None]:
    # A log-probability is minus the cross entropy, so the cotangent is a signed weight of that.
    output, targets, wanted = inputs
    weights = -cotangent if wanted is None else -cotangent * wanted
    _, gradient = tiled_logits.with_gradient(
        cross_entropy.tile, [output], targets, 0.0, weights, wanted
    )
    return gradient, None, None


_tiled_logprobs.defvjp(_forward, _backward)
