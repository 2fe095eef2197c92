"""Muon equals Optax's on plain matrices, however ours are stacked, fused and sharded."""

import math

import jax
import numpy as np
import optax
import pytest

from maxtext.jobs.builders import training
from maxtext.models import params as trees
from maxtext.training.optimizers import newton_schulz
from tests import helpers, programs

RATE = 0.02
GPT3 = "decoder_block=gpt3 base_num_kv_heads=4 trainable_position_size=32 mlp_activations=[gelu]"
LORA = "lora.enable_lora=True lora.lora_rank=3"


def as_matrices(leaves, model):
    """Each layer's weights on their own: matrices in 2-D, by their names, and all else in 1-D."""
    plain = {}
    for path, x in leaves.items():
        at = model.stacking.locate(path)
        if at is None:
            plain[path] = x.ravel()
            continue
        layers = np.moveaxis(x, 1, 0) if at.repeat is None else [x]
        for layer, w in zip(at.layers, layers, strict=True):
            name, (module, kind) = f"{layer}/{at.name}", at.name.split("/")[-2:]
            if module == "MoeBlock_0":
                plain |= {f"{name}/{expert}": own for expert, own in enumerate(w)}
            elif kind not in ("kernel", "lora_a", "lora_b"):
                plain[name] = w.ravel()
            elif kind == "lora_a" or (module, kind) == ("out", "kernel"):
                plain[name] = w.reshape(-1, w.shape[-1])
            elif module == "qkv_proj":
                plain |= {f"{name}/{part}": w[:, part].reshape(len(w), -1) for part in range(3)}
            else:
                plain[name] = w.reshape(len(w), -1)
    return plain


def after_updates(optimizer, params, gradients):
    @jax.jit
    def update(params, state, grads):
        changes, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, changes), state

    state = jax.jit(optimizer.init)(params)
    for grads in gradients:
        params, state = jax.device_get(update(*jax.device_get((params, state)), grads))
    return params


@pytest.mark.parametrize(
    ("keys", "shape"),
    [
        ("muon_consistent_rms=0.2 muon_weight_decay=0.3 muon_beta=0.8", {"fsdp": 2, "tensor": 2}),
        helpers.slow(f"{GPT3} {LORA}", {"data": 2, "tensor": 2}),
        helpers.slow(f"decoder_block=mixtral num_experts=4 {LORA}", {"expert": 2, "fsdp": 2}),
        helpers.slow("scan_layers=False decoder_block=qwen3 use_qk_norm=True", {"fsdp": 4}),
        helpers.slow("scan_layers=False optimizer_memory_host_offload=True", {}),
        helpers.slow("shard_optimizer_over_data=True", {"data": 2, "context": 2, "tensor": 2}),
    ],
)
def test_it_is_optaxs_muon_on_each_layers_matrices(keys, shape):
    config = helpers.config("opt_type=muon", "adamw_mask=[norm]", *keys.split())
    rng = np.random.default_rng(0)
    with jax.set_mesh(mesh := helpers.mesh(**shape)):
        model = helpers.model(*keys.split())
        like = {"params": model.abstract_params(mesh)}
        first, *gradients = (
            jax.tree.map(lambda x: rng.standard_normal(x.shape, np.float32), like) for _ in range(4)
        )
        ours = after_updates(training.optimizer(config, model, lambda _: RATE), first, gradients)
    ours, first, *gradients = (
        as_matrices(trees.flatten(x), model) for x in (ours, first, *gradients)
    )
    reference = optax.contrib.muon(
        RATE,
        beta=config.muon_beta,
        weight_decay=config.muon_weight_decay,
        consistent_rms=config.muon_consistent_rms,
        adam_b2=config.adam_b2,
        adam_weight_decay=config.adam_weight_decay,
    )
    for name, theirs in after_updates(reference, first, gradients).items():
        np.testing.assert_allclose(ours[name], theirs, atol=2e-6, err_msg=name)


def test_the_state_has_the_tree_of_optaxs():
    with helpers.job("opt_type=muon", "mu_dtype=bfloat16") as job:
        state = job.abstract_state()

    def numbers(keys, _):
        is_matrix = "layers" in (path := trees.path_of(keys)) and path.endswith("kernel")
        return optax.contrib.MuonDimensionNumbers(0, -1) if is_matrix else None

    reference = optax.contrib.muon(
        lambda _: RATE,
        mu_dtype="bfloat16",
        muon_weight_dimension_numbers=jax.tree.map_with_path(numbers, state["params"]),
    )
    ours, theirs = (
        jax.tree.map(lambda x: (x.shape, x.dtype), tree)
        for tree in (state["opt_state"], jax.eval_shape(reference.init, state["params"]))
    )
    assert ours == theirs


def orthogonalized(shape, spec, **mesh_shape):
    """The compiled program for a stack [inputs, layers, outputs], if its results are Optax's."""
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    with jax.set_mesh(helpers.mesh(**mesh_shape)):
        function = jax.jit(
            lambda x: newton_schulz.orthogonalize(x, spec, [0], [2], 1e-8),
            in_shardings=spec,
            out_shardings=spec,
        )
        program = function.lower(x).compile()
        ours = program(jax.device_put(x, spec))
    reference = optax.contrib.scale_by_muon(
        beta=0.0, weight_dimension_numbers=optax.contrib.MuonDimensionNumbers(0, 2)
    )
    theirs, _ = jax.jit(lambda x: reference.update(x, reference.init(x)))(x)
    np.testing.assert_allclose(ours, theirs, atol=1e-5)
    return program


@pytest.mark.parametrize(
    ("shape", "spec", "mesh_shape", "team"),
    [
        ((64, 8, 128), jax.P("fsdp", None, "tensor"), {"fsdp": 4, "tensor": 2}, 1),
        ((128, 2, 64), jax.P("fsdp"), {"fsdp": 8}, 4),
        helpers.slow((64, 7, 100), jax.P("fsdp"), {"fsdp": 8}, 1),  # Both trades are padded.
        helpers.slow((64, 1, 128), jax.P("fsdp", None, "tensor"), {"fsdp": 2, "tensor": 4}, 8),
        helpers.slow((64, 8, 128), jax.P(), {"data": 8}, 1),
    ],
)
def test_each_device_does_its_share_and_gathers_no_stack(shape, spec, mesh_shape, team):
    program = orthogonalized(shape, spec, **mesh_shape)
    rows, columns = sorted(shape[::2])
    # XLA counts the body of a loop once. Alone, a device would make three products for each layer.
    whole = shape[1] * 2 * rows * rows * (2 * columns + rows)
    assert program.cost_analysis()["flops"] < 1.3 * whole / 8
    found = programs.collectives(program.as_text())
    looped = [x for x in found if x.is_in_a_loop]
    assert {len(group) for x in looped for group in x.groups} == {team} - {1}
    once = sorted(x.elements for x in found if not x.is_in_a_loop)
    if "data" in mesh_shape:  # Every copy of the model needs the result.
        assert once.pop() == math.prod(shape)
    assert max(once, default=0) < 1.3 * math.prod(shape) / 8
