"""Rules for `maxtext rl`."""

import re
from collections.abc import Iterator

from maxtext.configs import data_keys, loader
from maxtext.configs.post_training_keys import GrpoSection, section
from maxtext.configs.rules import post_training
from maxtext.configs.schema import Config

# Keys of other commands that a user may expect to act here, each with what does.
_INSTEAD = {
    "max_new_tokens": "a completion's limit is max_target_length - max_prefill_predict_length",
    "num_return_sequences": "set rl.num_generations",
    "global_batch_size": "set batch_size, in prompts",
    "decode_weight_dtype": "completions are drawn from the very weights that are trained",
    "sample_after_training": "`maxtext report` shows completions",
    "use_truncation": "a prompt over max_prefill_predict_length is skipped, and never cut",
    "enable_diloco": "completions would be drawn from the outer weights, which lag behind",
    "eval_steps": "set num_test_batches",
}


def obstacles(c: Config) -> Iterator[str]:
    """Refuses data that cannot be read as prompts."""
    if not c.use_grpo:
        yield "use_grpo=False is `maxtext train`; run that, or remove the key"
    if c.dataset_type in ("synthetic", "tfds"):
        yield f"dataset_type={c.dataset_type} has no prompts; set train_files, or dataset_name"
    if c.eval_files and data_keys.takes_questions(c):
        yield "eval_files goes with train_files; beside MaxText's data keys, give hf_eval_files"
    if re.search(r"examples/chat_templates/\w+_rl\.json$", c.chat_template_path):
        yield (
            f"chat_template_path={c.chat_template_path} is a template of questions, which MaxText "
            "no longer reads under that key; remove it, or give it as data_template_path"
        )
    for key in "train_data_columns", "eval_data_columns":
        if len(getattr(c, key)) > 1:
            yield f"{key} takes one column, the prompt's; reward functions get all the others"
    if not 0 < c.max_prefill_predict_length < c.max_target_length:
        yield (
            f"max_prefill_predict_length={c.max_prefill_predict_length} is the longest prompt, and "
            f"the rest of max_target_length={c.max_target_length} is for a completion; give each "
            "at least one token"
        )


def obstacles_to_a_step(c: Config) -> Iterator[str]:
    """Refuses a loss that cannot be computed, and microbatches that do not divide a step."""
    grpo = section(c, GrpoSection)
    if not c.decode_sampling_temperature:
        yield "decode_sampling_temperature=0 would make a group's completions equal; raise it"
    if (size := c.train_micro_batch_size) > 0:
        if c.batch_size % size:
            yield f"train_micro_batch_size={size} must divide batch_size={c.batch_size}"
        elif c.gradient_accumulation_steps not in (1, c.batch_size // size):
            yield "train_micro_batch_size and gradient_accumulation_steps disagree; give only one"
    elif c.gradient_accumulation_steps > c.batch_size * grpo.num_generations:
        yield (
            f"gradient_accumulation_steps={c.gradient_accumulation_steps} splits a step of "
            f"batch_size={c.batch_size} x rl.num_generations={grpo.num_generations} completions; "
            "lower it, or raise one of those"
        )
    yield from post_training.z_loss(c)


def obstacles_to_a_run(c: Config) -> Iterator[str]:
    """Refuses keys that would not do what they say."""
    grpo, changed = section(c, GrpoSection), loader.changed_names(c, Config)
    for key, instead in _INSTEAD.items():
        if key in changed:
            yield f"`maxtext rl` takes no {key}={getattr(c, key)}: {instead}"
    if c.decode_sampling_nucleus_p != -1 and not 0 < c.decode_sampling_nucleus_p <= 1:
        yield "decode_sampling_nucleus_p must be above 0, and up to 1"
    if c.decode_sampling_top_k == 1:
        yield "decode_sampling_top_k=1 would make a group's completions equal; raise it, or give 0"
    if 0 < c.num_batches * c.train_fraction < 1:
        yield f"train_fraction={c.train_fraction:g} of num_batches={c.num_batches} is no batch"
    if grpo.overlong_buffer > (limit := c.max_target_length - c.max_prefill_predict_length) > 0:
        yield (
            f"rl.overlong_buffer={grpo.overlong_buffer} is more than the {limit} tokens that "
            "max_target_length and max_prefill_predict_length leave a completion; lower it"
        )
    if grpo.latency_reward and not c.fork_threads:
        yield "rl.latency_reward needs threads that run in parallel; remove fork_threads=False"
    yield from _rewards(c)
    yield from _evaluation(c)


def _rewards(c: Config) -> Iterator[str]:
    names = post_training.reward_names(c)
    if bool(names) != bool(c.reward_functions_path):
        yield (
            "reward_functions_path and reward_functions go together, as in "
            "reward_functions_path=rewards.py reward_functions=is_right,is_short"
        )
    if len(set(names)) < len(names):
        yield "reward_functions names a function twice; give it a larger one of reward_weights"
    if c.reward_weights and len(c.reward_weights) != len(names):
        yield (
            f"reward_weights has {len(c.reward_weights)} factors, and reward_functions names "
            f"{len(names)} functions; give one for each"
        )


def _evaluation(c: Config) -> Iterator[str]:
    if c.num_eval_passes > 1 and c.eval_sampling_strategy == "greedy":
        yield (
            f"num_eval_passes={c.num_eval_passes} would give equal completions; set "
            "eval_sampling_strategy=standard"
        )
    if c.target_eval_loss:
        yield "`maxtext rl` takes no target_eval_loss; early_stopping_patience follows the reward"
