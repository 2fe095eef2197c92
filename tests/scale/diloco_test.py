"""DiLoCo's replicas: what they exchange, and when."""

import functools

import jax
import numpy as np
import pytest

from maxtext.models import params
from maxtext.training.state import model_params
from tests import corpora, helpers, programs

TWO = "enable_diloco=True", "ici_diloco_parallelism=2"
STREAMING = [
    *("enable_streaming_diloco=True", "num_diloco_fragments=3", "diloco_sync_period=3"),
    *("num_communication_overlapping_steps=1", "communication_overlapping_alpha=0.25"),
]


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    """Unpacked rows of unequal lengths, so that the replicas see unequal numbers of tokens."""
    data = corpora.write(tmp_path_factory.mktemp("data") / "a.jsonl", corpora.texts(300, longest=9))
    return ["dataset_type=files", f"train_files={data}", "packing=False", "dropout_rate=0.1"]


def test_with_a_period_of_one_and_plain_sgd_it_is_data_parallelism(text, tmp_path):
    keys = [*text, "opt_type=sgd", "learning_rate=0.3", "gradient_clipping_threshold=0"]
    keys += ["enable_checkpointing=False"]
    together = helpers.Run(tmp_path, "together").train(*keys, "ici_data_parallelism=2")
    outer = "diloco_sync_period=1", "diloco_outer_lr=1", "diloco_outer_momentum=0"
    apart = helpers.Run(tmp_path).train(*keys, *TWO, *outer)
    np.testing.assert_allclose(apart.values(), together.values(), rtol=1e-5)
    assert apart.values("learning/total_weights") == together.values("learning/total_weights")
    assert apart.values("learning/loss_island_0") != apart.values("learning/loss_island_1")


@pytest.mark.parametrize(
    "keys",
    [
        "ici_tensor_parallelism=2 gradient_accumulation_steps=2",
        helpers.slow(
            "ici_pipeline_parallelism=2 ici_data_parallelism=2 opt_type=muon "
            "shard_optimizer_over_data=True skip_step_on_spikes=True"
        ),
    ],
)
def test_the_inner_step_has_no_collective_between_replicas(keys):
    with helpers.job(*TWO, *keys.split()) as job:
        found = programs.collectives(job.lower(job.abstract_state()).compile().as_text())
    assert found
    assert not [x for x in found if x.crosses(4)]


@pytest.mark.parametrize(
    ("keys", "layers"),
    [("scan_layers=True", [0, 2]), ("scan_layers=False use_sequential_layers=True", [0, 1])],
)
def test_a_fragment_takes_nesterovs_step_and_reaches_the_replicas_later(keys, layers):
    with helpers.job(*TWO, *STREAMING, "base_num_decoder_layers=4", *keys.split()) as job:
        abstract, rng = job.abstract_state(), np.random.default_rng(0)
        before = jax.tree.map(lambda x: rng.uniform(1, 2, x.shape).astype(x.dtype), abstract)
        state = jax.tree.map(lambda x, like: jax.device_put(x, like.sharding), before, abstract)
        exchange, metrics = (
            job.after_step(abstract),
            {"loss": np.ones(2), "total_weights": np.ones(2)},
        )
        state = exchange(0, state, metrics)[0]
        first = jax.tree.map(np.array, state)
        second = jax.tree.map(np.array, exchange(1, state, metrics)[0])

        def kernels(tree):
            block = functools.partial(job.model.stacking.block_params, tree)
            return np.array([block(layer)["mlp"]["wo"]["kernel"] for layer in range(4)])

        def of_replicas(state):
            weights = state["opt_state"].weights["params"]
            return np.array([kernels(jax.tree.map(lambda x, i=i: x[i], weights)) for i in (0, 1)])

        outer, seen = kernels(model_params(before)), before["opt_state"].seen[:, 1]
        gradient = outer - np.average(of_replicas(before), 0, seen)
        momentum = gradient + 0.9 * kernels(before["opt_state"].momentum["params"])
        outer[layers] -= 0.3 * (gradient + 0.9 * momentum)[layers]
        np.testing.assert_allclose(kernels(model_params(first)), outer, rtol=1e-5)
        np.testing.assert_array_equal(of_replicas(first), replicas := of_replicas(before))
        replicas[:, layers] = 0.25 * replicas[:, layers] + 0.75 * outer[layers]
        np.testing.assert_allclose(of_replicas(second), replicas, rtol=1e-5)
    assert not first["opt_state"].seen[:, 1].any()
    embeddings = (params.subtree(model_params(x), params.EMBEDDING) for x in (before, second))
    np.testing.assert_array_equal(*embeddings)  # The first fragment's turn is the third.


@pytest.mark.parametrize(
    "keys", [["diloco_sync_period=3"], helpers.slow([*STREAMING, "weight_dtype=bfloat16"])]
)
def test_it_resumes_within_a_period_and_evaluates_the_outer_weights(keys, text, tmp_path):
    keys = [*text, *TWO, *keys, "steps=6", "learning_rate_schedule_steps=6"]
    keys += ["eval_fraction=0.1", "eval_interval=1", "eval_steps=1"]
    whole, run = helpers.Run(tmp_path, "whole").train(*keys), helpers.Run(tmp_path)
    run.train(*keys, "steps=4")
    if "enable_streaming_diloco=True" not in keys:
        assert "With steps=4, the last 1 follow the last outer update" in run.log
        losses = whole.values("eval/avg_loss")[-12::2]  # Each is there for its batch too.
        assert losses[0] == losses[1] != losses[2] == losses[3] == losses[4] != losses[5]
    refusal = run.attempt(*keys, "ici_diloco_parallelism=-1", "ici_fsdp_parallelism=2").refusal()
    assert "ici_diloco_parallelism was 2 and is 4" in refusal
    assert run.train(*keys).values() == whole.values()


@pytest.mark.slow
def test_a_run_whose_data_ends_within_its_first_period_says_so(text, tmp_path):
    run = helpers.Run(tmp_path).train(*text, *TWO, "steps=72", "max_documents=9")
    assert f"ends after {len(run.values())} steps, and the outer weights" in run.log


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            "enable_diloco=True eval_interval=2 eval_steps=1 early_stopping_patience=1",
            "val=36 or more",
        ),
        ("ici_diloco_parallelism=2", "need enable_diloco=True"),
        ("enable_streaming_diloco=True num_diloco_fragments=2", "needs enable_diloco=True"),
        ("enable_diloco=True enable_streaming_diloco=True", "needs num_diloco_fragments"),
        (f"enable_diloco=True {' '.join(STREAMING)} num_diloco_fragments=4", "take 3 or fewer"),
        (
            f"enable_diloco=True {' '.join(STREAMING)} num_communication_overlapping_steps=3",
            "not less than the 3 steps",
        ),
    ],
)
def test_refusals(keys, message, tmp_path):
    assert message in helpers.Run(tmp_path).attempt(*keys.split()).refusal()
