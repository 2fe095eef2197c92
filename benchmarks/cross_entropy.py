"""The tiled cross entropy and its gradient, beside the same loss from whole logits."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import measure
from maxtext.models.model import Output
from maxtext.training.losses.cross_entropy import summed_loss

TOKENS, VOCAB = 8192, 151_936


def tiled(hidden: jax.Array, kernel: jax.Array, targets: jax.Array) -> jax.Array:
    """Returns the mean loss, from tiles of logits."""
    output = Output(hidden, kernel, False)
    return summed_loss(output, targets, jnp.ones(targets.shape), 0.0)["loss"] / TOKENS


def whole(hidden: jax.Array, kernel: jax.Array, targets: jax.Array) -> jax.Array:
    """Returns the mean loss, from all of the logits at once."""
    logits = hidden[0] @ kernel
    return jnp.mean(jax.nn.logsumexp(logits, axis=1) - logits[jnp.arange(TOKENS), targets[0]])


def main() -> None:
    parser = measure.parser(__doc__, shared=["rounds"])
    parser.add_argument("--width", type=int, default=256)
    options, rng = parser.parse_args(), np.random.default_rng(0)
    measure.describe_machine()
    arrays = jax.device_put(
        (
            rng.standard_normal((1, TOKENS, options.width), np.float32),
            rng.standard_normal((options.width, VOCAB), np.float32) * options.width**-0.5,
            rng.integers(VOCAB, size=(1, TOKENS), dtype=np.int32),
        )
    )
    timers, extra, results = {}, {}, {}

    def keep(name: str, run: jax.stages.Compiled) -> object:
        results[name] = run(*arrays)
        return results[name]

    with jax.set_mesh(measure.one_device()):
        for loss in tiled, whole:
            name = loss.__name__
            run = jax.jit(jax.value_and_grad(loss, (0, 1))).lower(*arrays).compile()
            timers[name] = measure.timer(functools.partial(keep, name, run))
            extra[name] = measure.extra_bytes(run)
        seconds = measure.race(timers, options.rounds)
    measure.print_table(
        [
            {
                "Logits": name,
                "Time": f"{seconds[name]:.1f} s",
                "Extra memory": f"{extra[name] / 1e9:.2f} GB",
            }
            for name in timers
        ]
    )
    pairs = zip(*(jax.tree.leaves(results[name]) for name in timers), strict=True)
    worst = max(float(abs(a - b).max() / abs(b).max()) for a, b in pairs)
    print(f"The loss and both gradients differ by at most {worst:.1e} of their largest element.")


if __name__ == "__main__":
    main()
