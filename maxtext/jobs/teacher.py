"""Builds the teacher model for distillation, and checks that its tokens are the student's."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator

from jax.sharding import Mesh

from maxtext.configs import schema
from maxtext.configs.schema import Config
from maxtext.configs.teacher import teacher_config
from maxtext.data.text.tokenizers import Tokenizer
from maxtext.data.top_k import TEACHER
from maxtext.errors import UserError
from maxtext.jobs.builders.model import check_sharding, validated_model
from maxtext.jobs.setup import Setup
from maxtext.models.weights import Tree
from maxtext.training.objectives.frozen import Frozen

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Teacher(Frozen):
    """A frozen model, with the keys that it was built from."""

    config: Config


def build_teacher(student: Setup, mesh: Mesh) -> Teacher:
    """Returns the student's teacher. Raises UserError if their logits mean different tokens."""
    tokenizer = student.tokenizer
    with _blaming_teacher_overrides():
        setup = Setup(teacher_config(student.config), student.may_download)
        if setup.may_download and setup.config.load_parameters_path:
            setup.weights.require_present()  # Without them, its keys would be the student's.
        config, model = setup.config, validated_model(setup.config)
        check_sharding(config, model, mesh)
        theirs = _other_tokenizer(setup, student, tokenizer) if tokenizer else None
    if student.config.parallel_threads and tokenizer and theirs and theirs.size < tokenizer.size:
        raise UserError(
            "the teacher lacks the tags of parallel_threads; take one that was trained with them, "
            "or add them untrained with teacher_overrides.parallel_threads=True"
        )
    if config.vocab_size != student.config.vocab_size:
        raise UserError(
            f"the teacher has vocab_size={config.vocab_size} and the student "
            f"{student.config.vocab_size}; distilling needs one vocabulary, so give the student "
            "the teacher's"
        )
    if tokenizer and theirs and theirs.vocabulary_digest != tokenizer.vocabulary_digest:
        ours, other = (own.config.path or own.config.kind for own in (tokenizer, theirs))
        raise UserError(
            f"the teacher's tokenizer ({other}) has other tokens than the student's ({ours}); "
            "remove the student's tokenizer_type and tokenizer_path, and it takes the teacher's"
        )
    log.info("teacher: %s, %s parameters", config.decoder_block, f"{model.parameter_count:,}")

    def load() -> Tree:
        with _blaming_teacher_overrides():
            return setup.load_parameters(model, mesh)

    return Teacher(TEACHER, model, load, config)


def _other_tokenizer(teacher: Setup, student: Setup, students: Tokenizer) -> Tokenizer | None:
    """Returns the teacher's tokenizer; None if it names none, or is known to be the student's."""
    has_weights = bool(teacher.config.load_parameters_path)
    if has_weights and teacher.weights.tokenizer_fingerprint == students.fingerprint:
        return None
    keys = schema.Tokenizing.model_fields
    is_shared = all(getattr(teacher.config, key) == getattr(student.config, key) for key in keys)
    return None if is_shared else teacher.tokenizer


@contextlib.contextmanager
def _blaming_teacher_overrides() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"teacher_overrides: {error}") from None
