"""Routing, the balance loss and the experts' load, against their definitions."""

import json
import math

import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies

from maxtext.configs.teacher import teacher_config
from maxtext.data import trees
from maxtext.data.batch import pack_chains
from maxtext.jobs.builders.model import model_config
from maxtext.models.flax_nnx import nnx
from maxtext.models.layers import router
from maxtext.models.layers.router import Router, RouterConfig
from maxtext.models.model import real_tokens
from maxtext.models.params import flatten
from maxtext.reporting import expert_load
from tests import helpers
from tests import huggingface as hf
from tests.kernels import forests

MIXTURE = "decoder_block=mixtral", "num_experts=4", "num_experts_per_tok=2"
SEEDS = strategies.integers(0, 2**32 - 1)


def route(config, logits, bias=None, is_real=None):
    experts = logits.shape[-1]
    layer = Router(config, experts, experts)
    weights = {"kernel": np.eye(experts, dtype=np.float32)}
    nnx.update(layer, weights | ({"bias": bias} if config.bias else {}))
    return layer(logits, np.ones(logits.shape[:2], bool) if is_real is None else is_real)


@hypothesis.given(SEEDS)
@hypothesis.settings(max_examples=10)
def test_grouped_routing_chooses_by_the_biased_scores_and_weights_by_the_plain_ones(seed):
    rng = np.random.default_rng(seed)
    logits, bias = np.float32(rng.normal(size=(1, 6, 12))), np.float32(rng.normal(-1, 0.3, 12))
    config = RouterConfig(3, "sigmoid", True, 2.5, "choice", groups=4, chosen_groups=2)
    choices, weights, _ = route(config, logits, bias)
    for token, scores in enumerate(1 / (1 + np.exp(-logits[0]))):
        biased = scores + bias
        groups = np.argsort(np.sort(biased.reshape(4, 3))[:, 1:].sum(1))[2:]
        allowed = [expert for expert in range(12) if expert // 3 in groups]
        best = sorted(allowed, key=lambda expert: -biased[expert])[:3]
        assert choices[0, token].tolist() == best
        np.testing.assert_allclose(weights[0, token], 2.5 * scores[best] / scores[best].sum(), 1e-5)


def test_the_balance_loss_is_of_each_rows_real_tokens():
    logits = np.float32(np.random.default_rng(0).normal(size=(3, 9, 4)))
    is_real = np.arange(9) < np.array([[9], [4], [0]])
    losses = router.balance_loss(route(RouterConfig(2), logits, is_real=is_real), is_real)
    for row, length in (0, 9), (1, 4):
        own = logits[row, :length]
        shares = np.bincount(np.argsort(own)[:, 2:].ravel(), minlength=4) / length
        np.testing.assert_allclose(losses[row], 4 * shares @ jax.nn.softmax(own).mean(0), 1e-5)
    assert losses[2] == 0


@hypothesis.given(SEEDS, strategies.sampled_from([0.1, 0.5, 1, 1.25, 3]))
@hypothesis.settings(max_examples=10)
def test_an_expert_takes_the_first_tokens_of_each_row_up_to_its_capacity(seed, factor):
    rng = np.random.default_rng(seed)
    choices = np.argsort(rng.random((2, 11, 5)) * np.arange(1, 6))[..., :2]
    choices[rng.random((2, 11)) < 0.2] = 5  # Padding takes up no room.
    expected = choices.copy()
    for row, expert in np.ndindex(2, 5):
        tokens, slots = np.nonzero(choices[row] == expert)
        late = slice(int(max(factor * math.ceil(11 * 2 / 5), factor)), None)
        expected[row, tokens[late], slots[late]] = 5
    np.testing.assert_array_equal(router.within_capacity(choices, 5, factor), expected)


@hypothesis.given(SEEDS)
@hypothesis.settings(max_examples=10)
def test_every_token_of_a_forest_is_routed_and_no_padding_is(seed):
    rng = np.random.default_rng(seed)
    parents = forests.random_parents(rng, 20, turn=0.3)
    forest = trees.forest(np.zeros(20, np.int32), parents, rng.integers(0, 2, 20))
    batch = trees.pack_forests([[forest]], 32)
    is_in_a_tree = (parents >= 0) | np.isin(np.arange(20), parents)
    assert real_tokens(batch)[0].tolist() == [*is_in_a_tree, *[False] * 12]
    short = pack_chains([[np.zeros(2, np.int32), np.zeros(4, np.int32)]], 8)
    assert real_tokens(short)[0].tolist() == [True] * 4 + [False] * 4


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    """Rows of unequal lengths, and a balance loss that matters."""
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("rows") / "rows.jsonl"
    rows = [{"text": "".join(rng.choice(list("abcdef"), 3 + 7 * i % 25))} for i in range(40)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = "dataset_type=files", f"train_files={path}", "packing=False", "steps=3"
    return *MIXTURE, *data, "load_balance_loss_weight=0.5"


@pytest.fixture(scope="module")
def run(keys, tmp_path_factory):
    return helpers.Run(tmp_path_factory.mktemp("mixture")).train(*keys)


def test_the_balance_loss_and_the_load_are_logged(run):
    loss, own, balance = (run.values(f"learning/{x}") for x in ("loss", "lm_loss", "moe_lb_loss"))
    np.testing.assert_allclose(loss, np.add(own, balance), rtol=1e-6)
    assert 0.5 * 2 < balance[0] < 0.5 * 4  # Between an even load's and the worst.
    busiest = run.values(expert_load.BUSIEST)[0]
    assert f"moe_lb_loss: {balance[0]:.6f}, moe_load_max: {busiest:.2f}\n" in run.log
    assert run.values(expert_load.IDLEST)[0] < 1 < busiest <= 2
    load = expert_load.read(str(run.folder))
    assert load[:3] == (0, 2, [0, 1])
    assert load.tokens.sum(1).tolist() == [2 * sum(run.values("learning/total_weights"))] * 2


@pytest.mark.parametrize(
    "other",
    [
        "per_device_batch_size=0.5 ici_tensor_parallelism=2 gradient_accumulation_steps=2",
        helpers.slow("enable_nnx=False scan_layers=False remat_policy=none"),
    ],
)
def test_they_do_not_depend_on_how_a_step_is_computed(run, keys, other, tmp_path):
    again = helpers.Run(tmp_path).train(*keys, *other.split())
    for name in "loss", "moe_lb_loss", "raw_grad_norm", "moe_load_max", "moe_load_min":
        ours, theirs = (own.values(f"learning/{name}") for own in (again, run))
        np.testing.assert_allclose(ours, theirs, rtol=2e-5, err_msg=name)
    tables = (expert_load.read(str(own.folder)).tokens for own in (again, run))
    np.testing.assert_array_equal(*tables)


@pytest.mark.slow
def test_tokens_are_dropped_only_on_maxtexts_dense_path_and_never_unseen(run, keys, tmp_path):
    unused = helpers.Run(tmp_path, "unused").train(*keys, "capacity_factor=0.5")
    assert unused.values() == run.values()
    assert "unless sparse_matmul=False, as in MaxText: capacity_factor" in unused.log
    dropping = helpers.Run(tmp_path).train(*keys, "capacity_factor=0.5", "sparse_matmul=False")
    assert dropping.values()[0] != run.values()[0]
    assert f"moe_dropped: {dropping.values(expert_load.DROPPED)[0]:.2%}" in dropping.log
    assert not any(run.values(expert_load.DROPPED))


def test_a_key_that_the_family_would_not_read_is_refused():
    refusal = helpers.maxtext("check", *helpers.TINY, "num_experts=4").refusal()
    assert "num_experts=4 would not act in decoder_block=llama2; remove it, or take " in refusal
    assert "mixtral" in refusal


def biases(run, step):
    """[layers, experts], of a checkpoint."""

    def read(model, params):
        leaves = sorted(flatten(params).items())
        found = [np.asarray(x) for path, x in leaves if path.endswith("gate/bias")]
        return np.concatenate([x.reshape(8, -1).T for x in found])

    return hf.on_weights(run.items(step), read, "weight_dtype=bfloat16")


@pytest.mark.parametrize(
    "other",
    ["weight_dtype=bfloat16", helpers.slow("scan_layers=False gradient_accumulation_steps=2")],
)
def test_a_routers_bias_moves_against_the_load_and_does_not_decay(other, tmp_path):
    keys = *helpers.DEEPSEEK, "routed_bias_update_rate=0.001", "adam_weight_decay=10"
    keys = *keys, *other.split(), "learning_rate_schedule_steps=4"
    run, expected = helpers.Run(tmp_path), np.zeros((2, 8), np.float32)
    for step in range(2):
        load = expert_load.read(str(run.train(*keys, f"steps={step + 1}").folder))
        assert load[:3] == (step, step, [1, 2])
        expected += np.float32(0.001 * np.sign(load.tokens.mean(1, keepdims=True) - load.tokens))
    assert len(np.unique(expected)) > 1
    np.testing.assert_array_equal(biases(run, 1), expected)


def test_a_frozen_bias_is_not_moved(tmp_path):
    keys = *helpers.DEEPSEEK, "routed_bias_update_rate=1"
    attempt = helpers.Run(tmp_path).attempt(*keys, "trainable_parameters_mask=[wo]")
    assert "gate/bias, which trainable_parameters_mask freezes" in attempt.refusal()


def test_a_teacher_drops_no_token():
    dropping = "sparse_matmul=False", "capacity_factor=0.5", "teacher_overrides.head_dim=4"
    student = helpers.config(*MIXTURE, *dropping)
    models = map(model_config, (student, teacher_config(student)))
    assert [model.options.capacity_factor for model in models] == [0.5, 0]
