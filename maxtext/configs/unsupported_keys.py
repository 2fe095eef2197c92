"""Keys outside our schema: MaxText's that do not act here, and mistakes."""

import difflib
import functools
import re
from pathlib import Path
from typing import Any

from maxtext.configs import values
from maxtext.configs.schema import Config
from maxtext.configs.values import Setting
from maxtext.errors import shorten

FOR_INFERENCE = "they concern only inference"
# By the group in maxtext_keys.yml.
_REASONS = {
    "unused": FOR_INFERENCE,
    "kernel_tuning": "they only tune MaxText's attention kernel, and ours is tuned for the chip",
}


@functools.cache
def _table() -> dict[str, Any]:
    path = Path(__file__).with_name("maxtext_keys.yml")
    settings = values.parse_file(path.read_bytes(), path.name)
    return {key: setting.value for key, setting in settings.items()}


def why_unused(key: str) -> str | None:
    """Returns why a key of MaxText's cannot change results here, or None if it could."""
    name = key.partition(".")[0]
    return next((reason for group, reason in _REASONS.items() if name in _table()[group]), None)


def require_harmless(key: str, setting: Setting) -> None:
    """Raises UserError for a key outside our schema, unless leaving it out would mean the same."""
    table = _table()
    if why_unused(key):
        return
    if f"defaults.{key}" not in table:
        theirs = [name.removeprefix("defaults.") for name in table if "." in name]
        known = [
            *Config.model_fields,
            *theirs,
            *(name for group in _REASONS for name in table[group]),
        ]
        nearest = difflib.get_close_matches(key[:100].lower(), known, n=1)
        advice = f"did you mean {nearest[0]}?" if nearest else "`maxtext train --help` lists them"
        shown = re.sub("(?<=hf_access_token).+", "...", key)  # A slip may have joined the two.
        raise setting.error(f"unknown key {shorten(shown)}; {advice}")
    default, given = table[f"defaults.{key}"], setting.value
    if isinstance(given, str) and not isinstance(default, str):
        given = values.parse_argument(given, key)
    if values.typed(given) == values.typed(default):
        return
    if key in table["cloud"] and not values.typed(given):
        return
    raise setting.error(
        f"{key}={shorten(setting.value)} is a MaxText option that this trainer does not have; "
        f"remove it, or leave it at its default, {shorten(default)}"
    )
