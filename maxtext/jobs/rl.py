"""Reinforcement learning: draw groups of completions, and learn from how they are rewarded."""

import dataclasses
import logging
import math
from collections.abc import Mapping

from jax.sharding import Mesh

from maxtext.configs.data_keys import Split
from maxtext.configs.post_training_keys import GrpoSection, section
from maxtext.configs.schema import Config
from maxtext.data.answers import AnswerLayout
from maxtext.data.loader import Loader
from maxtext.data.prompt_loader import PromptLoader, PromptOrder
from maxtext.errors import UserError
from maxtext.jobs import briefing, rollouts
from maxtext.jobs.builders import answer_rows, batches, data
from maxtext.jobs.corpus import Corpus
from maxtext.jobs.definition import JobDefinition
from maxtext.jobs.prompt_corpus import Prompts
from maxtext.jobs.setup import Setup
from maxtext.models.model import Model
from maxtext.run.config import RunConfig
from maxtext.run.job import Job
from maxtext.training.objectives import policy
from maxtext.training.objectives.base import Objective
from maxtext.training.objectives.frozen import REFERENCE, Frozen

_MEANS = {
    "sequence-mean-token-mean": "length",
    "sequence-mean-token-scale": "limit",
    "token-mean": "tokens",
}
log = logging.getLogger(__name__)


class ReinforcementLearning(JobDefinition):
    """`maxtext rl`."""

    def choose_sizes(self, setup: Setup) -> None:
        if (size := (c := setup.config).train_micro_batch_size) > 0:
            setup.config = c.model_copy(
                update={"gradient_accumulation_steps": c.batch_size // size}
            )

    def needs_reference(self, setup: Setup) -> bool:
        return section(setup.config, GrpoSection).grpo_beta > 0

    def objective(self, setup: Setup, model: Model, frozen: Mapping[str, Frozen]) -> Objective:
        loss = loss_config(setup.config)
        if loss.beta and REFERENCE not in frozen:
            raise UserError(
                f"rl.grpo_beta={loss.beta:g} needs a reference model, and needs_reference returns "
                "False. Override objective too, or set rl.grpo_beta=0"
            )
        return policy.PolicyGradient(loss, model, frozen.get(REFERENCE))

    def make_job(self, setup: Setup, mesh: Mesh) -> Job:
        job = super().make_job(setup, mesh)
        if isinstance(job.objective, policy.PolicyGradient):
            return job
        return dataclasses.replace(job, objective=policy.CustomPolicyLoss(job.objective))

    def corpus(self, setup: Setup, split: Split) -> Corpus:
        return Prompts(setup, split)

    def dataset(self, setup: Setup, split: Split, batch_size: int) -> PromptOrder:
        prompts, c = super().dataset(setup, split, batch_size), setup.config
        if split == "eval":
            stop = c.num_test_batches * batch_size if c.num_test_batches > 0 else math.inf
            return PromptOrder(prompts, c.test_batch_start_index, stop, batch_size=batch_size)
        return PromptOrder(
            prompts,
            first=0,
            stop=c.num_batches * batch_size if c.num_batches > 0 else math.inf,
            share=c.train_fraction,
            epochs=c.num_epoch,
            seed=data.layout(c, split).shuffle_seed,
            batch_size=batch_size,
            iterations=section(c, GrpoSection).num_iterations,
        )

    def nominal_batch_size(self, c: Config, split: Split, devices: int) -> int:
        """Returns the prompts of a step, or of a batch of the evaluation."""
        return c.eval_batch_size if split == "eval" and c.eval_batch_size > 0 else c.batch_size

    def smaller_microbatch(self, c: Config) -> str:
        """A step counts prompts, whatever the devices, and accumulation splits them."""
        accumulation = c.gradient_accumulation_steps
        if not (parts := batches.least_divisor(c.batch_size // accumulation)):
            return ""
        if c.train_micro_batch_size > 0:
            return f"train_micro_batch_size={c.train_micro_batch_size // parts}"
        return f"gradient_accumulation_steps={parts * accumulation}"

    def loader(self, setup: Setup, split: Split, mesh: Mesh) -> PromptLoader:
        size = self.nominal_batch_size(setup.config, split, mesh.size)
        rows, c = self.dataset(setup, split, size), setup.config
        layout = _layout(c, mesh)
        return PromptLoader(
            rows,
            size,
            layout.longest,
            mesh,
            *data.loader_threads(c),
            layout=layout,
            longest_path=c.max_target_length,
            iterations=rows.iterations,
        )

    def steps(self, config: Config, loader: Loader) -> int:
        """Returns `steps` if that is given, and else the data's. The schedule may be of others."""
        return config.steps if config.steps > 0 else int(loader.batches_left(0))

    def warn(self, config: Config) -> None:
        briefing.warn_of_random_weights(config)

    def describe(self, setup: Setup, job: Job) -> None:
        c, order = setup.config, job.loader.rows
        assert isinstance(order, PromptOrder)
        answers, limit = section(c, GrpoSection).num_generations, rollouts.completion_limit(c)
        batch = f"{c.batch_size:,} prompts x {answers:,} completions of up to {limit:,} tokens"
        briefing.describe_run(c, job, batch)
        asked = f"num_batches={c.num_batches} of batch_size={c.batch_size}"
        if order.stop < (total := int(order.prompts.count)):
            log.warning(f"{asked} take {order.size:,} of {total:,} prompts; -1 takes them all")
        elif total < order.stop < math.inf:
            log.warning(f"{asked} ask for more than the {total:,} prompts; num_epoch repeats them")

    def prepare_run(self, setup: Setup, job: Job, run: RunConfig) -> RunConfig:
        return rollouts.with_rollouts(setup, job, run)


def loss_config(c: Config) -> policy.PolicyConfig:
    """Returns the loss that the keys name."""
    grpo = section(c, GrpoSection)
    return policy.PolicyConfig(
        temperature=c.decode_sampling_temperature,
        beta=grpo.grpo_beta,
        clip_low=grpo.grpo_epsilon,
        clip_high=grpo.grpo_epsilon if grpo.epsilon_high is None else grpo.epsilon_high,
        by_sequence=grpo.loss_algo == "gspo-token",
        mean=_MEANS[grpo.loss_agg_mode],
        limit=rollouts.completion_limit(c),
        corrects_kl=grpo.kl_bias_correction,
    )


def _layout(c: Config, mesh: Mesh) -> AnswerLayout:
    """Returns the layout of a step. Groups are split where whole ones would leave rows empty."""
    grpo, limit = section(c, GrpoSection), rollouts.completion_limit(c)
    rows = answer_rows.rows_for(c, mesh, c.batch_size, c.gradient_accumulation_steps)
    answers = -(-grpo.num_generations // (rows // math.gcd(rows, c.batch_size)))
    answers = answers if c.packing else grpo.num_generations
    pieces = c.batch_size * -(-grpo.num_generations // answers)
    # A thread after the first lies in its tree twice: as it was drawn, and in the joined text.
    copies = 2 if c.parallel_threads and c.fork_threads else 1
    return AnswerLayout(
        rows,
        groups_in_a_row=-(-pieces // rows),
        answers_in_a_group=answers,
        answer_tokens=limit,
        group_tokens=c.max_prefill_predict_length + answers * copies * limit,
        numbers=[policy.ADVANTAGE],
        per_token=[policy.SAMPLED, *[policy.OLD] * (grpo.num_iterations > 1)],
        **answer_rows.lengths(c, mesh),
    )
