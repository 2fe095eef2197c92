"""Distillation: predict what a teacher predicts, as well as the next token."""

import logging
from collections.abc import Mapping

from jax.sharding import Mesh

from maxtext.configs import loader
from maxtext.configs.data_keys import Split
from maxtext.configs.schema import Config
from maxtext.configs.teacher import teacher_config
from maxtext.data.dataset import Dataset
from maxtext.data.datasets.split import split_of
from maxtext.data.datasets.teacher_rows import TeacherRows
from maxtext.data.top_k import TEACHER
from maxtext.errors import UserError
from maxtext.jobs import teacher
from maxtext.jobs.builders import data
from maxtext.jobs.corpus import Corpus, Examples
from maxtext.jobs.definition import JobDefinition
from maxtext.jobs.setup import Setup
from maxtext.models.model import Model
from maxtext.training.objectives.base import Objective
from maxtext.training.objectives.distillation import Distillation, DistillationConfig, Ramp
from maxtext.training.objectives.frozen import Frozen

log = logging.getLogger(__name__)


class KnowledgeDistillation(JobDefinition):
    """`maxtext distill`: from a live teacher, or with offline_data_dir from its stored logits."""

    def frozen(self, setup: Setup, mesh: Mesh) -> dict[str, Frozen]:
        if setup.config.offline_data_dir:
            return super().frozen(setup, mesh)
        return super().frozen(setup, mesh) | {TEACHER: teacher.build_teacher(setup, mesh)}

    def objective(self, setup: Setup, model: Model, frozen: Mapping[str, Frozen]) -> Objective:
        live = frozen[TEACHER].model if TEACHER in frozen else None
        return Distillation(_loss_config(setup.config, model), model, live)

    def corpus(self, setup: Setup, split: Split) -> Corpus:
        return Examples(setup, split) if setup.config.use_sft else super().corpus(setup, split)

    def dataset(self, setup: Setup, split: Split, batch_size: int) -> Dataset:
        if split == "train" and setup.config.offline_data_dir:
            return _stored_rows(setup)
        return super().dataset(setup, split, batch_size)

    def warn(self, config: Config) -> None:
        if loader.changed_keys(config, ["top_k"]):
            log.warning("top_k acts only in `maxtext teacher-logits`")


def _stored_rows(setup: Setup) -> TeacherRows:
    """Returns the rows of offline_data_dir, which hold the tokens as well as the logits."""
    c, tokenizer = setup.config, setup.tokenizer
    rows = TeacherRows(
        c.offline_data_dir,
        c.max_target_length,
        c.vocab_size,
        tokenizer.vocabulary_digest if tokenizer else None,
        c.num_epoch,
        data.layout(c, "train").shuffle_seed,
    )
    if c.eval_fraction:
        _require_same_split(c, rows)
    log.info(
        f"train data: {rows.rows_per_pass:,} rows with their top {rows.top_k} logits, from "
        f"{c.offline_data_dir}. No teacher is loaded, and no other training data is read"
    )
    if not rows.manifest:
        log.warning(
            "These files are MaxText's: they name no tokenizer to check, and lack the mass "
            "outside the top k, so both models are normalised over those k tokens"
        )
    return rows


def _require_same_split(c: Config, rows: TeacherRows) -> None:
    """Raises UserError if the stored rows may hold what eval_fraction is to hold out."""
    stored = split_of(rows.manifest.data) if rows.manifest else None
    if stored != (c.eval_fraction, c.data_shuffle_seed):
        keys = "eval_fraction={:g} data_shuffle_seed={}".format
        raise UserError(
            f"{keys(c.eval_fraction, c.data_shuffle_seed)} would evaluate on rows that are trained "
            f"on, as {c.offline_data_dir} was made with {keys(*stored) if stored else 'no split'}. "
            "Give `maxtext teacher-logits` the same values, or evaluate on eval_files"
        )


def _loss_config(c: Config, student: Model) -> DistillationConfig:
    alpha, temperature, beta = (_ramp(c, f"distill_{x}") for x in ("alpha", "temperature", "beta"))
    layers = c.distill_layer_indices or range(student.config.layers)
    return DistillationConfig(
        alpha,
        temperature,
        beta,
        layers=() if beta.stays(0) else tuple(layers),
        cosine=c.distill_feature_loss_type == "cosine",
        z_multiplier=c.z_loss_multiplier,
        teacher_precision=teacher_config(c).matmul_precision,
    )


def _ramp(c: Config, key: str) -> Ramp:
    start, end, shape = (getattr(c, key + suffix) for suffix in ("", "_end", "_schedule"))
    return Ramp(start, start if end is None else end, shape == "cosine")
