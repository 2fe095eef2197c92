"""A model's tensors are read alike in each of their layouts, on any mesh, and in any pieces."""

import json
import os
import re
import resource

import jax
import numpy as np
import pytest
import safetensors.numpy

from maxtext.checkpoints.huggingface import read
from maxtext.checkpoints.huggingface.copying import copy_into
from tests import helpers
from tests import huggingface as hf


def loaded(path, *keys):
    with jax.set_mesh(helpers.mesh()):
        return jax.device_get(hf.on_one_device(path, *keys)[2])


def assert_same(one, other):
    jax.tree.map(np.testing.assert_array_equal, one, other)


def renamed(*changes):
    def change(tensors):
        for old, new in changes:
            tensors |= {re.sub(old, new, name): tensors.pop(name) for name in list(tensors)}

    return change


def fused(gate, up, down):
    """Stacks each layer's experts, as transformers 5 holds them."""

    def change(tensors):
        def stacked(start, kind):
            count = sum(bool(re.fullmatch(rf"{start}\d+\.{kind}\.weight", x)) for x in tensors)
            return np.stack([tensors.pop(f"{start}{i}.{kind}.weight") for i in range(count)])

        for start in {x.partition("experts.")[0] + "experts." for x in tensors if "experts." in x}:
            both = stacked(start, gate), stacked(start, up)
            tensors[f"{start}gate_up_proj"] = np.concatenate(both, 1)
            tensors[f"{start}down_proj"] = stacked(start, down)
        renamed(("block_sparse_moe", "mlp"))(tensors)

    return change


GRANITE_5 = renamed(
    ("input_linear.weight", "experts.gate_up_proj"),
    ("output_linear.weight", "experts.down_proj"),
    ("router.layer", "router"),
)


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("mixtral", fused("w1", "w3", "w2")),
        ("qwen3_moe", fused("gate_proj", "up_proj", "down_proj")),
        ("granite_moe", GRANITE_5),
        ("gpt2", renamed(("^", "transformer."))),
    ],
)
def test_the_other_layout_gives_the_same_weights(family, change, tmp_path):
    source = hf.FAMILIES[family]
    assert_same(loaded(hf.with_tensors(source, tmp_path / "in", change)), loaded(source))


@pytest.mark.parametrize("family", ["gpt2", "granite_moe", "gpt_oss_mxfp4", "deepseek_v3_fp8"])
def test_shards_that_are_read_in_small_pieces_make_up_the_whole(family, monkeypatch):
    keys = ["fused_qkv=False"] if family == "gpt2" else []
    expected = loaded(source := hf.FAMILIES[family], *keys)
    monkeypatch.setattr(read, "_PIECE_ELEMENTS", 200)
    keys += ["ici_tensor_parallelism=2", f"ici_expert_parallelism={1 if family == 'gpt2' else 2}"]
    assert_same(hf.on_weights(source, lambda _, values: jax.device_get(values), *keys), expected)


def test_three_projections_are_cut_from_the_fused_one_and_exported_as_it(tmp_path):
    source = hf.FAMILIES["gpt2"]
    whole, apart = (
        loaded(source, f"fused_qkv={x}", "scan_layers=False")["decoder"]["layers_1"]
        for x in (True, False)
    )
    joined = whole["self_attention"]["qkv_proj"]
    for part, name in enumerate(["query", "key", "value"]):
        expected = {"kernel": joined["kernel"][:, part], "bias": joined["bias"][part]}
        assert_same(apart["self_attention"][name], expected)
    assert_same(loaded(hf.export(source, tmp_path / "out", "fused_qkv=False")), loaded(source))


@pytest.mark.parametrize("dtypes", [("bfloat16", "float32"), ("float32", "bfloat16"), ("f2", "f2")])
def test_a_large_transposed_block_is_copied_whole(dtypes):
    values = (
        np.random.default_rng(0).normal(size=(3, 101, 130)).astype(dtypes[0]).transpose(2, 0, 1)
    )
    target = np.zeros((130, 2, 3, 101), dtypes[1])
    copy_into(target[:, 1], values)
    np.testing.assert_array_equal(target[:, 1], values.astype(dtypes[1]))
    assert not target[:, 0].any()


def test_there_may_be_more_files_than_can_be_open(tmp_path):
    source, limits = hf.FAMILIES["qwen3_moe"], resource.getrlimit(resource.RLIMIT_NOFILE)
    folder = hf.export(source, tmp_path / "out", "export_shard_bytes=1")
    assert len(list(folder.glob("*.safetensors"))) == 69
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 30, limits[1]))
    try:
        values = loaded(folder)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert_same(values, loaded(source))


def export(source, tmp_path, *keys):
    paths = f"load_parameters_path={source}", f"output_dir={tmp_path}/out"
    return helpers.maxtext("export", *paths, *keys)


def test_the_log_says_once_what_is_left_out_and_what_is_not_applied(tmp_path):
    log = export(hf.FAMILIES["gpt2"], tmp_path).succeeded().log
    (line,) = re.findall("Left out.*", log)
    assert line.startswith("Left out 2 tensors") and line.endswith("h.*.attn.bias")
    assert log.count("resid_pdrop=0.1) is not applied; dropout_rate") == 1


def test_a_missing_expert_is_named(tmp_path):
    name = "model.layers.1.block_sparse_moe.experts.2.w3.weight"
    source = hf.with_tensors(hf.FAMILIES["mixtral"], tmp_path / "in", lambda x: x.pop(name))
    assert f"{name} is absent in its files and [48, 32] here" in export(source, tmp_path).refusal()


@pytest.mark.parametrize("is_a_copy", [True, False])
def test_a_stored_head_beside_names_without_their_prefix(is_a_copy, tmp_path):
    def add_head(tensors):
        tensors["lm_head.weight"] = tensors["wte.weight"] * (1 if is_a_copy else 2)

    export(hf.with_tensors(hf.FAMILIES["gpt2"], tmp_path / "in", add_head), tmp_path).succeeded()
    settings = json.loads((tmp_path / "out/config.json").read_text())
    tensors = safetensors.numpy.load_file(tmp_path / "out/model.safetensors")
    assert settings["tie_word_embeddings"] == is_a_copy == ("lm_head.weight" not in tensors)
