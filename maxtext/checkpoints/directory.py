"""Lists the checkpoints of a run, and sets unusable ones aside. Nothing here deletes one."""

import contextlib
import dataclasses
import re

from maxtext.checkpoints.record import MARKER, METADATA, Damaged, Record, read_record, step_folder
from maxtext.checkpoints.tokenizer_copy import TokenizerCopy
from maxtext.io import orbax_s3, storage

# Folders in a run's folder. Each is a `CheckpointDirectory`.
CHECKPOINTS, BEST = "checkpoints", "best"
BASE_COPY = "base_weights"  # A LoRA run's own copy of its frozen weights, as step 0.


@dataclasses.dataclass(frozen=True)
class Saved:
    """A checkpoint of ours: the folder of its step, and its record."""

    folder: str
    record: Record

    @classmethod
    def at(cls, items: str) -> "Saved | None":
        """Returns the checkpoint whose arrays are in `items`, or None if it is not ours."""
        record = read_record(items)
        return cls(step_folder(items), record) if record else None

    @property
    def tokenizer(self) -> TokenizerCopy:
        """Its copy of the tokenizer and the chat template."""
        return TokenizerCopy(self.folder, self.record.tokenizer_files, self.record.config)


@dataclasses.dataclass(frozen=True)
class CheckpointDirectory:
    """A folder of a run, such as `checkpoints`, which holds one folder for each saved step."""

    folder: str

    def steps(self) -> list[int]:
        """Returns the steps that have a folder, complete or not, newest first.

        A local save that was cut short still has its temporary name, and is not among them.
        Raises UserError if checkpoints cannot be kept here, so a run learns it before it compiles.
        """
        orbax_s3.enable(self.folder)
        names = (
            name for name in storage.children(self.folder) if re.fullmatch(r"0|[1-9]\d*", name)
        )
        steps = sorted(map(int, names), reverse=True)
        if not storage.is_remote(self.folder):
            return steps
        # A bucket with a hierarchical namespace keeps the folders of a checkpoint that is deleted.
        return [s for s in steps if self.is_marked(s) or storage.holds_files(f"{self.folder}/{s}")]

    def is_marked(self, step: int) -> bool:
        """Returns whether Orbax has marked the step's checkpoint as complete."""
        return storage.exists(f"{self.folder}/{step}/{MARKER}")

    def items(self, step: int) -> str:
        """Returns the path of the step's Orbax PyTree checkpoint."""
        return f"{self.folder}/{step}/items"

    def read(self, step: int) -> Saved | None:
        """Returns a step's checkpoint, or None if it is MaxText's. Its arrays are not read.

        Raises:
          Damaged: if its record or its copy of the tokenizer is not as it was saved.
        """
        if not storage.exists(f"{self.folder}/{step}/{METADATA}"):  # MaxText's have one too.
            raise Damaged(f"it lacks {METADATA}, which holds its place in the data")
        if saved := Saved.at(self.items(step)):
            saved.tokenizer.check()
        return saved

    def newest(self) -> Saved | None:
        """Returns the newest complete checkpoint of ours that `read` accepts, if there is one."""
        for step in filter(self.is_marked, self.steps()):
            with contextlib.suppress(Damaged):  # Resuming reports it.
                if saved := self.read(step):
                    return saved
        return None

    def set_aside(self, step: int) -> str:
        """Moves a step's folder into `set_aside`, and returns its new path.

        There no run will resume from it, write over it or prune it.
        """
        root = self.folder.rpartition("/")[0] + "/set_aside"
        place, taken = f"{root}/{step}", 0
        while storage.exists(place):
            taken += 1
            place = f"{root}/{step}.{taken}"
        storage.move(f"{self.folder}/{step}", place)
        return place
