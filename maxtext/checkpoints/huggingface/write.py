"""Writes our weights as transformers computes with them, one file in memory at a time."""

import json
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax import traverse_util

from maxtext.checkpoints.huggingface import names
from maxtext.io import storage
from maxtext.models.config import ModelConfig
from maxtext.models.weights import Tree, of_layer


def write_json(folder: str, name: str, value: Any) -> None:
    write_file(folder, name, json.dumps(value, indent=2, ensure_ascii=False).encode() + b"\n")


def write_file(folder: str, name: str, content: bytes) -> None:
    if jax.process_index() == 0:
        storage.write(f"{folder}/{name}", content)


def write_weights(folder: str, config: ModelConfig, params: Tree, dtype: str, limit: int) -> None:
    """Every process must call this, as each holds a part of each weight."""
    sizes = {
        names.tensor(path, layer, x.ndim).name: x.size * jnp.dtype(dtype).itemsize
        for layer, part in jax.eval_shape(lambda p: dict(_parts(config, p)), params).items()
        for path, x in part.items()
        if "/lora_" not in path
    }
    groups: list[list[str]] = [[]]
    for name, size in sizes.items():
        if groups[-1] and sum(map(sizes.__getitem__, groups[-1])) + size > limit:
            groups.append([])
        groups[-1].append(name)
    tensors, places = _tensors(config, params), dict[str, str]()
    for number, group in enumerate(groups, 1):
        file = f"model-{number:05}-of-{len(groups):05}.safetensors"
        file = file if len(groups) > 1 else "model.safetensors"
        content = {
            name: x.astype(jnp.dtype(dtype), order="C")
            for _, (name, x) in zip(group, tensors, strict=False)
        }
        write_file(folder, file, safetensors.numpy.save(content, {"format": "pt"}))
        places |= dict.fromkeys(content, file)
    if len(groups) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places}
        write_json(folder, "model.safetensors.index.json", index)


def _parts(config: ModelConfig, params: Tree) -> Iterator[tuple[int, dict[str, jax.Array]]]:
    """By path: the weights outside the blocks, as layer -1, and then each block's."""
    ends = traverse_util.flatten_dict(params, sep="/")
    yield -1, {path: ends[path] for path in sorted(ends) if not path.startswith("decoder/layers")}
    for layer in range(config.layers):
        block = traverse_util.flatten_dict(of_layer(params["decoder"], layer), sep="/")
        yield layer, dict(sorted(block.items()))


def _on_host(x: jax.Array) -> np.ndarray:
    whole = x if x.is_fully_addressable else jax.device_put(x, jax.P())
    return np.asarray(whole).astype(np.float32)


def _tensors(config: ModelConfig, params: Tree) -> Iterator[tuple[str, np.ndarray]]:
    block, attention = config.block, config.block.attention
    for layer, part in _parts(config, params):
        for path in (path for path in part if "/lora_" not in path):
            x, (module, _, leaf) = _on_host(part[path]), path.rpartition("/")
            if leaf == "kernel" and f"{module}/lora_a" in part:
                down, up = (_on_host(part[f"{module}/lora_{side}"]) for side in "ab")
                x += block.dense.lora_scale * np.tensordot(down, up, 1)
            if attention.folded_scale and module.endswith(
                "query_norm" if attention.qk_norm else "query"
            ):
                x *= attention.head_size**0.5
            is_rotated = module.removesuffix("_norm").endswith(("/query", "/key"))
            if is_rotated and attention.rope and attention.rope.interleaved:
                x = np.concatenate([x[..., ::2], x[..., 1::2]], -1)
            if module.endswith("decoder_norm") and config.head.normalize:
                x *= block.width**-0.5
            tensor = names.tensor(path, layer, x.ndim)
            yield tensor.name, x.transpose(tensor.order).reshape(tensor.shape(x.shape))
