"""QLoRA's matrices are Qwix's, are stored small, and compute what their floats do."""

import jax
import numpy as np
import pytest
import qwix

from maxtext.checkpoints.huggingface.write import Exporter
from maxtext.models import params
from maxtext.models.layers import quantized
from maxtext.models.weights import Role, Weight
from tests import helpers
from tests import huggingface as hf

LORA = "lora.enable_lora=True", "lora.lora_rank=2"
NF4 = *LORA, "lora.lora_weight_qtype=nf4", "lora.lora_tile_size=4"
INT8 = *LORA, "lora.lora_weight_qtype=int8"
IDS = np.arange(8 * 16).reshape(8, 16) * 7 % 128
BATCH = hf.trees.pack_forests([[x] for x in hf.chains(IDS)], 16).replace(sources=None)


@pytest.mark.parametrize(("qtype", "tile"), [("int8", 0), ("int8", 4), ("nf4", 0), ("nf4", 4)])
def test_the_rounding_is_qwix_s(qtype, tile):
    weight = Weight((3, 8, 5), ("heads", "head_size", "embed"), Role.MATRIX, inputs=2)
    matrix = np.random.default_rng(0).standard_normal(weight.shape, np.float32)
    matrix[..., 0] = 0

    @jax.jit
    def both(matrix):
        values, scales = quantized.quantize(matrix, weight, qtype, tile)
        how = {"channelwise_axes": [2], "tiled_axes": {1: tile} if tile else {}}
        theirs = qwix.dequantize(qwix.quantize(matrix, qtype, **how))
        return values, scales, quantized.Quantized(values, scales, 1).widened("float32"), theirs

    values, scales, ours, theirs = both(matrix)
    np.testing.assert_allclose(ours, theirs, rtol=1e-6)
    assert [values.shape, scales.shape] == [x.shape for x in quantized.declare(weight, qtype, tile)]
    assert values.nbytes == matrix.size // (2 if qtype == "nf4" else 1)


def widened(model, values):
    """The parameters of `model.unquantized` that these stand for."""
    leaves, weights = params.flatten(values), params.flatten(model.weights)
    for path in [path for path in leaves if path + quantized.SCALE in leaves]:
        axis = quantized.input_axes(weights[path])[-1]
        matrix = quantized.Quantized(leaves[path], leaves.pop(path + quantized.SCALE), axis)
        widen = jax.vmap(lambda x: x.widened("float32"), 1, 1)
        leaves[path] = widen(matrix) if weights[path].layers else matrix.widened("float32")
    return params.unflatten(leaves)


def loss_and_gradients(model, values):
    adapters = params.select(values, params.with_role(model.weights, Role.ADAPTER))

    def loss(adapters, values):
        return (helpers.logits(model.output(params.merge(values, adapters), BATCH)) ** 2).mean()

    adapters = jax.tree.map(lambda x: np.asarray(x) + 0.05, adapters)
    return jax.jit(jax.value_and_grad(loss))(adapters, values)


@pytest.mark.parametrize(
    ("base", "keys", "mesh"),
    [
        (hf.FAMILIES["mixtral"], NF4, {}),
        helpers.slow(hf.LLAMA, (*INT8, "enable_nnx=False", "scan_layers=False"), {}),
        helpers.slow(
            hf.FAMILIES["mixtral"], (*NF4, "enable_nnx=False"), {"expert": 4, "tensor": 2}
        ),
    ],
    ids=["one_device", "linen_unscanned", "sharded"],
)
def test_it_computes_what_its_floats_do(base, keys, mesh):
    with jax.set_mesh(helpers.mesh()):
        _, model, values = hf.on_one_device(base, *keys)
        floats = jax.jit(widened, static_argnums=0)(model, values)
        expected = jax.device_get(loss_and_gradients(model.unquantized, floats))
        setup, _, plain = hf.on_one_device(
            base, *LORA, *keys[4:], f"scan_layers={model.config.scan_layers}"
        )
    for path, x in params.flatten(plain).items():  # Each was rounded, and to its own neighbour.
        assert np.abs(params.subtree(floats, path) - np.asarray(x)).max() <= 0.16 * np.abs(x).max()
    with jax.set_mesh(devices := helpers.mesh(**mesh)):
        ours = loss_and_gradients(model, setup.load_parameters(model, devices))
    for one, other in zip(jax.tree.leaves(ours), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(one, other, atol=1e-4 * np.abs(other).max())


def test_an_export_has_the_floats_that_it_ran_with():
    with jax.set_mesh(helpers.mesh()):
        setup, model, values = hf.on_one_device(hf.FAMILIES["mixtral"], *NF4)
        floats = jax.jit(widened, static_argnums=0)(model, values)
        ours = dict(Exporter(model, setup.config).tensors(values))
        expected = dict(Exporter(model.unquantized, setup.config).tensors(floats))
    np.testing.assert_equal(ours, expected)


def test_a_tile_must_divide_the_inputs():
    keys = f"load_parameters_path={hf.LLAMA}", *INT8, "lora.lora_tile_size=12"
    message = helpers.maxtext("plan", *keys, "dataset_type=synthetic").refusal()
    assert "lora.lora_tile_size=12 does not divide" in message
