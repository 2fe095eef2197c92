"""From a command line to a `Config`.

Weakest first: base.yml, the job's packaged file, what a checkpoint of ours records, the model file,
a Hugging Face model's own settings, the user's file after its `base_config` chain, then arguments
and M_<KEY> variables.
"""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

from maxtext.configs import schema, unsupported_keys, values
from maxtext.configs.model_keys import as_settings, model_keys, weights_keys
from maxtext.configs.overrides import IDLE_OVERRIDES, MAPS, packaged, read, take_map
from maxtext.configs.schema import Config
from maxtext.configs.validation import validate
from maxtext.configs.values import Setting, Settings
from maxtext.errors import shorten
from maxtext.io import storage

DISTILLATION = "post_train/distillation.yml"


@dataclasses.dataclass(frozen=True)
class Loaded:
    config: Config
    unused: list[str]  # Keys that were given, and concern only MaxText's inference server.
    has_overrides: bool  # Of a student or a teacher.


def load(
    arguments: Sequence[str], environment: Mapping[str, str] = os.environ, beneath: str = ""
) -> Loaded:
    """`arguments` are an optional file, then `key=value`s. `beneath` is the job's own file."""
    given = read(arguments, environment)
    overrides = {key: s.value for key, s in given.items() if key.startswith(MAPS)}
    if beneath != DISTILLATION and overrides.items() <= IDLE_OVERRIDES.items():
        given = {key: setting for key, setting in given.items() if key not in overrides}
    student, teacher = (take_map(name, given) for name in MAPS)
    if token := teacher.pop("hf_access_token", None):  # One serves the whole job.
        given.setdefault("hf_access_token", token)
    for key, setting in (others := [*given.items(), *student.items(), *teacher.items()]):
        if key not in Config.model_fields:
            unsupported_keys.require_harmless(key, setting)
    unused = list(dict.fromkeys(key for key, _ in others if unsupported_keys.is_unused(key)))
    below = packaged("base.yml") | (packaged(beneath) if beneath else {})
    own = given | student
    if beneath != DISTILLATION and "load_parameters_path" in given:  # As when exporting the result.
        own["load_parameters_path"] = given["load_parameters_path"]
    theirs = _teacher(below, given, teacher) if teacher else None
    below |= as_settings(_language(theirs, own), own, "the teacher")
    config = validate(below | model_keys(own) | own)
    config = _with_teacher(config, theirs, teacher) if theirs else config
    return Loaded(config, unused, bool(student or teacher))


@functools.cache
def defaults() -> Config:
    return validate(packaged("base.yml"))


def changed_keys(config: Config, among: Sequence[str] = ()) -> list[str]:
    """Arguments for the keys that differ from their defaults. The secret one is never there."""
    ours, base = config.public(), defaults().public()
    keys = [key for key in among or ours if key in ours and ours[key] != base[key]]
    return [f"{key}={ours[key]}" for key in keys]


def _language(teacher: Config | None, given: Settings) -> dict[str, Any]:
    """A student speaks its teacher's, unless it is told otherwise."""
    keys = "vocab_size", *schema.Tokenizer.model_fields
    if teacher:
        return {key: getattr(teacher, key) for key in keys}
    if values.is_null(folder := given.get("offline_data_dir", Setting("")).value):
        return {}
    from maxtext.data.datasets.teacher_logits import read_manifest  # Loads JAX.

    found = read_manifest(storage.absolute(str(folder)))
    stored = found.tokenizer_keys | {"vocab_size": found.vocab_size} if found else {}
    return {key: stored[key] for key in keys if key in stored}


def _teacher(below: Settings, shared: Settings, own: Settings) -> Config:
    """It takes the shared keys too, but for the student's weights and what its own record."""
    students = ["load_parameters_path", "load_full_state_path", *schema.Lora.model_fields]
    brought = weights_keys({k: v for k, v in shared.items() if k == "hf_access_token"} | own, {})
    if brought:
        has_tokenizer = "tokenizer_type" in brought
        students += ["model_name", *(schema.RECORDED_KEYS if has_tokenizer else schema.MODEL_KEYS)]
    given = {key: setting for key, setting in shared.items() if key not in students} | own
    return validate(below | model_keys(given) | given)


def _with_teacher(student: Config, teacher: Config, given: Settings) -> Config:
    """`teacher_overrides` becomes all that the teacher's model has of its own."""
    free = [*schema.RECORDED_KEYS, *schema.Computation.model_fields]
    free += ["model_name", "override_model_config", "load_parameters_path"]
    free.remove("jax_cache_dir")
    ours, theirs = student.public(), teacher.public()
    differing = {key: value for key, value in theirs.items() if value != ours[key]}
    for key in (key for key in given if key in differing and key not in free):
        raise given[key].error(
            f"{key} is {shorten(theirs[key])} for the teacher and {shorten(ours[key])} for the "
            "student, but they share one job; give it once, outside teacher_overrides"
        )
    own = {key: differing[key] for key in free if key in differing}
    own["load_parameters_path"] = teacher.load_parameters_path
    return student.model_copy(update={"teacher_overrides": own})
