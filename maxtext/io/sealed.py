"""JSON objects that hold their own checksum, so that a changed digit is noticed."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

FIELD = "own_checksum"


def seal(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the fields with their checksum added."""
    return {**fields, FIELD: _checksum(fields)}


def unseal(stored: Mapping[str, Any], is_required: bool) -> dict[str, Any]:
    """Returns the fields without their checksum. Raises ValueError if they do not match it.

    `is_required` is False for the versions of a format that had no checksum.
    """
    fields = {name: value for name, value in stored.items() if name != FIELD}
    if (is_required or FIELD in stored) and stored.get(FIELD) != _checksum(fields):
        raise ValueError("its content is not what was saved")
    return fields


def _checksum(fields: Mapping[str, Any]) -> str:
    as_read = json.loads(json.dumps(fields))  # Keys that were numbers sort as text once read.
    return hashlib.sha256(json.dumps(as_read, sort_keys=True).encode()).hexdigest()[:16]
