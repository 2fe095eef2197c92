"""The losses and their gradients are TRL's."""

import functools

import jax
import numpy as np
import optax
import pytest

from maxtext.configs import loader
from maxtext.data.answers import AnswerLayout
from maxtext.jobs import dpo, rl
from maxtext.models import params
from maxtext.training.objectives import policy, scoring
from maxtext.training.objectives.base import StepContext
from maxtext.training.objectives.frozen import Frozen
from maxtext.training.objectives.preference import Preference
from maxtext.training.rl.advantages import Shaping
from maxtext.training.rl.experience import Episode
from tests import helpers
from tests import huggingface as hf
from tests.post_training.cases import CASES, PAIRS, POLICY, REFERENCE, assert_close

GROUPS, LIMIT = CASES["groups"], CASES["max_completion_length"]
MEANS = {
    "grpo": "sequence-mean-token-mean",
    "dr_grpo": "sequence-mean-token-scale",
    "dapo": "token-mean",
}


@pytest.fixture(autouse=True)
def one_device():
    with jax.set_mesh(helpers.mesh()):
        yield


@functools.cache
def loaded(path):
    return hf.on_one_device(path, "remat_policy=none")[1:]


def by_name(cases, quick):
    marks = {case["name"]: () if case["name"] in quick else pytest.mark.slow for case in cases}
    return [pytest.param(case, id=case["name"], marks=marks[case["name"]]) for case in cases]


def check(objective, batch, case):
    """Compares the loss and the gradient, and returns the metrics as a step would report them."""

    def mean_loss(trained, frozen):
        sums = objective(trained, batch, StepContext(frozen={"reference": frozen}))
        return sums.loss / sums.weight, sums

    with_gradient = jax.jit(jax.value_and_grad(mean_loss, has_aux=True))
    (loss, sums), grads = with_gradient(loaded(POLICY)[1], loaded(REFERENCE)[1])
    assert_close(loss, case["loss"])
    assert_close(optax.tree.norm(grads), case["grad_norm"])
    assert_close(params.subtree(grads, params.FINAL_NORM)[:4], case["final_norm_grad"])
    metrics = {name: float(x / sums.weight) for name, x in sums.metrics.items()}
    return metrics | objective.step_metrics(metrics | {"total_weights": float(sums.weight)})


def reference(model):
    return Frozen("reference", model, dict)


def preference(*keys):
    config, model = dpo.loss_config(loader.load(keys).config), loaded(POLICY)[0]
    layout = AnswerLayout(2, 3, config.answers_in_a_pair, 16, 32, 64, 4, config.numbers)
    return Preference(config, model, reference(model)), layout.pack(config.groups(PAIRS)).batch


@pytest.mark.parametrize(
    "case", by_name(CASES["preference_cases"], ("label_smoothing", "ipo", "orpo"))
)
def test_a_preference_loss(case):
    algorithm = case["name"] if case["name"] in ("robust", "ipo", "orpo") else "dpo"
    objective, batch = preference(
        f"dpo.algo={algorithm}",
        f"dpo.dpo_beta={case.get('beta', 1)}",
        f"dpo.dpo_label_smoothing={case.get('label_smoothing', 0)}",
        f"dpo.orpo_lambda={case.get('orpo_lambda', 1)}",
    )
    metrics = check(objective, batch, case)
    for name, expected in case["metrics"].items():
        assert_close(metrics[name], expected)
    assert metrics["total_weights"] == sum(len(x.chosen) + len(x.rejected) for x in PAIRS)


def test_orpo_can_average_within_each_pair_as_maxtext_does():
    objective, batch = preference("dpo.algo=orpo", "dpo.orpo_nll_mean=pair")
    sums = jax.jit(lambda own: objective(own, batch, StepContext()))(loaded(POLICY)[1])
    texts = [np.concatenate([pair.prompt, pair.chosen]) for pair in PAIRS]
    with jax.set_mesh(None):
        logits = hf.logits(POLICY, hf.chains([np.resize(text, 16) for text in texts]))
    logprobs = jax.nn.log_softmax(logits)
    means = [logprobs[i, np.arange(len(x) - 1), x[1:]].mean() for i, x in enumerate(texts)]
    assert_close(sums.metrics["nll_loss"], -sum(means))


def completions(advantages):
    """The batch of all twelve. Two rows hold them, so two prompts share one."""
    layout = AnswerLayout(2, 2, 4, LIMIT, 80, 64, 4, [policy.ADVANTAGE], [policy.SAMPLED])
    groups = [
        [
            Episode(tokens, [0.0] * len(tokens), [], [], advantage).scored(np.array(x["prompt"]))
            for tokens, advantage in zip(x["completions"], own, strict=True)
        ]
        for x, own in zip(GROUPS, advantages, strict=True)
    ]
    return layout.pack(groups)


@functools.cache
def logprobs_of(path, temperature):
    batch, _ = completions(np.zeros((3, 4)))
    return scoring.scorer(loaded(path)[0], temperature)(loaded(path)[1], batch)


def test_a_completions_log_probability_at_a_temperature():
    places, sums = completions(np.zeros((3, 4))).places, logprobs_of(POLICY, 0.7).sum(2)
    ours = [sums[row, first + i] for row, first in places for i in range(4)]
    assert_close(ours, CASES["completion_logps_by_temperature"]["0.7"]["policy"])


@pytest.mark.parametrize(
    "case",
    by_name(CASES["rl_cases"], ("grpo_clipped", "dr_grpo", "dapo_clipped", "gspo_clipped")),
)
def test_a_policy_loss(case):
    keys = {
        "rl.loss_agg_mode": MEANS[case["loss_type"]],
        "loss_algo": "grpo" if case["importance_sampling_level"] == "token" else "gspo-token",
        "grpo_beta": case["beta"],
        "grpo_epsilon": case["epsilon"],
        "epsilon_high": case["epsilon_high"],
        "rl.kl_bias_correction": case["use_bias_correction_kl"],
        "decode_sampling_temperature": case["temperature"],
        "max_prefill_predict_length": 16,
        "max_target_length": 16 + LIMIT,
    }
    config = rl.loss_config(loader.load([f"{key}={x}" for key, x in keys.items()]).config)
    rewards = np.array([group["rewards"] for group in GROUPS])
    advantages = Shaping(case["scale_rewards"], epsilon=1e-4).advantages(rewards)
    assert_close(advantages.ravel(), case["advantages"])
    batch, model = completions(advantages).batch, loaded(POLICY)[0]
    if case["old"] == "reference":
        batch.extras[policy.OLD] = logprobs_of(REFERENCE, case["temperature"])
    metrics = check(
        policy.PolicyGradient(config, model, reference(model) if case["beta"] else None),
        batch,
        case,
    )
    if case["beta"]:
        assert_close(metrics["kl"], case["metrics"]["kl"])
    if not config.by_sequence:  # There TRL counts completions, and we count their tokens.
        assert_close(metrics["pg_clipfrac"], case["metrics"]["clip_ratio/region_mean"])


def test_equal_or_missing_rewards_give_no_advantage():
    nan = np.nan
    rewards = np.array([[0.1, 0.1, 0.1], [nan, nan, nan], [nan, 3, nan], [1, nan, 0]])
    for scale in "group", "batch", "none":
        advantages = Shaping(scale).advantages(rewards)
        assert not advantages[:3].any()
        assert advantages[3, 0] == -advantages[3, 2] > advantages[3, 1] == 0
    deviation = np.std([0.1, 0.1, 0.1, 3, 1, 0], ddof=1)
    assert_close(Shaping("batch").advantages(rewards)[3, 0], 0.5 / deviation)
