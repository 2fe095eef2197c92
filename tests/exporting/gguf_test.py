"""A GGUF file, read back by the `gguf` package. tests/peers runs such files in llama.cpp."""

import re
import sys

import gguf
import numpy as np
import pytest
import safetensors.numpy

from maxtext.checkpoints.gguf import file, rope
from maxtext.commands.export import rounding
from maxtext.models.layers.rope import Llama3Scaling, RopeConfig, YarnScaling, rotation
from tests import helpers
from tests import huggingface as hf

FIXTURES = hf.ROOT.parents[1] / "fixtures"
MISTRAL = {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}


def export(source, folder, *keys):
    paths = f"load_parameters_path={source}", f"output_dir={folder}"
    return helpers.maxtext("export", *paths, "export_format=gguf", *keys)


def read(folder):
    """The metadata, and each tensor's type and values."""
    reader = gguf.GGUFReader(folder / "model.gguf")
    types = {x.name: x.tensor_type.name for x in reader.tensors}
    values = {x.name: gguf.dequantize(x.data, x.tensor_type) for x in reader.tensors}
    return {name: field.contents() for name, field in reader.fields.items()}, types, values


@pytest.mark.parametrize(
    ("dtype", "wide", "narrow", "error"),
    [
        ("", "F16", "F16", 2**-11),
        ("float16", "F16", "F16", 2**-11),
        ("q8_0", "Q8_0", "F16", 0.0045),
        ("bfloat16", "BF16", "BF16", 2**-8),
        ("float32", "F32", "F32", 0),
    ],
)
def test_each_dtype_holds_the_weights(dtype, wide, narrow, error, tmp_path):
    log = export(hf.LLAMA, tmp_path, f"export_dtype={dtype}").succeeded().log
    assert sorted(path.name for path in tmp_path.iterdir()) == ["README.md", "model.gguf"]
    metadata, types, values = read(tmp_path)
    assert (metadata["general.architecture"], metadata["llama.context_length"]) == ("llama", 512)
    source = safetensors.numpy.load_file(hf.LLAMA / "model.safetensors")
    assert len(types) == len(source)
    for ours, theirs, kind in [
        ("ffn_up", "mlp.up_proj", wide),
        ("ffn_down", "mlp.down_proj", narrow),  # Its rows have 112 elements.
        ("attn_norm", "input_layernorm", "F32"),
    ]:
        ours, expected = f"blk.1.{ours}.weight", source[f"model.layers.1.{theirs}.weight"]
        assert types[ours] == kind
        np.testing.assert_allclose(values[ours], expected, 0, error * np.abs(expected).max())
    assert ("do not divide their rows of 112" in log) == (dtype == "q8_0")


def test_an_adapter_is_merged(tmp_path):
    items = FIXTURES / "checkpoint_v2_lora_trees/1/items"
    export(items, tmp_path / "gguf", "export_dtype=float32").succeeded()
    merged = hf.export(items, tmp_path / "merged", "export_dtype=float32")
    expected = safetensors.numpy.load_file(merged / "model.safetensors")
    _, _, values = read(tmp_path / "gguf")
    assert len(values) == len(expected)
    np.testing.assert_array_equal(
        values["blk.0.ffn_up.weight"], expected["model.layers.0.mlp.up_proj.weight"]
    )
    log = export(items, tmp_path / "narrow", "export_dtype=bfloat16").succeeded().log
    assert re.search(r"bfloat16(, which keeps \d+%| removes .+%) of the update", log)


def test_the_sampled_error_of_q8_0_is_that_of_the_whole_tensor():
    rng = np.random.default_rng(0)
    start = rng.normal(size=(2048, 256)).astype(np.float32)
    trained = start + rng.normal(size=start.shape, scale=0.01).astype(np.float32)
    kind = gguf.GGMLQuantizationType.Q8_0
    error = gguf.dequantize(gguf.quantize(trained, kind), kind) - trained
    before = rounding.samples([("x", start)])
    found = rounding.measure([("x", trained)], before, lambda x: file.rounded(x, "q8_0"))
    expected = np.linalg.norm(error) / np.linalg.norm(trained - start)
    assert found.error == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("scaling", [Llama3Scaling(8, 64), YarnScaling(4, 512, 16, 4, False)])
def test_the_divisors_give_our_frequencies(scaling):
    config = RopeConfig(1, 1000, scaling=scaling)
    frequency = 1000 ** -(np.arange(8) / 8) / rope.convert(config, 16, True).divisors
    ours = rotation(config, 16, np.array([[7]]))
    np.testing.assert_allclose(ours.sin.ravel(), np.sin(7 * frequency), atol=1e-6)


@pytest.mark.parametrize(
    ("family", "keys", "named"),
    [
        ("mixtral", "", "sliding_window_size=12"),
        ("qwen3_yarn", "beta_fast=8", "add beta_fast=32"),
        ("qwen3_moe", "rope_scaling=llama3", "Llama 3's scaling"),
        ("qwen3_moe", "renormalize_routing=False", "renormalize_routing=False"),
        ("qwen3_moe", "mlp_only_layers=[0]", "mlp_only_layers=[0]"),
        ("qwen3_yarn", "qkvo_bias=True", "qkvo_bias=True"),
        ("gemma", "logits_via_embedding=False", "logits_via_embedding=False"),
        ("gemma2", "attn_logits_soft_cap=0", "attn_logits_soft_cap=0"),
        ("gemma3_text", "scale_local_rope=True", "scale_local_rope=True"),
        ("gpt_oss", "", "add rope_truncate=True"),
        ("gpt_oss", "rope_truncate=True mlp_activations_limit=3", "mlp_activations_limit=3"),
        ("deepseek_v3", "", "add beta_fast=32 beta_slow=1"),
    ],
)
def test_what_llama_cpp_would_ignore_is_refused_by_name(family, keys, named, tmp_path):
    result = export(hf.FAMILIES[family], tmp_path / "out", *keys.split())
    assert named in result.refusal()
    assert "Loaded" not in result.log
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("source", "settings", "named"),
    [
        (hf.LLAMA, {"hidden_act": "relu"}, "mlp_activations"),
        (hf.FAMILIES["gemma3_text"], {"num_hidden_layers": 5}, "base_num_decoder_layers"),
        (
            hf.FAMILIES["gemma2"],
            {"layer_types": ["full_attention", *["sliding_attention"] * 3]},
            "layer_types",
        ),
    ],
)
def test_a_folders_setting_is_refused_by_our_name_for_it(source, settings, named, tmp_path):
    source = hf.changed(source, tmp_path / "in", **settings)
    assert export(source, tmp_path / "out").refusal().startswith(named)


def test_a_family_that_llama_cpp_lacks_is_refused(tmp_path):
    items = hf.ROOT.with_name("qwen3_tiny") / "checkpoints/4/items"
    assert "decoder_block=gpt3" in export(items, tmp_path, "model_name=gpt3-52k").refusal()


@pytest.mark.parametrize(("window", "context"), [(300, 256), (512, 512)])
def test_the_context_ends_where_a_window_would_begin_to_act(window, context, tmp_path):
    source = hf.changed(hf.LLAMA, tmp_path / "in", **MISTRAL, sliding_window=window)
    log = export(source, tmp_path / "out").succeeded().log
    assert read(tmp_path / "out")[0]["llama.context_length"] == context
    assert ("has no sliding window" in log) == (context < 512)


def test_a_weight_that_f16_cannot_hold_leaves_no_file(tmp_path):
    source = hf.with_tensors(hf.LLAMA, tmp_path / "in", lambda x: x["lm_head.weight"].fill(-1e5))
    assert "cannot hold output.weight" in export(source, tmp_path / "out").refusal()
    assert not (tmp_path / "out").exists()


def test_a_full_disk_leaves_no_file(tmp_path):
    with helpers.full_disk(30_000):
        result = export(hf.LLAMA, tmp_path / "out")
    assert "model.gguf" in result.failure()
    assert not list(tmp_path.iterdir())


def test_the_extra_is_named_if_it_is_missing(tmp_path, monkeypatch):
    for name in [name for name in sys.modules if re.match(r"maxtext\..*\.gguf\b", name)]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "gguf", None)
    assert "the `gguf` extra" in export(hf.LLAMA, tmp_path).refusal()


def test_its_dtypes_are_refused_in_another_format(tmp_path):
    keys = f"load_parameters_path={hf.LLAMA}", f"output_dir={tmp_path}", "export_dtype=q8_0"
    assert "is for export_format=gguf" in helpers.maxtext("export", *keys).refusal()


@pytest.mark.slow
def test_two_processes_write_what_one_does(tmp_path):
    source = hf.FAMILIES["granite_moe"]
    keys = f"load_parameters_path={source}", "export_format=gguf", f"output_dir={tmp_path}/two"
    for result in helpers.finish_all(helpers.start_ranks([0, 1], 2, "export", *keys)):
        result.succeeded()
    export(source, tmp_path / "one").succeeded()
    assert helpers.content(tmp_path / "two") == helpers.content(tmp_path / "one")
