"""Reads the user's settings: a YAML file with its `base_config` chain, arguments and variables."""

import functools
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from maxtext.configs import maxtext_files, maxtext_keys, saved_config, values
from maxtext.configs.values import Setting, Settings
from maxtext.errors import UserError, collected, shorten
from maxtext.io import storage

PACKAGED = Path(__file__).parent
MAX_CHAIN = 32
# A file with more of base.yml's keys than this is taken for a copy of it. This is a count and not
# a share, so that adding keys to base.yml does not change how an old file is read.
_KEYS_IN_A_COPY = 107
MAPS = "student_overrides", "teacher_overrides"
# MaxText's defaults, which mean nothing to any job but distillation.
IDLE_OVERRIDES = {f"{name}.model_name": "llama3.1-8b" for name in MAPS}


def read_file(arguments: Sequence[str]) -> Settings:
    """Returns the settings of the file that the arguments start with, if they do."""
    return _read_chain(_locate(arguments[0], ".")) if _starts_with_file(arguments) else {}


def read_pairs(
    arguments: Sequence[str], environment: Mapping[str, str], obstacles: list[str]
) -> Settings:
    """Returns the `key=value`s and M_<KEY> variables. Adds what is wrong with them to the list."""
    settings, follows_token = Settings(), False
    for index, argument in enumerate(arguments):
        if index or not _starts_with_file(arguments):
            with collected(obstacles):
                settings |= _read_argument(argument, follows_token)
        follows_token |= "hf_access_token" in argument
    for name, text in environment.items():
        if name.startswith("M_"):
            if (key := name[2:].lower()) in settings:
                obstacles.append(f"{key} is given both as an argument and as {name}; drop one")
            settings[key] = Setting(text, f"the variable {name}")
    return settings


@functools.cache
def packaged(name: str) -> Settings:
    """Returns the settings of a packaged file, such as "base.yml"."""
    return _read_file(str(PACKAGED / name))


def take_map(name: str, given: Settings, obstacles: list[str]) -> Settings:
    """Removes each `name.key` from what was given, and returns the keys."""
    if name in given and values.typed((whole := given.pop(name)).value):
        obstacles.append(whole.located(f"{name} must be a map of keys to values"))
    taken = {key: given.pop(key) for key in list(given) if key.startswith(f"{name}.")}
    return {k.partition(".")[2]: Setting(s.value, s.origin or name) for k, s in taken.items()}


def without_token(arguments: Sequence[str]) -> list[str]:
    """Returns the arguments without hf_access_token, wherever it is given, to be shown."""
    kept = (word for word in arguments if "hf_access_token" not in word.partition("=")[0])
    return [re.sub(r"""['"]?hf_access_token['"]?\s*:[^,}]*,?""", "", word) for word in kept]


def _starts_with_file(arguments: Sequence[str]) -> bool:
    return bool(arguments) and not re.match(r"[\w.-]+=", arguments[0])


def _read_file(path: str) -> Settings:
    try:
        return values.parse_file(storage.read(path, 0, values.MAX_CHARACTERS + 1), path)
    except OSError as error:
        raise UserError(f"the config {path} cannot be read: {error.strerror or error}") from None


def _locate(name: str, folder: str, referrer: str = "") -> str:
    """Returns the path of a config: in the folder, else packaged. It is never the referrer."""
    own = name if storage.is_remote(name) else os.path.join(folder, os.path.expanduser(name))
    for path in storage.absolute(own), str(PACKAGED / maxtext_files.packaged_name(name)):
        if path != referrer and storage.exists(path):
            return path
    if referrer:
        raise UserError(f"{referrer}: its base_config, {name}, is neither beside it nor packaged")
    advice = maxtext_files.why_lacking(name) or "give a .yml file first, then key=value"
    raise UserError(f"there is no config file {shorten(name, 200)}; {advice}")


def _read_chain(path: str, seen: tuple[str, ...] = ()) -> Settings:
    if path in seen or len(seen) >= MAX_CHAIN:
        raise UserError(f"{path}: base_config leads in a circle, or through over {MAX_CHAIN} files")
    settings, defaults = _read_file(path), packaged("base.yml")
    is_saved = saved_config.take_version(settings)
    if not is_saved and len(settings.keys() & defaults.keys()) > _KEYS_IN_A_COPY:
        settings = _changes_in_copy_of_base(settings, defaults)
    base = settings.pop("base_config", Setting("")).value
    if values.is_null(base):
        return settings
    return _read_chain(_locate(str(base), os.path.dirname(path), path), (*seen, path)) | settings


def _changes_in_copy_of_base(settings: Settings, defaults: Settings) -> Settings:
    """Returns the settings that differ from base.yml. The rest must not win over a model file."""

    def is_default(key: str, value: Any) -> bool:
        if key == "hardware" and value == "tpu":  # MaxText's default; ours is to detect.
            return True
        if key.startswith("sa_block_") and value == "512":  # Likewise; ours suit the chip.
            return True
        if maxtext_keys.is_at_default(key, value):
            return True
        if key in IDLE_OVERRIDES:
            return value == IDLE_OVERRIDES[key]
        return key in defaults and values.typed(value) == values.typed(defaults[key].value)

    return {key: s for key, s in settings.items() if not is_default(key, s.value)}


def _read_argument(argument: str, follows_token: bool) -> Settings:
    key, equals, text = argument.partition("=")
    if not equals:
        # `hf_access_token= TOKEN` is an easy slip, and the token must not be echoed.
        what = "an argument after hf_access_token" if follows_token else shorten(argument)
        raise UserError(f"{what} is not key=value; a config file must come first")
    if key not in MAPS and re.search(r"\shf_access_token=", text):  # Values are logged and saved.
        raise UserError(f"{shorten(key)} runs on into hf_access_token; check its quotes")
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        text = text[1:-1]
    if key in (*MAPS, "custom_options") and text.lstrip().startswith("{"):
        inner = values.parse_file(text.encode(errors="replace"), key)
        return {f"{key}.{name}": setting for name, setting in inner.items()}
    return {key: Setting(text)}
