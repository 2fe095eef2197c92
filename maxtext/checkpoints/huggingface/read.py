"""Reads safetensors straight into shards: a host reads only what its devices hold."""

import contextlib
import functools
import math
import os
import re
from typing import Any

import jax
import numpy as np
import safetensors
from flax import traverse_util

from maxtext.checkpoints.huggingface import names
from maxtext.checkpoints.huggingface.folder import Folder
from maxtext.errors import UserError, shorten
from maxtext.io import storage
from maxtext.models.weights import LAYER_AXIS, Tree, without_layer_axis

_DTYPES = "F32", "BF16", "F16", "F64"
_TIED_HEAD = "lm_head.weight"


def read_weights(folder: Folder, abstract: Tree) -> Tree:
    with contextlib.ExitStack() as cleanup:
        stored = _open(folder, cleanup)
        leaves = traverse_util.flatten_dict(abstract, sep="/")
        parts = {path: _tensors(path, leaf.shape) for path, leaf in leaves.items()}
        shapes = {
            tensor.name: tensor.shape(_of_one_layer(path, leaves[path].shape))
            for path, tensors in parts.items()
            for tensor in tensors
        }
        _require_fit(folder, stored, shapes)
        arrays = {
            path: jax.make_array_from_callback(
                leaf.shape,
                leaf.sharding,
                functools.partial(_shard, stored, path, parts[path], leaf),
            )
            for path, leaf in leaves.items()
        }
    return traverse_util.unflatten_dict(arrays, sep="/")


def _open(folder: Folder, cleanup: contextlib.ExitStack) -> dict[str, Any]:
    """Each tensor by name, to be sliced. Nothing but headers is read yet."""
    listed = folder.read_json("model.safetensors.index.json").get("weight_map")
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


def _of_one_layer(path: str, values: tuple) -> tuple:
    return without_layer_axis(values) if "/layers/" in path else values


def _tensors(path: str, shape: tuple[int, ...]) -> list[names.Tensor]:
    named = re.search(r"/layers_(\d+)/", path)
    layers = range(shape[LAYER_AXIS]) if "/layers/" in path else [int(named[1]) if named else 0]
    return [names.tensor(path, layer, len(_of_one_layer(path, shape))) for layer in layers]


def _require_fit(folder: Folder, stored: dict[str, Any], shapes: dict[str, list[int]]) -> None:
    found = {name: x.get_shape() for name, x in stored.items() if not name.endswith(".inv_freq")}
    table = "model.embed_tokens.weight"
    twice = _TIED_HEAD not in shapes and found.get(_TIED_HEAD) == found.get(table, "absent")
    if twice and np.array_equal(stored[_TIED_HEAD][:1], stored[table][:1]):
        del found[_TIED_HEAD]
    for name in sorted(found | shapes):
        there, here = found.get(name, "absent"), shapes.get(name, "absent")
        if there != here:
            raise UserError(
                f"load_parameters_path: {folder.name} does not fit this run: {name} is {there} in "
                f"its files and {here} here. Remove your model keys, or mend config.json"
            )
        if (dtype := stored[name].get_dtype()) not in _DTYPES:
            raise UserError(
                f"{folder.name}: {name} is {dtype}; quantised weights are not supported"
            )


def _shard(
    stored: dict[str, Any], path: str, tensors: list[names.Tensor], leaf: Any, index: Any
) -> np.ndarray:
    shape = _of_one_layer(path, leaf.shape)
    wanted = [range(n)[at] for n, at in zip(shape, _of_one_layer(path, index), strict=True)]
    shard = np.empty(leaf.sharding.shard_shape(leaf.shape), leaf.dtype)
    layers = np.moveaxis(shard, LAYER_AXIS, 0) if "/layers/" in path else shard[None]
    for tensor, layer in zip(tensors, layers, strict=True):
        # Of each flattened group, only the first axis can be cut in the file.
        in_file, sizes, after = [], list[int](), []
        for first, *others in tensor.groups:
            inner = math.prod(shape[axis] for axis in others)
            in_file.append(slice(wanted[first].start * inner, wanted[first].stop * inner))
            sizes += [-1 if not sizes else len(wanted[first]), *(shape[axis] for axis in others)]
            after += [slice(None), *(slice(wanted[a].start, wanted[a].stop) for a in others)]
        values = stored[tensor.name][tuple(in_file)].reshape(sizes)[tuple(after)]
        layer.transpose(tensor.order)[...] = values
    return shard
