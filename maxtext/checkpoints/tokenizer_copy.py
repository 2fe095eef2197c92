"""The copy of a tokenizer and chat template that lies beside stored weights or logits."""

import dataclasses
import hashlib
from collections.abc import Mapping
from typing import Any

from maxtext.checkpoints.record import TOKENIZER_FOLDER, Damaged
from maxtext.io import storage

PATH_KEYS = "tokenizer_path", "chat_template_path"
# What chat_template_path named. The tokenizer's own template, if it has one, keeps its own name.
TEMPLATE_FILE = "given_chat_template.jinja"


def digests(files: Mapping[str, bytes]) -> dict[str, str]:
    """Returns the SHA-256 of each file, by name."""
    return {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}


def write(folder: str, files: Mapping[str, bytes]) -> None:
    """Writes the files of a copy into its folder."""
    for name, content in files.items():
        storage.write(f"{folder}/{name}", content)


@dataclasses.dataclass(frozen=True)
class TokenizerCopy:
    """A stored copy. It has no files if the tokenizer needs none, or an older release stored it.

    Attributes:
      owner: the folder of the checkpoint's step, or of the logits.
      digests: of its files, by name.
      keys: those that it was stored with. Their paths say what was copied.
    """

    owner: str
    digests: Mapping[str, str]
    keys: Mapping[str, Any]

    @property
    def paths(self) -> dict[str, str]:
        """The values that make tokenizer_path and chat_template_path name what the copy has."""
        folder, paths = f"{self.owner}/{TOKENIZER_FOLDER}", {}
        if self.digests.keys() - {TEMPLATE_FILE}:
            paths["tokenizer_path"] = folder
        if TEMPLATE_FILE in self.digests:
            paths["chat_template_path"] = f"{folder}/{TEMPLATE_FILE}"
        return paths

    def is_copy_of(self, key: str, path: str) -> bool:
        """Returns whether the copy was made from the path that one of PATH_KEYS now has."""
        return key in self.paths and bool(path) and self.keys[key] in (path, storage.absolute(path))

    def differs_from(self, key: str, files: Mapping[str, bytes]) -> bool:
        """Returns whether those of the files that one of PATH_KEYS names are not the copy's."""
        current, of_template = digests(files), key == "chat_template_path"
        names = (
            name for name in {*current, *self.digests} if (name == TEMPLATE_FILE) == of_template
        )
        return any(current.get(name) != self.digests.get(name) for name in names)

    def check(self) -> None:
        """Raises Damaged unless every file is as it was stored."""
        for name, digest in self.digests.items():
            path = f"{self.owner}/{TOKENIZER_FOLDER}/{name}"
            if not storage.exists(path) or digests({name: storage.read(path)})[name] != digest:
                raise Damaged(
                    f"{path} is missing or damaged; restore it, or name the original in "
                    + ("chat_template_path" if name == TEMPLATE_FILE else "tokenizer_path")
                )
