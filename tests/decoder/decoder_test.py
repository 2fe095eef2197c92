"""Decoding with the paged cache gives what the training forward pass gives."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from maxtext.data.batch import pack_chains
from maxtext.inference.decoder import PAGE, Chunk, Decoder
from maxtext.models.model import Model
from maxtext.models.params import EMBEDDING, flatten, unflatten
from maxtext.models.weights import LAYER_AXIS, Role
from tests import helpers
from tests.helpers import random_params

RNG = np.random.default_rng(0)
LONG, SHORT, OTHER = (RNG.integers(256, size=n).tolist() for n in (4 * PAGE + 12, 9, 4))
CHUNK, ROWS, PAGES, TABLE = 160, 4, 12, 6


def whole_logits(model, params, *rows):
    batch = pack_chains([[np.array([*row, 0])] for row in rows], 5 * PAGE)
    return np.asarray(jax.jit(lambda p: helpers.logits(model.output(p, batch)))(params), np.float32)


def chunk_of(*pieces):
    """A piece is its row, its first position, its tokens and its page table."""
    columns = [
        (token, at, row, table[at // PAGE])
        for row, start, tokens, table in pieces
        for at, token in enumerate(tokens, start)
    ]
    columns += [(0, 0, -1, 0)] * (CHUNK - len(columns))
    return Chunk(*np.array(columns, np.int32).T, padded(pieces[0][3]))


def padded(table):
    return np.array([*table, *[0] * (TABLE - len(table))], np.int32)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=3)
def run(decoder, method, weights, cache, *arguments):
    hidden, cache = getattr(decoder, method)(weights, cache, *arguments)
    return decoder.logits(weights, hidden), cache


def decoded_logits(decoder, weights):
    """Returns the logits of LONG, of SHORT, and of OTHER after all but the last 4 of LONG."""
    # Pages are used again without being cleared, so nothing may depend on what they held.
    cache = jax.tree.map(lambda x: x + np.nan, decoder.empty_cache(PAGES, ROWS))
    long, short, fork, cut = [7, 2, 9, 4, 5], [3], [7, 2, 9, 4, 11], len(LONG) - 4
    first, cache = run(decoder, "prefill", weights, cache, chunk_of((0, 0, LONG[:150], long)))
    chunk = chunk_of((0, 150, LONG[150:cut], long), (3, 0, SHORT[:5], short))
    second, cache = run(decoder, "prefill", weights, cache, chunk)
    cache = jax.jit(decoder.fork, donate_argnums=0)(cache, *np.int32([[0], [2], [5], [11]]))
    tables, steps = np.stack([padded(x) for x in (long, long, fork, short)]), []
    for i in range(4):  # SHORT's row waits for two steps, in which the others share their pages.
        tokens = np.int32([LONG[cut + i], 999, OTHER[i], SHORT[3 + i]])
        positions, active = np.int32([cut + i, 1, cut + i, 3 + i]), np.array([1, 0, 1, i > 1], bool)
        logits, cache = run(decoder, "step", weights, cache, tokens, positions, tables, active)
        steps.append(logits)
    first, second, steps = np.asarray(first), np.asarray(second), np.array(steps)
    return (
        np.concatenate([first[:150], second[: cut - 150], steps[:, 0]]),
        np.concatenate([second[cut - 150 :][:5], steps[2:, 3]]),
        steps[:, 2],
    )


WINDOW = "attention_type=local_sliding sliding_window_size=9"
LORA = "lora.enable_lora=True lora.lora_rank=4"


TIED = "logits_via_embedding=True"
DEEPSEEK = " ".join(helpers.DEEPSEEK)
HYBRID = " ".join(helpers.HYBRID)
MESH = {"fsdp": 2, "tensor": 2}
MIXTURE = "decoder_block=mixtral num_experts=4 num_experts_per_tok=2"


def assert_decodes_as(model, params, decoder, given, donate, atol=5e-5):
    whole = whole_logits(model, params, LONG, SHORT, LONG[:-4] + OTHER, SHORT)
    long, short, fork = decoded_logits(decoder, decoder.prepare(given, donate))
    np.testing.assert_allclose(long, whole[0, : len(LONG)], atol=atol)
    np.testing.assert_allclose(short, whole[1, :7], atol=atol)
    np.testing.assert_allclose(fork, whole[2, len(LONG) - 4 : len(LONG)], atol=atol)


@pytest.mark.parametrize(
    ("keys", "shape", "donate"),
    [
        (f"decoder_block=qwen3 use_qk_norm=True {TIED} {LORA}", {}, False),
        (f"{WINDOW} scan_layers=False weight_dtype=bfloat16", {}, True),
        (f"{WINDOW} {LORA}", MESH, False),
        (f"{DEEPSEEK} {LORA}", {}, True),
        (f"{HYBRID} {LORA}", {}, True),
        helpers.slow(f"{HYBRID} gdn_conv_kernel_dim=1 weight_dtype=bfloat16", MESH, False),
        helpers.slow(
            "model_name=gemma2-2b sliding_window_size=9 final_logits_soft_cap=1", {}, True
        ),
        helpers.slow(
            "model_name=gemma3-4b sliding_window_size=9 base_num_decoder_layers=7", {}, True
        ),
        helpers.slow(
            f"{DEEPSEEK} q_lora_rank=0 attention_bias=True scan_layers=False", MESH, False
        ),
        helpers.slow(f"{MIXTURE} scan_layers=False weight_dtype=bfloat16", {}, False),
        helpers.slow(f"{MIXTURE} {LORA}", MESH | {"expert": 2}, True),
        helpers.slow(
            "decoder_block=gpt3 trainable_position_size=320 base_num_kv_heads=4", {}, True
        ),
        helpers.slow("scan_layers=False", {"context": 2, "tensor": 4}, True),
        helpers.slow(f"attention=xla {TIED} tied_head_dtype=bfloat16", {}, True),
    ],
)
def test_prefills_forks_and_steps_give_the_logits_of_whole_rows(keys, shape, donate):
    with jax.set_mesh(mesh := helpers.mesh(**shape)):
        model = helpers.model(*keys.split())
        params = random_params(model, mesh)
        assert_decodes_as(model, params, Decoder(model), params, donate)


@pytest.mark.parametrize("shape", [{}, helpers.slow({"tensor": 2})])
def test_a_cap_sinks_and_a_scale_act_as_in_training(shape):
    with jax.set_mesh(mesh := helpers.mesh(**shape)):
        config = helpers.model(*WINDOW.split(), "fold_query_scale=False").config
        (group,) = config.decoder.groups
        (block,) = group.cycle
        mixer = dataclasses.replace(block.mixer, scale=0.7, soft_cap=1.5, sinks=True)
        group = dataclasses.replace(group, cycle=(dataclasses.replace(block, mixer=mixer),))
        decoder = dataclasses.replace(config.decoder, groups=(group,))
        model = Model(dataclasses.replace(config, decoder=decoder))
        params = random_params(model, mesh)
        assert_decodes_as(model, params, Decoder(model), params, False)


@pytest.mark.slow
@pytest.mark.parametrize(("key", "atol"), [("dtype=bfloat16", 0.15), ("quantization=int8", 0.15)])
def test_coarse_arithmetic_differs_from_trainings_only_by_its_rounding(key, atol):
    with jax.set_mesh(mesh := helpers.mesh()):
        model = helpers.model(key)
        params = random_params(model, mesh)
        assert_decodes_as(model, params, Decoder(model), params, True, atol)


@pytest.mark.parametrize(
    ("keys", "shape"),
    [
        (f"{TIED} {LORA}", {}),
        helpers.slow("", MESH),
        helpers.slow(MIXTURE, {"fsdp": 2, "expert": 2}),
    ],
)
def test_int8_gives_the_logits_of_the_rounded_model(keys, shape):
    with jax.set_mesh(mesh := helpers.mesh(**shape)):
        model = helpers.model(*keys.split())
        params = flatten(random_params(model, mesh))
        rounded = dict(params)
        for path, weight in flatten(model.weights).items():
            inputs = [axis + (axis >= LAYER_AXIS) for axis in range(weight.inputs)]
            inputs = [-2] if weight.role is Role.EXPERTS else inputs
            is_rounded = weight.role in (Role.MATRIX, Role.EXPERTS, Role.HEAD)
            if is_rounded or (path == EMBEDDING and TIED in keys):
                w = np.asarray(params[path])
                step = abs(w).max(tuple(inputs or [1]), keepdims=True) / 127
                rounded[path] = np.round(w / step) * step
        decoder = Decoder(model, int8=True)
        assert_decodes_as(model, unflatten(rounded), decoder, unflatten(params), False)


def test_live_weights_are_not_copied_and_donated_ones_do_not_stay():
    with jax.set_mesh(mesh := helpers.mesh()):
        model = helpers.model(TIED, "weight_dtype=bfloat16")
        params = model.initial_params(0, mesh)
        live = jax.tree.leaves(Decoder(model).prepare(params))
        assert set(map(id, live)) == set(map(id, jax.tree.leaves(params)))
        laid_out = jax.tree.leaves(Decoder(model).prepare(params, donate=True))
    assert {x.dtype.name for x in laid_out} == {"bfloat16"}
    assert all(x.is_deleted() != ("norm" in path) for path, x in flatten(params).items())


def test_on_one_cpu_a_token_has_the_same_bits_in_any_batch_prefilled_or_stepped():
    with jax.set_mesh(mesh := helpers.mesh()):
        model = helpers.model()
        decoder = Decoder(model)
        weights = decoder.prepare(random_params(model, mesh))
        in_a_batch = decoded_logits(decoder, weights)[1]
        cache, alone = decoder.empty_cache(2, 1), []
        for position, token in enumerate(SHORT[:7]):
            row = np.int32([token]), np.int32([position]), np.int32([[1]]), np.array([True])
            logits, cache = run(decoder, "step", weights, cache, *row)
            alone.append(logits[0])
    np.testing.assert_array_equal(alone, in_a_batch)


@pytest.mark.parametrize(
    ("keys", "shape"), [(f"{TIED} weight_dtype=bfloat16", {}), ("", MESH), (MIXTURE, {})]
)
def test_a_step_copies_neither_the_cache_nor_a_stack_of_weights(keys, shape):
    sizes = "base_emb_dim=256", "base_mlp_dim=1024", "base_num_decoder_layers=16", "vocab_size=4096"
    with jax.set_mesh(mesh := helpers.mesh(**shape)):
        model = helpers.model(*keys.split(), *sizes)
        decoder = Decoder(model)
        params = model.abstract_params(mesh)
        row = np.int32([0]), np.int32([0]), np.int32([[1] * 16]), np.array([True])
        step = jax.jit(
            lambda p, *rest: run(decoder, "step", decoder.prepare(p), *rest), donate_argnums=1
        )
        sizes = (
            step.lower(params, decoder.abstract_cache(4096, 1), *row).compile().memory_analysis()
        )
        assert sizes.alias_size_in_bytes == decoder.cache_bytes(4096, 1)
    one_layer = 256 * 1024 * 2  # XLA's own matmuls take a copy of each layer in turn.
    assert sizes.temp_size_in_bytes < (8 * one_layer if shape else one_layer / 4)


def test_cache_bytes_are_those_on_one_device():
    with jax.set_mesh(helpers.mesh(fsdp=2, tensor=2)):
        decoder = Decoder(helpers.model())
        held = sum(x.addressable_data(0).nbytes for x in jax.tree.leaves(decoder.empty_cache(5, 2)))
        assert decoder.cache_bytes(5, 2) == held == 2 * 2 * 5 * PAGE * 8 * 4
