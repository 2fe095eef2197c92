"""Builds the teacher's config for distillation: the job's keys, with teacher_overrides applied."""

from collections.abc import Iterator, Mapping
from typing import Any

from maxtext.checkpoints.tokenizer_copy import TokenizerCopy
from maxtext.configs import scale_keys, schema, values
from maxtext.configs.model_keys import model_keys, overlaid, weights_keys
from maxtext.configs.model_names import model_file
from maxtext.configs.schema import Config
from maxtext.configs.validation import validate
from maxtext.configs.values import Setting, Settings
from maxtext.errors import shorten
from maxtext.io import storage

BASE_FILE = "post_train/distillation.yml"
# The keys in which a teacher may differ from its student.
_OWN_KEYS = [
    *schema.RECORDED_KEYS,
    *(key for key in schema.Computation.model_fields if key not in schema.COMPILING_KEYS),
    *scale_keys.Pipelining.model_fields,
    *("model_name", "override_model_config", "load_parameters_path", "lora.lora_restore_path"),
]


def has_teacher(config: Config) -> bool:
    """Returns whether the config names a teacher, or a teacher's stored logits."""
    return bool(config.teacher_overrides or config.offline_data_dir)


def teacher_config(student: Config) -> Config:
    """Returns the whole config of a student's teacher, which has no dropout and drops no token."""
    fixed = {"enable_dropout": False, "sparse_matmul": True}
    return student.model_copy(update=student.teacher_overrides | fixed)


def change_student_alone(student: Config, changes: Mapping[str, Any]) -> Config:
    """Returns the student's config with changes that leave its teacher as it was.

    teacher_overrides holds only the keys in which the two differed till now.
    """
    kept = {key: getattr(student, key) for key in changes} | student.teacher_overrides
    return student.model_copy(update={**changes, "teacher_overrides": kept})


def resolve(below: Settings, shared: Settings, own: Settings, reads_weights: bool) -> Config:
    """Returns the teacher's config, from the packaged keys, the job's and teacher_overrides.

    Of the job's keys it leaves out those that name the student's weights, and those that the
    teacher's own weights record.
    """
    students = [*schema.WEIGHTS_KEYS, *schema.Lora.model_fields]
    token = {key: setting for key, setting in shared.items() if key == "hf_access_token"}
    if recorded := weights_keys(token | own, {}) if reads_weights else {}:
        has_tokenizer = "tokenizer_type" in recorded
        students += ["model_name", *(schema.RECORDED_KEYS if has_tokenizer else schema.MODEL_KEYS)]
    given = {key: setting for key, setting in shared.items() if key not in students} | own
    brought = model_keys(given) if reads_weights else model_file(given)
    return validate(below | overlaid(brought, given))


def vocabulary_keys(teacher: Config | None, student: Settings) -> dict[str, Any]:
    """Returns the vocabulary size and tokenizer keys that a student takes by default.

    They are the teacher's, or those of its stored logits. They are empty if there is neither.
    """
    keys = "vocab_size", *schema.Tokenizing.model_fields
    if teacher:
        return {key: getattr(teacher, key) for key in keys}
    if values.is_null(folder := student.get("offline_data_dir", Setting("")).value):
        return {}
    from maxtext.data.datasets.teacher_logits import read_manifest  # Loads JAX.

    if not (found := read_manifest(folder := storage.absolute(str(folder)))):
        return {}
    copy = TokenizerCopy(folder, found.tokenizer_files, found.tokenizer_keys)
    if copy.paths.keys() - student.keys():
        copy.check()
    stored = found.tokenizer_keys | copy.paths | {"vocab_size": found.vocab_size}
    return {key: stored[key] for key in keys if key in stored}


def with_overrides(student: Config, teacher: Config) -> Config:
    """Returns the student's config, with teacher_overrides set to the teacher's own values."""
    ours, theirs = student.public(), teacher.public()
    own = {key: theirs[key] for key in _OWN_KEYS if theirs[key] != ours[key]}
    own["load_parameters_path"] = teacher.load_parameters_path
    if adapter := theirs["lora.lora_restore_path"]:  # Read back, it would not be the student's.
        own["lora.lora_restore_path"] = adapter
    return student.model_copy(update={"teacher_overrides": own})


def conflicts(student: Config, teacher: Config, given: Settings) -> Iterator[str]:
    """Yields a message for each override that was `given` of a key that the two must share."""
    ours, theirs = student.public(), teacher.public()
    for key, setting in given.items():
        if key not in _OWN_KEYS and ours.get(key) != theirs.get(key):
            yield setting.located(
                f"{key} is {shorten(theirs[key])} for the teacher and {shorten(ours[key])} for the "
                "student, but they share one job; give it once, outside teacher_overrides"
            )
