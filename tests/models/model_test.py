import jax
import numpy as np
import pytest
from flax import traverse_util

from maxtext.configs import loader
from maxtext.data.batch import pack_chains
from maxtext.jobs.builders.model import model_config
from maxtext.models.model import Model
from tests import helpers

TOKENS = np.random.default_rng(0).integers(256, size=33)


@pytest.fixture(autouse=True)
def on_one_device():
    with jax.set_mesh(helpers.mesh()):
        yield


def initial(model):
    return model.initial_params(3, helpers.mesh())


def hidden(model, *chains, keys=None):
    return jax.jit(model.forward)(initial(model), pack_chains([chains], 32), keys).output.hidden[0]


def test_scanned_and_unscanned_start_from_the_same_weights():
    scanned, unscanned = (
        traverse_util.flatten_dict(initial(helpers.model(f"scan_layers={scan}")), sep="/")
        for scan in (True, False)
    )
    assert len(unscanned) > len(scanned)
    for path, expected in scanned.items():
        layers = [unscanned[path.replace("/layers/", f"/layers_{i}/")] for i in range(2)]
        actual = np.stack(layers, 1) if "/layers/" in path else unscanned[path]
        np.testing.assert_array_equal(actual, expected)


def test_initial_values_have_maxtexts_spread():
    model = helpers.model("base_emb_dim=256", "base_mlp_dim=512", "head_dim=64")
    weights = traverse_util.flatten_dict(initial(model), sep="/")
    spreads = {
        "token_embedder/embedding": 1,
        "decoder/logits_dense/kernel": 256**-0.5,
        "decoder/layers/self_attention/query/kernel": (256 * 64) ** -0.5,
        "decoder/layers/self_attention/key/kernel": 256**-0.5,
        "decoder/layers/mlp/wo/kernel": 512**-0.5,
    }
    for path, spread in spreads.items():
        assert float(weights[path].std()) == pytest.approx(spread, rel=0.02)
        assert abs(weights[path].mean()) < 0.02 * spread
        is_truncated = abs(weights[path]).max() < 2.3 * spread
        assert is_truncated == ("mlp" in path or "logits" in path)
    wi_0, wi_1 = (weights[f"decoder/layers/mlp/wi_{i}/kernel"] for i in range(2))
    for other in wi_0[:, 1], wi_1[:, 0], wi_0[::-1, 0]:
        assert abs(np.corrcoef(wi_0[:, 0].ravel(), other.ravel())[0, 1]) < 0.02


@pytest.mark.parametrize("family", ["", "model_name=gpt3-52k base_num_kv_heads=4"])
def test_packed_documents_equal_separate_ones(family):
    model = helpers.model(*family.split())
    packed = hidden(model, TOKENS[:11], TOKENS[11:])
    np.testing.assert_allclose(packed[:10], hidden(model, TOKENS[:11])[:10], atol=1e-5)
    np.testing.assert_allclose(packed[10:31], hidden(model, TOKENS[11:])[:21], atol=1e-5)


def test_a_window_limits_how_far_a_token_reaches():
    model = helpers.model("attention_type=local_sliding", "sliding_window_size=4")
    changed = np.append(TOKENS[0] + 1, TOKENS[1:])
    moved = np.any(hidden(model, TOKENS) != hidden(model, changed), axis=-1)
    assert np.flatnonzero(moved).tolist() == list(range(7))  # 3 back in each of 2 layers.


def test_dropout_has_one_mask_for_a_row_and_none_without_keys():
    model = helpers.model("dropout_rate=0.5")
    dropped = hidden(model, TOKENS, keys=np.uint32([7])) == 0
    assert 0.25 < dropped.mean() < 0.95
    assert (dropped == dropped[0]).all()
    assert hidden(model, TOKENS).all()


@pytest.mark.parametrize(
    ("arguments", "parameters"),
    [  # As their makers publish them.
        ("model_name=llama2-7b", 6_738_415_616),
        ("model_name=llama3.1-8b", 8_030_261_248),
        ("model_name=llama3.1-70b", 70_553_706_496),
        ("model_name=qwen3-0.6b", 596_049_920),
        ("model_name=qwen3-8b", 8_190_735_360),
        ("model_name=gpt3-52k", 52_464),
    ],
)
def test_model_files_have_the_right_size(arguments, parameters):
    model = Model(model_config(loader.load([arguments]).config))
    leaves = jax.tree.leaves(model.abstract_params(helpers.mesh()))
    assert sum(leaf.size for leaf in leaves) == parameters


@pytest.mark.parametrize(
    ("scale", "sizes"), [(2, (32, 128, 8, 2)), (4, (64, 128, 8, 2)), (8, (64, 128, 8, 4))]
)
def test_global_parameter_scale(scale, sizes):
    config = helpers.model(f"global_parameter_scale={scale}").config
    (block,) = config.decoder.groups[0].cycle
    assert (
        config.width,
        block.feed_forward.hidden_width,
        block.mixer.heads,
        config.layers,
    ) == sizes
