"""RMSNorm and LayerNorm."""

import dataclasses

import jax
import jax.numpy as jnp

from maxtext.models.flax_nnx import nnx
from maxtext.models.weights import Role, Weight
from maxtext.parallel.matmul import on_single_cpu
from maxtext_kernels import cpu_rowwise


@dataclasses.dataclass(frozen=True)
class NormConfig:
    """RMSNorm; or with `layer_norm`, a centred norm that has a bias."""

    epsilon: float
    layer_norm: bool = False
    adds_one: bool = False  # It multiplies by 1 + scale, and not by scale.
    keeps_float32: bool = False  # See `Weight`.


class Norm(nnx.Module):
    """Normalises the last axis, in float32."""

    def __init__(self, size: int, config: NormConfig) -> None:
        self.config = config
        initial = 0.0 if config.adds_one else 1.0
        self.scale = nnx.Param(
            Weight((size,), ("norm",), Role.NORM, mean=initial, keeps_float32=config.keeps_float32)
        )
        if config.layer_norm:
            self.bias = nnx.Param(Weight((size,), ("norm",), Role.BIAS))

    def __call__(self, x: jax.Array) -> jax.Array:
        scale = self.scale[...].astype(jnp.float32)
        if self.config.adds_one:
            scale += 1
        if on_single_cpu() and not self.config.layer_norm:
            rows = x.reshape(-1, len(scale))
            return cpu_rowwise.rms_norm(rows, scale, self.config.epsilon).reshape(x.shape)
        y = x.astype(jnp.float32)
        if self.config.layer_norm:
            y -= y.mean(-1, keepdims=True)
        y *= jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + self.config.epsilon)
        y = y * scale + self.bias[...] if self.config.layer_norm else y * scale
        return y.astype(x.dtype)
