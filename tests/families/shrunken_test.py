"""Shrunken, seeded models against MaxText and transformers: see reference/README.md."""

import functools
import json
import re
import shutil
import zlib

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from maxtext.checkpoints.huggingface.write import Exporter
from maxtext.configs import loader, rules
from maxtext.data.batch import pack_chains
from maxtext.errors import UserError
from maxtext.jobs.builders.model import model_config
from maxtext.models import params as paths
from maxtext.models.families import _windows
from maxtext.models.model import Model
from tests import helpers
from tests import huggingface as hf
from tests.reference_cases import load_params

FILES = [
    np.load(hf.ROOT.parent / f"{name}_models.npz") for name in ("windowed", "deepseek", "hybrid")
]
MAXTEXTS = {name: np.concatenate([file[name] for file in FILES]) for name in FILES[0]}
CASES = list(map(json.loads, (hf.ROOT / "settings_cases.jsonl").read_text().splitlines()))
SHRUNK = [
    *("base_emb_dim=40", "base_mlp_dim=72", "vocab_size=256", "base_num_query_heads=4"),
    *("base_num_kv_heads=2", "head_dim=16", "max_target_length=32", "dtype=float32"),
]
GEMMA2 = "model_name=gemma2-2b", "sliding_window_size=4", "base_num_decoder_layers=2"
GEMMA3 = "model_name=gemma3-4b", "sliding_window_size=4", "base_num_decoder_layers=8"
GPT_OSS = "model_name=gpt-oss-20b", "base_mlp_dim=16", "base_moe_mlp_dim=16", "num_experts=4"


@pytest.fixture
def one_device():
    with jax.set_mesh(helpers.mesh()):
        yield


def weights_by_name(model):
    """Random weights that depend on their paths and shapes, and so test the parameter tree."""
    leaves = paths.flatten(model.abstract_params(helpers.mesh()))
    seeded = {path: np.random.RandomState(zlib.crc32(path.encode())) for path in leaves}
    values = {path: seeded[path].normal(size=x.shape) * 0.3 for path, x in leaves.items()}
    return jax.device_put(paths.unflatten({k: x.astype("f") for k, x in values.items()}), jax.P())


def tokens(model):
    return np.arange(33) * 37 % model.config.vocab_size


def logits(model, params):
    batch = pack_chains([[tokens(model)]], 32)
    return jax.jit(lambda params: helpers.logits(model.output(params, batch)))(params)[0]


def built(*keys):
    config = loader.load(list(keys)).config
    return config, Model(model_config(config))


def from_settings(config, folder):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return built(f"load_parameters_path={folder}", "dtype=float32", "max_target_length=32")


def export(config, model, params, folder):
    exporter = Exporter(model, config)
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(exporter.settings(32)))
    exporter.write_weights(str(folder), params, "float32", 2**30)
    return folder


def maxtexts_cases():
    """The layers that are not scanned compile for longer, and are the same code."""
    return [
        pytest.param(i, id=keys, marks=[pytest.mark.slow] * ("scan_layers=False" in keys))
        for i, keys in enumerate(MAXTEXTS["keys"].tolist())
    ]


@pytest.mark.parametrize("case", maxtexts_cases())
def test_a_shrunken_model_has_maxtexts_parameters_logits_and_flops(case, one_device):
    _, model = built(*SHRUNK, *MAXTEXTS["keys"][case].split(), "tied_head_dtype=bfloat16")
    assert model.parameter_count == MAXTEXTS["parameters"][case]
    found = logits(model, weights_by_name(model))
    np.testing.assert_allclose(found[:, :8], MAXTEXTS["logits"][case], atol=1e-4, rtol=0)
    assert model.flops_per_row(32) == pytest.approx(MAXTEXTS["flops"][case])


EXPORTED = [
    "model_name=gemma-2b base_num_decoder_layers=1 normalize_embedding_logits=False",
    "model_name=gemma-2b base_num_decoder_layers=1 logits_via_embedding=False norm_adds_one=True",
    "model_name=gemma2-2b base_num_decoder_layers=1 sliding_window_size=4 query_pre_attn_scalar=5",
    "model_name=gemma3-27b base_num_decoder_layers=2 sliding_window_size=4 rope_type=yarn "
    "layer_types=[full_attention,sliding_attention] fold_query_scale=True norm_adds_one=True "
    "scale_embedding=True",
    "model_name=gpt-oss-20b base_num_decoder_layers=2 sliding_window_size=4 base_moe_mlp_dim=72 "
    "num_experts=4 rope_interleave=True logits_via_embedding=True",
]


@pytest.mark.parametrize("keys", [*EXPORTED[:-1], helpers.slow(EXPORTED[-1])])
def test_an_export_from_maxtexts_conventions_has_the_same_logits(keys, tmp_path, one_device):
    config, model = built(*SHRUNK, *keys.split())
    params = weights_by_name(model)
    _, *theirs = hf.on_one_device(export(config, model, params, tmp_path / "out"))
    np.testing.assert_allclose(logits(*theirs), logits(model, params), atol=1e-4, rtol=0)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_other_settings_give_the_values_of_transformers(case, tmp_path, one_device):
    config, model = from_settings(case["config"], tmp_path)
    found = jax.nn.log_softmax(logits(model, weights_by_name(model)))
    np.testing.assert_allclose(found[np.arange(32), tokens(model)[1:]], case["logprobs"], atol=1e-4)
    _, again = from_settings(Exporter(model, config).settings(32), tmp_path / "written")
    assert again.config == model.config


@functools.cache
def two_blocks():
    return helpers.model(*GEMMA2).config.decoder.groups[0].cycle


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from("LG"), min_size=1, max_size=7), st.integers(1, 40), st.text("LG"))
def test_groups_make_up_any_layer_types_and_number_them_in_order(cycle, count, rest):
    local, whole = two_blocks()
    blocks = [local if kind == "L" else whole for kind in [*(cycle * 40)[:count], *rest]]
    stacks = paths.Stacking(groups := _windows.groups(blocks)).stacks
    assert [block for group in groups for block in group.cycle * group.repeats] == blocks
    for stack in stacks:
        assert stack.layer_paths == tuple(f"decoder/layers_{i}" for i in stack.layers)
    if not rest:
        assert len(stacks) < 2 * len(cycle)


@pytest.mark.parametrize("keys", [GEMMA2, GEMMA3, (*GEMMA3, "base_num_decoder_layers=2")])
def test_weights_and_moments_convert_between_scanned_and_unscanned(keys, one_device):
    models = [helpers.model(*keys, f"scan_layers={scan}") for scan in (True, False)]
    params = [model.initial_params(0, helpers.mesh()) for model in models]
    states = [paths.leaves_by_path({"params": x, "opt_state": [{"mu": x}]}) for x in params]
    stacking = models[0].stacking
    assert [stacking.is_scanned(state) for state in states] == [True, False]
    for stored, wanted in states, states[::-1]:
        expected = stacking.restack_abstract(wanted, stacking.is_scanned(stored))
        assert {k: x.shape for k, x in expected.items()} == {k: x.shape for k, x in stored.items()}
        jax.tree.map(np.testing.assert_array_equal, stacking.restack(dict(stored), wanted), wanted)
    jax.tree.map(np.testing.assert_array_equal, *map(stacking.without_blocks, params))
    for layer in range(models[0].config.layers):
        blocks = (stacking.block_params(own, layer) for own in params)
        jax.tree.map(np.testing.assert_array_equal, *blocks)


def test_maxtexts_checkpoint_loads_without_its_vision_encoder(tmp_path, one_device):
    """After whole cycles, it also has a remainder that is empty."""
    model = helpers.model(*GEMMA3, "base_num_decoder_layers=6")
    params = weights_by_name(model)
    stored = {"decoder": params["decoder"] | {"layers_remainder": {}}}
    stored["vision_encoder"] = {"embedding": {"kernel": np.ones(3)}}
    ocp.PyTreeCheckpointer().save(tmp_path / "items", {"params": {"params": params | stored}})
    found = load_params(model, tmp_path / "items", helpers.mesh())
    jax.tree.map(np.testing.assert_array_equal, found, params)


@pytest.mark.slow
@pytest.mark.parametrize("keys", [GEMMA2, (*GEMMA3, "base_num_decoder_layers=7")])
def test_a_scanned_run_resumes_unscanned_under_linen(keys, tmp_path):
    keys = *keys, "checkpoint_period=1", "remat_policy=full"
    run, other = helpers.Run(tmp_path).train(*keys), helpers.Run(tmp_path, "other")
    shutil.copytree(run.items(1).parent, other.items(1).parent)
    other.train(*keys, "scan_layers=False", "enable_nnx=False")
    np.testing.assert_allclose(other.values(), run.values()[2:], rtol=2e-5)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["decoder_block=gemma3"], "give a sliding_window_size above 0"),
        ([*GEMMA3, "attention_type=local_sliding"], "remove attention_type"),
        ([*GEMMA2, "layer_types=[full_attention]"], "base_num_decoder_layers=2 makes 4 blocks"),
        ([*GEMMA2, "use_qk_norm=True"], "has no use_qk_norm"),
        ([*GEMMA2, "logits_via_embedding=False"], "MaxText caps only a tied head"),
        (
            ["decoder_block=gemma", "use_post_ffw_norm=True"],
            "would not act in decoder_block=gemma;",
        ),
        (["final_logits_soft_cap=30"], "would not act in decoder_block=llama2"),
        (["sliding_window_size=4"], "a window needs both"),
        ([*GPT_OSS, "base_num_decoder_layers=3"], "are no repeats of 2"),
        ([*GPT_OSS, "mlp_activations=[silu,linear]"], "needs mlp_activations=[sigmoid,linear]"),
    ],
)
def test_keys_that_describe_no_model_are_refused_from_the_keys_alone(keys, message):
    (obstacle,) = rules.obstacles(helpers.config(*keys), rules.Stage.MODEL)
    assert message in obstacle


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("gemma", {"use_bidirectional_attention": True}, "use_bidirectional_attention=True"),
        ("gemma2", {"attention_dropout": 0.1}, "attention_dropout=0.1"),
        ("gemma2", {"sliding_window": None}, "sliding_window=None must be a whole number"),
        ("gemma2", {"layer_types": ["full_attention"]}, "layer_types has 1 entries"),
        ("gemma2", {"layer_types": ["linear_attention"] * 4}, "layer_types='linear_attention'"),
        ("gemma2", {"final_logit_softcapping": 0}, "final_logit_softcapping=0 must be a number"),
        ("gemma2", {"query_pre_attn_scalar": -1}, "query_pre_attn_scalar=-1 must be"),
        ("gemma3_text", {"hidden_activation": "mish"}, "hidden_activation='mish'"),
        ("gemma3_text", {"sliding_window_pattern": 0}, "sliding_window_pattern=0 must be"),
        ("gemma3_text", {"rope_parameters": {"rope_theta": 5}}, "in rope_parameters='rope_theta'"),
        ("gemma3_text", {"rope_scaling": {"rope_type": "dynamic"}}, "rope_type='dynamic'"),
        (
            "gemma3_text",
            {"rope_parameters": {"sliding_attention": {"rope_type": "linear", "factor": 2}}},
            "a scaling of sliding_attention that differs",
        ),
        ("gpt_oss", {"swiglu_limit": "7"}, "swiglu_limit='7' must be a number"),
    ],
)
def test_settings_that_we_cannot_compute_are_refused_by_name(family, changes, message, tmp_path):
    config = json.loads((hf.FAMILIES[family] / "config.json").read_text())
    with pytest.raises(UserError, match=re.escape(message)):
        from_settings(config | changes, tmp_path)


@pytest.mark.parametrize(
    ("keys", "key"),
    [
        (["model_name=gemma-2b"], "final_logits_soft_cap=3.0"),
        (GEMMA2, "use_post_attn_norm=False"),
        (GEMMA2, "local_rope_max_timescale=5.0"),
        (GEMMA3, "attn_logits_soft_cap=3.0"),
        (GPT_OSS, "attention_sink=False"),
    ],
)
def test_keys_that_transformers_lacks_are_not_exported(keys, key):
    with pytest.raises(UserError, match=f"{key} cannot be exported"):
        Exporter(helpers.model(*keys, key), helpers.config(*keys, key)).settings(32)
