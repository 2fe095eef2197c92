"""Turns the sa_block_* keys into the tiles of the TPU's attention kernel, and checks them."""

import logging

from maxtext.configs import loader
from maxtext.configs.rules import tiles as rules
from maxtext.configs.schema import Config, TpuTiles
from maxtext.errors import UserError
from maxtext_kernels import tpu_tiles
from maxtext_kernels.limits import TPU_LANES, Problem
from maxtext_kernels.operands import PassTiles, Tile
from maxtext_kernels.target import current_target

# For each field of `PassTiles`, the keys of the fields of its `Tile`.
_KEYS = {
    "forward": ("sa_block_q", "sa_block_kv", "sa_block_kv_compute"),
    "d_keys": ("sa_block_q_dkv", "sa_block_kv_dkv", "sa_block_kv_dkv_compute"),
    "d_queries": ("sa_block_q_dq", "sa_block_kv_dq"),
}
log = logging.getLogger(__name__)


def wanted_tiles(c: Config) -> PassTiles:
    """Returns the sizes that the keys ask for, each rounded up to whole registers."""

    def size(key: str) -> int:
        return getattr(c, key) + -getattr(c, key) % TPU_LANES

    return PassTiles(**{kernel: Tile(*map(size, keys)) for kernel, keys in _KEYS.items()})


def check_tiles(c: Config, backend: str, problem: Problem) -> None:
    """Logs what becomes of any sizes that were given. Raises UserError if they cannot run."""
    if not (given := loader.changed_names(c, TpuTiles)):
        return
    if backend != "tpu":
        if not rules.idle_keys(c):  # Otherwise the log has named them already.
            log.info("Unused, as %s: %s", rules.ONLY_FOR_TPUS, ", ".join(given))
        return
    if message := rules.misaligned(c):
        raise UserError(message)
    target = current_target()
    used: dict[str, int] = {}
    for kernel, tile in tpu_tiles.choose(wanted_tiles(c), problem, target)._asdict().items():
        if cause := tpu_tiles.obstacle(kernel, tile, problem, target):
            keys = " and ".join(f"{key}={getattr(c, key)}" for key in _KEYS[kernel][:2])
            raise UserError(
                f"{keys}: a tile of {tile.queries} x {tile.keys} {cause}, or 0 for the size that "
                "is tuned for the chip"
            )
        used |= zip(_KEYS[kernel], tile, strict=False)
    log.info("attention's tiles: %s", " ".join(f"{key}={size}" for key, size in used.items()))
    if lowered := [key for key in given if used[key] < getattr(c, key)]:
        log.info(
            "Lowered, to fit rows of %d tokens, their tiles and the chip's VMEM: %s",
            problem.keys,
            ", ".join(f"{key} from {getattr(c, key)} to {used[key]}" for key in lowered),
        )
