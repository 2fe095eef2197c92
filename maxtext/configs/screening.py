"""Checks each key that the user gives on its own, and sets aside those that are invalid.

It goes on after an error, so that `maxtext check` can list every problem at once.
"""

import dataclasses
import os
from collections.abc import Mapping, Sequence

from maxtext.configs import maxtext_keys, teacher
from maxtext.configs.model_names import model_file
from maxtext.configs.overrides import IDLE_OVERRIDES, MAPS, read_file, read_pairs, take_map
from maxtext.configs.post_training_keys import ALIASES
from maxtext.configs.schema import Config
from maxtext.configs.validation import require_valid
from maxtext.configs.values import Setting, Settings, is_null
from maxtext.errors import collected

MAX_OBSTACLES = 100  # Stop here, as each suggestion for a misspelt key takes milliseconds.
_OPTIONS = "custom_options"  # Its dotted keys are gathered into one.


@dataclasses.dataclass
class Screened:
    """The user's settings, sorted into valid and invalid ones.

    Attributes:
      given: The valid settings, except those in `maps`.
      maps: The valid settings inside student_overrides and teacher_overrides, by those two names.
      unused: The keys of MaxText's that were given, and are ignored here.
      obstacles: An error message for each setting that was set aside.
      rejected: The keys that were set aside.
      is_whole: False if the config could not be read to its end, so that any key may be missing.
    """

    given: Settings = dataclasses.field(default_factory=dict)
    maps: dict[str, Settings] = dataclasses.field(default_factory=dict)
    unused: list[str] = dataclasses.field(default_factory=list)
    obstacles: list[str] = dataclasses.field(default_factory=list)
    rejected: set[str] = dataclasses.field(default_factory=set)
    is_whole: bool = False


def screen(arguments: Sequence[str], environment: Mapping[str, str], beneath: str = "") -> Screened:
    """Returns the keys of an optional file, `key=value`s and M_<KEY> variables.

    `beneath` is the job's own file. No file is read but the config.
    """
    result, given = Screened(), Settings()
    with collected(result.obstacles):
        given = _without_aliases(read_file(arguments))
        result.is_whole = True
    given |= _without_aliases(read_pairs(arguments, environment, result.obstacles))
    if options := take_map(_OPTIONS, given, result.obstacles):
        given[_OPTIONS] = Setting({name: own.value for name, own in options.items()})
    overrides = {key: setting.value for key, setting in given.items() if key.startswith(MAPS)}
    if beneath != teacher.BASE_FILE and overrides.items() <= IDLE_OVERRIDES.items():
        given = {key: setting for key, setting in given.items() if key not in overrides}
    maps = {name: take_map(name, given, result.obstacles) for name in MAPS}
    if token := maps["teacher_overrides"].pop("hf_access_token", None):  # One serves the whole job.
        given.setdefault("hf_access_token", token)
    result.given = _acceptable(given, result)
    result.maps = {name: _acceptable(keys, result, f"{name}.") for name, keys in maps.items()}
    return result


def given_text(key: str, arguments: Sequence[str]) -> str:
    """Returns what the user gave for one key that holds text, before the others are looked at.

    It is empty if the key is not given. Whatever is wrong with the arguments is left to `screen`.
    """
    given = Settings()
    with collected([]):
        given = read_file(arguments)
    value = (given | read_pairs(arguments, os.environ, [])).get(key, Setting("")).value
    return value if isinstance(value, str) and not is_null(value) else ""


def _without_aliases(settings: Settings) -> Settings:
    return {ALIASES.get(key, key): setting for key, setting in settings.items()}


def _acceptable(settings: Settings, result: Screened, prefix: str = "") -> Settings:
    """Returns the settings that can be taken, and notes the others in the result."""
    kept = {}
    for key, setting in settings.items():
        if len(result.obstacles) >= MAX_OBSTACLES:
            result.obstacles[MAX_OBSTACLES:] = ["and more: the other keys were not looked at"]
            result.is_whole = False
            break
        with collected(result.obstacles):
            if key in Config.model_fields:
                require_valid(key, setting)
                model_file({key: setting})
            else:
                maxtext_keys.require_harmless(key, setting)
            kept[key] = setting
    result.rejected |= {prefix + key for key in settings if key not in kept}
    result.unused += [k for k in kept if maxtext_keys.why_unused(k) and k not in result.unused]
    return kept
