"""What a user is told about the sa_block_* keys. tests/platforms has their kernels."""

import pytest

from maxtext.configs import rules
from maxtext.configs.rules.tiles import ONLY_FOR_TPUS
from maxtext.errors import UserError
from maxtext.jobs.builders import tiles
from maxtext_kernels.limits import Problem
from tests import helpers

ON_A_TPU = "attention=tpu", "head_dim=128"


@pytest.mark.parametrize("keys", ["", "attention=xla", "hardware=cpu"])
def test_with_another_kernel_any_size_is_named_once_as_unused(keys):
    sizes = "sa_block_q=7", "sa_block_kv_dq=1000000"
    log = helpers.maxtext("plan", *helpers.TINY, *sizes, *keys.split()).succeeded().log
    assert log.count("Unused") == 1
    assert f"Unused, as {ONLY_FOR_TPUS}: sa_block_q, sa_block_kv_dq\n" in log


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("sa_block_kv=200 max_target_length=256", "sa_block_kv=200: the tiles of the TPU's"),
        (
            "sa_block_q_dkv=16384 max_target_length=16384",
            "sa_block_q_dkv=16384 and sa_block_kv_dkv=0: a tile of 16384 x 512 needs about",
        ),
        (
            "sa_block_q_dq=128 sa_block_kv_dq=128 max_target_length=65536",
            "sa_block_kv_dq=128: a tile of 128 x 128 makes 262,144 tiles",
        ),
    ],
)
def test_a_size_that_cannot_run_is_refused_before_compiling(keys, message):
    result = helpers.maxtext("plan", *helpers.TINY, *ON_A_TPU, *keys.split())
    assert message in result.refusal()
    assert "Compiling" not in result.log


def test_a_misaligned_size_is_refused_as_soon_as_the_kernel_is_known():
    keys = "sa_block_kv=200", "max_target_length=256", "run_name=a"
    (message,) = rules.obstacles(helpers.config(*keys, "compile_topology=v6e-8"), rules.Stage.STEP)
    assert message.startswith("sa_block_kv=200: ")
    config = helpers.config(*keys)
    assert not rules.obstacles(config)
    with pytest.raises(UserError, match="multiples of 128"):
        tiles.check_tiles(config, "tpu", Problem(1, 256, 256, 128, "bfloat16", False))


@pytest.mark.parametrize(
    ("keys", "lowered"),
    [
        ("max_target_length=200 sa_block_q=1000", "sa_block_q from 1000 to 256"),
        (
            "max_target_length=4096 sa_block_q=2048 sa_block_kv=2048 sa_block_kv_compute=2048",
            "sa_block_kv_compute from 2048 to 512",
        ),
    ],
)
def test_the_log_says_what_was_lowered(keys, lowered):
    log = helpers.maxtext("plan", *helpers.TINY, *ON_A_TPU, *keys.split()).succeeded().log
    assert f"the chip's VMEM: {lowered}\n" in log
    assert "attention's tiles: sa_block_q=" in log and "Unused" not in log
