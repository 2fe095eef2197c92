"""Finds the files of a model: in a local folder, in a bucket, or on the hub."""

import dataclasses
import json
import os
import re
from typing import Any

from maxtext.errors import UserError
from maxtext.io import hub, storage

MAX_JSON_BYTES = 2**27
INDEX = "model.safetensors.index.json"
UNFINISHED = ".unfinished_export"  # Lies in a folder while an export writes it.


@dataclasses.dataclass(frozen=True)
class Folder:
    """A model's files. `name` is a path, or a name on the hub, which must have `first_file`."""

    name: str
    on_hub: bool
    hub_token: str = dataclasses.field(repr=False)
    revision: str | None = None
    first_file: str = "config.json"

    def find(self, file: str) -> str | None:
        """Returns a file's path, after any download; None if there is no such file."""
        if self.on_hub:
            names = [self.first_file, file]
            return hub.download(self.name, names, self.hub_token, revision=self.revision).get(file)
        path = f"{self.name}/{file}"
        return path if storage.exists(path) else None

    def weights_file(self, tensor: str) -> str | None:
        """Returns the path of the safetensors file that would hold a tensor, if there is one."""
        listed = self.read_json(INDEX).get("weight_map")
        file = listed.get(tensor) if isinstance(listed, dict) else "model.safetensors"
        return self.find(file) if isinstance(file, str) and "/" not in file else None

    def read_json(self, file: str) -> dict[str, Any]:
        """Returns a JSON file's object, which is empty if there is no such file."""
        if not (path := self.find(file)):
            return {}
        try:
            value = json.loads(storage.read(path, 0, MAX_JSON_BYTES))
        except (ValueError, RecursionError, OSError) as error:
            raise UserError(f"{path} is not JSON of up to 128 MB: {error}") from None
        if not isinstance(value, dict):
            raise UserError(f"{path} must hold a JSON object")
        return value


def locate(path: str, hub_token: str) -> Folder | None:
    """Returns the Hugging Face model that a path names, or None.

    A path whose first part exists on this machine is never taken for a name on the hub.
    """
    if re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", path) and not os.path.exists(path.partition("/")[0]):
        return Folder(path, True, hub_token)
    path = storage.absolute(path)
    if storage.exists(f"{path}/config.json"):
        return Folder(path, False, "")
    if storage.exists(f"{path}/{UNFINISHED}"):
        raise UserError(f"{path} holds an export that did not finish; run `maxtext export` again")
    return None
