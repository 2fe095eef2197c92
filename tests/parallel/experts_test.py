"""The experts give what all of them give densely, on any mesh and whatever the tokens choose."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxtext.models.block import declared_weights
from maxtext.models.flax_nnx import nnx
from maxtext.models.layers.base import LayerOptions
from maxtext.models.layers.experts import Experts, ExpertsConfig
from maxtext.parallel import axes
from tests import helpers
from tests.helpers import slow

N, CHOSEN, WIDTH, SHAPE = 8, 2, 24, (8, 12)
PLAIN, GPT_OSS = ExpertsConfig(N, 20), ExpertsConfig(N, 20, bias=True, limit=1.0)
NO_OPTIONS, LORA = LayerOptions(), LayerOptions(lora_rank=3, lora_scale=0.5)
MIXTURE = "decoder_block=mixtral", "num_experts=4", "num_experts_per_tok=2"
RNG = np.random.default_rng(0)
X, D_Y = RNG.standard_normal((2, *SHAPE, WIDTH), np.float32)
WEIGHTS = RNG.random((*SHAPE, CHOSEN), np.float32)
EVEN = RNG.random((*SHAPE, N)).argsort(-1)[..., :CHOSEN].astype(np.int32)
CHOICES = {
    "even": EVEN,
    "the same experts": np.broadcast_to(np.int32([3, 2]), EVEN.shape),
    "the same expert, and others": np.where([True, False], 0, EVEN % (N - 1) + 1).astype(np.int32),
    "padding and dropped": np.where(RNG.random(EVEN.shape) < 0.4, N, EVEN),
    "all padding": np.full_like(EVEN, N),
}


def random_params(config, options):
    rng, declared = np.random.default_rng(1), declared_weights(Experts(config, WIDTH, options))
    return {k: 0.2 * rng.standard_normal(w.shape, np.float32) for k, w in declared.items()}


def mixed(config, options, params, x, weights, choices):
    layer = Experts(config, WIDTH, options)
    nnx.update(layer, params)
    return layer.mix(x, choices, weights)


def densely(config, options, params, x, weights, choices):
    def project(name, x):  # [N, tokens, inputs]
        kernel = params[name]
        if options.lora_rank:
            kernel += options.lora_scale * params[f"{name}_lora_a"] @ params[f"{name}_lora_b"]
        return x @ kernel + (params[f"{name}_bias"][:, None] if config.bias else 0)

    gate, up = (project(name, x.reshape(1, -1, WIDTH)) for name in ("wi_0", "wi_1"))
    hidden = jax.nn.silu(gate) * up
    if config.limit:
        gate, up = jnp.minimum(gate, config.limit), jnp.clip(up, -config.limit, config.limit)
        hidden = gate * jax.nn.sigmoid(1.702 * gate) * (up + 1)
    shares = (jax.nn.one_hot(choices, N) * weights[..., None]).sum(-2).reshape(-1, N)
    return jnp.einsum("tn,nte->te", shares, project("wo", hidden)).reshape(x.shape)


def passes(function, config, options, dtype="float32"):
    def both(params, choices, x=X, weights=WEIGHTS, d_y=D_Y):
        y, backward = jax.vjp(
            lambda *operands: function(config, options, *operands, choices),
            *(params, jnp.asarray(x, dtype), weights),
        )
        return y, backward(jnp.asarray(d_y, dtype))

    return both


def errors(ours, wanted):
    """Of each array, relative to its norm."""
    pairs = zip(jax.tree.leaves(ours), jax.tree.leaves(wanted), strict=True)
    return np.array(
        [np.linalg.norm(np.float32(a) - b) / (np.linalg.norm(b) + 1e-9) for a, b in pairs]
    )


@pytest.mark.parametrize(
    ("config", "options", "shape"),
    [
        (PLAIN, NO_OPTIONS, {}),
        (GPT_OSS, LORA, {}),
        (PLAIN, NO_OPTIONS, {"expert": 4, "fsdp": 2}),
        slow(GPT_OSS, LORA, {"expert": 4, "tensor": 2}),
        slow(PLAIN, NO_OPTIONS, {"expert": 8}),
        slow(PLAIN, NO_OPTIONS, {"expert": 2, "fsdp_transpose": 2, "context": 2}),
        slow(GPT_OSS, NO_OPTIONS, {"data": 2, "fsdp_transpose": 2, "tensor": 2}),
    ],
)
def test_outputs_and_gradients_are_those_of_dense_experts(config, options, shape):
    params, reference = random_params(config, options), jax.jit(passes(densely, config, options))
    wanted = {name: jax.device_get(reference(params, x)) for name, x in CHOICES.items()}
    with jax.set_mesh(helpers.mesh(**shape)):
        ours = jax.jit(passes(mixed, config, options))
        for name, choices in CHOICES.items():
            assert errors(ours(params, choices), wanted[name]).max() < 2e-6, name


@pytest.mark.slow
def test_replicas_may_need_different_numbers_of_rounds():
    params, choices = (
        random_params(PLAIN, NO_OPTIONS),
        np.stack([EVEN, CHOICES["the same experts"]]),
    )
    each = jax.vmap(passes(densely, PLAIN, NO_OPTIONS), (None, 0))
    wanted = jax.device_get(jax.jit(each)(params, choices))
    with jax.set_mesh(helpers.mesh(data=2, expert=4)):
        each = axes.for_each("data", lambda own: passes(mixed, PLAIN, NO_OPTIONS)(params, own))
        assert errors(jax.jit(each)(choices), wanted).max() < 2e-6


@pytest.mark.parametrize(
    ("dtype", "quantization", "shape", "least", "most"),
    [
        ("float32", "int8", {}, 0.002, 0.03),
        slow("float32", "fp8", {}, 0.01, 0.12),
        slow("bfloat16", "", {}, 0.001, 0.015),
        slow("bfloat16", "", {"expert": 4, "fsdp": 2}, 0.001, 0.015),
    ],
)
def test_coarse_arithmetic_rounds_every_result(dtype, quantization, shape, least, most):
    params, options = random_params(PLAIN, NO_OPTIONS), LayerOptions(quantization=quantization)
    wanted = jax.device_get(jax.jit(passes(densely, PLAIN, options))(params, EVEN))
    with jax.set_mesh(helpers.mesh(**shape)):
        found = errors(jax.jit(passes(mixed, PLAIN, options, dtype))(params, EVEN), wanted)
    assert least < found.min() and found.max() < most


def test_the_axis_splits_the_experts_and_the_width_of_all_else():
    with jax.set_mesh(mesh := helpers.mesh(fsdp=2, expert=2, tensor=2)):
        block = helpers.model(*MIXTURE).abstract_params(mesh)["decoder"]["layers"]
    held = jax.tree.map(lambda x: x.sharding.shard_shape(x.shape), block)
    assert held["MoeBlock_0"]["wi_0"] == (4 // 2, 2, 32 // 2, 64 // 2)
    assert held["self_attention"]["query"]["kernel"] == (32 // 4, 2, 4 // 2, 8)


@pytest.mark.parametrize(
    "keys", ["ici_expert_parallelism=8", "ici_expert_parallelism=-1 ici_fsdp_parallelism=1"]
)
def test_an_axis_that_does_not_divide_the_experts_is_refused(keys, tmp_path):
    refusal = helpers.Run(tmp_path).attempt(*MIXTURE, *keys.split()).refusal()
    assert "make 8 shards, which do not divide num_experts=4" in refusal


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "mesh"),
    [
        (MIXTURE, "ici_expert_parallelism=4 dcn_data_parallelism=2 remat_policy=full"),
        (MIXTURE, "dcn_expert_parallelism=2 ici_tensor_parallelism=2 enable_nnx=False"),
        ((), "ici_expert_parallelism=4"),
    ],
)
def test_a_run_is_the_same_without_the_axis(model, mesh, tmp_path, capfd):
    keys = *model, "gradient_accumulation_steps=2", "enable_checkpointing=False", "steps=3"
    run = helpers.Run(tmp_path / "split").train(*keys, *mesh.split())
    whole = helpers.Run(tmp_path / "whole").train(*keys)
    assert "expert=" in run.log and "expert=" not in whole.log
    for key in "learning/loss", "learning/raw_grad_norm", "learning/param_norm":
        np.testing.assert_allclose(run.values(key), whole.values(key), rtol=2e-5, err_msg=key)
    assert "Involuntary full rematerialization" not in capfd.readouterr().err
