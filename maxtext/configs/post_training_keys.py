"""The keys of `maxtext dpo` and `maxtext rl`. They are part of the schema."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, create_model

from maxtext.keys import MAX_ROWS, Amount, Count, Fraction, Keys, Length, Positive, SizeOrAuto

Name = Annotated[str, Field(min_length=1, max_length=1000)]
Section = TypeVar("Section", bound=Keys)


class Reference(Keys):
    """For `maxtext dpo` and `maxtext rl`"""

    reference_parameters_path: str
    """The reference model's weights, of the same architecture. Empty: load_parameters_path's."""


class Preferring(Keys):
    """For `maxtext dpo`"""

    use_dpo: bool
    """The job is preference tuning. `dpo` sets it."""


class DpoSection(Keys):
    """For `maxtext dpo`: the loss and the pairs"""

    algo: Literal["dpo", "ipo", "orpo", "robust"]
    """The loss. orpo needs no reference model, and robust corrects for labels that are flipped."""
    dpo_beta: Positive
    """Scales the log-ratios to the reference model. A larger one keeps the model nearer to it."""
    dpo_label_smoothing: Annotated[float, Field(ge=0, lt=0.5)]
    """The share of the pairs whose preference is taken to be the wrong way round."""
    orpo_lambda: Amount
    """For orpo: the weight of the odds-ratio term, beside the chosen text's cross entropy."""
    orpo_nll_mean: Literal["token", "pair"]
    """For orpo: average that cross entropy over a step's tokens (TRL), or by pair (MaxText)."""
    max_prompt_length: Length | None
    """A longer prompt keeps its end. null: half of max_target_length."""
    precompute_reference: bool
    """Compute the reference's log-probabilities first and cache them, so it needs no memory."""


class Reinforcing(Keys):
    """For `maxtext rl`: prompts and evaluation"""

    use_grpo: bool
    """The job is reinforcement learning. `rl` sets it."""
    batch_size: Annotated[int, Field(gt=0, le=MAX_ROWS)]
    """Prompts in a step, over all devices."""
    num_batches: SizeOrAuto
    """Batches of prompts in an epoch; -1 for all that the data has."""
    train_fraction: Annotated[float, Field(gt=0, le=1)]
    """Train on only this share of those batches."""
    train_micro_batch_size: SizeOrAuto
    """Prompts in a microbatch, over all devices; -1 for all. The update does not depend on it."""
    rollout_micro_batch_size: SizeOrAuto
    """Prompts whose completions are decoded at once; -1 follows max_num_seqs."""
    hf_subset: str
    """The configuration of dataset_name, on the hub."""
    data_template_path: str
    """JSON with SYSTEM_PROMPT and TEMPLATE, which turn a question into a prompt. Empty: ours."""
    dataset_processor_path: str
    """A Python file whose `process_data` turns a row into "prompts", "question" and "answer"."""
    num_test_batches: Annotated[int, Field(ge=-1, lt=2**31)]
    """Batches of held-out prompts in an evaluation; 0 for no evaluation, and -1 for all."""
    eval_batch_size: SizeOrAuto
    """Prompts in one of those batches; -1 takes batch_size."""
    test_batch_start_index: Count
    """Leave out the first so many of those prompts."""
    eval_sampling_strategy: Literal["greedy", "standard", "liberal"]
    """standard has temperature 0.7, top-k 50 and top-p 0.95; liberal has 0.85 and top-k 2000."""
    num_eval_passes: Annotated[int, Field(gt=0, le=2**12)]
    """Completions of each held-out prompt."""
    eval_mode: Literal["pass", "maj", "pass_at_1"]
    """A prompt is solved by any of those, by their commonest answer, or by their share."""


class GrpoSection(Keys):
    """For `maxtext rl`: the loss"""

    num_generations: Annotated[int, Field(gt=1, le=2**12)]
    """Completions of each prompt, which are compared with each other."""
    num_iterations: Annotated[int, Field(gt=0, le=2**10)]
    """Steps on each batch of completions."""
    grpo_beta: Amount
    """The weight of the KL from the reference model. With 0 there is no reference model."""
    grpo_epsilon: Fraction
    """A probability ratio is clipped this far below 1."""
    epsilon_high: Amount | None
    """A probability ratio is clipped this far above 1. null takes rl.grpo_epsilon."""
    loss_algo: Literal["grpo", "gspo-token"]
    """grpo has a ratio for each token, and gspo-token one for each completion."""
    loss_agg_mode: Literal["sequence-mean-token-mean", "token-mean", "sequence-mean-token-scale"]
    """Divide by each completion's length (GRPO), a step's tokens (DAPO) or the limit (Dr. GRPO)."""
    scale_rewards: Literal["group", "batch", "none"]
    """Divide an advantage by the deviation of its group's rewards, of the step's, or by nothing."""
    advantage_epsilon: Positive
    """Added to that deviation. TRL has 1e-4."""
    kl_bias_correction: bool
    """Multiply each token's KL by its probability ratio, as TRL does."""
    mask_truncated_completions: bool
    """Do not train on a completion that was cut at its limit."""
    overlong_buffer: Count
    """DAPO's penalty, which falls to -1 over so many last tokens before the limit; 0 for none."""
    latency_reward: Amount
    """With threads: a reward of 1 or more gains this times the share of tokens run in parallel."""
    latency_reward_cap: Fraction
    """The most of that share that counts."""


class Rewarding(Keys):
    """For `maxtext rl`: rewards"""

    reward_functions_path: str
    """A Python file of reward functions, which is run. Empty takes the built-in ones."""
    reward_functions: str
    """The names of the functions in it, with commas between. Their rewards are summed."""
    reward_weights: list[float]
    """A factor for each of those; empty for all 1."""
    reward_exact_answer: float
    """Built in: for the right answer."""
    reward_white_space_format_match: float
    """Built in: for an answer that is right but for white space around the expected one."""
    penalty_incorrect_answer: float
    """Built in: for a completion in which no answer is found."""
    reward_exact_format_match: float
    """Built in: for both pairs of tags, in their order."""
    reward_partial_format_match: float
    """Built in: for each of the four tags that comes just once."""
    penalty_incorrect_format: float
    """Built in: for each tag that does not, and for a wrong answer."""
    reasoning_start_token: Name
    """The tag that opens the reasoning."""
    reasoning_end_token: Name
    """The tag that closes it."""
    reasoning_start_token_in_prompt: bool
    """The chat template writes the opening tag, so a completion need not."""
    solution_start_token: Name
    """The tag that opens the answer."""
    solution_end_token: Name
    """The tag that closes it."""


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
