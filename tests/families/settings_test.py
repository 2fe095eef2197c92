"""The settings of GPT-2, Mixtral, Qwen3's mixtures and Granite, read and written."""

import json
import re

import jax
import numpy as np
import pytest

from maxtext.checkpoints.huggingface.write import Exporter, json_bytes
from maxtext.configs import loader, rules
from maxtext.data import trees
from maxtext.errors import UserError
from maxtext.jobs.builders.model import model_config
from tests import helpers
from tests import huggingface as hf


def config(family, folder, *keys, **settings):
    written = json.loads((hf.FAMILIES[family] / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(written | settings))
    return loader.load([f"load_parameters_path={folder}", *keys]).config


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("gpt2", {"scale_attn_weights": False}, "scale_attn_weights=False is not supported"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx="),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention=True"),
        ("gpt2", {"activation_function": "quick_gelu"}, "activation_function='quick_gelu'"),
        ("gpt2", {"n_head": 5}, "n_head=5 must divide n_embd=32"),
        ("gpt2", {"n_positions": 10**12}, "n_positions=1000000000000 must be a whole number"),
        ("gpt2", {"n_inner": "wide"}, "n_inner='wide' must be a whole number"),
        ("gpt2", {"resid_pdrop": 7}, "resid_pdrop=7 must be a number from 0 to 1"),
        ("mixtral", {"router_jitter_noise": 0.01}, "router_jitter_noise=0.01 is not supported"),
        ("mixtral", {"num_experts_per_tok": 5}, "=5 is more than num_local_experts=4"),
        ("mixtral", {"num_local_experts": 10**6}, "num_local_experts=1000000 must be a whole"),
        ("mixtral", {"layer_types": ["full_attention"] * 2}, "layer_types='full_attention'"),
        ("qwen3_moe", {"attention_bias": "yes"}, "attention_bias='yes' is not supported"),
        ("qwen3_moe", {"norm_topk_prob": "yes"}, "norm_topk_prob='yes' is not supported"),
        ("qwen3_moe", {"mlp_only_layers": 1}, "mlp_only_layers=1 must be a list"),
        ("qwen3_moe", {"decoder_sparse_step": 0}, "decoder_sparse_step=0 must be a whole number"),
        ("granite", {"logits_scaling": 0}, "logits_scaling=0 must be a number"),
        ("granite_moe", {"model_type": "granitemoeshared"}, "model_type='granitemoeshared'"),
    ],
)
def test_a_setting_is_refused_by_name(family, settings, message, tmp_path):
    with pytest.raises(UserError, match=re.escape(message)):
        config(family, tmp_path, **settings)


def test_which_of_qwens_layers_have_experts(tmp_path):
    settings = {"num_hidden_layers": 9, "decoder_sparse_step": 2, "mlp_only_layers": [3, 20]}
    groups = model_config(config("qwen3_moe", tmp_path, **settings)).decoder.groups
    blocks = [block for group in groups for block in group.cycle * group.repeats]
    assert [i for i, block in enumerate(blocks) if block.feed_forward.routed_experts] == [1, 5, 7]


@pytest.mark.parametrize(
    ("setting", "keys", "expected"),
    [
        (None, [], False),
        (False, ["norm_topk_prob=True"], True),
        (True, ["norm_topk_prob=False"], True),  # As in MaxText, False changes nothing.
        (True, ["renormalize_routing=False"], False),
    ],
)
def test_whether_qwens_router_divides_by_the_sum(setting, keys, expected, tmp_path):
    decoder = model_config(config("qwen3_moe", tmp_path, *keys, norm_topk_prob=setting)).decoder
    assert decoder.groups[0].cycle[0].feed_forward.router.renormalize == expected


def test_transformers_balance_loss_is_named_in_the_log(tmp_path):
    source = hf.changed(hf.FAMILIES["mixtral"], tmp_path / "in", output_router_logits=True)
    keys = f"load_parameters_path={source}", f"output_dir={tmp_path}/out"
    log = helpers.maxtext("export", *keys).succeeded().log
    assert "router_aux_loss_coef=0.02 is not applied; load_balance_loss_weight" in log


def test_rows_past_gpt2s_positions_are_refused_only_where_there_are_such_rows(tmp_path):
    keys = config("gpt2", tmp_path)
    assert not rules.obstacles(keys, rules.Stage.MODEL)
    (obstacle,) = rules.obstacles(keys, rules.Stage.STEP)
    assert "max_target_length=2048 is more than the model's trainable_position_size=96" in obstacle
    rows = hf.write_rows(tmp_path / "in.jsonl", [{"tokens": [1] * 97}])
    files = f"input_file={rows}", f"output_file={tmp_path}/out.jsonl"
    for command in "score", "generate":
        result = helpers.maxtext(command, f"load_parameters_path={hf.FAMILIES['gpt2']}", *files)
        assert "trainable_position_size" in result.refusal()


@pytest.mark.slow
@pytest.mark.parametrize("style", hf.STYLES_OF_OTHERS.values(), ids=hf.STYLES_OF_OTHERS)
def test_a_model_from_scratch_keeps_its_logits_in_an_export(style, tmp_path):
    rng, batch = np.random.default_rng(0), trees.pack_forests([hf.chains([np.arange(24)])], 32)

    def logits(model, values):
        return jax.jit(lambda values: helpers.logits(model.output(values, batch)))(values)

    with jax.set_mesh(mesh := helpers.mesh()):
        model = helpers.model(*style.split())
        values = jax.tree.map(
            lambda x: x + rng.normal(0, 0.1, x.shape).astype("f"), model.initial_params(0, mesh)
        )
        exporter = Exporter(model, helpers.config(*style.split()))
        (tmp_path / "config.json").write_bytes(json_bytes(exporter.settings(64)))
        exporter.write_weights(str(tmp_path), values, "float32", 2**30)
        ours = logits(*hf.on_one_device(tmp_path)[1:])
        np.testing.assert_allclose(ours, logits(model, values), atol=1e-4)


@pytest.mark.parametrize(
    ("style", "key"),
    [
        ("gpt2", "base_num_kv_heads=2"),
        ("gpt2", "head_dim=16"),
        ("gpt2", "fold_query_scale=True"),
        ("gpt2", "mlp_activations=[silu,linear]"),
        ("mixtral", "routed_bias=True"),
        ("mixtral", "mlp_bias=True"),
        ("mixtral", "renormalize_routing=False"),
        ("qwen3_moe_as_mixtral", "mlp_only_layers=[0]"),
        ("qwen3_moe_as_mixtral", "qkvo_bias=True"),
        ("granite_moe", "use_qk_norm=True"),
    ],
)
def test_what_transformers_cannot_express_is_refused_by_key(style, key):
    keys = *hf.STYLES_OF_OTHERS[style].split(), key
    with pytest.raises(UserError, match=f"^{key.partition('=')[0]}=.* cannot be exported"):
        Exporter(helpers.model(*keys), helpers.config(*keys)).settings(64)
