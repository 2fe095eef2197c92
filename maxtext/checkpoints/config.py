"""Where and how a run saves."""

import dataclasses
from collections.abc import Mapping


@dataclasses.dataclass(frozen=True)
class SaveConfig:
    """The folder of a run's checkpoints, what they hold beside the state, and Orbax's options."""

    folder: str
    in_background: bool
    keep: int | None  # The newest so many are kept; None keeps all.
    use_ocdbt: bool
    use_zarr3: bool
    # The files of the copy of the tokenizer and the chat template, by name.
    tokenizer_files: Mapping[str, bytes] = dataclasses.field(default_factory=dict, repr=False)
