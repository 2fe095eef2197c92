"""A run's keys as a YAML file, which can be given back as a config."""

from collections.abc import Mapping
from typing import Any

import yaml

from maxtext.configs.values import Settings

# Its presence tells the file from a copy of base.yml, in which a default value does not count.
_VERSION_KEY, FORMAT_VERSION = "saved_config_version", 1


def as_yaml(keys: Mapping[str, Any]) -> str:
    """Returns the text of the file, with one line or map for each key."""
    return yaml.safe_dump({_VERSION_KEY: FORMAT_VERSION, **keys}, sort_keys=False, width=2**30)


def take_version(settings: Settings) -> bool:
    """Removes the version from a file's settings, and returns whether a run wrote that file."""
    if (version := settings.pop(_VERSION_KEY, None)) and version.value != str(FORMAT_VERSION):
        raise version.error(
            f"this release reads {_VERSION_KEY} {FORMAT_VERSION}; use the release that wrote it"
        )
    return version is not None
