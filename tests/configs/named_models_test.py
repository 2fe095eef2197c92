"""A model_name computes what it does in MaxText: see reference/README.md."""

import re
import zlib

import jax
import numpy as np
import pytest
from flax import traverse_util

from maxtext.configs import loader
from maxtext.data.batch import pack_chains
from maxtext.data.loader import to_devices
from maxtext.jobs.builders.model import model_config
from maxtext.models.model import Model
from tests import helpers
from tests.reference_cases import OURS, REFERENCE

EXPECTED = dict(np.load(REFERENCE / "named_models.npz"))
SHRUNK = [
    *("base_emb_dim=40", "base_mlp_dim=72", "base_num_decoder_layers=2", "vocab_size=256"),
    *("base_num_query_heads=4", "head_dim=16", "max_target_length=32", "dtype=float32"),
]
MIXTURE = "base_moe_mlp_dim=72", "num_experts=12"


def weight(path, shape):
    return (np.random.RandomState(zlib.crc32(path.encode())).normal(size=shape) * 0.3).astype("f")


@pytest.mark.parametrize("name", EXPECTED)
def test_a_shrunken_model_gives_maxtexts_logits(name):
    kv_heads = f"base_num_kv_heads={4 if name.startswith('gpt3') else 2}"
    own = MIXTURE if re.match(r"mixtral|qwen3.*-a\d+b", name) else ()
    config = loader.load([f"model_name={name}", *SHRUNK, *own, kv_heads, *OURS]).config
    model, batch = Model(model_config(config)), pack_chains([[np.arange(33) * 37 % 256]], 32)
    with jax.set_mesh(mesh := helpers.mesh()):
        shapes = traverse_util.flatten_dict(model.abstract_params(mesh), sep="/")
        params = {path: weight(path, leaf.shape) for path, leaf in shapes.items()}
        logits = jax.jit(lambda *inputs: helpers.logits(model.output(*inputs)))(
            traverse_util.unflatten_dict(params, sep="/"), to_devices(lambda _: batch, 1, mesh)
        )
    np.testing.assert_allclose(logits[0, :, :8], EXPECTED[name], atol=1e-4, rtol=0)
