"""The sa_block_* keys, which size the tiles of the TPU's attention kernel and of no other.

Where the keys leave the choice of a kernel to the device, the model's builder applies the same two
rules once it has chosen.
"""

import re
from collections.abc import Iterator

from maxtext.configs.schema import AUTOMATIC_ATTENTION, Config, TpuTiles

ONLY_FOR_TPUS = "they size the tiles of the TPU's attention kernel, which does not run here"
_LANES = 128


def obstacles(c: Config) -> Iterator[str]:
    """Yields a message if the TPU's kernel is sure to run, and cannot take the sizes."""
    is_planned = c.attention in AUTOMATIC_ATTENTION and re.match("v[5-9]", c.compile_topology)
    if (c.attention == "tpu" or is_planned) and (message := misaligned(c)):
        yield message


def idle_keys(c: Config) -> dict[str, str]:
    """Returns all of the sizes if another kernel is sure to run."""
    is_elsewhere = c.hardware not in ("", "tpu") or c.compile_topology.startswith("h100")
    if c.attention == "tpu" or (c.attention in AUTOMATIC_ATTENTION and not is_elsewhere):
        return {}
    return dict.fromkeys(TpuTiles.model_fields, ONLY_FOR_TPUS)


def misaligned(c: Config) -> str:
    """Returns the message for sizes that are not whole registers, or "" if there are none.

    A size that covers the whole row is cut down to it, and so may be any number.
    """
    sizes = {key: getattr(c, key) for key in TpuTiles.model_fields}
    wrong = [f"{key}={n}" for key, n in sizes.items() if n % _LANES and n < c.max_target_length]
    if not wrong:
        return ""
    return (
        f"{', '.join(wrong)}: the tiles of the TPU's attention kernel are multiples of {_LANES}; "
        "take one, or 0 for the size that is tuned for the chip"
    )
