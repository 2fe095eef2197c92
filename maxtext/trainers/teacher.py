"""The model that a student learns from."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator

from jax.sharding import Mesh

from maxtext.checkpoints import record
from maxtext.configs import data
from maxtext.configs.distillation import teacher_keys
from maxtext.configs.schema import Config
from maxtext.data.text.tokenizers import Tokenizer
from maxtext.errors import UserError
from maxtext.models.model import Model
from maxtext.models.weights import Tree
from maxtext.trainers import devices, pretrained
from maxtext.trainers.inputs import Inputs, with_room_for_tags

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Teacher:
    config: Config
    model: Model

    def load(self, mesh: Mesh) -> Tree:
        with _as_the_teachers():
            return pretrained.load_parameters(self.config, self.model, mesh)


def require_weights(config: Config) -> None:
    if not config.teacher_overrides.get("load_parameters_path"):
        raise UserError(
            "the teacher has no weights: set teacher_overrides.load_parameters_path to a "
            "checkpoint, a Hugging Face folder or a hub name"
        )


def build_teacher(student: Config, tokenizer: Tokenizer | None, mesh: Mesh) -> Teacher:
    """Refuses one whose logits mean other tokens than the student's."""
    with _as_the_teachers():
        config = with_room_for_tags(teacher_keys(student))
        model = devices.validated_model(config, mesh, data.has_one_chain_a_row(config))
        devices.check_sharding(config, model.abstract_params(mesh), mesh)
        theirs = _own_tokenizer(config, tokenizer)
    if student.parallel_threads and theirs and tokenizer and theirs.size < tokenizer.size:
        raise UserError(
            "the teacher lacks the tags of parallel_threads; take one that was trained with them, "
            "or add them untrained with teacher_overrides.parallel_threads=True"
        )
    if config.vocab_size != student.vocab_size:
        raise UserError(
            f"the teacher has vocab_size={config.vocab_size} and the student {student.vocab_size}; "
            "distilling needs one vocabulary, so give the student the teacher's"
        )
    if tokenizer and theirs and theirs.vocabulary_digest != tokenizer.vocabulary_digest:
        ours, other = (t.config.path or t.config.kind for t in (tokenizer, theirs))
        raise UserError(
            f"the teacher's tokenizer ({other}) has other tokens than the student's ({ours}); "
            "remove the student's tokenizer_type and tokenizer_path, and it takes the teacher's"
        )
    log.info("teacher: %s, %s parameters", config.decoder_block, f"{model.parameter_count:,}")
    return Teacher(config, model)


def _own_tokenizer(config: Config, students: Tokenizer | None) -> Tokenizer | None:
    """None if it is not known, or is known to be the student's."""
    path = config.load_parameters_path
    saved = record.read_record(record.items_folder(path)) if path else None
    if not students or (saved and saved.data.get("tokenizer") == students.fingerprint):
        return None
    return None if data.tokenizer_config(config) == students.config else Inputs(config).tokenizer


@contextlib.contextmanager
def _as_the_teachers() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"teacher_overrides: {error}") from None
