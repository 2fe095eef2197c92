"""`maxtext dpo`: its reference model, and that nothing about the devices changes a run."""

import math
import shutil

import numpy as np
import pytest

from tests import helpers
from tests.post_training.cases import CASES, LORA, POLICY, REFERENCE, Dpo, Rl, assert_close

NAMES = "loss", "raw_grad_norm", "reward_accuracy", "reward_margin", "total_weights"
WITH_REFERENCE = f"reference_parameters_path={REFERENCE}", "steps=3"


def metrics(run):
    return [run.values(f"learning/{name}") for name in NAMES]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    run = Dpo(tmp_path_factory.mktemp("dpo"))
    return run.train(*WITH_REFERENCE, f"eval_files={run.root}/pairs.jsonl")


def test_the_first_step_is_trls_and_evaluation_shows_the_rewards(whole):
    case = CASES["preference_cases"][0]
    accuracy, margin = (case["metrics"][f"rewards/{x}"] for x in ("accuracies", "margins"))
    expected = case["loss"], case["grad_norm"], accuracy, margin, 53
    assert_close([values[0] for values in metrics(whole)], expected)
    assert whole.evaluations("eval/avg_dpo_reward_accuracy") == [accuracy, 1]
    assert "step 0, loss=0.696, reward_accuracy=0.750, reward_margin=-0.006" in whole.log
    assert "perplexity" not in whole.log


@pytest.mark.parametrize(
    "keys",
    [
        "ici_data_parallelism=2 ici_fsdp_parallelism=1 ici_context_parallelism=2 enable_nnx=False "
        "per_device_batch_size=0.25 gradient_accumulation_steps=2",
        helpers.slow("ici_fsdp_parallelism=2 ici_context_parallelism=2 packing=False"),
    ],
)
def test_the_mesh_the_api_and_accumulation_change_nothing(whole, keys, tmp_path):
    run = Dpo(tmp_path).train(*WITH_REFERENCE, *keys.split(), "enable_checkpointing=False")
    assert_close(metrics(run), metrics(whole))


@pytest.mark.slow
def test_two_processes_give_the_same_run_from_a_cached_reference(whole, tmp_path):
    keys = "ici_fsdp_parallelism=2", "ici_tensor_parallelism=1", "per_device_batch_size=2"
    arguments = (run := Dpo(tmp_path)).arguments(*WITH_REFERENCE, *keys)
    cached = "dpo.precompute_reference=True", f"data_cache_dir={tmp_path}/cache"
    module = "maxtext.trainers.post_train.dpo.train_dpo"
    for result in helpers.finish_all(
        helpers.start_ranks((0, 1), 2, *arguments, *cached, module=module)
    ):
        result.succeeded()
    assert_close(metrics(run), metrics(whole))


def test_the_reference_stays_the_starting_weights_or_the_run_is_refused(tmp_path):
    start = shutil.copytree(POLICY, tmp_path / "start")
    keys = f"load_parameters_path={start}", "steps=3"
    unbroken, run = Dpo(tmp_path, "unbroken").train(*keys), Dpo(tmp_path).train(keys[0], "steps=1")
    assert_close(unbroken.values()[0], math.log(2))

    other = run.attempt(f"load_parameters_path={REFERENCE}", "steps=3")
    shutil.copy(REFERENCE / "model.safetensors", start)
    for attempt in other, run.attempt(*keys):
        assert "are not those that this run has had for its reference" in attempt.refusal()
    shutil.rmtree(start)
    assert "Name a copy of it with reference_parameters_path" in run.attempt(*keys).refusal()
    run.train(*keys, f"reference_parameters_path={POLICY}")
    assert metrics(run) == metrics(unbroken)
    assert "give that again" in run.attempt(f"load_parameters_path={POLICY}", "steps=4").refusal()


@pytest.mark.slow
def test_a_full_state_brings_its_runs_reference(tmp_path):
    run = Dpo(tmp_path).train("steps=3", "checkpoint_period=1")
    state = f"load_full_state_path={run.folder}/checkpoints/1/items"
    fork = Dpo(tmp_path, "fork").train("load_parameters_path=", state, "steps=3")
    assert fork.values() == run.values()[2:]
    assert "reference_checksum" not in fork.train("load_parameters_path=", state, "steps=4").log


@pytest.mark.slow
def test_cached_log_probabilities_give_the_same_run_without_the_reference(whole, tmp_path):
    reference = shutil.copytree(REFERENCE, tmp_path / "reference")
    keys = f"reference_parameters_path={reference}", f"data_cache_dir={tmp_path}/cache"
    keys += ("dpo.precompute_reference=True",)
    run = Dpo(tmp_path).train(*keys, "steps=1")
    assert "4 pairs were computed" in run.log
    (part,) = tmp_path.glob("cache/*/reference_logprobs/*.json")
    part.write_text(part.read_text().replace("-49.8", "-48.8"))
    assert "4 pairs were computed" in run.train(*keys, "steps=2").log
    shutil.rmtree(reference)
    assert "4 were in the cache" in run.train(*keys, "steps=3").log
    assert_close(metrics(run), metrics(whole))


def test_under_lora_the_reference_is_the_base_with_no_copy(tmp_path):
    run = Dpo(tmp_path).train(*LORA, "steps=3", "learning_rate=0.01")
    assert "without the adapter, with no copy" in run.log
    assert run.log.count("Loaded the weights") == 1
    assert_close(run.values()[0], math.log(2))
    assert run.values()[2] < run.values()[1] < 0.69

    keys = "steps=1", "enable_checkpointing=False", "learning_rate=0.01"
    restored = Dpo(tmp_path, "restored").train(f"lora.lora_restore_path={run.folder}", *keys)
    assert restored.values()[0] < run.values()[2]


@pytest.mark.slow
def test_a_start_that_has_an_adapter_keeps_it_in_its_reference(tmp_path):
    first = Dpo(tmp_path).train(
        *LORA, "lora.train_embeddings=True", "steps=2", "learning_rate=0.01"
    )
    assert first.values()[1] < 0.69
    keys = f"load_parameters_path={first.folder}", "steps=2"
    losses = Dpo(tmp_path, "second").train(*keys).values()
    assert_close(losses[0], math.log(2))
    assert not np.isclose(losses[1], math.log(2))


@pytest.mark.parametrize(
    ("job", "keys", "cause"),
    [
        ("dpo", "dpo.algo=ipo dpo.dpo_label_smoothing=0.1", "takes no dpo.dpo_label_smoothing"),
        ("dpo", "train_data_columns=['text']", "must name [chosen, rejected]"),
        ("dpo", "z_loss_multiplier=0.1", "z_loss_multiplier is for a loss on the next token"),
        ("dpo", "rl.grpo_beta=0", "rl.grpo_beta is for `maxtext rl`"),
        ("train", "use_dpo=True", "use_dpo is for `maxtext dpo`"),
        ("rl", "max_target_length=256", "max_prefill_predict_length=256 is the longest prompt"),
        ("rl", "decode_sampling_temperature=0", "would make a group's completions equal"),
        ("rl", "num_generations=1", "rl.num_generations='1' is not accepted"),
        ("rl", "batch_size=4 train_micro_batch_size=3", "must divide batch_size=4"),
        ("rl", "eval_files=a", "eval_files goes with train_files"),
        ("rl", "reward_functions=a", "go together"),
        ("rl", "reward_functions_path=a reward_functions=a reward_weights=[1,2]", "one for each"),
        ("rl", "max_new_tokens=9", "max_target_length - max_prefill_predict_length"),
        ("rl", "rl.off_policy_steps=1", "from the newest weights"),
    ],
)
def test_check_refuses(job, keys, cause):
    assert cause in helpers.maxtext("check", job, "run_name=a", *keys.split()).refusal()


@pytest.mark.parametrize(
    ("job", "rows"), [("dpo", "4 rows of 64"), helpers.slow("rl", "4 rows of 64")]
)
def test_plan(job, rows, tmp_path):
    arguments = {"dpo": Dpo, "rl": Rl}[job](tmp_path).arguments(*LORA)
    out = helpers.maxtext("plan", job, *arguments).succeeded().out
    assert rows in out and "The reference has 0" in out
