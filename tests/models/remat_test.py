"""What each remat policy keeps, read from the residuals that JAX hands to the backward pass."""

import collections
import dataclasses
import functools

import jax
import numpy as np
import pytest

from maxtext.configs import rules, schema
from maxtext.data.batch import pack_chains
from maxtext.models import params as paths
from maxtext.models.config import Names
from maxtext.models.model import Model
from maxtext.models.weights import Role
from tests import helpers
from tests.helpers import slow

# Sizes that no weight starts with, so that a tensor is known by its shape.
ROWS, LENGTH, LAYERS = 5, 7, 3
BATCH = pack_chains([[x] for x in np.random.default_rng(0).integers(256, size=(ROWS, 8))], LENGTH)
GPT3 = "model_name=gpt3-52k base_num_kv_heads=4"
LORA = "lora.enable_lora=True lora.lora_rank=2"
SHAPES = {
    "decoder_layer_input": [(LENGTH, 32)],
    "context": [(LENGTH, 4, 8), (4, LENGTH)],
    "query_proj": [(LENGTH, 4, 8)],
    "key_proj": [(LENGTH, 2, 8)],
    "value_proj": [(LENGTH, 2, 8)],
    "qkv_proj": [(LENGTH, 3, 4, 8)],
    "out_proj": [(LENGTH, 32)],
    "mlpwi": [(LENGTH, 64)],
    "mlpwi_0": [(LENGTH, 64)],
    "mlpwi_1": [(LENGTH, 64)],
    "mlpwo": [(LENGTH, 32)],
}
DEEPSEEK = " ".join([*helpers.DEEPSEEK, "first_num_dense_layers=0"])
# The values that are kept for each token.
OF_DEEPSEEK = {
    **{"query_wa_proj": 24, "mla_q": 24, "kv_wa_proj": 16 + 8, "mla_kv": 16},
    **{"moe_mlpwi_0": 2 * 16, "moe_mlpwi_1": 2 * 16, "moe_mlpwo": 32},
}
ALWAYS, QKV = "decoder_layer_input context", "query_proj key_proj value_proj"
MATMULS = f"{QKV} out_proj mlpwi_0 mlpwi_1 mlpwo"
KEPT = {  # On the device, and on the host.
    "full": (ALWAYS, ""),
    "save_out_proj": (f"{ALWAYS} out_proj", ""),
    "save_qkv_proj": (f"{ALWAYS} {QKV}", ""),
    "save_dot_except_mlp": (f"{ALWAYS} {QKV} out_proj", ""),
    "save_dot_with_context_except_mlp": (f"{ALWAYS} {QKV} out_proj", ""),
    "save_dot_except_mlpwi": (f"{ALWAYS} {QKV} out_proj mlpwo", ""),
    "minimal": (f"{ALWAYS} {MATMULS}", ""),
    "minimal_flash": (f"{ALWAYS} {MATMULS}", ""),
    "minimal_with_context": (f"{ALWAYS} {MATMULS}", ""),
    "qkv_proj_offloaded": (ALWAYS, QKV),
    "minimal_offloaded": (ALWAYS, MATMULS),
    "custom": ("decoder_layer_input", ""),
}
MIXED = (
    "remat_policy=custom decoder_layer_input=offload context=offload query_proj=device "
    "out_proj=offload mlpwi_0=offload mlpwi_1=device"
)


@pytest.fixture(autouse=True)
def on_one_device():
    with jax.set_mesh(helpers.mesh()):
        yield


def model_of(keys, layers=LAYERS):
    return helpers.model(*keys.split(), f"base_num_decoder_layers={layers}")


def with_a_norm_after_the_mlp(model):
    """Without one, no gradient depends on the MLP's output, and JAX never keeps it."""
    decoder = model.config.decoder
    (group,) = decoder.groups
    names = Names("mlp", "before", post_norm="after")
    cycle = (dataclasses.replace(group.cycle[0], feed_forward_names=names),)
    decoder = dataclasses.replace(decoder, groups=(dataclasses.replace(group, cycle=cycle),))
    return Model(dataclasses.replace(model.config, decoder=decoder))


def residuals(model):
    def backward_pass(params):
        return jax.vjp(lambda x: model.output(x, BATCH).hidden, params)[1]

    return jax.make_jaxpr(backward_pass)(model.abstract_params(helpers.mesh())).out_avals


def kept(keys, change=lambda model: model):
    """How many tensors of each memory and shape a block keeps for every row."""

    def count(model, leading):
        return collections.Counter(
            (x.memory_space.name, x.shape[len(leading) :])
            for x in residuals(change(model))
            if x.shape[: len(leading)] == leading
        )

    if "scan_layers=False" in keys:
        return count(model_of(keys, 2), (ROWS,)) - count(model_of(keys, 1), (ROWS,))
    return count(model_of(keys), (LAYERS, ROWS))


def tensors(on_device, on_host):
    places = {"Device": on_device.split(), "Host": on_host.split()}
    return collections.Counter(
        (place, shape) for place in places for name in places[place] for shape in SHAPES[name]
    )


def test_every_policy_and_every_tensor_is_tested():
    assert {*KEPT, "none", "auto"} == set(
        schema.Config.model_fields["remat_policy"].annotation.__args__
    )
    assert {*SHAPES, *OF_DEEPSEEK} == set(schema.CustomRemat.model_fields)


@pytest.mark.parametrize("policy", KEPT)
@pytest.mark.parametrize(
    "stack", ["", slow("enable_nnx=False"), slow("enable_nnx=False scan_layers=False")]
)
def test_what_each_policy_keeps_and_where(policy, stack):
    found = kept(f"remat_policy={policy} {stack}", with_a_norm_after_the_mlp)
    assert found == tensors(*KEPT[policy])


def test_none_keeps_more_than_any_policy():
    def values(policy):
        arrays = residuals(model_of(f"remat_policy={policy}"))
        return sum(x.size for x in arrays if x.shape[:1] == (LAYERS,))

    assert values("none") > values("minimal") > values("full")


def test_the_mlp_s_output_is_not_kept_where_no_gradient_reads_it():
    assert kept("remat_policy=save_dot_except_mlpwi") == tensors(*KEPT["save_dot_except_mlp"])


@pytest.mark.parametrize("tensor", list(SHAPES)[1:])
@pytest.mark.parametrize("place", [slow("device"), "offload"])
def test_each_key_of_custom(tensor, place):
    family = GPT3 if tensor in ("qkv_proj", "mlpwi") else ""
    keys = f"remat_policy=custom {tensor}={place} {family}"
    on_device, on_host = (tensor, "") if place == "device" else ("", tensor)
    expected = tensors(f"decoder_layer_input {on_device}", on_host)
    assert kept(keys, with_a_norm_after_the_mlp) == expected
    assert tensor not in rules.idle_keys(helpers.config(*keys.split()))


@pytest.mark.parametrize(
    "keys",
    [
        "scan_layers=False",
        "enable_nnx=False",
        slow("enable_nnx=False scan_layers=False"),
        f"{LORA} quantization=int8",
        slow("quantization=fp8 dropout_rate=0.1 dtype=bfloat16 attention=xla"),
        "decoder_block=qwen3 use_qk_norm=True",
        *(slow(f"decoder_block={name}") for name in ("gpt3", "gemma", "granite", "qwen2")),
    ],
)
def test_a_mix_of_places_on_every_kind_of_model(keys):
    on_host = "decoder_layer_input context out_proj mlpwi_0"
    assert kept(f"{MIXED} {keys}") == tensors("query_proj mlpwi_1", on_host)


@pytest.mark.parametrize("tensor", OF_DEEPSEEK)
def test_each_key_of_latent_attention_and_of_experts(tensor):
    keys = f"{DEEPSEEK} remat_policy=custom {tensor}=offload"
    arrays = residuals(with_a_norm_after_the_mlp(model_of(keys)))
    on_host = sum(x.size for x in arrays if x.memory_space.name == "Host")
    assert on_host == LAYERS * ROWS * LENGTH * OF_DEEPSEEK[tensor]
    assert tensor not in rules.idle_keys(helpers.config(*keys.split()))


def test_a_routers_choices_are_kept_by_every_policy():
    assert kept(f"{DEEPSEEK} remat_policy=custom") == {
        ("Device", (LENGTH, 32)): 1,
        ("Device", (LENGTH, 2)): 1,
    }


def test_fused_projections_are_kept_once():
    found = kept(f"{GPT3} remat_policy=minimal_offloaded")
    assert found == tensors(ALWAYS, "query_proj query_proj query_proj out_proj mlpwi")


def test_a_third_input_projection_goes_by_mlpwi():
    keys = "remat_policy=custom mlp_activations=[silu,linear,relu] mlpwi=offload"
    assert kept(keys) == tensors("decoder_layer_input", "mlpwi")


@pytest.mark.parametrize(
    "keys",
    [
        "decoder_layer_input=remat",
        "qkv_proj=device",
        "mlpwi=offload",
        "context=device attention=dot_product",
        f"mlpwi_0=device {GPT3}",
    ],
)
def test_a_key_that_is_named_as_unused_keeps_nothing(keys):
    keys = f"{keys} remat_policy=custom"
    assert keys.partition("=")[0] in rules.idle_keys(helpers.config(*keys.split()))
    assert kept(keys) == tensors("decoder_layer_input", "")


@functools.cache
def gradients(keys):
    model = model_of(f"{keys} dropout_rate=0.1", layers=2)

    def loss(params):
        # Moved off their initial values, at which half of LoRA's gradients are 0.
        params = jax.tree.map(lambda x: x + 0.01, params)
        output, _, (features,), _ = model.forward(
            params, BATCH, np.arange(ROWS, dtype=np.uint32), [0]
        )
        return jax.nn.logsumexp(helpers.logits(output), axis=-1).sum() + (features**2).mean()

    # Fusions differ between policies, and one changed last bit can tip a quantiser's rounding.
    options = {"xla_disable_hlo_passes": "fusion,algsimp"} if "quantization" in keys else {}
    gradient = jax.jit(jax.grad(loss), compiler_options=options)
    found = paths.flatten(gradient(model.initial_params(0, helpers.mesh())))
    for path in paths.with_role(model.weights, Role.BALANCE):
        assert not found.pop(path).any()  # A router's bias has no gradient.
    return list(found.values())


@pytest.mark.parametrize(
    ("policy", "keys"),
    [
        (MIXED, ""),
        ("remat_policy=minimal_offloaded", ""),
        *(slow(f"remat_policy={name}", "") for name in KEPT if name != "minimal_offloaded"),
        slow(MIXED, f"enable_nnx=False scan_layers=False {LORA}"),
        slow("remat_policy=custom qkv_proj=offload mlpwi=device", GPT3),
        slow(MIXED, "quantization=int8"),
        slow("remat_policy=minimal_offloaded", DEEPSEEK),
    ],
)
def test_the_gradients_are_those_without_remat(policy, keys):
    pairs = zip(gradients(f"{policy} {keys}"), gradients(f"remat_policy=none {keys}"), strict=True)
    for ours, plain in pairs:
        assert np.abs(plain).max() > 0
        np.testing.assert_allclose(ours, plain, atol=1e-5 * np.abs(plain).max())


@pytest.mark.parametrize("scan", [slow(True), False])
def test_a_sharded_run_offloads_on_a_cpu_and_says_that_it_saves_nothing(scan, tmp_path):
    mesh = "dcn_data_parallelism=2", "ici_context_parallelism=2", "gradient_accumulation_steps=2"
    common = *mesh, f"scan_layers={scan}", "enable_checkpointing=False", "dropout_rate=0.1"
    plain, offloaded = (
        helpers.Run(tmp_path, name).train(*common, *keys.split())
        for name, keys in {"plain": "context=offload", "offloaded": MIXED}.items()
    )
    np.testing.assert_allclose(offloaded.values(), plain.values(), rtol=2e-5)
    assert offloaded.log.count("saves no memory by offloading here") == 1
    assert "Unused" not in offloaded.log and "offloading" not in plain.log
    assert "Unused, as they are for remat_policy=custom: context\n" in plain.log


@pytest.mark.parametrize(
    ("keys", "places"),
    [
        ("remat_policy=full", []),
        ("remat_policy=minimal", ["Device", "Device"]),
        ("remat_policy=custom moe_mlpwi_0=device moe_mlpwi_1=offload", ["Device", "Host"]),
    ],
)
def test_the_experts_projections_are_kept_only_for_the_chosen_ones(keys, places):
    model = model_of(f"decoder_block=mixtral num_experts=4 num_experts_per_tok=2 {keys}")
    of_experts = [x for x in residuals(model) if x.shape[:2] == (LAYERS, 2 * ROWS * LENGTH)]
    assert sorted(x.memory_space.name for x in of_experts) == places
    assert all(x.shape[2:] == (64,) for x in of_experts)
