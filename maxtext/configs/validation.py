"""From settings, which are text, to a typed `Config`."""

import re
import typing
from typing import Any

import pydantic

from maxtext.configs import values
from maxtext.configs.overrides import packaged
from maxtext.configs.schema import Config
from maxtext.configs.values import Setting, Settings
from maxtext.errors import shorten


def validate(settings: Settings) -> Config:
    """Returns the typed config. Raises UserError, which says where a wrong value was given."""
    try:
        return Config(**{key: coerce(key, settings[key].value) for key in Config.model_fields})
    except pydantic.ValidationError as errors:
        error = errors.errors()[0]
        setting = settings[key := str(error["loc"][0])]
        cause = error["msg"].removeprefix("Value error, ").replace("Input should", "it must")
        shown = "..." if key == "hf_access_token" else shorten(setting.value)
        raise setting.error(f"{key}={shown} is not accepted: {cause}") from None


def require_valid(key: str, setting: Setting) -> None:
    """Raises UserError if one key cannot have this value, whatever the others are."""
    validate(packaged("base.yml") | {key: setting})


def coerce(key: str, value: Any) -> Any:
    """Returns a value as pydantic takes it. Text may spell a null, a list or an int such as 1e3."""
    annotation = Config.model_fields[key].annotation
    choices = typing.get_args(annotation)
    if list in map(typing.get_origin, (annotation, *choices)):
        if type(None) in choices and values.is_null(value):
            return None
        value = values.parse_argument(value, key) if isinstance(value, str) else value
        return [value] if isinstance(value, str) else value
    if values.is_null(value) and key != "prompt":
        if value and "none" in choices:
            return "none"
        return "" if annotation is str or "" in choices else None
    if annotation is int and isinstance(value, str) and re.fullmatch(r"[\d.]+e\+?\d\d?", value):
        return values.typed(value)
    return value
