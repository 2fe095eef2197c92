"""Estimates the memory of a training step from its sizes alone, so before anything is compiled.

`maxtext plan` compiles the step, and has the real figures.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from maxtext.configs.schema import Config
from maxtext.data.loader import Loader
from maxtext.jobs.builders import batches
from maxtext.jobs.builders.model import remat_policy
from maxtext.models import remat
from maxtext.models.model import Model
from maxtext.models.weights import Role, Weight
from maxtext.parallel import axes, exchange
from maxtext.run.job import Job
from maxtext.runtime.hardware import GIB
from maxtext.training.losses.tile_size import tiling
from maxtext.training.state import model_params, trained_part

_PROCESS_BYTES = 0.7 * GIB  # Python, JAX and the compiler, which share a CPU's memory.
# A block's backward pass holds about so many times the outputs of its matmuls.
_WORKING_COPIES = 3


@dataclasses.dataclass(frozen=True)
class Memory:
    """What one device holds at the peak of a step, in bytes.

    Attributes:
      weights: of the model and of any frozen ones.
      optimizer: its state, unless that is offloaded.
      gradients: of the weights that are trained.
      kept: the activations that must be kept for the backward pass.
      rest: an estimate of all else: a block's own values, a tile of logits, and copies.
    """

    weights: float
    optimizer: float
    gradients: float
    kept: float
    rest: float

    @property
    def expected(self) -> float:
        """The estimate of the peak."""
        return self.weights + self.optimizer + self.gradients + self.kept + self.rest

    @property
    def least(self) -> float:
        """What no compiler could do without. Gradients may take the place of spent activations."""
        return self.weights + self.optimizer + max(self.gradients, self.kept)

    def parts(self) -> str:
        """Returns the shares of the estimate, for a message."""
        sizes = {
            "weights": self.weights,
            "optimizer": self.optimizer,
            "gradients": self.gradients,
            "activations and the rest": self.kept + self.rest,
        }
        return ", ".join(f"{name} {size / GIB:,.2f}" for name, size in sizes.items())


def device_bytes(arrays: Any) -> int:
    """Returns what a tree of arrays takes of each device. Those offloaded to the host take none."""
    return sum(
        math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
        for leaf in jax.tree.leaves(arrays)
        if leaf.sharding.memory_kind != "pinned_host"
    )


def estimate(c: Config, job: Job) -> Memory:
    """Returns the memory of the job's step, on the current mesh. No key may still be `auto`."""
    state, tokens = job.abstract_state(), microbatch_tokens(c, job.loader)
    itemsize, matmuls = jnp.dtype(c.dtype).itemsize, matmul_output_bytes(c, job.model, tokens)
    gradients = device_bytes(trained_part(model_params(state), job.step.trained))
    float32_gradients = gradients * 4 / jnp.dtype(c.weight_dtype).itemsize
    block_inputs = tokens * c.width * itemsize * c.layers
    policy = remat_policy(c)
    if policy and remat.BLOCK_INPUT in policy.on_host:
        block_inputs = 0
    # Some of the matmuls' outputs are never read again, and without remat there is more besides.
    share = 2.0 if policy is None else 1.0 if "mlpwi_0" in policy.on_device else 0.0
    certain = min(share, 0.5) * matmuls
    logits = job.model.config.vocab_size // axes.size("tensor")
    table_bytes = 4 * logits * c.width
    rest = (
        (share * matmuls - certain)
        + block_inputs  # Attention's outputs, which every policy keeps, are about as large.
        + _WORKING_COPIES * matmuls / c.layers
        + tiling(math.ceil(tokens), logits)[1] * logits * (4 + itemsize)
        + table_bytes  # The head's gradient is summed in float32.
        + float32_gradients * (job.step.microbatches > 1)
    )
    if job.mesh.devices.flat[0].platform == "cpu":
        rest += _PROCESS_BYTES / len(job.mesh.local_devices)
    weights = device_bytes([state["params"], job.abstract_frozen()])
    kept = certain + block_inputs * c.scan_layers
    return Memory(weights, device_bytes(state["opt_state"]), gradients, kept, rest)


def microbatch_tokens(c: Config, loader: Loader) -> float:
    """Returns the tokens of one device's share of the largest microbatch."""
    microbatches = batches.microbatches(c, loader.mesh)
    return loader.batch_rows * loader.length / (microbatches * loader.mesh.size)


def matmul_output_bytes(c: Config, model: Model, tokens: float) -> float:
    """Returns the size of the outputs of the blocks' matmuls, for so many tokens on one device."""

    def values(weight: Weight) -> int:
        # Devices that split the weights over `tensor` each hold the whole of a block's width.
        copies = axes.size("tensor") if weight.axes[-1] == "embed" else 1
        return math.prod(weight.shape[weight.inputs :]) * (weight.layers or 1) * copies

    matrices = [weight for weight in jax.tree.leaves(model.weights) if weight.role == Role.MATRIX]
    # A token takes only some experts, and only their input projections are kept.
    of_experts: float = c.num_experts_per_tok * sum(
        weight.shape[-1] * (weight.layers or 1)
        for weight in jax.tree.leaves(model.weights)
        if weight.role is Role.EXPERTS and weight.axes[-1] == "mlp"
    )
    if axes.size("expert") > 1:
        of_experts *= exchange.SLACK
    return tokens * (sum(map(values, matrices)) + of_experts) * jnp.dtype(c.dtype).itemsize
