import hypothesis
import pytest
from hypothesis import strategies as st

from maxtext.runtime import hardware
from maxtext.training.losses import tile_size
from maxtext_kernels.target import Target

H100, V6E = Target("gpu", "NVIDIA H100 80GB HBM3"), Target("tpu", "TPU v6 lite")
CPU, UNKNOWN = Target("cpu", "cpu"), Target("gpu", "NVIDIA Z1")
QWEN = 151_936


def tiling(target, tokens, logits):
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(tile_size, "current_target", lambda: target)
        return tile_size.tiling(tokens, logits)


@pytest.mark.parametrize(
    ("target", "logits", "size"),
    [
        (H100, QWEN, 2048),
        (Target("gpu", "NVIDIA A100-SXM4-80GB"), QWEN, 1024),
        (V6E, 32_000, 4096),
        (V6E, QWEN, 2048),  # More would not fit its share of the memory.
        (UNKNOWN, QWEN, 384),
        (CPU, QWEN, 432),
    ],
)
def test_tiles_are_sized_for_the_chip(target, logits, size):
    assert tiling(target, 16_384, logits)[1] == size


@hypothesis.given(
    st.sampled_from([H100, V6E, CPU, UNKNOWN]), st.integers(1, 2**20), st.integers(1, 2**25)
)
def test_tiles_cover_the_tokens_and_fit_the_memory(target, tokens, logits):
    count, size = tiling(target, tokens, logits)
    assert (count - 1) * size < tokens <= count * size
    chip = hardware.chip(target.kind)
    assert 4 * size * logits <= (chip.memory / 16 if chip else 2**28)
