"""Hugging Face models in and out. tests/peers has transformers itself read what we write."""

import json

import jax
import numpy as np
import pytest
import safetensors.numpy

from maxtext.checkpoints.huggingface import write
from maxtext.configs import loader
from maxtext.data import trees
from maxtext.errors import UserError
from maxtext.models import families
from maxtext.training.objectives.base import StepContext
from maxtext.training.objectives.next_token import NextToken
from tests import helpers
from tests import huggingface as hf


@pytest.mark.parametrize(
    ("source", "change"),
    [
        (hf.LLAMA, "ici_tensor_parallelism=4"),  # More shards than key-value heads.
        (hf.LLAMA, "scan_layers=False enable_nnx=False"),
        (hf.QWEN3, "ici_tensor_parallelism=2 ici_context_parallelism=2"),
    ],
)
def test_the_logits_of_transformers(source, change):
    expected = np.load(source / "expected.npz")
    ours = hf.logits(source, hf.chains(expected["input_ids"]), *change.split())
    np.testing.assert_allclose(ours, expected["logits"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("pieces", [1, helpers.slow(4), 8])
def test_the_logits_loss_and_gradients_of_a_tree(pieces):
    expected, change = np.load(hf.QWEN3 / "expected.npz"), f"ici_context_parallelism={pieces}"
    tree = trees.forest(expected["tree_input_ids"], expected["tree_parent"])
    np.testing.assert_array_equal(tree.depths, expected["tree_position_ids"])
    np.testing.assert_array_equal(tree.mask, expected["tree_subtree_end"])
    ours = hf.logits(hf.QWEN3, [tree], change)[0]
    np.testing.assert_allclose(ours, expected["tree_logits"], atol=1e-4, rtol=0)

    architecture = loader.load([f"load_parameters_path={hf.QWEN3}"]).config

    def loss_and_gradients(model, params):
        batch = trees.pack_forests([[tree]] + [[]] * 7, 160)

        def mean(params):
            outcome = NextToken(model)(params, batch, StepContext())
            return outcome.loss / outcome.weight

        loss, gradients = jax.jit(jax.value_and_grad(mean))(params)
        return loss, dict(write.Exporter(model, architecture).tensors(gradients))

    loss, gradients = hf.on_weights(hf.QWEN3, loss_and_gradients, change)
    np.testing.assert_allclose(loss, expected["tree_loss"], atol=1e-4)
    names = [name for name in expected if name.startswith("tree_grad.")]
    assert len(names) > 4
    for name in names:
        np.testing.assert_allclose(gradients[name[10:]], expected[name], atol=1e-4, err_msg=name)


def test_a_model_comes_back_bit_for_bit_in_shards_and_in_its_own_dtype(tmp_path):
    narrow = hf.export(
        hf.LLAMA, tmp_path / "a", "export_dtype=bfloat16", "export_shard_bytes=50000"
    )
    assert len(list(narrow.glob("model-*-of-*.safetensors"))) > 3
    again = hf.export(narrow, tmp_path / "b", "ici_tensor_parallelism=2")
    original, ours = (
        safetensors.numpy.load_file(x / "model.safetensors") for x in (hf.LLAMA, again)
    )
    assert original.keys() == ours.keys()
    for name, value in original.items():
        assert ours[name].dtype.name == "bfloat16"
        np.testing.assert_array_equal(ours[name], value.astype("bfloat16"))
    config = json.loads((again / "config.json").read_text())
    assert (config["rope_theta"], config["max_position_embeddings"]) == (100_000, 512)
    assert json.loads((again / "generation_config.json").read_text())["eos_token_id"] == 2
    keys = f"load_parameters_path={hf.LLAMA}", f"output_dir={again}"
    assert "holds files already" in helpers.maxtext("export", *keys).refusal()


@pytest.mark.parametrize("style", ["llama2", "qwen3"])
def test_an_export_has_the_logits_of_its_checkpoint(style, tmp_path):
    items = helpers.Run(tmp_path).train(*hf.STYLES[style].split(), "steps=2").items(1)
    rows = hf.chains([np.arange(24) * 7])
    exported = hf.export(items, tmp_path / "out")
    np.testing.assert_allclose(hf.logits(exported, rows), hf.logits(items, rows), atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "olmo2"}, "model_type='olmo2' is not supported"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures="),
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, "rope_type='dynamic' is not"),
        ({"mlp_bias": True}, "mlp_bias=True"),
        ({"quantization_config": {"bits": 4}}, "quantization_config="),
        ({"hidden_size": None}, "lacks 'hidden_size'"),
        ({"num_attention_heads": 0}, "num_attention_heads=0 must be a whole number"),
        ({"num_key_value_heads": 3}, "num_key_value_heads=3 must divide"),
        ({"hidden_size": 10**9}, "hidden_size=1000000000 must be a whole number"),
        ({"vocab_size": "many"}, "vocab_size='many' must be a whole number"),
        ({"head_dim": 7}, "head_dim=7 must be even"),
        ({"rms_norm_eps": 0}, "rms_norm_eps=0 must be a number"),
        ({"rope_parameters": {"rope_theta": -1}}, "rope_theta=-1 must be a number"),
        ({"rope_scaling": 2}, "rope_scaling=2 must be an object"),
        ({"num_hidden_layers": 1}, "model.layers.1.input_layernorm.weight is [64] in its files"),
    ],
)
def test_what_we_cannot_compute_is_refused_by_name(settings, message, tmp_path):
    source = hf.changed(hf.LLAMA, tmp_path / "in", **settings)
    keys = f"load_parameters_path={source}", f"output_dir={tmp_path}/out"
    assert message in helpers.maxtext("export", *keys).refusal()


@pytest.mark.parametrize("key", ["rope_type=llama3.1", "model_name=llama2-7b"])
def test_keys_that_would_misread_the_weights(key, tmp_path):
    keys = f"load_parameters_path={hf.LLAMA}", f"output_dir={tmp_path}", key
    assert "would misread" in helpers.maxtext("export", *keys).refusal()


def test_weights_that_are_cut_short_or_missing(tmp_path):
    source = hf.changed(hf.LLAMA, tmp_path / "in")
    keys = f"load_parameters_path={source}", f"output_dir={tmp_path}/out"
    content = (source / "model.safetensors").read_bytes()
    (source / "model.safetensors").unlink()
    assert "Only safetensors" in helpers.maxtext("export", *keys).refusal()
    (source / "model.safetensors").write_bytes(content[:-100])
    assert "model.safetensors is damaged" in helpers.maxtext("export", *keys).refusal()


@pytest.mark.parametrize(
    ("source", "settings"),
    [
        (hf.LLAMA, {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}),
        (hf.QWEN3, {"use_sliding_window": True}),
    ],
    ids=["mistral", "qwen3"],
)
def test_layer_types_decide_which_layers_have_the_window(source, settings, tmp_path):
    def window(*kinds):
        types = [f"{kind}_attention" for kind in kinds]
        folder = tmp_path / "_".join(kinds)
        hf.changed(source, folder, **settings, sliding_window=5, layer_types=types)
        config = loader.load([f"load_parameters_path={folder}"]).config
        groups = families.get(config.decoder_block).decoder(config).groups
        return [[block.mixer.window for block in group.cycle] * group.repeats for group in groups]

    assert (window("sliding", "sliding"), window("full", "full")) == ([[5, 5]], [[0, 0]])
    assert window("full", "sliding") == [[0], [5]]
    with pytest.raises(UserError, match="layer_types"):
        window("chunked", "sliding")
