"""The experts of a mixture: gated MLPs, each of which sees only the tokens that chose it."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from maxtext.models.flax_nnx import nnx
from maxtext.models.layers import quantized, quantized_experts
from maxtext.models.layers.base import LayerOptions
from maxtext.models.layers.dense import QUANTIZED
from maxtext.models.layers.mlp import ACTIVATIONS
from maxtext.models.layers.quantized import SCALE, Quantized
from maxtext.models.layers.stored import StoredExperts
from maxtext.models.remat import ADAPTER
from maxtext.models.weights import Role, Weight
from maxtext.parallel import axes as mesh_axes
from maxtext.parallel import experts, sorting
from maxtext.parallel.exchange import Tokens
from maxtext.parallel.matmul import LayerOfStack, on_single_cpu
from maxtext.parallel.shares import mesh_axes_of
from maxtext_kernels import cpu_rowwise, grouped
from maxtext_kernels.target import current_target


@dataclasses.dataclass(frozen=True)
class ExpertsConfig:
    """Several gated MLPs of one shape.

    Attributes:
      count: of the experts.
      hidden_width: of each.
      activations: of the gate, and of the projection that it multiplies.
      bias: on all three projections.
      limit: if not None, gpt-oss's unit takes the place of the activations. With g at most the
        limit and u within it, that is g sigmoid(slope g) (u + 1).
      slope: of that unit. At 1.702, its gate is close to GELU.
    """

    count: int
    hidden_width: int
    activations: tuple[str, ...] = ("silu", "linear")
    bias: bool = False
    limit: float | None = None
    slope: float = 1.702


class Experts(nnx.Module):
    """The experts' weights: wi_0 and wi_1 are [N, E, M], and wo is [N, M, E].

    With LoRA, each expert has its own adapter for each of the three.
    """

    def __init__(self, config: ExpertsConfig, width: int, options: LayerOptions) -> None:
        self.experts, self.options = config, options
        declared = _declared(config, width, options)
        self.logical_axes = tuple((name, weight.axes) for name, weight in declared.items())
        for name, weight in declared.items():
            setattr(self, name, nnx.Param(weight))

    def choose_adapters(self, path: str, options: LayerOptions) -> None:
        """Drops the adapters of the matrices whose paths in the block `lora_modules` lacks."""
        kept = []
        for name, axes in self.logical_axes:
            matrix, is_adapter, _ = name.partition("_lora_")
            if is_adapter and f"{path}/{matrix}" not in (options.lora_modules or ()):
                delattr(self, name)
            else:
                kept.append((name, axes))
        self.logical_axes = tuple(kept)

    def mix(self, x: jax.Array, choices: jax.Array, weights: jax.Array) -> jax.Array:
        """Returns the weighted sum of each token's experts' outputs, [B, T, E] as x is.

        Args:
          x: the tokens.
          choices: int32 [B, T, k], distinct experts for each token. N stands for none.
          weights: float32 [B, T, k].
        """
        config, params, names = self.experts, dict[str, Any](), dict[str, Any]()
        lengths = {"expert": config.count, "embed": x.shape[-1], "mlp": config.hidden_width}
        values = {name: getattr(self, name).get_value() for name, _ in self.logical_axes}
        for name, axes in self.logical_axes:
            if name + SCALE in values:
                matrix = Quantized(values[name], values[name + SCALE], axis=1)
                params[name], names[name] = _quantized_operand(matrix, axes, lengths)
            elif not name.endswith(SCALE):
                params[name], names[name] = _operand(values[name], axes, x.dtype)
        # It is added once, and not by every device that has a part of the hidden width.
        last_bias, _ = params.pop("wo_bias", None), names.pop("wo_bias", None)
        run = functools.partial(_run, config, self.options)
        shape = config.count, x.shape[-1], config.hidden_width
        is_decoding = isinstance(values["wo"], StoredExperts)
        y = experts.mix(run, params, names, Tokens(x, choices, weights), shape, is_decoding)
        if last_bias is not None:
            shares = (jax.nn.one_hot(choices, config.count) * weights[..., None]).sum(-2)
            y += shares.astype(x.dtype) @ last_bias.astype(x.dtype)
        return checkpoint_name(y, "moe_mlpwo")


def _declared(config: ExpertsConfig, width: int, options: LayerOptions) -> dict[str, Weight]:
    rank = options.lora_rank
    lengths = {"expert": config.count, "embed": width, "mlp": config.hidden_width, None: rank}

    def weight(role: Role, *axes: str | None, **initial: Any) -> Weight:
        axes = "expert", *axes
        return Weight(tuple(lengths[axis] for axis in axes), axes, role, **initial)

    declared = {}
    for name in "wi_0", "wi_1", "wo":
        into, out_of = ("mlp", "embed") if name == "wo" else ("embed", "mlp")
        # MaxText's initial values, for which the experts and the outputs count as inputs.
        std = (config.count * lengths[out_of]) ** -0.5
        declared[name] = weight(Role.EXPERTS, into, out_of, std=std, truncated=True)
        if options.weight_qtype:
            declared[name], declared[name + SCALE] = quantized.declare(
                declared[name], options.weight_qtype, options.weight_tile
            )
        if config.bias:
            declared[f"{name}_bias"] = weight(Role.BIAS, out_of)
        if rank:  # As in the dense layer.
            std = (3 * lengths[into]) ** -0.5
            declared[f"{name}_lora_a"] = weight(Role.ADAPTER, into, None, std=std)
            declared[f"{name}_lora_b"] = weight(Role.ADAPTER, None, out_of)
    return declared


def _operand(value: Any, axes: tuple[str | None, ...], dtype: Any) -> tuple[Any, Any]:
    """Returns a weight as the devices are given it, and the logical axes of its arrays."""
    if isinstance(value, StoredExperts):
        return value, value.logical_axes(*axes[1:])
    # The C++ rounds a weight as it reads it. Elsewhere it is rounded before it is gathered.
    return value if on_single_cpu() else value.astype(dtype), jax.P(*axes)


def _quantized_operand(
    matrix: Quantized, axes: tuple[str | None, ...], lengths: dict[str, int]
) -> tuple[Quantized, Quantized]:
    """Returns what `_operand` does. The devices gather the small values, and each widens them."""
    spec = mesh_axes.spec(list(lengths.values()), list(lengths))
    split_over = dict(zip(lengths, mesh_axes_of(spec, len(lengths)), strict=True))
    shards = mesh_axes.size(*split_over[str(axes[1])])
    return matrix.for_shards(shards), Quantized(jax.P(*axes), jax.P(*axes), matrix.axis)


def _run(
    config: ExpertsConfig,
    options: LayerOptions,
    share: experts.Share,
    params: dict[str, Any],
    tokens: Tokens,
    most_choices: int,
) -> jax.Array:
    """Runs one device's experts. With three arguments bound, it is an `exchange.RunExperts`."""
    order = sorting.by_expert(tokens.choices, share.experts, most_choices)

    def project(name: str, rows: jax.Array) -> jax.Array:
        y = _product(rows, params[name], order, options.quantization)
        if f"{name}_lora_a" in params:
            narrow = _product(rows, params[f"{name}_lora_a"], order) * options.lora_scale
            y += _product(checkpoint_name(narrow, ADAPTER), params[f"{name}_lora_b"], order)
        return y

    def project_in(name: str, rows: jax.Array) -> jax.Array:
        y = jax.lax.psum(project(name, rows), share.width_axes)
        if config.bias:  # As a product, so that its gradient is no scatter-add.
            y += _product(jnp.ones_like(y[:, :1]), params[f"{name}_bias"][:, None], order)
        return checkpoint_name(y, f"moe_mlp{name}")

    rows = sorting.spread(tokens.x, order.of_tokens)
    # Weighted before the last projection, whose output the backward pass then does not need.
    weights = sorting.spread(tokens.weights.reshape(-1, 1), order.of_choices)
    hidden = _activate(config, project_in("wi_0", rows), project_in("wi_1", rows), weights)
    return sorting.collect(project("wo", hidden), order.of_tokens)


def _product(
    rows: jax.Array, matrices: Any, order: sorting.Sorted, quantization: str = ""
) -> jax.Array:
    """Returns each row times its expert's matrix, in the rows' dtype."""
    if isinstance(matrices, Quantized):
        return matrices.product(grouped.matmul, rows, order.sizes)
    if quantization:
        matrices = matrices.kernel() if isinstance(matrices, StoredExperts) else matrices
        dtypes = QUANTIZED[quantization]
        return quantized_experts.matmul(dtypes, rows, matrices.astype(rows.dtype), order.sizes)
    if isinstance(matrices, StoredExperts):
        return matrices.product(rows, order.sizes, order.experts)
    if isinstance(matrices, LayerOfStack):
        source = grouped.Layer(matrices.stack, matrices.number)
        return grouped.matmul(rows, matrices.kernel, order.sizes, source)
    return grouped.matmul(rows, matrices, order.sizes)


def _activate(
    config: ExpertsConfig, gate: jax.Array, up: jax.Array, weights: jax.Array
) -> jax.Array:
    """Returns the hidden units times each row's float32 weight, [R, 1]."""
    is_swiglu = config.limit is None and config.activations == ("silu", "linear")
    if is_swiglu and current_target().platform == "cpu":
        return cpu_rowwise.weighted_swiglu(gate, up, weights)
    dtype, gate, up = gate.dtype, gate.astype(jnp.float32), up.astype(jnp.float32)
    if (limit := config.limit) is not None:
        gate, up = jnp.minimum(gate, limit), jnp.clip(up, -limit, limit)
        hidden = gate * jax.nn.sigmoid(config.slope * gate) * (up + 1)
    else:
        of_gate, of_up = (ACTIVATIONS[name] for name in config.activations)
        hidden = of_gate(gate) * of_up(up)
    return (hidden * weights).astype(dtype)
