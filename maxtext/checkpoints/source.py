"""Opens stored weights, in an Orbax checkpoint or a Hugging Face model, behind one interface.

`open_weights` is the one place that tells the formats apart.
"""

import abc
import functools
import hashlib
import json
import logging
import os
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any

from maxtext.checkpoints.directory import BASE_COPY, Saved
from maxtext.checkpoints.huggingface import folder, settings
from maxtext.checkpoints.naming import find_items
from maxtext.checkpoints.record import Base, Record, require_arrays, step_folder
from maxtext.checkpoints.tokenizer_copy import TokenizerCopy
from maxtext.errors import UserError

if TYPE_CHECKING:  # The config's loader opens a source too, and should not load JAX for it.
    from maxtext.checkpoints.huggingface.contents import Contents
    from maxtext.models.params import Stacking
    from maxtext.models.weights import Tree

Keys = dict[str, Any]
Paths = Collection[str]
log = logging.getLogger(__name__)


class WeightSource(abc.ABC):
    """Stored weights, with their config keys and other metadata. Only `read` loads the arrays."""

    name: str  # For messages.
    reads_only_finite = False  # Whether `read` refuses NaN and infinity itself.

    @property
    @abc.abstractmethod
    def keys(self) -> Keys:
        """The config keys that the weights bring with them. Empty for MaxText's checkpoints."""

    @property
    @abc.abstractmethod
    def origin(self) -> Keys:
        """Facts about the Hugging Face model that the weights first came from; empty if none."""

    @property
    def fixed_keys(self) -> list[str]:
        """The keys that a user may not change, as the weights would be misread."""
        return []

    @property
    def tokenizer_fingerprint(self) -> str | None:
        """The fingerprint of the tokenizer that the weights were trained with, if it is known."""
        return None

    @property
    def tokenizer_copy(self) -> TokenizerCopy | None:
        """The copy of the tokenizer and the chat template, if the weights are our checkpoint."""
        return None

    @property
    def is_undone_by_bfloat16(self) -> bool:
        """Whether the weights are known to hold a fine-tune that rounding to bfloat16 can undo."""
        return False

    @property
    def is_all_bfloat16(self) -> bool:
        """Whether every weight is known to be stored as bfloat16."""
        return False

    @property
    def is_quantized(self) -> bool:
        """Whether the blocks' matrices are stored as QLoRA keeps them."""
        return False

    @property
    def revision(self) -> str | None:
        """The commit, if the weights are on the hub."""
        return None

    @property
    def is_verifiable(self) -> bool:
        """Whether `fingerprint` changes with any of the weights."""
        return True

    @property
    @abc.abstractmethod
    def fingerprint(self) -> dict[str, str]:
        """Digests of what is stored, by name. It may read all of it. Every process must ask."""

    def require_present(self) -> None:  # noqa: B027
        """Raises UserError if there are no weights at the path, which opening may not notice.

        It starts no device, so it can come before the processes connect.
        """

    @abc.abstractmethod
    def vocab_size(self, default: int) -> int:
        """Returns the rows of the stored embedding, or `default` if there is none."""

    @abc.abstractmethod
    def longest_position(self, default: int) -> int:
        """Returns the longest sequence that the weights were trained on, or else `default`."""

    @abc.abstractmethod
    def read(
        self, weights: "Tree", abstract: "Tree", stacking: "Stacking", only: Paths | None = None
    ) -> "Tree":
        """Returns the arrays for a tree of `Weight`s, with the dtypes and shardings of `abstract`.

        With `only`, the whole tree must still fit, and just those paths are read.

        Raises:
          UserError: if the stored weights are not exactly those, or are damaged.
        """


def open_weights(path: str, hub_token: str) -> WeightSource:
    """Returns the weights at an Orbax checkpoint, a Hugging Face folder, or a name on the hub."""
    found = folder.locate(path, hub_token)
    return HuggingFaceSource(found) if found else OrbaxSource(path, hub_token)


class OrbaxSource(WeightSource):
    """A checkpoint, ours or MaxText's."""

    def __init__(self, path: str, hub_token: str = "", base_moved_to: str = "") -> None:
        """`hub_token` and `base_moved_to` help to find the base, if the checkpoint omits it."""
        self._hub_token, self._base_moved_to = hub_token, base_moved_to
        self.name = find_items(path)
        self._saved = Saved.at(self.name)
        self.record = self._saved.record if self._saved else None

    @property
    def keys(self) -> Keys:
        return self._saved.record.config | self._saved.tokenizer.paths if self._saved else {}

    @property
    def origin(self) -> Keys:
        return self.record.origin if self.record else {}

    @property
    def tokenizer_fingerprint(self) -> str | None:
        return self.record.data.get("tokenizer") if self.record else None

    @property
    def tokenizer_copy(self) -> TokenizerCopy | None:
        return self._saved.tokenizer if self._saved else None

    @property
    def is_undone_by_bfloat16(self) -> bool:
        keys = self.keys
        is_full_fine_tune = keys.get("load_parameters_path") and not keys.get("lora.enable_lora")
        return bool(is_full_fine_tune) and keys["dtype"] == keys["weight_dtype"] == "float32"

    @property
    def is_all_bfloat16(self) -> bool:
        return self.keys.get("weight_dtype") == "bfloat16"

    @property
    def is_quantized(self) -> bool:
        return bool(self.keys.get("lora.lora_weight_qtype"))

    @functools.cached_property
    def base(self) -> WeightSource | None:
        """The frozen weights that a LoRA checkpoint leaves out; None if it holds the whole model.

        They are verified against the recorded fingerprint, so every process must ask for them.
        """
        if not (self.record and self.record.base):
            return None
        return _open_base(self.name, self.record, self._hub_token, self._base_moved_to)

    @property
    def is_verifiable(self) -> bool:
        return bool(self.record and self.record.arrays)

    @property
    def fingerprint(self) -> dict[str, str]:
        if not (self.record and self.record.arrays):
            return {}
        # Reading holds each array to its checksum in the record.
        weights = {path: x for path, x in self.record.arrays.items() if path.startswith("params/")}
        described = [weights, self.record.base and self.record.base["fingerprint"]]
        return {
            "arrays": hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()
        }

    def require_present(self) -> None:
        require_arrays(self.name, "load_parameters_path")

    def vocab_size(self, default: int) -> int:
        if self.record and self.record.base:  # The embedding may be in the base.
            return self.record.config["vocab_size"]
        return self._checkpoint.vocab_size(default)

    def longest_position(self, default: int) -> int:
        trained = self.keys.get("max_target_length", default)
        return max(trained, self.origin.get("max_position_embeddings") or 0)

    def read(
        self, weights: "Tree", abstract: "Tree", stacking: "Stacking", only: Paths | None = None
    ) -> "Tree":
        state = {"params": {"params": abstract}}
        return self._checkpoint.restore(state, stacking, self.record, only)["params"]["params"]

    @functools.cached_property
    def _checkpoint(self) -> Any:
        from maxtext.checkpoints.restore import Checkpoint

        return Checkpoint(self.name, "load_parameters_path")


class HuggingFaceSource(WeightSource):
    """A model of transformers, in a folder or on the hub."""

    reads_only_finite = True

    def __init__(self, found: folder.Folder) -> None:
        self.name, self._folder = found.name, found
        self._model = settings.describe(found)
        self._has_been_read = False

    @functools.cached_property
    def keys(self) -> Keys:
        return self._model.keys | settings.tokenizer(self._folder)

    @functools.cached_property
    def origin(self) -> Keys:
        return settings.origin(self._folder, self._model)

    @property
    def fixed_keys(self) -> list[str]:
        return list(self._model.layout.fixed_keys)

    @property
    def is_undone_by_bfloat16(self) -> bool:
        return self._folder.read_json("config.json").get(settings.UNDONE_BY_BFLOAT16) is True

    @property
    def is_all_bfloat16(self) -> bool:
        return self._contents.is_all_bfloat16  # config.json may say otherwise.

    @functools.cached_property
    def revision(self) -> str | None:
        # The hub's cache keeps each commit's files in a folder of that name.
        path = self._folder.find("config.json") if self._folder.on_hub else None
        return os.path.basename(os.path.dirname(path)) if path else None

    @functools.cached_property
    def fingerprint(self) -> dict[str, str]:
        from maxtext.checkpoints.huggingface.digests import file_digests

        return file_digests(self._folder)

    def vocab_size(self, default: int) -> int:
        return self._model.keys["vocab_size"]

    def longest_position(self, default: int) -> int:
        return self.origin["max_position_embeddings"] or 0

    def read(
        self, weights: "Tree", abstract: "Tree", stacking: "Stacking", only: Paths | None = None
    ) -> "Tree":
        from maxtext.checkpoints.huggingface.read import read_weights
        from maxtext.models.params import select

        layout, contents = self._model.layout, self._contents
        abstract = abstract if only is None else select(abstract, only)
        arrays = read_weights(self.name, contents.tensors, layout, weights, abstract, stacking)
        if not self._has_been_read:
            contents.log_changes(self.name)
            for remark in layout.remarks(self._model.settings):
                log.info("%s: %s", self.name, remark)
        self._has_been_read = True
        return arrays

    @functools.cached_property
    def _contents(self) -> "Contents":
        from maxtext.checkpoints.huggingface.contents import list_contents

        return list_contents(self._folder, self._model)


def _open_base(items: str, record: Record, hub_token: str, moved_to: str) -> WeightSource:
    """Returns the base of the checkpoint in `items`. Every process must call it.

    `moved_to` is another place to look.

    Raises:
      UserError: if it is gone, or is not what the run trained on.
    """
    base, has_changed = record.base, False
    assert base
    for source in _base_candidates(items, base, hub_token, moved_to):
        if source.fingerprint == base["fingerprint"]:
            return source
        has_changed = True
    cause = "holds other weights now" if has_changed else "cannot be read"
    raise UserError(
        f"{items} holds only a LoRA run's adapter, and its base, {base['path']}, {cause}. Restore "
        "that. If it has moved, give its new place as load_parameters_path: with the same other "
        f"keys and run_name={record.config['run_name']} to resume the run, or else with "
        f"lora.lora_restore_path={step_folder(items)}"
    )


def _base_candidates(
    items: str, base: Base, hub_token: str, moved_to: str
) -> Iterator[WeightSource]:
    run = step_folder(step_folder(step_folder(items)))
    places = [
        (f"{run}/{BASE_COPY}/0/items" if base["is_copy"] else "", None),
        (base["path"], base["revision"]),
        (base["path"], None),  # A mirror of the hub may serve only the newest commit.
        (moved_to, None),
    ]
    for path, revision in dict.fromkeys(places):
        if path and (source := _try_open(path, revision, hub_token)):
            yield source


def _try_open(path: str, revision: str | None, hub_token: str) -> WeightSource | None:
    """Returns the weights at a path, or at a commit of the hub; None if there are none."""
    try:
        if revision:
            pinned = folder.Folder(path, True, hub_token, revision=revision)
            return HuggingFaceSource(pinned)
        source = open_weights(path, hub_token)
        source.require_present()
    except (UserError, FileNotFoundError):
        return None
    return source
