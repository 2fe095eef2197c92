"""Works out the rows of a step, and its microbatches."""

import math

from jax.sharding import Mesh

from maxtext.configs.data_keys import Split
from maxtext.configs.rules.mesh import uneven_context
from maxtext.configs.schema import Config
from maxtext.errors import UserError, refuse
from maxtext.parallel.axes import ROWS
from maxtext.parallel.mesh import worth_naming


def _batch_key(c: Config, split: Split) -> str:
    is_own = split == "eval" and c.eval_per_device_batch_size
    return "eval_per_device_batch_size" if is_own else "per_device_batch_size"


def nominal_batch_size(c: Config, split: Split, devices: int) -> int:
    """Returns the rows of one step on so many devices, whether or not a mesh could take them."""
    rows = max(1, int(getattr(c, _batch_key(c, split)) * devices + 1e-9))
    if split == "eval":
        return rows
    return c.global_batch_size or rows * c.gradient_accumulation_steps


def least_divisor(count: int) -> int:
    """Returns the fewest equal parts, but for one, that a count can be cut into; 0 if none."""
    return next((parts for parts in range(2, count + 1) if count % parts == 0), 0)


def split_microbatch(c: Config, parts: int) -> str:
    """Returns the keys that cut each microbatch into parts, and keep the rows of a step."""
    keys = f"per_device_batch_size={c.per_device_batch_size / parts:g}"
    if c.global_batch_size:  # The accumulation follows from it.
        return keys
    return f"{keys} gradient_accumulation_steps={parts * c.gradient_accumulation_steps}"


def batch_size(c: Config, split: Split, mesh: Mesh) -> int:
    """Returns the rows of one step, over all devices. Raises UserError if they do not divide."""
    rows = _microbatch_rows(c, _batch_key(c, split), mesh)
    return rows * microbatches(c, mesh) if split == "train" else rows


def microbatches(c: Config, mesh: Mesh) -> int:
    """Returns the number of microbatches in a training step."""
    if not (wanted := c.global_batch_size):
        return c.gradient_accumulation_steps
    rows = _microbatch_rows(c, "per_device_batch_size", mesh)
    count, left = divmod(wanted, rows)
    product = (
        f"per_device_batch_size={c.per_device_batch_size:g} x {mesh.size} devices = {rows} rows"
    )
    if left:
        nearest = " or ".join(str(n * rows) for n in (count, count + 1) if n)
        raise UserError(
            f"global_batch_size={wanted} is not a multiple of {product}: {wanted} / {rows} = "
            f"{wanted / rows:g} microbatches. Take {nearest}, or change per_device_batch_size"
        )
    if c.gradient_accumulation_steps not in (1, count):
        raise UserError(
            f"global_batch_size={wanted} is {count} microbatches of {product}, but "
            f"gradient_accumulation_steps={c.gradient_accumulation_steps}; give only one of them"
        )
    return count


def _microbatch_rows(c: Config, key: str, mesh: Mesh) -> int:
    per_device = getattr(c, key)
    rows, shards = int(per_device * mesh.size + 1e-9), math.prod(mesh.shape[a] for a in ROWS)
    if rows == 0 or rows % shards:
        *others, last = (axis for axis in worth_naming(mesh.shape) if axis in ROWS)
        raise UserError(
            f"{key}={per_device:g} on {mesh.size} devices makes {per_device * mesh.size:g} rows, "
            f"which do not divide among {shards} {', '.join(others)} and {last} shards; use a "
            f"multiple of {shards / mesh.size:g}, or raise ici_context_parallelism or "
            "ici_tensor_parallelism"
        )
    refuse(uneven_context(c, mesh.shape["context"]))
    return rows
