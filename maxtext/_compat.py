"""Every private import of JAX and Qwix, so that a new version of either needs a look at one file.

Each import is inside the function that needs it: a job that does not call one cannot break on it.
"""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def pytree_registry() -> Iterator[None]:
    """Lets Flax's NNX be imported inside it, and leaves JAX as it was.

    Flax 0.12.12 imports a private table of JAX to ask which types are pytrees, and JAX 0.12.2 has
    removed that table. This can go once the oldest Flax that we support no longer imports it.
    """
    import jax
    from jax._src import tree_util

    class PytreeTypes:
        def __contains__(self, kind: type) -> bool:
            return jax.tree_util.is_tree_node(kind)

    if hasattr(tree_util, "_registry"):
        yield
        return
    vars(tree_util)["_registry"] = PytreeTypes()
    try:
        yield
    finally:
        del vars(tree_util)["_registry"]


def tpu_chips() -> tuple[int, str]:
    """Returns the number of this machine's TPU chips, and their kind, as in v6e.

    JAX's public way to ask would start its backend.
    """
    from jax._src import hardware_utils

    count, kind = hardware_utils.num_available_tpu_chips_and_device_id()
    return count, kind.name if kind is not None else ""


def has_started_backend() -> bool:
    """Returns whether JAX has started a backend, and so has read XLA's flags."""
    from jax._src import xla_bridge

    return xla_bridge.backends_are_initialized()


@contextlib.contextmanager
def compilation_cache_replaced(cache: Any) -> Iterator[None]:
    """Makes JAX `get` and `put` its compiled programs in this object, and not in its folder.

    JAX's public way to serialise one program goes through pickle.
    """
    from jax._src import compilation_cache

    compilation_cache.reset_cache()
    compilation_cache._cache = cache
    try:
        yield
    finally:
        compilation_cache._cache = None
        compilation_cache.reset_cache()


def detect_cluster(
    address: str | None, launcher: str | None, timeout_seconds: int
) -> tuple[str | None, int | None, int | None]:
    """Returns the coordinator's address, the number of processes and this one's index.

    They are what `jax.distributed.initialize` would detect. We need them before it connects.
    """
    from jax._src import clusters

    address, count, index, _ = clusters.ClusterEnv.auto_detect_unset_distributed_params(
        address, None, None, None, launcher, timeout_seconds
    )
    return address, count, index


def quantized_dot_general(
    lhs: Any, rhs: Any, dimensions: Any, operand_dtype: Any, gradient_dtype: Any
) -> Any:
    """Returns Qwix's `dot_general`, with the forward and both backward matmuls quantised.

    Qwix's public rules match modules by path, and silently match nothing under bridged Linen.
    """
    from qwix._src.core.dot_general_qt import DotGeneralQtConfig, dot_general_qt

    config = DotGeneralQtConfig(
        lhs_qtype=operand_dtype,
        rhs_qtype=operand_dtype,
        dlhs_grad_qtype=gradient_dtype,
        drhs_grad_qtype=gradient_dtype,
    )
    return dot_general_qt(lhs, rhs, dimensions, config)
