"""Reads safetensors straight into shards.

From a local folder, a host reads only what its devices hold. From a bucket or the hub, every host
first downloads all of the files.
"""

import contextlib
import functools
import math
import os
from typing import Any

import jax
import numpy as np
import safetensors

from maxtext.checkpoints.finite import not_finite
from maxtext.checkpoints.huggingface.folder import INDEX, Folder
from maxtext.checkpoints.huggingface.head import DTYPES
from maxtext.checkpoints.huggingface.tensors import Tensor, tensor
from maxtext.errors import UserError, shorten
from maxtext.io import storage
from maxtext.models import params
from maxtext.models.family import HuggingFaceFormat
from maxtext.models.weights import LAYER_AXIS, Tree, Weight, without_layer_axis

_ROWS_AT_A_TIME = 4096


def read_weights(
    folder: Folder,
    layout: HuggingFaceFormat,
    weights: Tree,
    abstract: Tree,
    stacking: params.Stacking,
) -> Tree:
    """Returns an array for each `Weight`, with the dtype and sharding that `abstract` gives it."""
    declared, tensors = params.flatten(weights), {}
    for path, weight in declared.items():
        at = stacking.locate(path)
        name, layers = (at.name, at.layers) if at else (path, (None,))
        tensors[path] = [tensor(layout, name, layer, weight) for layer in layers]
    with contextlib.ExitStack() as cleanup:
        stored, arrays = _open(folder, cleanup), {}
        shapes = {theirs.name: theirs.shape for own in tensors.values() for theirs in own}
        _require_fit(folder, layout, stored, shapes)
        for path, like in params.flatten(abstract).items():
            shard = functools.partial(_shard, folder, stored, tensors[path], declared[path], like)
            arrays[path] = jax.make_array_from_callback(like.shape, like.sharding, shard)
    return params.unflatten(arrays)


def _open(folder: Folder, cleanup: contextlib.ExitStack) -> dict[str, Any]:
    """Returns each tensor by name, to be sliced. Nothing but headers is read yet."""
    listed = folder.read_json(INDEX).get("weight_map")
    files = (
        sorted(set(map(str, listed.values())))
        if isinstance(listed, dict)
        else ["model.safetensors"]
    )
    stored: dict[str, Any] = {}
    for file in files:
        if os.path.basename(file) != file or not (path := folder.find(file)):
            raise UserError(
                f"load_parameters_path: {folder.name} has no {shorten(file)}. Only safetensors "
                "are read, as loading pytorch_model.bin can run code"
            )
        try:
            opened = safetensors.safe_open(cleanup.enter_context(storage.local_copy(path)), "numpy")
        except (safetensors.SafetensorError, OSError) as error:
            raise UserError(f"{path} is damaged ({error}); download it again") from None
        opened = cleanup.enter_context(opened)
        stored |= {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118
    return stored


def _require_fit(
    folder: Folder, layout: HuggingFaceFormat, stored: dict[str, Any], shapes: dict[str, list[int]]
) -> None:
    """Raises UserError unless the files hold exactly the tensors of `shapes`, unquantised."""
    found = {name: x.get_shape() for name, x in stored.items() if not name.endswith(".inv_freq")}
    # Some folders store a tied head as a second copy of the embedding.
    head, table = layout.tensors.get(params.HEAD, ""), layout.tensors[params.EMBEDDING]
    may_be_a_copy = head not in shapes and found.get(head) == found.get(table, "absent")
    if may_be_a_copy and _are_equal(stored[head], stored[table]):
        del found[head]
    for name in sorted(found | shapes):
        there, here = found.get(name, "absent"), shapes.get(name, "absent")
        if there != here:
            raise UserError(
                f"load_parameters_path: {folder.name} does not fit this run: {name} is {there} in "
                f"its files and {here} here. Remove your model keys, or mend config.json"
            )
        if (dtype := stored[name].get_dtype()) not in DTYPES:
            raise UserError(
                f"{folder.name}: {name} is {dtype}; quantised weights are not supported"
            )


def _are_equal(one: Any, other: Any) -> bool:
    """Returns whether two stored tensors of one shape have the same values."""
    rows = one.get_shape()[0]
    pieces = [slice(i, min(i + _ROWS_AT_A_TIME, rows)) for i in range(0, rows, _ROWS_AT_A_TIME)]
    return all(
        np.array_equal(one[piece].astype(np.float32), other[piece].astype(np.float32))
        for piece in pieces
    )


def _shard(
    folder: Folder,
    stored: dict[str, Any],
    tensors: list[Tensor],
    weight: Weight,
    like: Any,
    index: Any,
) -> np.ndarray:
    """Returns the part of a weight at `index`, from its tensor in each layer that it holds."""
    shape, shard = weight.shape, np.empty(like.sharding.shard_shape(like.shape), like.dtype)
    layers = np.moveaxis(shard, LAYER_AXIS, 0) if weight.layers else shard[None]
    index = without_layer_axis(index) if weight.layers else index
    wanted = [range(n)[at] for n, at in zip(shape, index, strict=True)]
    for theirs, layer in zip(tensors, layers, strict=True):
        # Of each flattened group, only the first axis can be cut in the file.
        in_file, sizes, after = [], list[int](), []
        for first, *others in theirs.groups:
            inner = math.prod(shape[axis] for axis in others)
            in_file.append(slice(wanted[first].start * inner, wanted[first].stop * inner))
            sizes += [-1 if not sizes else len(wanted[first]), *(shape[axis] for axis in others)]
            after += [slice(None), *(slice(wanted[a].start, wanted[a].stop) for a in others)]
        values = stored[theirs.name][tuple(in_file)].reshape(sizes)[tuple(after)]
        # Here a tensor still has the name that it is stored by.
        if not _is_finite(values):
            raise not_finite(folder.name, theirs.name)
        layer.transpose(theirs.order)[...] = values
    return shard


def _is_finite(values: np.ndarray) -> bool:
    if values.dtype.name == "bfloat16":  # NumPy would look at these one by one.
        return int((values.view(np.uint16) & 0x7FFF).max(initial=0)) < 0x7F80  # Infinity's bits.
    return bool(np.isfinite(values).all())
