"""Runs a mixture's experts on each device's own tokens and share of the weights.

Tokens are sorted under shard_map, as XLA would gather them all onto every device to sort them.
The `expert` axis splits the experts, and `tensor` their hidden width. In training, the weights are
gathered over the other axes, as any layer's are. In decoding the tokens are few and no weight
moves: every device takes all tokens, and their partial sums are added.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec

from maxtext.parallel import axes, exchange, shares
from maxtext.parallel.exchange import Tokens

MeshAxes = tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Share:
    """A device's part of a mixture.

    Attributes:
      experts: how many it has.
      width_axes: those that split the model's width, over which a projection of it must be summed.
    """

    experts: int
    width_axes: MeshAxes = ()


def mix(
    run: Callable[[Share, Any, Tokens, int], jax.Array],
    params: Any,
    names: Any,
    tokens: Tokens,
    shape: tuple[int, int, int],
    is_decoding: bool,
) -> jax.Array:
    """Returns the weighted sum of each token's experts' outputs, [B, T, E].

    Args:
      run: given a `Share`, it is an `exchange.RunExperts`.
      params: a pytree of the experts' weights.
      names: the logical axes of each of those, as a `PartitionSpec`.
      tokens: [B, T, ...].
      shape: the number of experts, the model's width, and their hidden width.
      is_decoding: whether the weights stay where they are.
    """
    if jax.sharding.get_abstract_mesh().size == 1:
        own = _flattened(tokens)
        return run(Share(shape[0]), params, own, own.choices.size).reshape(tokens.x.shape)
    logical = "expert", "embed", "mlp"
    stored = dict(zip(logical, shares.mesh_axes_of(axes.spec(shape, logical), 3), strict=True))
    by_token: list[MeshAxes] = [(), ()]
    if is_decoding:  # XLA has no direct way from split rows to a split width.
        kept, tokens = stored, jax.lax.with_sharding_constraint(tokens, PartitionSpec())
    else:
        kept = {"expert": stored["expert"], "embed": (), "mlp": _only(stored["mlp"], "tensor")}
        by_token = shares.mesh_axes_of(axes.spec(tokens.x.shape[:2], ("batch", "length")), 2)
    share = Share(shape[0] // axes.size(*kept["expert"]), kept["embed"])
    is_exchanged = bool(kept["expert"] and _only(by_token[0], exchange.AXIS))
    partial_over = kept["mlp"] + (() if is_exchanged else kept["expert"])

    def gathered(own_names: PartitionSpec, weight: jax.Array) -> jax.Array:
        for dimension, name in enumerate(own_names):
            if name and (over := stored[name][len(kept[name]) :]):
                weight = jax.lax.all_gather(weight, over, axis=dimension, tiled=True)
        return weight

    def on_each_device(params: Any, tokens: Tokens) -> jax.Array:
        params, own = jax.tree.map(gathered, names, params), _flattened(tokens)
        if is_exchanged:
            sums = exchange.mix(functools.partial(run, share), params, own, share.experts)
        else:
            own = exchange.own_choices(own, share.experts) if kept["expert"] else own
            sums = run(share, params, own, len(own.x) * min(share.experts, own.choices.shape[1]))
        return sums.reshape(1, *tokens.x.shape)

    specs = jax.tree.map(lambda own: _spec(*(stored.get(name, ()) for name in own)), names)
    of_tokens = Tokens._make([_spec(*by_token, kept["embed"]), _spec(*by_token), _spec(*by_token)])
    # The partial sums are added outside, where their gradient needs no collective.
    sums = jax.shard_map(
        on_each_device,
        in_specs=(specs, of_tokens),
        out_specs=_spec(partial_over, *by_token, kept["embed"]),
        check_vma=False,
    )(params, tokens).sum(0)
    return jax.lax.with_sharding_constraint(sums, _spec(*by_token))


def _flattened(tokens: Tokens) -> Tokens:
    return Tokens(*(x.reshape(-1, x.shape[-1]) for x in tokens))


def _only(mesh_axes: MeshAxes, axis: str) -> MeshAxes:
    return (axis,) if axis in mesh_axes else ()


def _spec(*dimensions: MeshAxes) -> PartitionSpec:
    return PartitionSpec(*(mesh_axes or None for mesh_axes in dimensions))
