"""What a checkpoint of ours says about its run.

It lies in Orbax's custom metadata, beside the `items` tree, so the tree itself is MaxText's.
"""

import dataclasses
import json
from typing import Any

from maxtext.errors import UserError
from maxtext.io import storage

FORMAT_VERSION = 2
_KEY = "maxtext_forest"


class Damaged(UserError):
    """A checkpoint that cannot be read, unlike one that does not fit the run."""


@dataclasses.dataclass(frozen=True)
class Record:
    """A run's keys, data position and checksums at one step. docs/formats.md has the fields."""

    config: dict[str, Any]  # Every key but secrets.
    rows: int  # The data position: rows consumed.
    batch_size: int  # Rows in a step, over all devices.
    data: dict[str, Any]  # What those rows depend on.
    # Facts about the Hugging Face model that the weights came from. Version 1 had none.
    origin: dict[str, Any] = dataclasses.field(default_factory=dict)
    checksum: int | None = None  # Of the whole state. Version 1 had none.
    weights_checksum: int | None = None  # Of the parameters alone. May be absent.

    def to_metadata(self) -> dict[str, Any]:
        """Returns Orbax's custom metadata. MaxText reads its "scan_layers"."""
        ours = {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}
        theirs = {key: value for key, value in self.config.items() if key == "scan_layers"}
        return theirs | {_KEY: ours}


def items_folder(path: str) -> str:
    """Returns the folder of the arrays, given that or the step's own folder.

    It is `items`, or `model_params` in a checkpoint of MaxText's distillation.
    """
    path = storage.absolute(path)
    inside = (f"{path}/{name}" for name in ("items", "model_params"))
    return next((folder for folder in inside if storage.exists(f"{folder}/_METADATA")), path)


def read_record(items: str) -> Record | None:
    """Returns the record beside a checkpoint's arrays, or None if the checkpoint is not ours."""
    path = items.rpartition("/")[0] + "/_CHECKPOINT_METADATA"
    if not storage.exists(path):
        return None
    try:
        ours = (json.loads(storage.read(path)).get("custom_metadata") or {}).get(_KEY)
        if ours and (version := ours.pop("format_version")) > FORMAT_VERSION:
            raise UserError(
                f"{items} has format version {version}, and this release reads up to "
                f"{FORMAT_VERSION}; use the release that wrote it, or a later one"
            )
        return Record(**ours) if ours else None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise Damaged(f"{path} is damaged: {error!r}") from None
