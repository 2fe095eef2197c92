"""Where and how a run saves."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class SaveConfig:
    """The folder of a run's checkpoints, and Orbax's options."""

    folder: str
    in_background: bool
    keep: int | None  # The newest so many are kept; None keeps all.
    use_ocdbt: bool
    use_zarr3: bool
