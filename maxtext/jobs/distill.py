"""Distillation: predict what a teacher predicts, as well as the next token."""

import logging
from collections.abc import Mapping

from jax.sharding import Mesh

from maxtext.configs import loader, schema
from maxtext.configs.schema import Config
from maxtext.configs.teacher import has_teacher, teacher_config
from maxtext.data.dataset import Dataset
from maxtext.data.datasets.teacher_rows import TeacherRows
from maxtext.data.top_k import TEACHER
from maxtext.errors import UserError
from maxtext.jobs import teacher
from maxtext.jobs.builders import data
from maxtext.jobs.builders.data import Split
from maxtext.jobs.corpus import Corpus, Documents, Examples
from maxtext.jobs.definition import JobDefinition
from maxtext.jobs.setup import Setup
from maxtext.models.model import Model
from maxtext.run.job import Frozen
from maxtext.training.objectives.base import Objective
from maxtext.training.objectives.distillation import Distillation, DistillationConfig, Ramp

log = logging.getLogger(__name__)


class KnowledgeDistillation(JobDefinition):
    """`maxtext distill`: from a live teacher, or with offline_data_dir from its stored logits."""

    def frozen(self, setup: Setup, mesh: Mesh) -> dict[str, Frozen]:
        if setup.config.offline_data_dir:
            return {}
        return {TEACHER: teacher.build_teacher(setup, mesh)}

    def objective(self, setup: Setup, model: Model, frozen: Mapping[str, Frozen]) -> Objective:
        live = frozen[TEACHER].model if frozen else None
        return Distillation(_loss_config(setup.config, model, live), model, live)

    def corpus(self, setup: Setup, split: Split) -> Corpus:
        return Examples(setup, split) if setup.config.use_sft else Documents(setup, split)

    def dataset(self, setup: Setup, split: Split, batch_size: int) -> Dataset:
        if split == "train" and setup.config.offline_data_dir:
            return _stored_rows(setup)
        return super().dataset(setup, split, batch_size)

    def check_keys(self, config: Config) -> None:
        if not has_teacher(config):
            raise UserError(
                "there is no teacher: set teacher_overrides.load_parameters_path to its weights. "
                "`maxtext distill` can also take its stored logits, from offline_data_dir"
            )

    def check_ready(self, config: Config) -> None:
        require_sft_keys_to_act(config)
        if loader.changed_keys(config, ["top_k"]):
            log.warning("top_k acts only in `maxtext teacher-logits`")
        if not config.offline_data_dir:
            teacher.require_weights(config)
            super().check_ready(config)


def require_sft_keys_to_act(config: Config) -> None:
    """Raises UserError if a key of fine-tuning is set, and the data is not read as examples."""
    given = loader.changed_names(config, schema.FineTuning)
    if given and not config.use_sft:
        raise UserError(
            f"{given[0]} needs use_sft=True: start from post_train/distillation-sft.yml"
        )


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


def _loss_config(c: Config, student: Model, live: Model | None) -> DistillationConfig:
    alpha, temperature, beta = (_ramp(c, f"distill_{x}") for x in ("alpha", "temperature", "beta"))
    if c.distill_layer_indices and beta.stays(0):
        raise UserError("distill_layer_indices is for the feature loss; set distill_beta above 0")
    return DistillationConfig(
        alpha,
        temperature,
        beta,
        layers=() if beta.stays(0) else _feature_layers(c, student, live),
        cosine=c.distill_feature_loss_type == "cosine",
        z_multiplier=c.z_loss_multiplier,
        teacher_precision=teacher_config(c).matmul_precision,
    )


def _ramp(c: Config, key: str) -> Ramp:
    start, end, shape = (getattr(c, key + suffix) for suffix in ("", "_end", "_schedule"))
    if shape != "constant" and end is None:
        raise UserError(f"{key}_schedule={shape} needs {key}_end")
    if shape == "constant" and end not in (None, start):
        raise UserError(f"{key}_end={end} needs {key}_schedule=linear or cosine")
    return Ramp(start, start if end is None else end, shape == "cosine")


def _feature_layers(c: Config, student: Model, live: Model | None) -> tuple[int, ...]:
    if live is None:
        raise UserError("distill_beta needs a teacher's features, and offline_data_dir has none")
    ours, theirs = student.config, live.config
    if ours.width != theirs.width:
        raise UserError(
            f"distill_beta compares features, but the student is {ours.width} wide and "
            f"the teacher {theirs.width}; set distill_beta=0, or change base_emb_dim"
        )
    layers = c.distill_layer_indices or range(max(ours.layers, theirs.layers))
    if max(layers) >= (shared := min(ours.layers, theirs.layers)):
        raise UserError(
            f"the student has {ours.layers} layers and the teacher {theirs.layers}; give "
            f"distill_layer_indices below {shared}"
        )
    return tuple(layers)
