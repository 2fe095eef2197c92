"""Reads safetensors straight into shards.

A host reads only the rows that its devices hold, a few pieces at a time. A bucket's files are read
by byte ranges, and never copied. From the hub, every host first downloads all of the files.
"""

import contextlib
import functools
import math
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import safetensors

from maxtext.checkpoints.finite import not_finite
from maxtext.checkpoints.huggingface import ranges
from maxtext.checkpoints.huggingface.folder import INDEX, Folder
from maxtext.checkpoints.huggingface.ranges import DTYPES
from maxtext.checkpoints.huggingface.tensors import Tensor, tensor
from maxtext.errors import UserError, shorten
from maxtext.io import storage
from maxtext.models import params
from maxtext.models.family import HuggingFaceFormat
from maxtext.models.weights import LAYER_AXIS, Tree, Weight, without_layer_axis

_PIECE_ELEMENTS = 2**23
_REQUESTS = 16  # Open at once to a bucket, each for one piece.
Block = tuple[range, ...]  # A part of one layer's weight: a range of each of our axes.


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
        is_remote = storage.is_remote(folder.name)
        readers = ThreadPoolExecutor(_REQUESTS if is_remote else 1, "weights")
        cleanup.callback(readers.shutdown, cancel_futures=True)
        for path, like in params.flatten(abstract).items():
            weight, own = declared[path], tensors[path]
            read = functools.partial(_read_weight, folder, stored, own, weight, readers)
            by_rows = _sharded_by_rows(like, weight, own[0]) if is_remote else None
            arrays[path] = _resharded(read(by_rows), like.sharding) if by_rows else read(like)
    return params.unflatten(arrays)


def stored_dtypes(folder: Folder) -> set[str]:
    """Returns the format's names for the types of the weights, from the files' headers."""
    with contextlib.ExitStack() as cleanup:
        stored = _open(folder, cleanup)
        return {x.get_dtype() for name, x in stored.items() if not name.endswith(".inv_freq")}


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
            if storage.is_remote(path):
                stored |= ranges.read_header(path)
                continue
            opened = cleanup.enter_context(safetensors.safe_open(path, "numpy"))
        except (safetensors.SafetensorError, ValueError, OSError) as error:
            if isinstance(error, OSError) and storage.is_remote(path):
                raise  # That is the bucket's failure, and not the file's.
            raise UserError(f"{path} is damaged ({error}); download it again") from None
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
    if may_be_a_copy and ranges.are_equal(stored[head], stored[table]):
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


def _sharded_by_rows(like: Any, weight: Weight, theirs: Tensor) -> Any:
    """Returns `like`, cut along the stored rows instead; None if that would save no reading.

    A request takes whole rows, so processes that hold columns or copies would each fetch the whole
    tensor. They fetch their own rows instead, and their devices then exchange them.
    """
    if jax.process_count() == 1:
        return None
    mesh, axis = like.sharding.mesh, theirs.groups[0][0]
    axis += bool(weight.layers) and axis >= LAYER_AXIS
    given = [*like.sharding.spec, *[None] * like.ndim][: like.ndim]
    spec = [[] if x is None else [x] if isinstance(x, str) else list(x) for x in given]
    before = math.prod(mesh.shape[name] for name in spec[axis])
    rows = like.shape[axis] // before
    for name, size in mesh.shape.items():
        if name not in spec[axis] and size > 1 and rows % size == 0:
            spec = [[other for other in names if other != name] for names in spec]
            spec[axis].append(name)
            rows //= size
    if rows * before == like.shape[axis]:
        return None
    sharding = jax.NamedSharding(mesh, jax.P(*(tuple(names) or None for names in spec)))
    return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding)


def _resharded(array: jax.Array, sharding: Any) -> jax.Array:
    return jax.block_until_ready(jax.jit(_identity, out_shardings=sharding)(array))


def _identity(array: jax.Array) -> jax.Array:
    return array


def _read_weight(
    folder: Folder,
    stored: dict[str, Any],
    tensors: list[Tensor],
    weight: Weight,
    readers: Executor,
    like: Any,
) -> jax.Array:
    """Returns a weight from its tensor in each layer. Rows that shards share are read once."""

    def block_at(index: Any) -> Block:
        index = without_layer_axis(index) if weight.layers else index
        return tuple(range(n)[at] for n, at in zip(weight.shape, index, strict=True))

    blocks = set(map(block_at, like.sharding.addressable_devices_indices_map(like.shape).values()))
    shards = {
        block: np.empty(like.sharding.shard_shape(like.shape), like.dtype) for block in blocks
    }

    def copy(layer: int, piece: Block) -> None:
        values = _values(stored[tensors[layer].name], tensors[layer], piece)
        if not _is_finite(values):  # Here a tensor still has the name that it is stored by.
            raise not_finite(folder.name, tensors[layer].name)
        for block, shard in shards.items():
            common = _overlap(block, piece)
            if all(common):
                target = np.moveaxis(shard, LAYER_AXIS, 0)[layer] if weight.layers else shard
                target[_within(common, block)] = values[_within(common, piece)]

    pieces = list(_pieces(list(blocks), tensors[0]))
    work = [(layer, piece) for layer in range(len(tensors)) for piece in pieces]
    list(readers.map(copy, *zip(*work, strict=True)))
    return jax.make_array_from_callback(like.shape, like.sharding, lambda at: shards[block_at(at)])


def _pieces(blocks: Sequence[Block], theirs: Tensor) -> Iterator[Block]:
    """Yields blocks of a bounded size that cover these, and of which no two share a stored row."""
    axis, shape = theirs.groups[0][0], theirs.our_shape
    step = max(1, _PIECE_ELEMENTS * shape[axis] // math.prod(shape))
    for rows in {block[axis] for block in blocks}:
        columns = zip(*(block for block in blocks if block[axis] == rows), strict=True)
        box = [range(min(r.start for r in own), max(r.stop for r in own)) for own in columns]
        for start in rows[::step]:
            yield *box[:axis], range(start, min(start + step, rows.stop)), *box[axis + 1 :]


def _overlap(one: Block, other: Block) -> Block:
    pairs = zip(one, other, strict=True)
    return tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)


def _within(inner: Block, outer: Block) -> tuple[slice, ...]:
    pairs = zip(inner, outer, strict=True)
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in pairs)


def _values(stored: Any, theirs: Tensor, wanted: Block) -> np.ndarray:
    """Returns a block of a stored tensor, with our axes."""
    # Of each flattened group, only the first axis can be cut in the file.
    shape, in_file, sizes, after = theirs.our_shape, [], list[int](), []
    for first, *others in theirs.groups:
        inner = math.prod(shape[axis] for axis in others)
        in_file.append(slice(wanted[first].start * inner, wanted[first].stop * inner))
        sizes += [len(wanted[first]), *(shape[axis] for axis in others)]
        after += [slice(None), *(slice(wanted[a].start, wanted[a].stop) for a in others)]
    return stored[tuple(in_file)].reshape(sizes)[tuple(after)].transpose(np.argsort(theirs.order))


def _is_finite(values: np.ndarray) -> bool:
    if values.dtype.name == "bfloat16":  # NumPy would look at these one by one.
        return int((values.view(np.uint16) & 0x7FFF).max(initial=0)) < 0x7F80  # Infinity's bits.
    return bool(np.isfinite(values).all())
