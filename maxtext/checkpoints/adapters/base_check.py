"""Checks that weights are the base that an adapter was trained on, where that can be known."""

import logging

import jax
import numpy as np

from maxtext.checkpoints.adapters.stored import StoredAdapter
from maxtext.checkpoints.checksum import checksum
from maxtext.checkpoints.huggingface import folder, ranges, settings
from maxtext.checkpoints.huggingface.contents import list_contents
from maxtext.checkpoints.source import WeightSource
from maxtext.errors import UserError, shorten
from maxtext.io import storage
from maxtext.models import params
from maxtext.models.model import Model
from maxtext.models.params import Leaves
from maxtext.models.weights import Role
from maxtext.runtime import cluster

_TENSORS_COMPARED = 256
_RTOL, _ATOL = 2**-7, 1e-7  # A copy in 16 bits is the same model.
_ANYWAY = "; or, to apply it anyway, take it in PEFT's format, without base_model_name_or_path"
log = logging.getLogger(__name__)


def check_base(adapter: StoredAdapter, source: WeightSource, model: Model, leaves: Leaves) -> None:
    """Raises UserError if the weights are shown not to be the adapter's base.

    It warns if they have another name, and nothing shows whether they are. `leaves` are the arrays
    that were read from `source`. Every process must call it.
    """
    recorded = adapter.base.path
    is_same = _has_checksum(adapter, source, model, leaves)
    is_named_alike = source.name in (recorded, storage.absolute(recorded or "."))
    if is_same is None and recorded and not is_named_alike:
        verdicts = [None, False, True]  # Not every host need have the recorded folder.
        own = verdicts.index(_have_same_rows(recorded, source.name))
        is_same = verdicts[min(filter(None, cluster.gather(own).ravel()), default=0)]
        if is_same is None:
            log.warning(
                f"{adapter.name} was trained on {shorten(recorded, 200)}, and is applied to "
                f"{source.name}. Its results are wrong unless those are the same model"
            )
    if is_same is False:
        error = adapter.for_another_base(f"{source.name} has its shapes, but other weights")
        raise UserError(f"{error}{_ANYWAY}")


def _has_checksum(
    adapter: StoredAdapter, source: WeightSource, model: Model, leaves: Leaves
) -> bool | None:
    """Returns whether the matrices have the recorded checksum; None if that cannot be taken."""
    base, config = adapter.base, model.config
    is_exact = config.weight_dtype in ("float32", base.dtype) or source.is_all_bfloat16
    is_comparable = is_exact and base.dtype in ("float32", "bfloat16")
    if base.checksum is None or config.options.weight_qtype or not is_comparable:
        return None
    paths = sorted(params.with_role(model.weights, Role.MATRIX, Role.EXPERTS, Role.ROUTER))
    total = sum(checksum(jax.numpy.asarray(leaves[path], base.dtype)) for path in paths)
    return total % 2**32 == base.checksum


def _have_same_rows(one: str, other: str) -> bool | None:
    """Compares the first rows of two folders' matrices; None if they are not both at hand."""
    try:
        folders = [folder.locate(path, "") for path in (one, other)]
        found = [own for own in folders if own and not own.on_hub]
        if len(found) < 2:
            return None
        ours, theirs = (list_contents(own, settings.describe(own)).tensors for own in found)
    except (UserError, OSError, ValueError):
        return None
    names = [
        name
        for name in sorted(ours.keys() & theirs.keys())
        if {ours[name].dtype, theirs[name].dtype} <= ranges.FLOATS.keys()
        and ours[name].shape == theirs[name].shape
        and len(ours[name].shape) == 2
        and all(ours[name].shape)
    ]
    for name in names[:: len(names) // _TENSORS_COMPARED + 1]:
        rows = [own[name].read(slice(0, 1)).astype(np.float32) for own in (ours, theirs)]
        if not np.allclose(rows[0], rows[1], _RTOL, _ATOL):
            return False
    return True if names else None
