"""From a command line to a `Config`.

Weakest first: base.yml, the job's packaged file, what a checkpoint of ours records, the model file,
a Hugging Face model's own settings, the tokenizer of the run that is resumed, the user's file
after its `base_config` chain, then arguments and M_<KEY> variables.
"""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence

from maxtext.configs import teacher, unsupported_keys
from maxtext.configs.model_keys import as_settings, model_keys
from maxtext.configs.overrides import IDLE_OVERRIDES, MAPS, packaged, read, take_map
from maxtext.configs.resumed_keys import resumed_keys
from maxtext.configs.schema import Config
from maxtext.configs.validation import validate
from maxtext.configs.values import Setting, is_null
from maxtext.keys import Keys


@dataclasses.dataclass(frozen=True)
class Loaded:
    """A config, and what it no longer shows of the command line."""

    config: Config
    unused: list[str]  # Keys that were given, and that cannot change results here.
    maps: list[str]  # Those of student_overrides and teacher_overrides that were given.

    def given(self, group: type[Keys]) -> list[str]:
        """Returns the keys of a group that were given a value other than their default."""
        maps = [name for name in self.maps if name in group.model_fields]
        return list(dict.fromkeys([*changed_names(self.config, group), *maps]))


def load(
    arguments: Sequence[str],
    environment: Mapping[str, str] = os.environ,
    beneath: str = "",
    resumes: bool = False,
) -> Loaded:
    """Returns the config for an optional file and `key=value`s. `beneath` is the job's own file.

    With `resumes`, the command trains, and the run's folder is searched for a checkpoint.

    Raises:
      UserError: for a key that is unknown, unsupported or wrong. It says where that was given.
    """
    given, is_distilling = read(arguments, environment), beneath == teacher.BASE_FILE
    overrides = {key: setting.value for key, setting in given.items() if key.startswith(MAPS)}
    if not is_distilling and overrides.items() <= IDLE_OVERRIDES.items():
        given = {key: setting for key, setting in given.items() if key not in overrides}
    maps = {name: take_map(name, given) for name in MAPS}
    students, teachers = maps.values()
    if token := teachers.pop("hf_access_token", None):  # One serves the whole job.
        given.setdefault("hf_access_token", token)
    all_given = [*given.items(), *students.items(), *teachers.items()]
    for key, setting in all_given:
        if key not in Config.model_fields:
            unsupported_keys.require_harmless(key, setting)
    unused = list(dict.fromkeys(key for key, _ in all_given if unsupported_keys.why_unused(key)))

    below = packaged("base.yml") | (packaged(beneath) if beneath else {})
    own = given | students
    if not is_distilling and "load_parameters_path" in given:  # As when exporting the result.
        own["load_parameters_path"] = given["load_parameters_path"]
    is_nameless = resumes and is_null((below | own)["run_name"].value)
    if is_nameless and (jobset := environment.get("JOBSET_NAME")):  # A restart has the same one.
        own["run_name"] = Setting(jobset, "JOBSET_NAME")
    theirs = teacher.resolve(below, given, teachers) if teachers else None
    below |= as_settings(teacher.vocabulary_keys(theirs, own), own, "the teacher")
    brought = resumed_keys(validate(below | own), own) if resumes else model_keys(own)
    config = validate(below | brought | own)
    if theirs:
        config = teacher.with_overrides(config, theirs, teachers)
    return Loaded(config, unused, [name for name, keys in maps.items() if keys])


@functools.cache
def defaults() -> Config:
    """Returns the config of base.yml."""
    return validate(packaged("base.yml"))


def changed_keys(config: Config, among: Sequence[str] = ()) -> list[str]:
    """Returns `key=value` for each key that differs from its default, but never the secret one."""
    ours, base = config.public(), defaults().public()
    keys = [key for key in among or ours if key in ours and ours[key] != base[key]]
    return [f"{key}={ours[key]}" for key in keys]


def changed_names(config: Config, group: type[Keys]) -> list[str]:
    """Returns the names of a group's keys that differ from their defaults."""
    return [pair.partition("=")[0] for pair in changed_keys(config, list(group.model_fields))]
