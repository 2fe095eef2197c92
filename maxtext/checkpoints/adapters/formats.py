"""The one place that tells the formats of adapters apart. Importing it does not load JAX."""

import dataclasses

from maxtext.checkpoints.adapters.stored import KEY, PEFT_SETTINGS, StoredAdapter
from maxtext.checkpoints.huggingface import folder
from maxtext.errors import UserError
from maxtext.io import storage


def open_adapter(path: str, hub_token: str) -> StoredAdapter:
    """Returns the adapter in PEFT's folder, at a name on the hub, or in a checkpoint of ours."""
    from maxtext.checkpoints.adapters.ours import RunAdapter
    from maxtext.checkpoints.adapters.peft_read import PeftAdapter

    if is_peft_folder(path):
        return PeftAdapter(
            folder.Folder(storage.absolute(path), False, "", first_file=PEFT_SETTINGS)
        )
    if not (found := folder.locate(path, hub_token)):
        return RunAdapter(path)
    if found.on_hub:
        return PeftAdapter(dataclasses.replace(found, first_file=PEFT_SETTINGS))
    raise UserError(
        f"{KEY}: {found.name} has no {PEFT_SETTINGS}. It is a whole model, so name it with "
        "load_parameters_path"
    )


def is_peft_folder(path: str) -> bool:
    """Returns whether a folder, local or in a bucket, holds PEFT's settings."""
    return storage.exists(f"{storage.absolute(path)}/{PEFT_SETTINGS}")
