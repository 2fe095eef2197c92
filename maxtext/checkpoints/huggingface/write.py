"""Writes a model's weights as transformers computes with them, one file in memory at a time."""

import dataclasses
import json
import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from maxtext.checkpoints.huggingface.folder import INDEX
from maxtext.checkpoints.huggingface.tensors import Tensor, tensor
from maxtext.errors import UserError
from maxtext.io import storage
from maxtext.models import families, params
from maxtext.models.architecture import Architecture
from maxtext.models.family import HuggingFaceFormat, Settings
from maxtext.models.model import Model
from maxtext.models.weights import Role, Tree


def json_bytes(value: Any) -> bytes:
    """Returns the content of a JSON file."""
    return json.dumps(value, indent=2, ensure_ascii=False).encode() + b"\n"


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

    def settings(self, positions: int) -> Settings:
        """Returns the config.json, but for its dtype and special tokens."""
        layout = self.layout
        own = {"architectures": [layout.class_name], "model_type": layout.model_type}
        return own | layout.write_settings(self.architecture, positions)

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

    def weight_files(self, dtype: str, shard_bytes: int) -> dict[str, dict[str, int]]:
        """Returns the safetensors files by name, each with the bytes of its tensors, in order."""
        files: list[dict[str, int]] = [{}]
        for tensors in self._plan().values():
            for theirs in tensors.values():
                size = math.prod(theirs.shape) * jnp.dtype(dtype).itemsize
                if files[-1] and sum(files[-1].values()) + size > shard_bytes:
                    files.append({})
                files[-1][theirs.name] = size
        if len(files) == 1:
            return {"model.safetensors": files[0]}
        return {f"model-{i:05}-of-{len(files):05}.safetensors": x for i, x in enumerate(files, 1)}

    def write_weights(self, folder: str, values: Tree, dtype: str, shard_bytes: int) -> None:
        """Writes the safetensors files. Every process must call it, as each holds a part."""
        files, tensors = self.weight_files(dtype, shard_bytes), self.tensors(values)
        for file, sizes in files.items():
            content = {name: _cast(name, x, dtype) for name, x in islice(tensors, len(sizes))}
            write_file(folder, file, safetensors.numpy.save(content, {"format": "pt"}))
        if len(files) > 1:
            total = sum(sum(sizes.values()) for sizes in files.values())
            places = {name: file for file, sizes in files.items() for name in sizes}
            index = {"metadata": {"total_size": total}, "weight_map": places}
            write_file(folder, INDEX, json_bytes(index))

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


def _cast(name: str, x: np.ndarray, dtype: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        cast = x.astype(jnp.dtype(dtype), order="C")
    if not np.isfinite(cast).all():
        raise UserError(
            f"export_dtype={dtype} cannot hold {name}, which reaches {np.abs(x).max():g} and "
            "would become infinite; remove export_dtype"
        )
    return cast


def _on_host(x: jax.Array) -> np.ndarray:
    whole = x if x.is_fully_addressable else jax.device_put(x, jax.P())
    return np.asarray(whole).astype(np.float32)
