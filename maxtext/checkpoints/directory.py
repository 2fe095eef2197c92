"""Lists the checkpoints of a run, and sets unusable ones aside. Nothing here deletes one."""

import dataclasses
import re

from maxtext.io import orbax_s3, storage

MARKER = "commit_success.txt"  # Orbax writes it last.


@dataclasses.dataclass(frozen=True)
class CheckpointDirectory:
    """A run's `checkpoints` folder, which holds one folder for each saved step."""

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
        return sorted(map(int, names), reverse=True)

    def is_marked(self, step: int) -> bool:
        """Returns whether Orbax has marked the step's checkpoint as complete."""
        return storage.exists(f"{self.folder}/{step}/{MARKER}")

    def items(self, step: int) -> str:
        """Returns the path of the step's Orbax PyTree checkpoint."""
        return f"{self.folder}/{step}/items"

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
