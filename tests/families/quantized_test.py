"""Weights in fp8 and MXFP4 are widened as they are read, and exported so."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from maxtext.checkpoints.huggingface import quantized, ranges
from tests import helpers
from tests import huggingface as hf

FP8, MXFP4 = hf.FAMILIES["deepseek_v3_fp8"], hf.FAMILIES["gpt_oss_mxfp4"]
FP8_CONFIG = json.loads((FP8 / "config.json").read_text())["quantization_config"]
BALANCE = "model.layers.1.mlp.gate.e_score_correction_bias"
WEIGHT = "model.layers.0.mlp.up_proj.weight"


def widened(folder, scheme, **tensors):
    """The tensor "w" of a file that holds these."""
    safetensors.numpy.save_file(tensors, path := str(folder / "model.safetensors"))
    return quantized.joined(ranges.read_header(path), scheme)["w"]


def slices(size):
    starts = st.integers(0, size - 1)
    return starts.flatmap(
        lambda start: st.builds(
            slice, st.just(start), st.integers(start + 1, size), st.integers(1, 3)
        )
    )


@settings(max_examples=40)
@given(st.tuples(st.integers(1, 15), st.integers(1, 15)), slices(13), slices(11), st.booleans())
def test_any_block_of_fp8_with_any_tile(tmp_path_factory, tile, rows, columns, in_powers_of_two):
    rng = np.random.default_rng(0)
    values = rng.normal(0, 50, (2, 13, 11)).astype(jnp.float8_e4m3fn)
    scales = rng.uniform(0.01, 9, (2, -(-13 // tile[0]), -(-11 // tile[1])))
    scales = scales.astype(jnp.float8_e8m0fnu if in_powers_of_two else jnp.bfloat16)
    spread = np.kron(np.float32(scales[1]), np.ones(tile, np.float32))[:13, :11]
    scheme, folder = quantized.Scheme("fp8", tile), tmp_path_factory.mktemp("fp8")
    ours = widened(folder, scheme, w=values, w_scale_inv=scales).entry(1).read(rows, columns)
    np.testing.assert_array_equal(ours, (np.float32(values[1]) * spread)[rows, columns])


def test_every_byte_of_mxfp4(tmp_path):
    blocks = np.arange(256, dtype=np.uint8).reshape(8, 2, 16)
    scales = np.arange(119, 135, dtype=np.uint8).reshape(8, 2)
    nibbles = np.stack([blocks & 15, blocks >> 4], -1).reshape(8, 2, 32)
    expected = np.float32(nibbles.view(jnp.float4_e2m1fn)) * 2.0 ** (scales[..., None] - 127.0)
    ours = widened(tmp_path, quantized.Scheme("mxfp4"), w_blocks=blocks, w_scales=scales)
    for index in (slice(None), slice(None)), (slice(1, 8, 2), slice(5, 40)):
        np.testing.assert_array_equal(ours.read(*index), expected.reshape(8, 64)[index])


def tensors_of(folder):
    """The library cannot read 8-bit floats into NumPy."""
    stored = ranges.read_header(str(folder / "model.safetensors"))
    values = {name: x.read(slice(None)) for name, x in stored.items()}
    is_fp8 = [name for name, x in stored.items() if x.dtype == "F8_E4M3"]
    return values | {name: values[name].view(jnp.float8_e4m3fn) for name in is_fp8}


def changed(source, folder, change, **settings):
    change(tensors := tensors_of(source))
    (file := hf.changed(source, folder, **settings) / "model.safetensors").unlink()
    safetensors.numpy.save_file(tensors, file)
    return folder


def export(source, tmp_path):
    return helpers.maxtext("export", f"load_parameters_path={source}", f"output_dir={tmp_path}/out")


def as_published(tensors):
    for name, x in tensors.items():
        if x.dtype == np.float32 and name.endswith(".weight"):
            tensors[name] = x.astype(jnp.bfloat16)


def test_a_model_in_fp8_and_bfloat16_is_exported_in_bfloat16_but_for_its_balance(tmp_path):
    source = changed(FP8, tmp_path / "in", as_published, torch_dtype="bfloat16")
    assert export(source, tmp_path).succeeded().log.count("are widened as they are read") == 1
    before, after = tensors_of(source), tensors_of(tmp_path / "out")
    assert [name for name, x in after.items() if x.dtype != jnp.bfloat16] == [BALANCE]
    np.testing.assert_array_equal(after[BALANCE], before[BALANCE], strict=True)
    spread = np.kron(before[f"{WEIGHT}_scale_inv"], np.ones((8, 8), np.float32))
    expected = (np.float32(before[WEIGHT]) * spread).astype(jnp.bfloat16)
    np.testing.assert_array_equal(after[WEIGHT], expected)
    with jax.set_mesh(helpers.mesh()):
        setup, _, values = hf.on_one_device(tmp_path / "out", "weight_dtype=bfloat16")
    assert setup.weights.is_all_bfloat16
    assert [x.dtype for x in jax.tree.leaves(values)].count(np.float32) == 1


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "gptq"}, "quant_method='gptq' is not supported"),
        ("fp8", "quantization_config='fp8' names no quant_method"),
        (FP8_CONFIG | {"fmt": "e5m2"}, "fmt='e5m2' is not supported"),
        (FP8_CONFIG | {"scale_fmt": "e4m3"}, "scale_fmt='e4m3' is not supported"),
        (FP8_CONFIG | {"activation_scheme": "static"}, "activation_scheme='static'"),
        (FP8_CONFIG | {"weight_block_size": None}, "weight_block_size=None is not supported"),
        (FP8_CONFIG | {"weight_block_size": [8, 0]}, "weight_block_size=0 must be a whole number"),
        (FP8_CONFIG | {"weight_block_size": [8, 16]}, "_scale_inv is [4, 8], and should be [4, 4]"),
        (None, "is F8_E4M3. Quantised weights are read only as fp8 or mxfp4"),
    ],
)
def test_other_quantisation_is_refused_by_name(config, message, tmp_path):
    source = hf.changed(FP8, tmp_path / "in", quantization_config=config)
    assert message in export(source, tmp_path).refusal()


def test_a_missing_scale_and_one_that_is_not_a_number(tmp_path):
    source = changed(FP8, tmp_path / "a", lambda x: x.pop(f"{WEIGHT}_scale_inv"))
    assert f"{WEIGHT}_scale_inv is absent" in export(source, tmp_path).refusal()
    name = "model.layers.0.mlp.experts.down_proj"
    spoilt = {f"{name}_scales": np.full((4, 64, 1), 255, np.uint8)}
    source = changed(MXFP4, tmp_path / "b", lambda x: x.update(spoilt))
    assert f"{name} holds NaN" in export(source, tmp_path).refusal()
