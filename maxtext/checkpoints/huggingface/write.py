"""Writes a model's weights as transformers computes with them, one file in memory at a time."""

import dataclasses
import json
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from maxtext.checkpoints.huggingface.tensors import Tensor, tensor
from maxtext.errors import UserError
from maxtext.io import storage
from maxtext.models import families, params
from maxtext.models.architecture import Architecture
from maxtext.models.family import HuggingFaceFormat, Settings
from maxtext.models.model import Model
from maxtext.models.weights import Role, Tree


def write_json(folder: str, name: str, value: Any) -> None:
    """Writes a JSON file, from process 0."""
    write_file(folder, name, json.dumps(value, indent=2, ensure_ascii=False).encode() + b"\n")


def write_file(folder: str, name: str, content: bytes) -> None:
    """Writes a file, from process 0."""
    if jax.process_index() == 0:
        storage.write(f"{folder}/{name}", content)


@dataclasses.dataclass(frozen=True)
class Exporter:
    """Turns a model into transformers' settings and tensors. LoRA's adapters are merged in."""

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

    def settings(self, dtype: str, positions: int) -> Settings:
        """Returns the config.json, but for its special tokens."""
        layout = self.layout
        own = {"architectures": [layout.class_name], "model_type": layout.model_type}
        return own | layout.write_settings(self.architecture, positions) | {"torch_dtype": dtype}

    def tensors(self, values: Tree) -> Iterator[tuple[str, np.ndarray]]:
        """Yields each tensor's name and float32 values. Every process must take them all."""
        stacking, layout = self.model.stacking, self.layout
        for layer, tensors in self._plan().items():
            if layer is None:
                arrays = params.flatten(stacking.without_blocks(values))
            else:
                arrays = params.flatten(stacking.block_params(values, layer))
            for name, theirs in tensors.items():
                x = layout.export_weight(self.architecture, name, self._merged(arrays, name))
                yield theirs.name, x.transpose(theirs.order).reshape(theirs.shape)

    def write_weights(self, folder: str, values: Tree, dtype: str, shard_bytes: int) -> None:
        """Writes the safetensors files. Every process must call it, as each holds a part."""
        sizes = {
            theirs.name: math.prod(theirs.shape) * jnp.dtype(dtype).itemsize
            for tensors in self._plan().values()
            for theirs in tensors.values()
        }
        files: list[list[str]] = [[]]
        for name, size in sizes.items():
            if files[-1] and sum(sizes[other] for other in files[-1]) + size > shard_bytes:
                files.append([])
            files[-1].append(name)
        tensors, places = self.tensors(values), dict[str, str]()
        for number, names in enumerate(files, 1):
            file = f"model-{number:05}-of-{len(files):05}.safetensors"
            file = file if len(files) > 1 else "model.safetensors"
            taken = (next(tensors) for _ in names)
            content = {name: x.astype(jnp.dtype(dtype), order="C") for name, x in taken}
            write_file(folder, file, safetensors.numpy.save(content, {"format": "pt"}))
            places |= dict.fromkeys(content, file)
        if len(files) > 1:
            index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places}
            write_json(folder, "model.safetensors.index.json", index)

    def _plan(self) -> dict[int | None, dict[str, Tensor]]:
        """Returns the tensors by our names: those outside the blocks, and then each layer's."""
        layout, layers = self.layout, [None, *range(self.model.config.layers)]
        plan: dict[int | None, dict[str, Tensor]] = {layer: {} for layer in layers}
        for path, weight in sorted(params.flatten(self.model.weights).items()):
            if weight.role is not Role.ADAPTER:
                at = self.model.stacking.locate(path)
                name = at.name if at else path
                for layer in at.layers if at else [None]:
                    plan[layer][name] = tensor(layout, name, layer, weight)
        return plan

    def _merged(self, arrays: params.Leaves, name: str) -> np.ndarray:
        x = _on_host(arrays[name])
        if adapter := params.adapter_of(name, arrays):
            down, up = map(_on_host, adapter)
            x += self.model.config.options.lora_scale * np.tensordot(down, up, 1)
        return x


def _on_host(x: jax.Array) -> np.ndarray:
    whole = x if x.is_fully_addressable else jax.device_put(x, jax.P())
    return np.asarray(whole).astype(np.float32)
