"""The rules that `maxtext dpo` and `maxtext rl` share, and the keys that they do not use."""

from collections.abc import Iterator

from maxtext.configs import data_keys, maxtext_keys
from maxtext.configs.post_training_keys import DpoSection, GrpoSection, Rewarding, section
from maxtext.configs.schema import Config

_OF_HELD_OUT_PROMPTS = (
    *("eval_batch_size", "test_batch_start_index", "eval_sampling_strategy", "num_eval_passes"),
    "eval_mode",
)
_OF_BUILT_IN_REWARDS = [
    key
    for key, field in Rewarding.model_fields.items()
    if field.annotation is float  # The tags also go into the prompts.
]


def z_loss(c: Config) -> Iterator[str]:
    """Refuses a z-loss, which only a cross entropy has."""
    if c.z_loss_multiplier:
        yield "z_loss_multiplier is for a loss on the next token; remove it"


def reward_names(c: Config) -> list[str]:
    """Returns the names in reward_functions."""
    return [name.strip() for name in c.reward_functions.split(",") if name.strip()]


def idle_keys(c: Config) -> dict[str, str]:
    """Returns the keys that the job, or its choice of loss, does not read."""
    if c.use_grpo:
        return _idle_in_rl(c)
    idle = {"max_prefill_predict_length": maxtext_keys.FOR_INFERENCE}
    if c.use_dpo and (algo := section(c, DpoSection).algo) == "orpo":
        keys = "dpo.dpo_beta", "dpo.precompute_reference", "reference_parameters_path"
        idle |= dict.fromkeys(keys, "dpo.algo=orpo has no reference model")
    elif c.use_dpo:
        idle |= dict.fromkeys(["dpo.orpo_lambda", "dpo.orpo_nll_mean"], f"dpo.algo is {algo}")
    return idle


def _idle_in_rl(c: Config) -> dict[str, str]:
    grpo = section(c, GrpoSection)
    idle = {
        "per_device_batch_size": "batch_size counts the prompts of a step",
        "eval_per_device_batch_size": "eval_batch_size counts the prompts of an evaluation's batch",
        "decode_sampling_strategy": "`rl` always draws, by the temperature, top-k and top-p",
        "prompt": "the prompts are the data's",
    }
    if not grpo.grpo_beta:
        keys = ["reference_parameters_path", "rl.kl_bias_correction"]
        idle |= dict.fromkeys(keys, "rl.grpo_beta=0 needs no reference model")
    if grpo.scale_rewards == "none":
        idle["rl.advantage_epsilon"] = "rl.scale_rewards is none"
    if not grpo.latency_reward:
        idle["rl.latency_reward_cap"] = "rl.latency_reward is 0"
    if c.reward_functions:
        keys = [*_OF_BUILT_IN_REWARDS, "eval_mode"]
        idle |= dict.fromkeys(keys, "reward_functions replaces the built-in rewards")
    if data_keys.takes_questions(c):
        idle |= dict.fromkeys(["hf_name", "hf_eval_split"], "hf_subset and eval_split say that")
    else:
        keys = ["dataset_name", "eval_dataset_name", "eval_split", "hf_subset"]
        idle |= dict.fromkeys(keys, "other keys name the data")
    if not data_keys.evaluates(c):
        idle |= dict.fromkeys(_OF_HELD_OUT_PROMPTS, "nothing is evaluated")
    return idle
