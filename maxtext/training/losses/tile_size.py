"""Chooses how many tokens a tile of logits holds, for the kind of device."""

from maxtext.runtime import hardware
from maxtext_kernels.target import current_target

# What one device may always hold at a time, of all models together: 256 MB in float32.
TILE_LOGITS = 2**26
_MEMORY_SHARE = 1 / 16  # What they may take of a known chip.
_ALIGNMENT = 128  # Of an accelerator's matmuls.
# Where tiles are skipped, a CPU gains more from small ones than it loses by reading the head again.
_SKIPPABLE_ON_A_CPU = 128


def tiling(tokens: int, logits_per_token: int, skips: bool = False) -> tuple[int, int]:
    """Returns the number of equal tiles that cover a device's tokens, and the tokens in each.

    With `skips`, only as many of them are computed as some of the tokens fill.
    """
    target = current_target()
    most = max(1, TILE_LOGITS // logits_per_token)
    if skips and target.platform == "cpu":
        most = min(most, _SKIPPABLE_ON_A_CPU)
    if chip := hardware.chip(target.kind):
        most = max(most, _tokens_for(chip, logits_per_token))
    alignment = _ALIGNMENT if target.platform != "cpu" and most >= _ALIGNMENT else 1
    count = -(-tokens // (most - most % alignment))
    return count, -(-tokens // (count * alignment)) * alignment


def _tokens_for(chip: hardware.Chip, logits_per_token: int) -> int:
    """Returns the least power of two that keeps the chip's matmuls busy, if its memory allows.

    Each tile reads and writes the head's whole float32 gradient. That is 8 bytes for every 2 FLOPs
    that a token adds to it, so a short tile waits for memory.
    """
    needed = 4 * chip.peak_tflops * 1e12 / chip.bandwidth
    fitting = chip.memory * _MEMORY_SHARE / (4 * logits_per_token)
    tokens = 1
    while tokens < needed and 2 * tokens <= fitting:
        tokens *= 2
    return tokens
