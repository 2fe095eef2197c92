"""Builds a `Config` from a command line.

A key's value comes from the last of these that sets it:

1. base.yml.
2. The job's packaged file, such as post_train/sft.yml. The code calls it `beneath`.
3. The keys that a checkpoint of ours records, if one is loaded.
4. The file of model_name.
5. The settings of a Hugging Face model, if one is loaded.
6. The tokenizer keys of the run that is resumed.
7. The user's file, which overrides its `base_config` chain.
8. The arguments and the M_<KEY> variables.
"""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

from maxtext.configs import short_form, teacher
from maxtext.configs.default_data import with_default_data
from maxtext.configs.model_keys import as_settings, model_keys, overlaid
from maxtext.configs.model_names import model_file
from maxtext.configs.overrides import packaged
from maxtext.configs.resumed_keys import resumed_keys
from maxtext.configs.schema import Config
from maxtext.configs.screening import Screened, screen
from maxtext.configs.validation import validate
from maxtext.configs.values import Setting, Settings, is_null
from maxtext.errors import refuse
from maxtext.keys import Keys


@dataclasses.dataclass(frozen=True)
class Loaded:
    """A config, with the facts about the command line that the config itself does not show."""

    config: Config
    unused: list[str]  # Keys that were given, and that cannot change results here.
    maps: list[str]  # Which of student_overrides and teacher_overrides were given.
    obstacles: list[str]  # An error message for each setting that was refused.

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
    """Returns the config for an optional file and `key=value`s.

    Args:
      arguments: The command's arguments.
      environment: Where the M_<KEY> variables are looked up.
      beneath: The job's packaged file, whose keys override those of base.yml.
      resumes: Whether the command trains, so that the run's own checkpoint may supply keys.

    Raises:
      UserError: if a key is unknown, unsupported or invalid. The message says where it was set.
    """
    screened = screen(arguments, environment, beneath)
    refuse(screened.obstacles)
    loaded = resolve(screened, environment, beneath, resumes)
    refuse(loaded.obstacles)
    return loaded


def resolve(
    screened: Screened,
    environment: Mapping[str, str],
    beneath: str,
    resumes: bool,
    reads_stored: bool = True,
) -> Loaded:
    """Merges the user's valid keys with those of all other sources. `load` explains the arguments.

    With `reads_stored=False` it opens no weights, checkpoints or stored logits, so the config lacks
    the keys that they would supply.
    """
    given, (students, teachers) = screened.given, screened.maps.values()
    below, own = _packaged_keys(beneath), given | students
    if beneath != teacher.BASE_FILE and "load_parameters_path" in given:  # As when exporting.
        own["load_parameters_path"] = given["load_parameters_path"]
    is_nameless = resumes and is_null((below | own)["run_name"].value)
    jobset = environment.get("JOBSET_NAME")  # It stays the same when Kubernetes restarts a job.
    if is_nameless and jobset:
        own["run_name"] = Setting(jobset, "JOBSET_NAME")
    own |= short_form.implied_keys(validate(below | own), own, beneath, is_nameless and not jobset)
    theirs = teacher.resolve(below, given, teachers, reads_stored) if teachers else None
    if theirs or reads_stored:
        below |= as_settings(teacher.vocabulary_keys(theirs, own), own, "the teacher")
    if not reads_stored:
        brought = model_file(own)
    else:
        brought = resumed_keys(validate(below | own), own) if resumes else model_keys(own)
    config = with_default_data(validate(below | overlaid(brought, own)))
    obstacles = screened.obstacles
    if theirs:
        obstacles = [*obstacles, *teacher.conflicts(config, theirs, teachers)]
        config = teacher.with_overrides(config, theirs)
    maps = [name for name, keys in screened.maps.items() if keys]
    return Loaded(config, screened.unused, maps, obstacles)


def typed_keys(arguments: Sequence[str]) -> dict[str, Any]:
    """Returns the typed values of only the given `key=value`s. Raises UserError as `load` does."""
    screened = screen(arguments, {})
    refuse(screened.obstacles)
    config = validate(_packaged_keys("") | screened.given)
    return {key: getattr(config, key) for key in screened.given if key in Config.model_fields}


@functools.cache
def defaults(beneath: str = "") -> Config:
    """Returns the config of base.yml, and of a job's own file if one is named."""
    return validate(_packaged_keys(beneath))


def _packaged_keys(beneath: str) -> Settings:
    return packaged("base.yml") | (packaged(beneath) if beneath else {})


def changed_keys(config: Config, among: Sequence[str] = ()) -> list[str]:
    """Returns `key=value` for each key that differs from its default, except hf_access_token."""
    ours, base = config.public(), defaults().public()
    keys = [key for key in among or ours if key in ours and ours[key] != base[key]]
    return [f"{key}={ours[key]}" for key in keys]


def changed_names(config: Config, group: type[Keys]) -> list[str]:
    """Returns the names of a group's keys that differ from their defaults."""
    return [pair.partition("=")[0] for pair in changed_keys(config, list(group.model_fields))]
