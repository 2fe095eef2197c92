"""A Hugging Face folder in a bucket is read by ranges: each byte once, in pieces, with no copy."""

import tempfile

import jax
import numpy as np
import pytest

from maxtext.checkpoints.huggingface import read
from maxtext.errors import UserError
from tests import huggingface as hf

WEIGHTS = "model.safetensors"


def loaded(path, *keys):
    return hf.on_weights(path, lambda _, params: jax.device_get(params), *keys)


@pytest.mark.parametrize(
    ("source", "keys"),
    [
        (hf.LLAMA, []),
        (hf.LLAMA, ["ici_data_parallelism=2", "ici_tensor_parallelism=2", "scan_layers=False"]),
        (hf.QWEN3, ["ici_tensor_parallelism=2", "weight_dtype=bfloat16"]),
        (hf.FAMILIES["qwen3_moe"], ["ici_expert_parallelism=2", "ici_tensor_parallelism=2"]),
    ],
)
def test_weights_equal_those_from_a_disk(source, keys, strict_bucket, monkeypatch):
    expected = loaded(source, *keys)
    strict_bucket.upload(source)
    strict_bucket.log()
    monkeypatch.setattr(read, "_PIECE_ELEMENTS", 1024)
    monkeypatch.delattr(tempfile, "NamedTemporaryFile")
    jax.tree.map(np.testing.assert_array_equal, loaded(strict_bucket.root, *keys), expected)
    requests, most_open = strict_bucket.log()
    sizes = [
        request.size for request in requests if (request.name, request.status) == (WEIGHTS, 206)
    ]
    content = (source / WEIGHTS).read_bytes()
    header = 8 + int.from_bytes(content[:8], "little")
    assert len(content) <= sum(sizes) <= len(content) + header  # A tied head is looked for too.
    assert max(sizes) <= max(header, 4 * 1024) and most_open <= read.REQUESTS


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[:-1],
        lambda content: content + b"x",
        lambda content: content[:5],
        lambda content: b"",
        lambda content: b"\xff" * 8 + content[8:],
        lambda content: content.replace(b'"shape":[', b'"shape":{', 1),
        lambda content: content.replace(b"data_offsets", b"data_offsetz", 1),
        lambda content: content.replace(b"[0,", b"[4,", 1),
    ],
)
def test_a_damaged_file_is_refused(damage, strict_bucket):
    for path in hf.LLAMA.iterdir():
        content = path.read_bytes()
        strict_bucket.put(path.name, damage(content) if path.name == WEIGHTS else content)
    with pytest.raises(UserError, match=r"model.safetensors is damaged \(.*download it again"):
        loaded(strict_bucket.root)


def test_a_nan_is_named(strict_bucket, tmp_path):
    name = "model.layers.1.mlp.up_proj.weight"

    def spoil(tensors):
        tensors[name] = np.where(np.arange(tensors[name].shape[1]) == 3, np.nan, tensors[name])

    strict_bucket.upload(hf.with_tensors(hf.LLAMA, tmp_path / "model", spoil))
    with pytest.raises(UserError, match=f"{name} holds NaN"):
        loaded(strict_bucket.root)
