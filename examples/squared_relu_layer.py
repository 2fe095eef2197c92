"""A new layer: Llama, with a squared-ReLU MLP whose output has a learned scale.

From Python:       python examples/squared_relu_layer.py
From the shell:    maxtext train demo.yml custom_job=examples/squared_relu_layer.py
                       decoder_block=squared_relu run_name=squared_relu
"""

import dataclasses

import jax
import maxtext.api  # Before NNX, which needs its help to load under JAX 0.12.2.
from flax import nnx

from maxtext.api_types import Architecture, BlockConfig, Context, LayerOptions


class SquaredRelu(nnx.Module):
    """The layer. It declares its weights, and the trainer makes and shards them."""

    def __init__(self, width: int, hidden: int, options: LayerOptions) -> None:
        self.up = maxtext.Dense({"embed": width}, {"mlp": hidden}, options)
        self.down = maxtext.Dense({"mlp": hidden}, {"embed": width}, options)
        self.scale: nnx.Param = nnx.Param(maxtext.Weight((width,), ("embed",), mean=0.5))

    def __call__(self, x: jax.Array, context: Context) -> tuple[jax.Array, dict]:
        return self.scale[...] * self.down(jax.nn.relu(self.up(x)) ** 2), {}


@dataclasses.dataclass(frozen=True)
class SquaredReluConfig(maxtext.LayerConfig):
    hidden: int

    def build(self, width: int, options: LayerOptions) -> SquaredRelu:
        return SquaredRelu(width, self.hidden, options)

    def multiply_adds(self, width: int, length: int) -> float:
        return 2 * width * self.hidden


def with_squared_relu(block: BlockConfig, number: int, keys: Architecture) -> BlockConfig:
    return dataclasses.replace(block, feed_forward=SquaredReluConfig(keys.base_mlp_dim))


class NewLayer(maxtext.JobDefinition):
    """Adds a value for the key decoder_block."""

    families = {"squared_relu": maxtext.derive_family("llama2", with_squared_relu)}


if __name__ == "__main__":
    name = "squared_relu"
    run = maxtext.train(
        "train", "demo.yml", custom_job=NewLayer, decoder_block=name, run_name=name, steps=30
    )
    print(f"loss {run.history[0]['learning/loss']:.2f} -> {run.metrics['learning/loss']:.2f}")
    model = maxtext.LanguageModel(run.folder, custom_job=NewLayer)
    print(model.generate(["def "], max_new_tokens=20)[0]["completion"])
