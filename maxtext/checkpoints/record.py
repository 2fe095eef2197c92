"""The record in each of our checkpoints: its run's config, data position, results and checksums.

It lies in Orbax's custom metadata, beside the `items` tree, so the tree itself is MaxText's.
"""

import dataclasses
import json
from typing import Any, TypedDict

from maxtext.errors import UserError
from maxtext.io import sealed, storage

FORMAT_VERSION = 5
METADATA = "_CHECKPOINT_METADATA"  # Orbax's file in each step's folder.
MARKER = "commit_success.txt"  # Orbax writes it last.
TOKENIZER_FOLDER = "tokenizer"  # Beside `items`, since version 3.
_KEY = "maxtext_forest"


class Damaged(UserError):
    """A checkpoint that cannot be read, unlike one that does not fit the run."""


class Results(TypedDict, total=False):
    """A run's losses up to one step. What was never measured is absent."""

    step: int
    loss: float  # In training, of that step.
    eval_data: str  # A digest of what all the following were measured on.
    first_eval_loss: float  # Before the first step.
    eval_step: int  # That of the latest evaluation.
    eval_loss: float
    eval_accuracy: float
    best_step: int
    best_eval_loss: float
    loss_to_beat: float  # For early stopping.
    evals_without_improvement: int


class Base(TypedDict):
    """Where the frozen weights are, which a LoRA run's checkpoint leaves out."""

    path: str
    revision: str | None  # The commit, if the path is a name on the hub.
    is_copy: bool  # It is the run's own, and so moves with the run's folder.
    fingerprint: dict[str, str]  # See `WeightSource.fingerprint`.
    has_embeddings: bool  # The checkpoint itself holds the embedding and the head.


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
    # Version 3 added these two: each array's "dtype", "shape" and ordered "checksum", by path; and
    # the digest of each file in TOKENIZER_FOLDER, by name.
    arrays: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    tokenizer_files: dict[str, str] = dataclasses.field(default_factory=dict)
    # Version 4 added these two.
    results: Results = dataclasses.field(default_factory=lambda: Results())
    base: Base | None = None  # None if the checkpoint holds the whole model.
    # Version 5 added this: for each streamed source, the window from which `rows` is reached.
    bookmarks: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    def to_metadata(self) -> dict[str, Any]:
        """Returns Orbax's custom metadata. MaxText reads its "scan_layers"."""
        ours = sealed.seal({"format_version": FORMAT_VERSION, **dataclasses.asdict(self)})
        theirs = {key: value for key, value in self.config.items() if key == "scan_layers"}
        return theirs | {_KEY: ours}


def holds_arrays(folder: str) -> bool:
    """Returns whether a folder is an Orbax PyTree checkpoint, as a step's `items` is."""
    return storage.exists(f"{folder}/_METADATA")


def items_folder(path: str) -> str:
    """Returns the folder of the arrays, given that or the step's own folder.

    It is `items`, or `model_params` in a checkpoint of MaxText's distillation.
    """
    path = storage.absolute(path)
    inside = (f"{path}/{name}" for name in ("items", "model_params"))
    return next((folder for folder in inside if holds_arrays(folder)), path)


def require_arrays(items: str, named_by: str) -> None:
    """Raises Damaged unless a folder holds Orbax's arrays. `named_by` is a key, for the message."""
    if not holds_arrays(items):
        raise Damaged(
            f"{named_by}: there is no Orbax checkpoint at {items}; "
            "give a run's folder, one such as .../checkpoints/STEP/items, or one with a config.json"
        )


def step_folder(items: str) -> str:
    """Returns the folder that holds a checkpoint's arrays and its record."""
    return items.rpartition("/")[0]


def read_record(items: str) -> Record | None:
    """Returns the record beside a checkpoint's arrays, or None if the checkpoint is not ours.

    Raises:
      Damaged: if it is ours, and its record is lost or changed.
    """
    folder = step_folder(items)
    path = f"{folder}/{METADATA}"
    try:
        content = storage.read(path) if storage.exists(path) else b"{}"
        ours = (json.loads(content).get("custom_metadata") or {}).get(_KEY)
        if not ours:
            if b'"format_version"' in content or _is_of_version_3(items):
                raise ValueError("the record of its run is missing")
            return None
        if (version := ours["format_version"]) > FORMAT_VERSION:
            raise UserError(
                f"{items} has format version {version}, and this release reads up to "
                f"{FORMAT_VERSION}; use the release that wrote it, or a later one"
            )
        fields = sealed.unseal(ours, is_required=version >= 3)
        del fields["format_version"]
        return Record(**fields)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        cause = error if isinstance(error, ValueError) else repr(error)
        raise Damaged(f"{path} is damaged: {cause}") from None


def _is_of_version_3(items: str) -> bool:
    """Returns whether these arrays lie in a step's folder of version 3 or later."""
    folder = step_folder(items)
    marks = f"{folder}/{TOKENIZER_FOLDER}", f"{folder}/{MARKER}"
    return items.endswith("/items") and all(map(storage.exists, marks))
