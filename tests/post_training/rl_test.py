"""`maxtext rl`: whole runs, which resume to the same rollouts on any devices."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from maxtext.reporting import completions
from maxtext.training.rl import experience
from tests import helpers
from tests import huggingface as hf
from tests.post_training.cases import LORA, REWARDS, Rl, assert_close

FIXTURE = Path(__file__).parents[1] / "fixtures/rl_v1"
NAMES = "learning/loss", "learning/raw_grad_norm", "learning/kl", "rewards/score/mean"
TWO_PROCESSES = "ici_fsdp_parallelism=2", "ici_tensor_parallelism=1"
FAILING = """
def fails(number, trainer_state):
    is_due = trainer_state.global_step == 2 and not os.path.exists(__file__ + ".mended")
    return [1 / (not (is_due and own == 1)) for own in number]
"""


def metrics(run):
    return [run.values(name) for name in NAMES]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return Rl(tmp_path_factory.mktemp("rl")).train()


def test_a_step_samples_a_group_and_agrees_with_its_sampler(whole):
    (_, rows, ids), *_ = calls = whole.calls()
    assert [step for step, _, _ in calls] == [0, 1, 2]
    assert sorted(rows) == [0] * 4 + [1] * 4 + [2] * 4
    assert len(set(map(tuple, ids))) == 12
    assert whole.values("learning/total_weights")[0] == sum(map(len, ids))
    assert whole.values("perf/prefilled_tokens")[0] == 6 + 10 + 3  # Each prompt but its last, once.
    assert max(whole.values("sampling/logprob_difference")) < 1e-5
    loss, norm, kl, reward = metrics(whole)
    assert abs(loss[0]) < 1e-6 and norm[0] > 0.1 and abs(kl[0]) < 1e-9 < kl[1]
    assert f"completed step: 0, reward: {reward[0]:.3f}, length: " in whole.log


def test_the_report_shows_completions_as_text(whole, tmp_path):
    folder = shutil.copytree(whole.folder, tmp_path / "run")
    assert [sample.step for sample in completions.read(str(folder))] == [0, 2]
    line = completions.fields("<script>", ["</pre><b>", "x" * 9000], [None, 0.25]) | {"step": 3}
    with open(folder / completions.FILE, "a") as file:
        file.write(json.dumps(line) + '\n{"torn')
    helpers.maxtext("report", folder, f"output_file={tmp_path}/page.html").succeeded()
    page = (tmp_path / "page.html").read_text()
    for title in "Reward", "Completion length, in tokens", "KL from the reference model":
        assert f'data-title="{title}"' in page
    assert "<pre>&lt;/pre&gt;&lt;b&gt;</pre>" in page and "<pre>&lt;script&gt;</pre>" in page
    assert "5,000 characters are left out" in page


def with_a_failing_reward(run):
    arguments = run.arguments("reward_functions=low,fails", "reward_weights=[1,0]")
    (code := run.root / f"{run.name}_code/rewards.py").write_text(REWARDS + FAILING)
    return arguments, Path(f"{code}.mended").touch


def test_a_failing_reward_stops_the_run_after_a_save_and_it_resumes_exactly(whole, tmp_path):
    arguments, mend = with_a_failing_reward(run := Rl(tmp_path))
    refusal = helpers.maxtext("rl", *arguments).refusal()
    assert refusal.startswith("the reward function fails raised ZeroDivisionError")
    assert "prompts.jsonl, line 2" in refusal and run.saved_steps() == [0, 1]
    mend()
    helpers.maxtext("rl", *arguments).succeeded()
    assert run.calls()[-1] == whole.calls()[-1] and metrics(run) == metrics(whole)


@pytest.mark.slow
def test_two_processes_do_the_same(whole, tmp_path):
    arguments, mend = with_a_failing_reward(run := Rl(tmp_path))

    def results():
        module = "maxtext.trainers.post_train.rl.train_rl"
        ranks = helpers.start_ranks((0, 1), 2, *arguments, *TWO_PROCESSES, module=module)
        return helpers.finish_all(ranks)

    failed = results()
    assert all(own.status for own in failed) and "prompts.jsonl, line 2" in failed[0].log
    assert run.saved_steps() == [0, 1]
    mend()
    for result in results():
        result.succeeded()
    assert [run.calls()[i] for i in (0, 1, 3)] == whole.calls()
    assert_close(metrics(run), metrics(whole))


@pytest.mark.slow
def test_the_mesh_the_api_and_accumulation_change_nothing(whole, tmp_path):
    keys = "ici_data_parallelism=2", "ici_fsdp_parallelism=1", "ici_context_parallelism=2"
    run = Rl(tmp_path).train(*keys, "enable_nnx=False", "train_micro_batch_size=1")
    assert run.calls() == whole.calls()
    assert_close(metrics(run), metrics(whole))


@pytest.mark.slow
def test_a_run_resumes_between_the_iterations_of_a_batch(tmp_path):
    keys = *LORA, "rl.num_iterations=2", "learning_rate=0.05", "rl.loss_algo=gspo-token"
    unbroken = Rl(tmp_path, "unbroken").train(*keys)
    assert len(unbroken.calls()) == 3 and len(unbroken.values()) == 6
    clipped = unbroken.values("learning/pg_clipfrac")
    assert not any(clipped[::2]) and any(clipped[1::2])
    run = Rl(tmp_path).train(*keys, "steps=3")
    lost = shutil.copytree(run.folder, tmp_path / "lost", ignore=shutil.ignore_patterns("rollouts"))
    assert metrics(run.train(*keys)) == metrics(unbroken) and run.calls() == unbroken.calls()
    assert "drawn again with today's weights" in Rl(tmp_path, lost.name).train(*keys).log


@pytest.mark.slow
def test_completions_that_are_all_masked_give_a_finite_loss_and_no_update(tmp_path):
    run = Rl(tmp_path).train("rl.mask_truncated_completions=True", "stop_tokens=[]", "steps=1")
    assert [own[0] for own in metrics(run)[:3]] == [0, 0, 0]
    assert run.values("completions/clipped_ratio") == [1]


@pytest.mark.slow
def test_maxtexts_questions_with_the_built_in_rewards(tmp_path):
    rows = [{"question": f"{i}+1?", "answer": f"#### {i + 1}"} for i in range(7)]
    file, run = hf.write_rows(tmp_path / "questions.jsonl", rows), Rl(tmp_path)
    log = (
        helpers.maxtext(
            *("rl", *helpers.SIZE, "tokenizer_type=bytes", f"chat_template={hf.SHORT}"),
            *(f"base_output_directory={tmp_path}", f"metrics_file={run.folder}.jsonl"),
            *(f"hf_train_files={file}", f"hf_eval_files={file}", "run_name=run", "chips_per_vm=4"),
            *("max_target_length=264", "num_batches=2", "num_test_batches=2", "grpo_beta=0"),
        )
        .succeeded()
        .log
    )
    assert run.values("rewards/check_numbers") == run.values("learning/raw_grad_norm") == [0, 0]
    assert run.values("rewards/frac_zero_std") == [1, 1]
    assert run.evaluations("eval/total_weights") == [2, 2]
    assert run.evaluations("eval/accuracy") == [0, 0]
    assert "take 2 of 7 prompts" in log and "Held-out reward: 0.0000 before training" in log


@pytest.mark.slow
def test_held_out_rewards_are_means_of_what_applies_and_are_not_compared_with_others(tmp_path):
    run = Rl(tmp_path)
    keys = f"eval_files={tmp_path}/prompts.jsonl", "eval_batch_size=2", "rl.grpo_beta=0"
    arguments = run.arguments(*keys, "reward_functions=low,some")
    some = "def some(number):\n    return [3 if own else None for own in number]\n"
    (tmp_path / "run_code/rewards.py").write_text(REWARDS + some)
    assert "before training" in helpers.maxtext("rl", *arguments, "steps=1").succeeded().log
    assert run.evaluations("eval/avg_rewards/some") == [3, 3]
    log = helpers.maxtext("rl", *arguments, "steps=2", "reward_weights=[1,0]").succeeded().log
    assert "early stopping start afresh" in log and "before training" not in log


def test_a_missing_column_is_refused_before_the_weights_are_read(tmp_path):
    result = Rl(tmp_path).attempt("reward_functions_path=", "reward_functions=")
    assert 'check_numbers needs "answer"' in result.refusal() and "Loaded" not in result.log


def test_version_1_of_the_rollouts_and_of_the_samples():
    stored = experience.read(str(FIXTURE), 2)
    scored = stored.groups[0][0].scored(np.array(stored.prompts[0]))
    assert [path.tokens.tolist() for path in scored.paths] == [[1, 5, 6, 7], [1, 5, 8, 9]]
    assert scored.values["old_logprobs"] == [-1.0, -2.0, -3.0]
    assert completions.read(str(FIXTURE)) == [(2, "q", ["a", "b"], [1.0, None])]
