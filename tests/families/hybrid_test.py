"""Whole models with delta nets: on forests, on meshes, in each job, and their keys and settings."""

import functools
import json
import re

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from maxtext.checkpoints.huggingface.write import Exporter
from maxtext.configs import loader, rules
from maxtext.data import trees
from maxtext.errors import UserError
from maxtext.jobs.builders.model import validated_model
from maxtext.training.losses.logprobs import token_logprobs
from tests import helpers
from tests import huggingface as hf
from tests.helpers import HYBRID, slow
from tests.kernels.forests import path_to, random_parents

LENGTH = 136


@functools.cache
def on_mesh(keys="", **shape):
    """A function from rows of forests to their log-probabilities, and the gradients of the sum."""
    with jax.set_mesh(mesh := helpers.mesh(**shape)):
        model = validated_model(helpers.config(*HYBRID, *keys.split()))
        params = helpers.random_params(model, mesh)

    @jax.jit
    @functools.partial(jax.value_and_grad, has_aux=True)
    def total(params, batch):
        logprobs = token_logprobs(model.output(params, batch), batch.targets)
        return (logprobs * batch.weights).sum(), logprobs

    def run(*rows):
        with jax.set_mesh(mesh):
            (_, logprobs), gradients = total(params, trees.pack_forests(rows, LENGTH))
        return np.asarray(logprobs), jax.device_get(gradients)

    return run


def random_forest(seed, length=LENGTH, turn=0.03):
    rng = np.random.default_rng(seed)
    return trees.forest(rng.integers(256, size=length), random_parents(rng, length, turn))


def assert_same_gradients(ours, expected):
    for own, other in zip(jax.tree.leaves(ours), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(own, other, atol=1e-4 * np.abs(other).max(), rtol=0)


@settings(max_examples=4)
@given(st.integers(0, 2**16))
def test_a_tree_gives_the_values_and_gradients_of_its_paths(seed):
    tree, totals, is_counted = random_forest(seed), [], np.zeros(LENGTH, bool)
    logprobs, gradients = on_mesh()([tree])
    for leaf in np.setdiff1d(np.arange(LENGTH), tree.parents):
        path = path_to(tree.parents, leaf)
        own, more = on_mesh()([trees.forest(tree.tokens[path], weights=~is_counted[path])])
        np.testing.assert_allclose(own[0, 1 : len(path)], logprobs[0, path[1:]], atol=2e-5)
        totals.append(more)
        is_counted[path] = True
    assert_same_gradients(gradients, jax.tree.map(lambda *x: sum(x), *totals))


def test_editing_one_packed_document_changes_nothing_in_another():
    first, second, other, last = map(random_forest, range(4), (50, 30, 30, 56), [0] * 4)
    before, after = (on_mesh()([first, own, last])[0][0] for own in (second, other))
    np.testing.assert_array_equal(before[:50], after[:50])
    np.testing.assert_array_equal(before[80:], after[80:])
    assert (before[51:80] != after[51:80]).all()


@pytest.mark.parametrize(
    ("keys", "shape"),
    [
        ("attention=xla remat_policy=none", {"fsdp": 2, "context": 2, "tensor": 2}),
        slow("enable_nnx=False", {"expert": 2, "context": 4}),
    ],
)
def test_any_mesh_gives_what_one_device_gives(keys, shape):
    rows = [random_forest(1)], [random_forest(2, turn=0.2)]
    logprobs, gradients = on_mesh(keys, **shape)(*rows)
    alone = [on_mesh()(row) for row in rows]
    np.testing.assert_allclose(logprobs, np.concatenate([x for x, _ in alone]), atol=2e-5)
    assert_same_gradients(gradients, jax.tree.map(np.add, *(x for _, x in alone)))


def test_shards_that_do_not_divide_the_heads_are_refused_by_name():
    with jax.set_mesh(helpers.mesh(context=8)), pytest.raises(UserError, match="ici_context_par"):
        validated_model(helpers.config(*HYBRID))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("gdn_num_key_heads=3", "gdn_num_key_heads=3 must divide gdn_num_value_heads=4"),
        ("partial_rotary_factor=0.4", "is 3 elements, which must be even"),
        ("layer_types=[sliding_attention,full_attention]", "takes only linear_attention and"),
        ("ici_context_parallelism=8", "8 shards together, which do not divide gdn_num_value_heads"),
        ("inhomogeneous_layer_cycle_interval=1", "and no delta net; set it to 4"),
        ("shared_experts=2", "always has one"),
        ("fold_query_scale=True", "fold_query_scale does not act"),
        ("gdn_split_projections=True", "would not act in decoder_block=qwen3_next"),
    ],
)
def test_keys_that_describe_no_hybrid_are_refused(keys, message):
    (obstacle,) = rules.obstacles(helpers.config(*HYBRID, keys), rules.Stage.MODEL)
    assert message in obstacle


@pytest.mark.parametrize(
    "key", ["layer_types=[linear_attention,full_attention]", "gdn_key_head_dim=8"]
)
def test_other_families_refuse_the_keys_of_a_delta_net(key):
    (obstacle,) = rules.obstacles(helpers.config(key), rules.Stage.MODEL)
    assert key.partition("=")[0] in obstacle and "decoder_block=llama2" in obstacle


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"linear_num_key_heads": 3}, "linear_num_key_heads=3 must divide"),
        ({"linear_conv_kernel_dim": 10**9}, "linear_conv_kernel_dim=1000000000 must be a whole"),
        ({"full_attention_interval": 0}, "full_attention_interval=0 must be a whole"),
        ({"layer_types": ["sliding_attention"] * 4}, "layer_types='sliding_attention'"),
        ({"partial_rotary_factor": 2}, "partial_rotary_factor=2 must be a number"),
        ({"shared_expert_intermediate_size": 0}, "shared_expert_intermediate_size=0 must be"),
    ],
)
def test_settings_that_we_cannot_compute_are_refused_by_name(changes, message, tmp_path):
    config = json.loads((hf.FAMILIES["qwen3_next"] / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    with pytest.raises(UserError, match=re.escape(message)):
        loader.load([f"load_parameters_path={tmp_path}"])


@pytest.mark.parametrize("key", ["use_qk_norm_in_gdn=False", "gdn_conv_activation=relu"])
def test_what_transformers_cannot_express_is_not_exported(key):
    with jax.set_mesh(helpers.mesh()), pytest.raises(UserError, match=key.partition("=")[0]):
        Exporter(helpers.model(*HYBRID, key), helpers.config(*HYBRID, key)).settings(32)


def test_heads_that_would_fit_the_stored_shapes_and_misread_them_are_refused():
    keys = "gdn_num_key_heads=4", "gdn_key_head_dim=4"
    with pytest.raises(UserError, match=r"gdn_num_key_heads=.*4.* would misread"):
        loader.load([f"load_parameters_path={hf.FAMILIES['qwen3_5_text']}", *keys])
