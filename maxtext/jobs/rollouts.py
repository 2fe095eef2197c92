"""Builds what a run of RL adds to its steps: the drawing of completions, and their rewards."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax

from maxtext.configs import namespace
from maxtext.configs.post_training_keys import GrpoSection, section
from maxtext.configs.rules.post_training import reward_names
from maxtext.configs.schema import Config
from maxtext.data.datasets.prompts import ARGUMENTS
from maxtext.data.loader import Loader
from maxtext.data.prompt_loader import PromptLoader
from maxtext.errors import UserError
from maxtext.inference.decoder import Decoder
from maxtext.inference.requests import Request
from maxtext.inference.sampling import Sampler
from maxtext.io import user_code
from maxtext.jobs import generation
from maxtext.jobs.builders import cache_room
from maxtext.jobs.setup import Setup
from maxtext.reporting import completions, trackers
from maxtext.reporting.background import Background
from maxtext.run.config import MakeHook, RunConfig, RunContext
from maxtext.run.job import Job
from maxtext.training.loop import CompletedStep, Hook
from maxtext.training.rl.advantages import Shaping
from maxtext.training.rl.built_in import BuiltInRewards
from maxtext.training.rl.drawing import Drawer
from maxtext.training.rl.rewards import MAXTEXTS_ARGUMENT, RewardFunction, Rewards
from maxtext.training.rl.rollouts import GroupRollouts, HeldOut

# By eval_sampling_strategy.
_EVALUATION_SAMPLERS = {
    "greedy": Sampler(),
    "standard": Sampler(temperature=0.7, top_k=50, top_p=0.95),
    "liberal": Sampler(temperature=0.85, top_k=2000),
}
_DECIDING_THE_HELD_OUT_REWARD = (
    *("reward_functions", "reward_weights", "reward_functions_checksum"),
    *(field.name for field in dataclasses.fields(BuiltInRewards)),
    *("rl.overlong_buffer", "rl.latency_reward", "rl.latency_reward_cap"),
    *("eval_sampling_strategy", "num_eval_passes", "stop_strings", "stop_tokens"),
    *("max_prefill_predict_length", "max_target_length", "fork_threads", "force_conclusion"),
)
_ROWS_SEARCHED = 64  # For a column that a reward function needs.


def completion_limit(c: Config) -> int:
    """Returns the most tokens of a completion."""
    return c.max_target_length - c.max_prefill_predict_length


def with_rollouts(setup: Setup, job: Job, run: RunConfig) -> RunConfig:
    """Returns the run's config with its rollouts. It runs and checks the user's rewards."""
    c, grpo = setup.config, section(setup.config, GrpoSection)
    loader = job.loader
    assert isinstance(loader, PromptLoader)
    generation.check_stops(c, setup.tokenizer)
    if grpo.latency_reward and not c.parallel_threads:
        raise UserError("rl.latency_reward needs a model with threads; set parallel_threads=True")
    path = c.reward_functions_path
    file = user_code.load("reward_functions_path", path) if c.reward_functions else None
    built_in = BuiltInRewards(
        **{x.name: getattr(c, x.name) for x in dataclasses.fields(BuiltInRewards)}
    )
    functions = _functions(c, file) if file else built_in.functions()
    rewards = Rewards(functions, namespace.of(c), is_processed=bool(c.dataset_processor_path))
    loaders = [loader, *([run.evaluation.loader] if run.evaluation else [])]
    for own in loaders:
        _require_columns(c, rewards, own)

    sampler = dataclasses.replace(generation.sampler_of_the_keys(c), tempers_logprobs=True)
    drawer = _drawer(setup, job, loader.batch_size, grpo.num_generations, sampler)
    evaluating = run.evaluation and _drawer(
        setup,
        job,
        run.evaluation.loader.batch_size,
        c.num_eval_passes,
        _EVALUATION_SAMPLERS[c.eval_sampling_strategy],
    )
    solved = None if file else functools.partial(built_in.solved, mode=c.eval_mode)
    shaping = Shaping(
        grpo.scale_rewards,
        grpo.advantage_epsilon,
        grpo.overlong_buffer,
        grpo.latency_reward,
        grpo.latency_reward_cap,
    )

    def make(context: RunContext) -> GroupRollouts:
        context.cleanup.callback(rewards.event_loop.close)
        held_out = HeldOut(evaluating(context.origin), solved) if evaluating else None
        return GroupRollouts(
            job.model,
            c.decode_sampling_temperature,
            loader,
            drawer(context.origin),
            held_out,
            rewards,
            shaping,
            run.folder,
            job.step.steps,
            grpo.mask_truncated_completions,
        )

    # A run that resumes with other functions says so.
    keys = {**run.keys, "reward_functions_checksum": file.checksum if file else None}
    hooks: list[MakeHook] = [*run.hooks, functools.partial(_keeping_samples, run)]
    if evaluation := run.evaluation:
        measure = [evaluation.loader.rows.count, *(keys[x] for x in _DECIDING_THE_HELD_OUT_REWARD)]
        evaluation = dataclasses.replace(evaluation, measure=measure)
    return dataclasses.replace(run, keys=keys, evaluation=evaluation, hooks=hooks, rollouts=make)


def _functions(c: Config, file: user_code.UserCode) -> list[RewardFunction]:
    names = reward_names(c)
    weights = c.reward_weights or [1.0] * len(names)
    return list(map(RewardFunction, names, map(file.function, names), weights))


def _require_columns(c: Config, rewards: Rewards, loader: Loader) -> None:
    """Raises UserError if there are no prompts, or a function needs a column that they lack."""
    if not loader.rows.count:
        raise UserError(
            f"train_fraction={c.train_fraction:g} or test_batch_start_index="
            f"{c.test_batch_start_index} leaves no prompt; give more data, or change that key"
        )
    rows = map(loader.rows.row, range(int(min(loader.rows.count, _ROWS_SEARCHED))))
    first, *others = (prompt for row in rows for prompt in row)
    columns = dict.fromkeys(name for prompt in (first, *others) for name in prompt.columns)
    for own in rewards.functions:
        parameters = inspect.signature(own.function).parameters
        given = [*ARGUMENTS, *columns]
        if MAXTEXTS_ARGUMENT in parameters and not rewards.is_processed:
            given.append("question")
        for name, parameter in parameters.items():
            is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if is_variadic or parameter.default is not parameter.empty or name in given:
                continue
            fix = (
                "Add that column, or rename the argument"
                if c.reward_functions
                else "Add it, or name your own with reward_functions_path and reward_functions"
            )
            raise UserError(
                f'the reward function {own.name} needs "{name}", and {first.place} has no such '
                f"column beside its prompt, only {list(columns)}. {fix}"
            )


def _drawer(
    setup: Setup, job: Job, prompts: int, answers: int, sampler: Sampler
) -> Callable[[Mapping[str, Any]], Drawer]:
    """Checks that the cache fits. Returns what makes the drawer, given the weights' origin."""
    c, tokenizer, decoder = setup.config, setup.tokenizer, Decoder(job.model)
    threads, limit = generation.thread_syntax(c, tokenizer), completion_limit(c)
    rows = cache_room.most_rows(c.max_num_seqs)
    if (at_once := c.rollout_micro_batch_size * answers) > 0:
        rows = min(at_once, c.max_num_seqs or at_once)
    # The longest prompts, with nothing in common. So every step has the same programs.
    longest = [
        Request([number] * c.max_prefill_predict_length, limit, answers)
        for number in range(min(prompts, rows + 1))
    ]
    room = cache_room.free_bytes(job.mesh, [job.abstract_state(), job.abstract_frozen()])
    places = [f"max_target_length={c.max_target_length}"] * len(longest)
    capacity = cache_room.fitted_capacity(decoder, longest, places, rows, room, threads is not None)

    def make(origin: Mapping[str, Any]) -> Drawer:
        drawing = generation.drawing_with(sampler, c, tokenizer, origin)
        stops = c.stop_strings or ()
        return Drawer(decoder, capacity, drawing, answers, limit, tokenizer, stops, threads)

    return make


def _keeping_samples(config: RunConfig, run: RunContext) -> Hook:
    """Returns the hook that adds a step's first group to the run's file, once in a log_period."""
    if jax.process_index():
        return Hook.on_metrics(lambda done: None)
    path, rollouts = f"{config.folder}/{completions.FILE}", run.rollouts
    assert isinstance(rollouts, GroupRollouts)
    file = Background(path, lambda: trackers.JsonLines(path, config.name, in_pieces=True))
    run.cleanup.callback(file.close)

    def hook(done: CompletedStep) -> None:
        is_due = done.step % config.reports.log_period == 0 or done.is_last or done.stop_requested
        if is_due and rollouts.sample:
            file.write(done.step, rollouts.sample)
            file.flush()

    return Hook.on_metrics(hook)
