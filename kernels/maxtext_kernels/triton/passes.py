"""The three Triton kernels: one for the output, one for d_q, and one for d_k and d_v.

Exponentials are in base 2, the hardware's, and so is the log-sum-exp that goes from the forward
pass to the backward. Each result is summed by the one block that owns it, in a fixed order.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import triton as pltriton

from maxtext_kernels import scores, tiled
from maxtext_kernels.operands import Gradients, Masking, Options, Results
from maxtext_kernels.triton import launch, tuning
from maxtext_kernels.triton.launch import Parts, ThreadBlock, Tile

_LOG2_E = math.log2(math.e)


def _matmul(a: jax.Array, b: jax.Array, b_axis: int) -> jax.Array:
    # Float32 follows `jax.default_matmul_precision`: TF32, unless that is "highest".
    precision = jax.lax.Precision.DEFAULT if b.dtype == jnp.bfloat16 else None
    axes = ((1,), (b_axis,)), ((), ())
    return jax.lax.dot_general(a, b, axes, precision, jnp.float32)


def _dots(owned: Parts, streamed: Parts) -> jax.Array:
    """Returns `owned @ streamed.T`."""
    products = (_matmul(a, b, 1) for a, b in zip(owned, streamed, strict=True))
    return functools.reduce(jnp.add, products)


def _add_matmul(totals: Parts, weights: jax.Array, streamed: Parts) -> Parts:
    """Returns `totals + weights @ streamed`."""
    weights = weights.astype(streamed[0].dtype)
    return [total + _matmul(weights, part, 0) for total, part in zip(totals, streamed, strict=True)]


def _exp2(block: ThreadBlock, x: jax.Array, scale: float, less: jax.Array) -> jax.Array:
    """Returns `2 ** (x * scale - less)`, where `less` broadcasts to x, in two instructions.

    The compiler takes more: it fuses no multiplication, and keeps denormal results.
    """
    if block.interpret:
        return jnp.exp2(x * scale - less)
    (power,) = pltriton.elementwise_inline_asm(
        "fma.rn.f32 $0, $1, $2, $3; ex2.approx.ftz.f32 $0, $0;",
        args=[x, jnp.full_like(x, scale), jnp.broadcast_to(-less, x.shape)],
        constraints="=f,f,f,f",
        pack=1,
        result_shape_dtypes=[jax.ShapeDtypeStruct(x.shape, x.dtype)],
    )
    return power


def _fast_tanh(x: jax.Array) -> jax.Array:
    """Returns tanh(x) in one instruction, to a relative 2**-11: finer than bfloat16's operands."""
    (y,) = pltriton.elementwise_inline_asm(
        "tanh.approx.f32 $0, $1;",
        args=[x],
        constraints="=f,f",
        pack=1,
        result_shape_dtypes=[jax.ShapeDtypeStruct(x.shape, x.dtype)],
    )
    return y


def _scores(
    options: Options,
    block: ThreadBlock,
    owned: Parts,
    streamed: Parts,
    tile: Tile,
    is_partial: bool,
) -> jax.Array:
    """Returns the capped and masked dots, not yet scaled: `_exp2` does that at no cost."""
    is_coarse = owned[0].dtype == jnp.bfloat16 and not block.interpret
    dots = scores.capped(_dots(owned, streamed), options, _fast_tanh if is_coarse else jnp.tanh)
    return block.masked(dots, tile) if is_partial else dots


def _out(options: Options, block: ThreadBlock) -> None:
    """Computes the output and the log-sum-exp of a block's queries, by online softmax."""
    q, scale = block.load("q", block.owned), scores.unit(options) * _LOG2_E

    def add_tile(tile: Tile, is_partial: bool, sums: Any) -> Any:
        out, total, maximum = sums
        dots = _scores(options, block, q, block.load("k", tile), tile, is_partial)
        greatest = jnp.maximum(maximum, dots.max(1) * scale)
        weights = _exp2(block, dots, scale, greatest[:, None])
        factor = _exp2(block, maximum, 1.0, greatest)
        out = _add_matmul([part * factor[:, None] for part in out], weights, block.load("v", tile))
        return out, total * factor + weights.sum(1), greatest

    zeros = jnp.zeros(block.owned.length, jnp.float32)
    out, total, maximum = block.loop(
        add_tile, (block.zeros("out"), zeros, zeros + tiled.NO_MAXIMUM)
    )
    unseen = total == 0
    total = jnp.where(unseen, 1.0, total)
    logsumexp = jnp.where(unseen, 0.0, maximum + jnp.log(total) * _LOG2_E)
    block.statistic("logsumexp", block.owned)[...] = logsumexp
    block.store("out", [part * (1 / total)[:, None] for part in out])


def _d_queries(options: Options, block: ThreadBlock) -> None:
    """Computes d_q for a block's queries."""
    q, d_out = block.load("q", block.owned), block.load("d_out", block.owned)
    logsumexp, mean = (block.statistic(name, block.owned)[...] for name in ("logsumexp", "mean"))

    def add_tile(tile: Tile, is_partial: bool, d_q: Parts) -> Parts:
        k = block.load("k", tile)
        dots = _scores(options, block, q, k, tile, is_partial)
        weights = _exp2(block, dots, scores.unit(options) * _LOG2_E, logsumexp[:, None])
        d_weights = _dots(d_out, block.load("v", tile))
        d_scores = weights * (d_weights - mean[:, None])
        return _add_matmul(d_q, scores.through_cap(d_scores, dots, options), k)

    block.store("d_q", [part * options.scale for part in block.loop(add_tile, block.zeros("d_q"))])


def _d_keys(options: Options, block: ThreadBlock) -> None:
    """Computes d_k and d_v for a block's keys. Scores are [key, query], as both sums need."""
    k, v = block.load("k", block.owned), block.load("v", block.owned)

    def add_tile(tile: Tile, is_partial: bool, sums: tuple[Parts, Parts]) -> tuple[Parts, Parts]:
        q, d_out = block.load("q", tile), block.load("d_out", tile)
        logsumexp, mean = (block.statistic(name, tile)[...] for name in ("logsumexp", "mean"))
        dots = _scores(options, block, k, q, tile, is_partial)
        weights = _exp2(block, dots, scores.unit(options) * _LOG2_E, logsumexp[None])
        d_v = _add_matmul(sums[1], weights, d_out)
        d_scores = weights * (_dots(v, d_out) - mean[None])
        return _add_matmul(sums[0], scores.through_cap(d_scores, dots, options), q), d_v

    d_k, d_v = block.loop(add_tile, (block.zeros("d_k"), block.zeros("d_v")))
    block.store("d_k", [part * options.scale for part in d_k])
    block.store("d_v", d_v)


def forward(
    interpret: Any,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    masking: Masking,
    options: Options,
    *,
    tilings: tuning.Tilings,
) -> Results:
    """Runs the forward kernel on whole tiles. `interpret` is True on a CPU, and otherwise None."""
    plan = launch.Plan(
        operands={"q": q, "k": k, "v": v},
        results=tiled.forward_templates(q, v)._asdict(),
        masking=masking,
        owns_keys=False,
        tiling=tilings.out,
        interpret=bool(interpret),
    )
    return Results(*launch.run("attention_out", plan, functools.partial(_out, options)))


def backward(
    interpret: Any,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    masking: Masking,
    options: Options,
    results: Results,
    cotangents: Results,
    *,
    tilings: tuning.Tilings,
) -> Gradients:
    """Runs the two backward kernels on whole tiles: one for d_q, and one for d_k and d_v."""
    operands = {"q": q, "k": k, "v": v, "d_out": cotangents.out, "logsumexp": results.logsumexp}
    operands["mean"] = tiled.softmax_mean(results, cotangents)
    plan = functools.partial(launch.Plan, operands, masking=masking, interpret=bool(interpret))
    by_queries = plan({"d_q": q}, owns_keys=False, tiling=tilings.d_queries)
    by_keys = plan({"d_k": k, "d_v": v}, owns_keys=True, tiling=tilings.d_keys)
    (d_q,) = launch.run("attention_d_queries", by_queries, functools.partial(_d_queries, options))
    d_k, d_v = launch.run("attention_d_keys", by_keys, functools.partial(_d_keys, options))
    return Gradients(d_q, d_k, d_v)
