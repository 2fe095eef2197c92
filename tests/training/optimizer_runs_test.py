"""Whole runs with the optimizer's options: what they do, and how they resume."""

import json
import shutil

import jax
import numpy as np
import pytest

from maxtext.checkpoints.record import read_record
from maxtext.checkpoints.restore import Checkpoint
from maxtext.models import params as trees
from maxtext.training.objectives.base import StepContext
from tests import helpers

SPIKE = 4
# It makes the same update with or without skipping, up to the spike.
MUON = (
    *("opt_type=muon", "lr_schedule_type=wsd", "wsd_decay_steps_fraction=0.5", "steps=7"),
    *("trainable_parameters_mask=[mlp, logits_dense]", "grad_dtype=bfloat16"),
    *("skip_step_on_spikes=True", "skip_step_interval=8", "skip_step_scaling_factor=1"),
    *("shard_optimizer_over_data=True", "ici_data_parallelism=2", "checkpoint_period=1"),
)
MASKED = "opt_state/inner_states/trainable/inner_state"


def with_a_spike(folder):
    """The keys of data that repeats a word, but for one step of tokens that no model expects."""
    rows = np.tile([1, 2, 3], (8 * 8, 11))
    rows[8 * SPIKE : 8 * SPIKE + 8] = np.random.default_rng(0).integers(4, 256, (8, 33))
    path = folder / "rows.jsonl"
    path.write_text("".join(json.dumps({"text": row[:32]}) + "\n" for row in rows.tolist()))
    keys = "dataset_type=files", "enable_data_shuffling=False", "packing=False"
    return *keys, "add_bos=False", "add_eos=False", f"train_files={path}"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    keys = *MUON, *with_a_spike(folder)
    return helpers.Run(folder).train(*keys), keys


def copied(run, step, folder):
    """A run that has only one of the other's checkpoints."""
    copy = helpers.Run(folder, "copy")
    shutil.copytree(run.items(step).parent, copy.items(step).parent)
    return copy


def checksums(run, step):
    return {path: x["checksum"] for path, x in read_record(str(run.items(step))).arrays.items()}


def changed(before, after):
    return {path for path in before if before[path] != after[path]}


def stored(run, step, *keys):
    """A checkpoint's state, on the mesh of these keys."""
    with helpers.job(*keys) as job:
        checkpoint = Checkpoint(str(run.items(step)), "test")
        return checkpoint.restore(dict(job.abstract_state()), job.model.stacking)


def test_a_spike_is_skipped_logged_and_remembered(unbroken):
    run, _ = unbroken
    assert run.values("optim/step_skipped") == [step == SPIKE for step in range(7)]
    assert run.log.count("Skipped the update") == 1
    assert f"Skipped the update of step {SPIKE}: its loss ({run.values()[SPIKE]:.3f})" in run.log
    history = {f"{MASKED}/{name}" for name in ("losses", "grad_norms", "count", "is_skipped")}
    assert changed(checksums(run, SPIKE - 1), checksums(run, SPIKE)) == {"step", *history}
    # The schedule waits for the skipped step. Unbroken, it would end with 0.0055 and 0.001.
    rates = run.values("learning/current_learning_rate")
    np.testing.assert_allclose(rates, [0.01] * 6 + [0.0055], rtol=1e-6)


def test_frozen_weights_do_not_move_and_have_no_moments(unbroken):
    run, _ = unbroken
    first, last = checksums(run, 0), checksums(run, 6)
    weights = {path.removeprefix("params/") for path in first if path.startswith("params/")}
    trained = {path for path in weights if "mlp" in path or "logits_dense" in path}
    assert {path for path in weights if f"params/{path}" in changed(first, last)} == trained
    moments = (path for path in first if path.startswith("opt_state/"))
    assert {trees.mirrored_path(path, weights) for path in moments} == {None, *trained}
    assert f"{MASKED}/inner_state/inner_states/muon/inner_state/0/ns_coeffs" in first
    assert "trains 20,480 of 34,976 parameters (58.55%), in 4 of 12 arrays" in run.log


def test_a_resumed_run_is_the_unbroken_one(unbroken, tmp_path):
    run, keys = unbroken
    resumed = copied(run, 2, tmp_path).train(*keys)
    assert resumed.values() == run.values()[3:]
    assert checksums(resumed, 6) == checksums(run, 6)


@pytest.mark.slow
def test_it_resumes_on_another_mesh_unscanned_and_without_sharded_moments(unbroken, tmp_path):
    run, keys = unbroken
    other = "ici_data_parallelism=1", "ici_tensor_parallelism=2", "shard_optimizer_over_data=False"
    here, there = (jax.device_get(stored(run, 2, *keys, *more)) for more in ((), other))
    jax.tree.map(np.testing.assert_array_equal, here, there)
    resumed = copied(run, 2, tmp_path).train(*keys, *other, "scan_layers=False")
    np.testing.assert_allclose(resumed.values(), run.values()[3:], rtol=1e-4)
    assert resumed.values("optim/step_skipped") == run.values("optim/step_skipped")[3:]


@pytest.mark.slow
def test_skipping_may_be_switched_off_and_on_and_the_moments_go_on(unbroken, tmp_path):
    run, keys = unbroken
    keys = *keys, "learning_rate_schedule_steps=7"
    resumed = copied(run, 0, tmp_path).train(*keys, "skip_step_on_spikes=False", "steps=2")
    assert "the history of losses is dropped" in resumed.log
    resumed.train(*keys, "steps=3")
    assert "skip_step_on_spikes was off, so the history of losses starts empty" in resumed.log
    resumed.train(*keys, "skip_step_interval=4")
    assert "skip_step_interval was 8, so the history of losses starts empty" in resumed.log
    np.testing.assert_allclose(resumed.values(), run.values()[1:], rtol=1e-6)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("opt_type=sgd", "opt_type was 'muon' and is 'sgd'"),
        ("trainable_parameters_mask=[mlp]", "was ['mlp', 'logits_dense'] and is ['mlp']"),
        ("trainable_parameters_mask=[]", "was ['mlp', 'logits_dense'] and is []"),
    ],
)
def test_other_moments_are_refused_by_the_key(change, cause, unbroken, tmp_path):
    run, keys = unbroken
    resumed = copied(run, 2, tmp_path)
    message = resumed.attempt(*keys, change).refusal()
    assert cause in message
    assert f"load_parameters_path={resumed.items(2)}" in message
    assert resumed.saved_steps() == [2]


@pytest.mark.parametrize(
    "keys",
    [
        helpers.slow(f"opt_type=muon {keys}")
        for keys in (
            "weight_dtype=bfloat16 skip_step_on_spikes=True optimizer_memory_host_offload=True",
            "mu_dtype=bfloat16 lora.enable_lora=True lora.lora_rank=2",
        )
    ]
    + [helpers.slow("opt_type=sgd learning_rate=0.5")],
)
def test_other_optimizers_learn_and_resume(keys, tmp_path):
    keys = *keys.split(), "checkpoint_period=1", "base_num_decoder_layers=1"
    run = helpers.Run(tmp_path).train(*keys)
    assert run.values() == sorted(set(run.values()), reverse=True)
    assert checksums(copied(run, 1, tmp_path).train(*keys), 3) == checksums(run, 3)


@pytest.mark.slow
def test_sgd_takes_the_mean_gradient_in_its_dtype():
    keys = "opt_type=sgd", "learning_rate=1", "gradient_clipping_threshold=0", "steps=1"
    with helpers.job(*keys, "grad_dtype=bfloat16", "base_num_decoder_layers=1") as job:
        (batch,), abstract = job.loader.batches(0, 1), job.abstract_state()
        params = job.model.initial_params(0, job.mesh)

        def mean_loss(params):
            sums = job.objective(params, batch, StepContext())
            return sums.loss / sums.weight

        before, grads = jax.device_get((params, jax.jit(jax.grad(mean_loss))(params)))
        before = jax.tree.map(np.copy, before)
        state, _ = job.lower(abstract).compile()(job.initial_state(abstract, params), batch, {})
    assert list(trees.leaves_by_path(state["opt_state"])) == ["1/count"]
    after = state["params"]["params"]
    start, exact, end = (np.concatenate(jax.tree.leaves(x), None) for x in (before, grads, after))
    is_expected = end == start - np.float32(exact.astype("bfloat16"))
    assert is_expected.mean() > 0.99 > 0.5 > (end == start - exact).mean()  # A few round otherwise.


@pytest.mark.parametrize(
    "keys",
    [
        helpers.slow("ici_tensor_parallelism=2"),
        helpers.slow("gradient_accumulation_steps=2 optimizer_memory_host_offload=True"),
    ],
)
def test_sharded_moments_give_the_same_losses(keys, tmp_path):
    keys = *keys.split(), "ici_data_parallelism=2", "enable_checkpointing=False"
    plain = helpers.Run(tmp_path, "plain").train(*keys)
    sharded = helpers.Run(tmp_path, "sharded").train(*keys, "shard_optimizer_over_data=True")
    for name in "loss", "raw_grad_norm", "param_norm":
        name = f"learning/{name}"
        np.testing.assert_allclose(sharded.values(name), plain.values(name), rtol=1e-5)


@pytest.mark.parametrize("offload", [False, True])
def test_each_device_holds_its_share_of_the_moments(offload):
    keys = "ici_data_parallelism=4", "shard_optimizer_over_data=True"
    with helpers.job(*keys, f"optimizer_memory_host_offload={offload}") as job:
        state = job.initial_state(job.abstract_state(), job.model.initial_params(0, job.mesh))
    adam = state["opt_state"][0]
    for moment in jax.tree.leaves((adam.mu, adam.nu)):
        assert {shard.data.size for shard in moment.addressable_shards} == {moment.size / 8}
        assert (moment.sharding.memory_kind == "pinned_host") == offload
    for weight in jax.tree.leaves(state["params"]):
        assert {shard.data.size for shard in weight.addressable_shards} == {weight.size / 2}


@pytest.mark.slow
def test_plan_counts_the_share():
    keys = "ici_data_parallelism=8", "shard_optimizer_over_data=True", "vocab_size=16384"
    report = helpers.maxtext("plan", *helpers.TINY, *keys).succeeded().out
    assert "weights 4.07 MiB optimizer 1.02 MiB" in " ".join(report.split())
