"""Reads safetensors straight into shards.

A host reads only the experts and the rows that its devices hold, a few pieces at a time. A bucket's
files are read by byte ranges, and never copied. From the hub, every host first downloads them all.
"""

import functools
import itertools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from maxtext.checkpoints.finite import not_finite
from maxtext.checkpoints.huggingface import ranges
from maxtext.checkpoints.huggingface.contents import REQUESTS, WIDENED
from maxtext.checkpoints.huggingface.copying import copy_into
from maxtext.checkpoints.huggingface.ranges import FLOATS, Readable
from maxtext.checkpoints.huggingface.tensors import Finder, Tensor, prefixes, renamed, usual_name
from maxtext.errors import UserError
from maxtext.io import storage
from maxtext.models import params
from maxtext.models.family import HuggingFaceFormat
from maxtext.models.weights import LAYER_AXIS, Tree, without_layer_axis

_PIECE_ELEMENTS = 2**23
_LOCAL_THREADS = 8  # Widening and transposing take longer than reading a disk.
Block = tuple[range, ...]  # A part of one layer's weight: a range of each of our axes.
Tensors = Mapping[str, Readable]  # By their names in the files.


def read_weights(
    source: str,
    stored: Tensors,
    layout: HuggingFaceFormat,
    weights: Tree,
    abstract: Tree,
    stacking: params.Stacking,
) -> Tree:
    """Returns an array for each `Weight`, with the dtype and sharding that `abstract` gives it.

    `source` is the path of the folder that holds `stored`, or its name on the hub.
    """
    finder, tensors, arrays = Finder(layout, stored), {}, {}
    for path, weight in params.flatten(weights).items():
        at = stacking.locate(path)
        name, layers = (at.name, at.layers) if at else (path, (None,))
        tensors[path] = [finder.find(name, layer, weight) for layer in layers]
    shapes: dict[str, list[int]] = {}
    for theirs in itertools.chain(*tensors.values()):
        shapes |= dict.fromkeys(theirs.names, theirs.shape)
    _require_fit(source, layout, stored, shapes)
    is_remote = storage.is_remote(source)
    threads = REQUESTS if is_remote else min(_LOCAL_THREADS, os.cpu_count() or 1)
    readers = ThreadPoolExecutor(threads, "weights")
    try:
        for path, like in params.flatten(abstract).items():
            read = functools.partial(_read_weight, source, stored, tensors[path], readers)
            by_rows = _sharded_by_rows(like, tensors[path][0]) if is_remote else None
            arrays[path] = _resharded(read(by_rows), like.sharding) if by_rows else read(like)
    finally:
        readers.shutdown(cancel_futures=True)
    return params.unflatten(arrays)


def _require_fit(
    source: str, layout: HuggingFaceFormat, stored: Tensors, shapes: dict[str, list[int]]
) -> None:
    """Raises UserError unless the files hold exactly the tensors of `shapes`, in types we read."""
    # A tensor with no elements is no weight: transformers saves such for "0 shared experts".
    found = {name: x.shape for name, x in stored.items() if all(x.shape) or name in shapes}
    chosen = prefixes(layout, stored)
    for name, x in stored.items():
        if x.dtype not in FLOATS and x.dtype not in WIDENED:
            raise UserError(
                f"{source}: {name} is {x.dtype}. Quantised weights are read only as fp8 or mxfp4, "
                "with the quantization_config that says so in config.json"
            )
    # Some folders store a tied head as a second copy of the embedding.
    head, table = (renamed(usual_name(layout, x), chosen) for x in (params.HEAD, params.EMBEDDING))
    may_be_a_copy = head not in shapes and found.get(head) == shapes.get(table) == found.get(table)
    if may_be_a_copy and head in found and ranges.are_equal(stored[head], stored[table]):
        del found[head]
    if misfits := [name for name in found | shapes if found.get(name) != shapes.get(name)]:
        name = min(misfits)
        raise UserError(
            f"load_parameters_path: {source} does not fit this run: {name} is "
            f"{found.get(name, 'absent')} in its files and {shapes.get(name, 'absent')} here. "
            "Remove your model keys, or mend config.json"
        )


def _sharded_by_rows(like: Any, theirs: Tensor) -> Any:
    """Returns `like`, cut along the experts and stored rows instead; None if that saves no reading.

    A request takes whole rows, so processes that hold columns or copies would each fetch the whole
    tensor. They fetch their own rows instead, and their devices then exchange them.
    """
    if jax.process_count() == 1:
        return None
    mesh, cheap = like.sharding.mesh, [0] * bool(theirs.experts) + theirs.groups[0][:1]
    cheap = [axis + (bool(theirs.weight.layers) and axis >= LAYER_AXIS) for axis in cheap]
    given = [*like.sharding.spec, *[None] * like.ndim][: like.ndim]
    spec = before = [[] if x is None else [x] if isinstance(x, str) else list(x) for x in given]
    for axis, (name, size) in itertools.product(cheap, mesh.shape.items()):
        rows = like.shape[axis] // math.prod(mesh.shape[own] for own in spec[axis])
        if size > 1 and rows % size == 0 and not any(name in spec[own] for own in cheap):
            spec = [[other for other in names if other != name] for names in spec]
            spec[axis].append(name)
    if spec == before:
        return None
    sharding = jax.NamedSharding(mesh, jax.P(*(tuple(names) or None for names in spec)))
    return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding)


def _resharded(array: jax.Array, sharding: Any) -> jax.Array:
    return jax.block_until_ready(jax.jit(_identity, out_shardings=sharding)(array))


def _identity(array: jax.Array) -> jax.Array:
    return array


def _read_weight(
    source: str, stored: Tensors, tensors: list[Tensor], readers: Executor, like: Any
) -> jax.Array:
    """Returns a weight from its tensors in each layer. Rows that shards share are read once."""
    weight = tensors[0].weight

    def place_of(index: Any) -> tuple[range, Block]:
        """Returns a shard's layers, which only a pipeline splits, and its block of each."""
        box = tuple(range(n)[at] for n, at in zip(like.shape, index, strict=True))
        return (box[LAYER_AXIS], without_layer_axis(box)) if weight.layers else (range(1), box)

    places = set(map(place_of, like.sharding.addressable_devices_indices_map(like.shape).values()))
    shards = {at: np.empty(like.sharding.shard_shape(like.shape), like.dtype) for at in places}

    def copy(layer: int, piece: Block) -> None:
        name = tensors[layer].name_of(piece[0].start)
        values = _values(stored[name], tensors[layer], piece)
        if not _is_finite(values):  # Here a tensor still has the name that it is stored by.
            raise not_finite(source, name)
        for (layers, block), shard in shards.items():
            common = _overlap(block, piece)
            if layer in layers and all(common):
                by_layer = np.moveaxis(shard, LAYER_AXIS, 0) if weight.layers else shard[None]
                target = by_layer[layers.index(layer)]
                copy_into(target[_within(common, block)], values[_within(common, piece)])

    work = [
        (layer, piece)
        for layer, own in enumerate(tensors)
        for piece in _pieces([block for layers, block in places if layer in layers], own)
    ]
    list(readers.map(copy, *zip(*work, strict=True)))
    return jax.make_array_from_callback(like.shape, like.sharding, lambda at: shards[place_of(at)])


def _pieces(blocks: Sequence[Block], theirs: Tensor) -> Iterator[Block]:
    """Yields blocks of a bounded size that cover these, and of which no two share a stored row.

    Each lies within one expert.
    """
    axis, shape = theirs.groups[0][0], theirs.weight.shape
    row_size = math.prod(theirs.shape[-len(theirs.groups) :]) // shape[axis]
    steps = {axis: max(1, _PIECE_ELEMENTS // row_size)} | ({0: 1} if theirs.experts else {})
    bands: dict[Block, list[Block]] = {}
    for block in blocks:
        bands.setdefault(tuple(block[cut] for cut in steps), []).append(block)
    for band in bands.values():
        columns = zip(*band, strict=True)
        box = [range(min(r.start for r in own), max(r.stop for r in own)) for own in columns]
        yield from itertools.product(*(_cut(x, steps.get(i, len(x))) for i, x in enumerate(box)))


def _cut(whole: range, step: int) -> list[range]:
    return [whole[start : start + step] for start in range(0, len(whole), step)]


def _overlap(one: Block, other: Block) -> Block:
    pairs = zip(one, other, strict=True)
    return tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)


def _within(inner: Block, outer: Block) -> tuple[slice, ...]:
    pairs = zip(inner, outer, strict=True)
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in pairs)


def _values(stored: Readable, theirs: Tensor, wanted: Block) -> np.ndarray:
    """Returns a block of a stored tensor, with our axes."""
    if theirs.experts and not theirs.is_per_expert:
        stored = stored.entry(wanted[0].start)
    shape, sizes, rest = theirs.weight.shape, list[int](), []
    for first, *others in theirs.groups:  # What the file cannot cut is cut afterwards.
        sizes += [len(wanted[first]), *(shape[axis] for axis in others)]
        rest += [slice(None), *(slice(wanted[a].start, wanted[a].stop) for a in others)]
    values = stored.read(*theirs.index(wanted)).reshape(sizes)[tuple(rest)]
    values = values.transpose(np.argsort(theirs.order))
    return values[None] if theirs.experts else values


def _is_finite(values: np.ndarray) -> bool:
    if values.dtype.name == "bfloat16":  # NumPy would look at these one by one.
        return int((values.view(np.uint16) & 0x7FFF).max(initial=0)) < 0x7F80  # Infinity's bits.
    return bool(np.isfinite(values).all())
