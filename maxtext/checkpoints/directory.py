"""The step folders of a run. Nothing here deletes one."""

import dataclasses
import itertools
import re

from maxtext.io import storage

MARKER = "commit_success.txt"  # Orbax writes it last.


@dataclasses.dataclass(frozen=True)
class CheckpointDirectory:
    folder: str

    def steps(self) -> list[int]:
        """Newest first, complete or not. A local save that was cut short has another name."""
        names = (
            name for name in storage.children(self.folder) if re.fullmatch(r"0|[1-9]\d*", name)
        )
        return sorted(map(int, names), reverse=True)

    def is_marked(self, step: int) -> bool:
        return storage.exists(f"{self.folder}/{step}/{MARKER}")

    def items(self, step: int) -> str:
        return f"{self.folder}/{step}/items"

    def set_aside(self, step: int) -> str:
        """Moves it where no run will resume from it, write over it or prune it."""
        root = self.folder.rpartition("/")[0] + "/set_aside"
        places = (f"{root}/{step}" + f".{n}" * bool(n) for n in itertools.count())
        place = next(place for place in places if not storage.exists(place))
        storage.move(f"{self.folder}/{step}", place)
        return place
