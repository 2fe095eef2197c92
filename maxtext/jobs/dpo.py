"""Preference tuning: prefer the chosen answer of each pair to the rejected one."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
from jax.sharding import Mesh

from maxtext.configs import post_training_keys
from maxtext.configs.data_keys import Split
from maxtext.configs.post_training_keys import DpoSection, section
from maxtext.configs.schema import Config
from maxtext.data.answer_loader import AnswerLoader, on_devices
from maxtext.data.answers import AnswerLayout
from maxtext.data.batch import Batch
from maxtext.data.datasets import pairs
from maxtext.data.sources import Source
from maxtext.errors import UserError
from maxtext.jobs import briefing, reference_cache
from maxtext.jobs.builders import answer_rows, batches, data
from maxtext.jobs.corpus import Corpus
from maxtext.jobs.definition import JobDefinition
from maxtext.jobs.item_corpus import ItemCorpus
from maxtext.jobs.reference import Reference
from maxtext.jobs.setup import Setup
from maxtext.models.model import Model
from maxtext.run.config import RunConfig
from maxtext.run.job import Job
from maxtext.training.objectives.base import Objective
from maxtext.training.objectives.frozen import REFERENCE, Frozen
from maxtext.training.objectives.preference import Preference, PreferenceConfig


class PreferenceTuning(JobDefinition):
    """`maxtext dpo`."""

    def needs_reference(self, setup: Setup) -> bool:
        loss = loss_config(setup.config)
        return not (loss.is_orpo or loss.has_cached_reference)

    def objective(self, setup: Setup, model: Model, frozen: Mapping[str, Frozen]) -> Objective:
        if REFERENCE not in frozen and PreferenceTuning.needs_reference(self, setup):
            raise UserError(
                "DPO's loss needs a reference model, and needs_reference returns False. Override "
                "objective too, or save that memory with dpo.precompute_reference=True"
            )
        return Preference(loss_config(setup.config), model, frozen.get(REFERENCE))

    def corpus(self, setup: Setup, split: Split) -> Corpus:
        return Pairs(setup, split)

    def loader(self, setup: Setup, split: Split, mesh: Mesh) -> "PairLoader":
        size = batches.batch_size(setup.config, split, mesh)
        rows, c = self.dataset(setup, split, size), setup.config
        layout = _layout(c, mesh, size, batches.microbatches(c, mesh) if split == "train" else 1)
        return PairLoader(
            rows,
            size,
            layout.longest,
            mesh,
            *data.loader_threads(c),
            layout=layout,
            longest_path=c.max_target_length,
            loss=loss_config(c),
        )

    def warn(self, config: Config) -> None:
        briefing.warn_of_random_weights(config)

    def describe(self, setup: Setup, job: Job) -> None:
        briefing.describe_run(setup.config, job, f"{job.loader.batch_size:,} pairs")

    def prepare_run(self, setup: Setup, job: Job, run: RunConfig) -> RunConfig:
        loss = loss_config(setup.config)
        if run.evaluation:
            measure = [loss.algorithm, loss.beta, loss.smoothing, loss.nll_by_pair]
            evaluation = dataclasses.replace(run.evaluation, measure=measure)
            run = dataclasses.replace(run, evaluation=evaluation)
        return _with_cached_reference(setup, job, run) if loss.has_cached_reference else run


def _with_cached_reference(setup: Setup, job: Job, run: RunConfig) -> RunConfig:
    """Gives every pair its log-probabilities under the reference, and has the run record that."""
    reference = Reference(setup, job.mesh)
    layout = _layout(setup.config, job.mesh, job.loader.batch_size // job.step.microbatches, 1)
    cache = reference_cache.ReferenceCache(setup, reference, job.mesh, layout)
    for loader in [job.loader, *([run.evaluation.loader] if run.evaluation else [])]:
        assert isinstance(loader.rows, Pairs)
        loader.rows.attach(cache)
    return dataclasses.replace(run, keys={**run.keys, **reference.recorded(), **cache.checksums})


class Pairs(ItemCorpus):
    """Preference pairs, each with the reference's log-probabilities once those are attached."""

    cache_keys = (
        *Corpus.cache_keys,
        *post_training_keys.Preferring.model_fields,
        *("max_target_length", "dpo.max_prompt_length"),
    )

    def __init__(self, setup: Setup, split: Split) -> None:
        super().__init__(setup, split)
        self._of_reference: dict[str, np.ndarray] = {}  # By source: [documents, 2].

    def recipe(self, source: Source) -> pairs.PairRecipe:
        c = self.config
        return pairs.PairRecipe(
            *self._recipe_arguments(source),
            columns=getattr(c, f"{self._files_split}_data_columns"),
            vocab_size=c.vocab_size,
            length=c.max_target_length,
            prompt_length=_prompt_length(c),
            truncate=c.use_truncation,
        )

    def decode(self, source: Source, document: np.ndarray, number: int) -> pairs.Pair:
        pair, table = pairs.from_document(document), self._of_reference.get(source.name)
        return pair if table is None else pair._replace(reference=table[number])

    def attach(self, cache: reference_cache.ReferenceCache) -> None:
        """Gives each pair its log-probabilities under the reference. All processes call it."""
        for source, rows in self._opened:
            self._of_reference[source.name] = cache.table(rows, source.name)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PairLoader(AnswerLoader):
    """Packs each step's pairs into its rows."""

    loss: PreferenceConfig

    def of_items(self, position: int, items: Sequence[pairs.Pair]) -> Batch:
        return on_devices(self.layout.pack(self.loss.groups(items)).batch, self.mesh)


def loss_config(c: Config) -> PreferenceConfig:
    """Returns the loss that the keys name."""
    dpo = section(c, DpoSection)
    is_orpo = dpo.algo == "orpo"
    return PreferenceConfig(
        dpo.algo,
        beta=dpo.orpo_lambda if is_orpo else dpo.dpo_beta,
        smoothing=dpo.dpo_label_smoothing,
        nll_by_pair=dpo.orpo_nll_mean == "pair",
        has_cached_reference=dpo.precompute_reference and not is_orpo,
    )


def _prompt_length(c: Config) -> int:
    return section(c, DpoSection).max_prompt_length or c.max_target_length // 2


def _layout(c: Config, mesh: Mesh, size: int, microbatches: int) -> AnswerLayout:
    """Returns the layout of batches of so many pairs."""
    rows, loss = answer_rows.rows_for(c, mesh, size, microbatches), loss_config(c)
    return AnswerLayout(
        rows,
        groups_in_a_row=-(-size // rows),
        answers_in_a_group=loss.answers_in_a_pair,
        answer_tokens=c.max_target_length - 1,
        group_tokens=2 * c.max_target_length - 1,  # A prompt of one token leaves the most.
        numbers=loss.numbers,
        **answer_rows.lengths(c, mesh),
    )
