"""The attention kernel and the tiled loss in a plain Flax model, with a loop of its own.

Run it with: python examples/own_flax_model.py
"""

import jax
import maxtext.api  # Before NNX, which needs its help to load under JAX 0.12.2.
import optax
from flax import nnx

from maxtext_kernels import attention

VOCABULARY, WIDTH, HEADS = 256, 64, 4


class TinyModel(nnx.Module):
    """One attention layer. It takes its positions and its mask from the batch."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.position = nnx.Embed(128, WIDTH, rngs=rngs)
        self.qkv = nnx.LinearGeneral(WIDTH, (3, HEADS, WIDTH // HEADS), rngs=rngs)
        self.out = nnx.LinearGeneral((HEADS, WIDTH // HEADS), WIDTH, axis=(-2, -1), rngs=rngs)
        self.head = nnx.Linear(WIDTH, VOCABULARY, use_bias=False, rngs=rngs)

    def __call__(self, batch: maxtext.Batch) -> jax.Array:
        """Returns the log-probability of each token, given the tokens before it in its sequence."""
        x = self.embed(batch.tokens) + self.position(batch.positions)
        q, k, v = self.qkv(x).transpose(2, 0, 1, 3, 4)
        x = x + self.out(attention(q, k, v, batch.mask))
        return maxtext.token_logprobs((batch.at_sources(x), self.head.kernel[...]), batch.targets)


@nnx.jit
def train_step(model: TinyModel, optimizer: nnx.Optimizer, batch: maxtext.Batch) -> jax.Array:
    def mean_loss(model: TinyModel) -> jax.Array:
        return -(batch.weights * model(batch)).sum() / batch.weights.sum()

    loss, gradients = nnx.value_and_grad(mean_loss)(model)
    optimizer.update(model, gradients)
    return loss


def answered(prompt: bytes, answer: bytes) -> dict[str, list[int]]:
    """Returns a sequence of bytes in which only the answer is trained on."""
    return {"tokens": list(prompt + answer), "weights": [0] * len(prompt) + [1] * len(answer)}


if __name__ == "__main__":
    question = b"Name a planet that is larger than the Earth: "
    sequences = [answered(question, name) for name in (b"Jupiter", b"Saturn", b"Neptune")]
    batch = maxtext.build_forest([sequences])  # One row, which holds the question once.
    model = TinyModel(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)
    losses = [train_step(model, optimizer, batch) for _ in range(100)]
    print(f"{batch.tokens.shape[1]} tokens; loss {losses[0]:.2f} -> {losses[-1]:.2f}")
    print("The answers' log-probabilities:", batch.by_sequence(model(batch)).sum(2)[0])
