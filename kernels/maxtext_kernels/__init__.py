"""Attention over forests of tokens. Public: `attention` and `masks`.

Shapes: B batch, T queries, S keys, H query heads, K key-value heads, D head size,
Dv that of the values.
"""

from maxtext_kernels import masks
from maxtext_kernels.dispatch import attention

__all__ = ["attention", "masks"]
