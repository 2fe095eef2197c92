"""The keys of `maxtext dpo` and `maxtext rl`. They are part of the schema."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, create_model

from maxtext.keys import MAX_ROWS, Amount, Count, Fraction, Keys, Length, Positive, SizeOrAuto

Name = Annotated[str, Field(min_length=1, max_length=1000)]
Section = TypeVar("Section", bound=Keys)


class Reference(Keys):
    """For `maxtext dpo` and `maxtext rl`"""

    reference_parameters_path: str
    """The weights of the reference model, which must have the same architecture. Empty means those
    of load_parameters_path."""


class Preferring(Keys):
    """For `maxtext dpo`"""

    use_dpo: bool
    """Read the data as preference pairs. `dpo` sets it."""


class DpoSection(Keys):
    """For `maxtext dpo`: the loss and the pairs"""

    algo: Literal["dpo", "ipo", "orpo", "robust"]
    """The loss. orpo needs no reference model. robust is DPO corrected for wrong labels."""
    dpo_beta: Positive
    """DPO's beta. A larger value keeps the model closer to the reference model."""
    dpo_label_smoothing: Annotated[float, Field(ge=0, lt=0.5)]
    """The fraction of the pairs whose labels are assumed to be the wrong way round."""
    orpo_lambda: Amount
    """For orpo: the weight of the odds-ratio term, which is added to the chosen text's cross
    entropy."""
    orpo_nll_mean: Literal["token", "pair"]
    """For orpo: average the cross entropy over all tokens of a step, as TRL does, or first within
    each pair, as MaxText does."""
    max_prompt_length: Length | None
    """The limit of a prompt, in tokens. A longer one loses its start. null means half of
    max_target_length."""
    precompute_reference: bool
    """Compute and cache the reference model's log-probabilities before training, so that it takes
    no memory while training."""


class Reinforcing(Keys):
    """For `maxtext rl`: prompts and evaluation"""

    use_grpo: bool
    """Read the data as prompts for reinforcement learning. `rl` sets it."""
    batch_size: Annotated[int, Field(gt=0, le=MAX_ROWS)]
    """The number of prompts per step, over all devices."""
    num_batches: SizeOrAuto
    """The number of batches of prompts in an epoch; -1 for all of the data."""
    train_fraction: Annotated[float, Field(gt=0, le=1)]
    """Train on only this fraction of num_batches."""
    train_micro_batch_size: SizeOrAuto
    """Prompts per microbatch, over all devices; -1 for the whole batch. It does not change the
    update."""
    rollout_micro_batch_size: SizeOrAuto
    """The number of prompts whose completions are generated at once; -1 leaves it to
    max_num_seqs."""
    hf_subset: str
    """The configuration (the subset) of dataset_name on the Hugging Face hub."""
    data_template_path: str
    """A JSON file with SYSTEM_PROMPT and TEMPLATE, which turn a question into a prompt. Empty means
    the built-in template."""
    dataset_processor_path: str
    """A Python file whose `process_data` turns a row into "prompts", "question" and "answer"."""
    num_test_batches: Annotated[int, Field(ge=-1, lt=2**31)]
    """Batches of held-out prompts in an evaluation; 0 for no evaluation, and -1 for all."""
    eval_batch_size: SizeOrAuto
    """The number of prompts in an evaluation batch; -1 means batch_size."""
    test_batch_start_index: Count
    """Skip this many prompts at the start of the evaluation data."""
    eval_sampling_strategy: Literal["greedy", "standard", "liberal"]
    """How to sample in evaluation. standard has temperature 0.7, top-k 50 and top-p 0.95. liberal
    has temperature 0.85 and top-k 2000."""
    num_eval_passes: Annotated[int, Field(gt=0, le=2**12)]
    """The number of completions for each prompt in evaluation."""
    eval_mode: Literal["pass", "maj", "pass_at_1"]
    """When a prompt counts as solved. pass: any completion is right. maj: the most common answer is
    right. pass_at_1: it counts by the fraction that is right."""


class GrpoSection(Keys):
    """For `maxtext rl`: the loss"""

    num_generations: Annotated[int, Field(gt=1, le=2**12)]
    """The number of completions for each prompt. They form a group, and are compared within it."""
    num_iterations: Annotated[int, Field(gt=0, le=2**10)]
    """The number of training steps on each batch of completions."""
    grpo_beta: Amount
    """The weight of the KL penalty against the reference model. With 0, none is loaded."""
    grpo_epsilon: Fraction
    """The probability ratio is clipped below at 1 minus this."""
    epsilon_high: Amount | None
    """The probability ratio is clipped above at 1 plus this. null means rl.grpo_epsilon."""
    loss_algo: Literal["grpo", "gspo-token"]
    """grpo has one probability ratio for each token, and gspo-token has one for each completion."""
    loss_agg_mode: Literal["sequence-mean-token-mean", "token-mean", "sequence-mean-token-scale"]
    """How the loss is averaged. sequence-mean-token-mean divides each completion's by its length
    (GRPO), and sequence-mean-token-scale by the length limit (Dr. GRPO). token-mean averages over
    all tokens of the step (DAPO)."""
    scale_rewards: Literal["group", "batch", "none"]
    """Divide each advantage by the standard deviation of the rewards in its group, or in the whole
    batch, or not at all."""
    advantage_epsilon: Positive
    """Added to the standard deviation of rl.scale_rewards. TRL uses 1e-4."""
    kl_bias_correction: bool
    """Multiply each token's KL by its probability ratio, as TRL does."""
    mask_truncated_completions: bool
    """Do not train on a completion that was cut off at the length limit."""
    overlong_buffer: Count
    """DAPO's penalty for length: it goes from 0 to -1 over this many tokens before the length
    limit. 0 for no penalty."""
    latency_reward: Amount
    """With parallel_threads: a bonus for a completion whose reward is 1 or more. It is this times
    the fraction of its tokens that running threads in parallel takes off the critical path."""
    latency_reward_cap: Fraction
    """The greatest fraction that counts for rl.latency_reward."""


class Rewarding(Keys):
    """For `maxtext rl`: rewards"""

    reward_functions_path: str
    """A Python file to run, which defines your reward functions. Empty means the built-in ones."""
    reward_functions: str
    """The names of the reward functions in that file, separated by commas. Their sum is used."""
    reward_weights: list[float]
    """A weight for each of reward_functions; empty means 1 for all."""
    reward_exact_answer: float
    """The built-in reward for the right answer."""
    reward_white_space_format_match: float
    """The built-in reward for an answer that is right except for white space around the expected
    one."""
    penalty_incorrect_answer: float
    """The built-in reward, usually negative, for a completion in which no answer is found."""
    reward_exact_format_match: float
    """The built-in reward for having the reasoning tags and then the answer tags, in order."""
    reward_partial_format_match: float
    """The built-in reward for each of the four tags that appears exactly once."""
    penalty_incorrect_format: float
    """The built-in reward, usually negative, for each tag that is missing or repeated, and for a
    wrong answer."""
    reasoning_start_token: Name
    """The tag that opens the reasoning."""
    reasoning_end_token: Name
    """The tag that closes the reasoning."""
    reasoning_start_token_in_prompt: bool
    """Set this if the chat template writes reasoning_start_token, so that a completion need not."""
    solution_start_token: Name
    """The tag that opens the answer."""
    solution_end_token: Name
    """The tag that closes the answer."""


_PREFIXES: dict[type[Keys], str] = {DpoSection: "dpo.", GrpoSection: "rl."}


def _with_prefix(group: type[Keys]) -> type[Keys]:
    """Returns the group under the keys' real names, whose dots a class cannot spell."""
    fields: dict[str, Any] = {
        _PREFIXES[group] + name: (field.annotation, field)
        for name, field in group.model_fields.items()
    }
    return create_model(group.__name__, __base__=Keys, __doc__=group.__doc__, **fields)


def section(config: Keys, group: type[Section]) -> Section:
    """Returns a config's `dpo.` or `rl.` keys as attributes, without that prefix."""
    values = {name: getattr(config, _PREFIXES[group] + name) for name in group.model_fields}
    return group.model_construct(**values)


Dpo, Grpo = _with_prefix(DpoSection), _with_prefix(GrpoSection)
OF_DPO = Preferring, Dpo, Reference
OF_RL = Reinforcing, Grpo, Rewarding, Reference
# MaxText takes these without their prefix too.
ALIASES = {
    name: f"rl.{name}"
    for name in (
        *("num_generations", "num_iterations", "grpo_beta", "grpo_epsilon", "epsilon_high"),
        *("loss_algo", "loss_agg_mode"),
    )
}
