"""Pipeline parallelism: sends microbatches round a ring of stages (circular GPipe).

Each stage has its own layers. The loop is one scan over ticks, of a function that is vmapped over
the stages. At tick t, with k = t - s, stage s runs microbatch k mod M for the (k div M)th time, and
then every output moves to the next stage. That is the only communication between stages in the
loop. The backward pass is JAX's gradient of this scan, and has no schedule of its own.

Shapes: S stages, R repeats, M microbatches, and C layers that a stage runs in a tick.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from maxtext.parallel import axes

AXIS = "pipeline"
_MICROBATCHES = "microbatch", "batch", "length", None

# A stage's work in one tick: (weights, gradient_sink, x, by_row, repeat, is_at_work) -> (x,
# gradient_sink, results). It reads its weights, [R x C, ...], with `take`. Results are [C, b, ...].
RunStage = Callable[[Any, Any, jax.Array, Any, jax.Array, jax.Array], tuple[jax.Array, Any, Any]]


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The numbers of a pipeline's stages, of passes round the ring, and of microbatches.

    `microbatches` is a multiple of `stages`.
    """

    stages: int
    repeats: int
    microbatches: int

    @property
    def ticks(self) -> int:
        """The turns of the loop."""
        return self.microbatches * self.repeats + self.stages - 1

    @property
    def bubble(self) -> float:
        """The share of the ticks in which a stage waits for the ring to fill or to empty."""
        return (self.stages - 1) / self.ticks

    def for_rows(self, rows: int) -> "Schedule":
        """Returns the schedule for so many rows, with fewer microbatches if they do not divide.

        A training batch always divides into all of them, but an evaluation's may not.
        """
        return dataclasses.replace(
            self, microbatches=math.gcd(self.microbatches, rows // _row_shards())
        )


def stage() -> jax.Array:
    """Returns the number of the stage, inside a `RunStage`."""
    return axes.index(AXIS)


def deal(stack: jax.Array, names: axes.Axes, schedule: Schedule) -> jax.Array:
    """Distributes a stacked weight's layers, [R x S x C, ...], to their stages: [S, R x C, ...].

    `names` are its logical axes. If the first is "layers", each stage stores R x C consecutive
    layers; with one repeat, those are the ones that it runs, and nothing moves. Otherwise each
    stage stores a shard of every layer, as under fsdp, and this is one all-to-all.
    """
    stages, repeats, shape = schedule.stages, schedule.repeats, stack.shape[1:]
    if names[0] != "layers":
        dealt = stack.reshape(repeats, stages, -1, *shape).swapaxes(0, 1)
        dealt = axes.constrain(dealt.reshape(stages, -1, *shape), None, *names)
    elif repeats > 1:
        spec = axes.spec(stack.shape, names)
        trade = functools.partial(_trade_runs, stages, repeats)
        dealt = jax.shard_map(trade, in_specs=spec, out_specs=spec, check_vma=False)(stack)
    else:
        dealt = stack
    dealt = dealt.reshape(stages, -1, *shape)
    return axes.for_each(AXIS, lambda own: axes.constrain(own, None, *names[1:]))(dealt)


def _trade_runs(stages: int, repeats: int, own: jax.Array) -> jax.Array:
    """Sends part p, of the S x R parts of the stack, to stage p mod S. It runs under shard_map.

    In each of R rounds, every stage sends one of its R parts and gets one.
    """
    numbers, rounds = np.arange(stages)[:, None], np.arange(repeats)
    # Stages whose first parts have the same destination each start at another part.
    sent = (rounds + numbers * math.gcd(stages, repeats) // stages) % repeats  # [S, rounds]
    repeat, destination = np.divmod(numbers * repeats + sent, stages)
    round_of = np.zeros((stages, repeats), np.int32)  # In which a stage gets each of its repeats.
    round_of[destination, repeat] = rounds
    here = jax.lax.axis_index(AXIS)
    parts = own.reshape(repeats, -1, *own.shape[1:])[jnp.asarray(sent)[here]]
    arrived = [
        jax.lax.ppermute(part, AXIS, list(enumerate(destinations.tolist())))
        for part, destinations in zip(jnp.unstack(parts), destination.T, strict=True)
    ]
    return jnp.stack(arrived)[jnp.asarray(round_of)[here]].reshape(own.shape)


@jax.custom_vjp
def take(stack: jax.Array, sink: jax.Array, index: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns one layer of a stage's weight, and `sink` as it is.

    `sink` is the weight again, carried through the loops for its gradient alone. So each layer's
    gradient is added where it belongs, and not padded with zeros to the size of the whole stack.
    """
    return jax.lax.dynamic_index_in_dim(stack, index, keepdims=False), sink


take.defvjp(
    lambda stack, sink, index: (take(stack, sink, index), index),
    lambda index, d: (None, d[1].at[index].add(d[0], mode="promise_in_bounds"), None),
)


def run(
    schedule: Schedule, run_stage: RunStage, weights: Any, x: jax.Array, by_row: Any
) -> tuple[jax.Array, Any]:
    """Runs x, [B, T, E], through all the stages, R times.

    Args:
      schedule: whose microbatches must divide the rows: see `Schedule.for_rows`.
      run_stage: it is mapped over the stages.
      weights: a pytree of the results of `deal`.
      x: the first layer's input.
      by_row: a pytree of arrays [B, ...], of which a stage gets its microbatch's rows.

    Returns:
      The last layer's output; and the stages' results in the layers' order, [R x S x C, B, ...].
    """
    stages, count = schedule.stages, schedule.microbatches
    fixed, numbers = jax.lax.stop_gradient(weights), jnp.arange(stages)
    by_microbatch = jax.tree.map(lambda own: _at_every_stage(_split(own, count), stages), by_row)

    def tick(carry: Any, time: jax.Array) -> tuple[Any, Any]:
        def at_stage(own: Any, by_microbatch: Any, carry: Any) -> Any:
            (arrived, queue, sink), turn = carry, time - stage()
            # What the last stage has sent waits for its turn in the first one's queue.
            has_come, is_due = time >= stages, time < count * schedule.repeats
            queue, _ = _swap(queue, arrived, jnp.where(has_come, (time - stages) % count, count))
            nothing = jnp.zeros_like(arrived)
            queue, waiting = _swap(queue, nothing, jnp.where(is_due, time % count, count))
            x = axes.constrain(jnp.where(stage() == 0, waiting, arrived), "batch", "length", None)
            rows = jax.tree.map(lambda own: own[turn % count], by_microbatch)
            repeat = jnp.clip(turn // count, 0, schedule.repeats - 1)
            x, sink, results = run_stage(own, sink, x, rows, repeat, repeat == turn // count)
            return (x, _constrain_microbatches(queue), sink), results

        (x, queue, sink), results = axes.for_each(AXIS, at_stage)(fixed, by_microbatch, carry)
        return (_send_on(x), queue, sink), results

    queue = _at_every_stage(axes.constrain(_split(x, count), *_MICROBATCHES), stages)
    # One more place in the queue takes the swaps of the ticks in which the ring is not full.
    spare = jnp.zeros_like(queue[:, :1])
    start = spare[:, 0], jnp.concatenate([queue, spare], axis=1), weights
    (last, queue, _), results = jax.lax.scan(tick, start, jnp.arange(schedule.ticks))
    outputs = jnp.concatenate([queue[:, : count - 1], last[:, None]], axis=1)
    of_first_stage = jnp.where(numbers.reshape(-1, 1, 1, 1, 1) == 0, outputs, 0).sum(0)
    x = _join(axes.constrain(of_first_stage, *_MICROBATCHES))
    return x, jax.tree.map(lambda own: _by_layer(own, schedule), results)


@jax.custom_vjp
def _send_on(x: jax.Array) -> jax.Array:
    """Moves each stage's entry to the next. JAX's own gradient of this takes two collectives."""
    return jnp.roll(x, 1, axis=0)


_send_on.defvjp(lambda x: (_send_on(x), None), lambda _, d: (jnp.roll(d, -1, axis=0),))


@jax.custom_vjp
def _swap(queue: jax.Array, x: jax.Array, place: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the queue with x at a place, and what was there. Its gradient is a swap too.

    JAX's own gradient of the read would be as large as the whole queue, at every tick.
    """
    old = jax.lax.dynamic_index_in_dim(queue, place, keepdims=False)
    return jax.lax.dynamic_update_index_in_dim(queue, x, place, 0), old


_swap.defvjp(
    lambda queue, x, place: (_swap(queue, x, place), place),
    lambda place, d: (*_swap(*d, place), None),
)


def _row_shards() -> int:
    """Returns the number of shards of a microbatch's rows."""
    return axes.size(*(axis for axis in axes.split(*axes.ROWS) if axis != AXIS))


def _split(x: jax.Array, count: int) -> jax.Array:
    """Returns rows [B, ...] as microbatches [M, b, ...]. No row leaves its device."""
    by_shard = x.reshape(_row_shards(), count, -1, *x.shape[1:])
    return by_shard.swapaxes(0, 1).reshape(count, -1, *x.shape[1:])


def _join(x: jax.Array) -> jax.Array:
    """Undoes `_split`."""
    by_shard = x.reshape(len(x), _row_shards(), -1, *x.shape[2:])
    return by_shard.swapaxes(0, 1).reshape(-1, *x.shape[2:])


def _constrain_microbatches(x: jax.Array) -> jax.Array:
    return axes.constrain(x, *(None, "batch", "length", None)[: x.ndim])


def _at_every_stage(x: jax.Array, stages: int) -> jax.Array:
    """Returns a copy of all microbatches for each stage: [S, M, b, ...]."""
    return axes.for_each(AXIS, _constrain_microbatches)(jnp.broadcast_to(x, (stages, *x.shape)))


def _by_layer(results: jax.Array, schedule: Schedule) -> jax.Array:
    """Returns results [ticks, S, C, b, ...] as [R x S x C, B, ...], without the idle ticks."""
    repeats, count = schedule.repeats, schedule.microbatches

    def at_work(own: jax.Array, stage: jax.Array) -> jax.Array:
        turns = jax.lax.dynamic_slice_in_dim(own, stage, repeats * count)
        return turns.reshape(repeats, count, *own.shape[1:]).swapaxes(1, 2)

    by_stage = jax.vmap(at_work, in_axes=(1, 0), out_axes=1)(results, jnp.arange(schedule.stages))
    return jax.vmap(_join)(by_stage.reshape(-1, *by_stage.shape[3:]))
