"""A cache's about.json, which names its source and tokenizer for `maxtext cache` to show.

No run depends on that file.
"""

import contextlib
import dataclasses
import json

from maxtext.io import sealed, storage

FILE = "about.json"
FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class About:
    """What a cache holds, such as "documents", and the source and tokenizer that it is from."""

    content: str
    source: str
    tokenizer: str


def write(folder: str, about: About) -> None:
    """Writes about.json, unless the cache already has one or is read-only."""
    with contextlib.suppress(OSError):
        if not read(folder):
            fields = {"format_version": FORMAT_VERSION} | dataclasses.asdict(about)
            storage.write(f"{folder}/{FILE}", json.dumps(sealed.seal(fields)).encode())


def read(folder: str) -> About | None:
    """Returns a cache's about.json; None if it is damaged or missing, as in an older cache."""
    try:
        fields = sealed.unseal(json.loads(storage.read(f"{folder}/{FILE}")), is_required=True)
        return About(*(str(fields[field.name]) for field in dataclasses.fields(About)))
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return None
