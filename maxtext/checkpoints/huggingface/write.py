"""Exports a model's weights as safetensors for transformers, with one file in memory at a time."""

import dataclasses
import json
import math
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from maxtext.checkpoints.huggingface.copying import copy_into
from maxtext.checkpoints.huggingface.folder import INDEX
from maxtext.checkpoints.huggingface.tensors import Tensor, exported
from maxtext.errors import UserError
from maxtext.io import storage
from maxtext.models import families, params
from maxtext.models.architecture import Architecture
from maxtext.models.family import HuggingFaceFormat, Settings
from maxtext.models.layers.quantized import SCALE, Quantized, input_axes
from maxtext.models.model import Model
from maxtext.models.weights import Role, Tree, Weight

Parts = dict[str, Tensor]  # The weights that share a tensor, by our names. Most have one alone.


def json_bytes(value: Any) -> bytes:
    """Returns the content of a JSON file."""
    return json.dumps(value, indent=2, ensure_ascii=False).encode() + b"\n"


def write_file(folder: str, name: str, content: bytes) -> None:
    """Writes a file, from process 0."""
    if jax.process_index() == 0:
        storage.write(f"{folder}/{name}", content)


@dataclasses.dataclass(frozen=True)
class Exporter:
    """Turns a model into transformers' settings and tensors.

    LoRA's adapters are merged in, and QLoRA's matrices are the floats that they stand for.
    """

    model: Model
    architecture: Architecture

    @property
    def layout(self) -> HuggingFaceFormat:
        """The format that the model takes. Raises UserError if its family has none."""
        name = self.architecture.decoder_block
        family = families.get(name)
        if family.exported_as:
            family = families.get(family.exported_as(self.architecture))
        if not family.huggingface:
            raise UserError(
                f"decoder_block={name} cannot be exported: it has no Hugging Face format"
            )
        return family.huggingface

    def settings(self, positions: int) -> Settings:
        """Returns the config.json, but for its dtype and special tokens."""
        layout = self.layout
        own = {"architectures": [layout.class_name], "model_type": layout.model_type}
        return own | layout.write_settings(self.architecture, positions)

    def tensors(
        self, values: Tree, dtype: str = "float32", rounded_only: bool = False
    ) -> Iterator[tuple[str, np.ndarray]]:
        """Yields each tensor's name and values. Every process must take them all.

        A few small weights are float32 whatever the dtype. `rounded_only` leaves those out.

        Raises:
          UserError: if the dtype cannot hold a value.
        """
        stacking = self.model.stacking
        for layer, tensors in self._plan().items():
            if layer is None:
                arrays = params.flatten(stacking.without_blocks(values))
            else:
                arrays = params.flatten(stacking.block_params(values, layer))
            for parts in tensors:
                first = next(iter(parts.values()))
                if not (rounded_only and first.weight.keeps_float32):
                    for expert, name in enumerate(first.names):
                        yield name, self._assembled(arrays, parts, expert, _dtype(first, dtype))

    def weight_files(self, dtype: str, shard_bytes: int) -> dict[str, dict[str, int]]:
        """Returns the safetensors files by name, each with the bytes of its tensors, in order."""
        files, used = [dict[str, int]()], 0
        for first, *_ in (parts.values() for own in self._plan().values() for parts in own):
            size = math.prod(first.shape) * _dtype(first, dtype).itemsize
            for name in first.names:
                if used and used + size > shard_bytes:
                    files, used = [*files, {}], 0
                files[-1][name], used = size, used + size
        if len(files) == 1:
            return {"model.safetensors": files[0]}
        return {f"model-{i:05}-of-{len(files):05}.safetensors": x for i, x in enumerate(files, 1)}

    def write_weights(self, folder: str, values: Tree, dtype: str, shard_bytes: int) -> None:
        """Writes the safetensors files. Every process must call it, as each holds a part."""
        files, tensors = self.weight_files(dtype, shard_bytes), self.tensors(values, dtype)
        for file, sizes in files.items():
            _write_tensors(f"{folder}/{file}", islice(tensors, len(sizes)))
        if len(files) > 1:
            total = sum(sum(sizes.values()) for sizes in files.values())
            places = {name: file for file, sizes in files.items() for name in sizes}
            index = {"metadata": {"total_size": total}, "weight_map": places}
            write_file(folder, INDEX, json_bytes(index))

    def _plan(self) -> dict[int | None, list[Parts]]:
        """Returns the tensors outside the blocks, and then each layer's."""
        layout, layers = self.layout, [None, *range(self.model.config.layers)]
        plan: dict[int | None, dict[str, Parts]] = {layer: {} for layer in layers}
        for path, weight in sorted(params.flatten(self.model.unquantized.weights).items()):
            if weight.role is not Role.ADAPTER:
                at = self.model.stacking.locate(path)
                name = at.name if at else path
                for layer in at.layers if at else [None]:
                    theirs = exported(layout, name, layer, weight)
                    plan[layer].setdefault(theirs.stored.name, {})[name] = theirs
        return {layer: list(tensors.values()) for layer, tensors in plan.items()}

    def _assembled(
        self, arrays: params.Leaves, parts: Parts, expert: int, dtype: np.dtype
    ) -> np.ndarray:
        """Returns a tensor made of its parts: this expert's, if each has its own."""
        first = next(iter(parts.values()))
        assert len(parts) == first.stored.parts, f"{first.stored.name} lacks a part"
        whole = np.empty(first.shape, dtype)
        # Experts come to the host one at a time, as all of one layer's can be tens of gigabytes.
        is_fused = first.experts and not first.is_per_expert
        for own, target in enumerate(whole) if is_fused else [(expert, whole)]:
            for name, theirs in parts.items():
                x = self._merged(arrays, name, theirs.weight, own if theirs.experts else None)
                x = self.layout.export_weight(self.architecture, name, x)
                x = x.transpose([0] * bool(theirs.experts) + theirs.order)
                place = target[theirs.index(tuple(map(range, theirs.weight.shape)))]
                place[...] = cast(theirs.name_of(own), x, dtype).reshape(place.shape)
        return whole

    def _merged(
        self, arrays: params.Leaves, name: str, weight: Weight, expert: int | None
    ) -> np.ndarray:
        """Returns a weight with its adapter added: all of it, or one expert's with an axis of 1."""

        def own(x: jax.Array) -> jax.Array:
            return x if expert is None else _take_expert(x, np.array([expert]))

        matrix = own(arrays[name])
        if name + SCALE in arrays:
            matrix = _widened(Quantized(matrix, own(arrays[name + SCALE]), input_axes(weight)[-1]))
        x = on_host(matrix)
        if adapter := params.adapter_of(name, arrays):
            down, up = (on_host(own(half)) for half in adapter)
            change = np.tensordot(down, up, 1) if name.endswith("/kernel") else down @ up
            x += self.model.config.options.lora_scale * change
        return x


def _write_tensors(path: str, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
    """Writes a safetensors file from process 0. The others take the tensors, and keep none."""
    content = {name: x for name, x in tensors if jax.process_index() == 0}
    if content:
        storage.write(path, safetensors.numpy.save(content, {"format": "pt"}))


def _dtype(tensor: Tensor, wanted: str) -> np.dtype:
    return jnp.dtype("float32" if tensor.weight.keeps_float32 else wanted)


def cast(name: str, x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Returns a tensor in the dtype. Raises UserError if that cannot hold its values."""
    with np.errstate(over="ignore"):
        copy_into(result := np.empty(x.shape, dtype), x)
    if dtype != x.dtype and not np.isfinite(result).all():
        raise UserError(
            f"export_dtype={dtype} cannot hold {name}, which reaches {np.abs(x).max():g} and "
            "would become infinite; remove export_dtype"
        )
    return result


@jax.jit
def _take_expert(x: jax.Array, index: np.ndarray) -> jax.Array:
    # For a slice of a sharded axis, XLA would first give every device all of the experts.
    return x.at[index].get(mode="promise_in_bounds")


@jax.jit
def _widened(matrix: Quantized) -> jax.Array:
    return matrix.widened(jnp.float32)


def on_host(x: jax.Array) -> np.ndarray:
    """Returns all of an array, in float32. Every process must call it."""
    whole = x if x.is_fully_addressable else jax.device_put(x, jax.P())
    return np.asarray(whole).astype(np.float32)
