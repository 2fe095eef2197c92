"""Training with weight_dtype=bfloat16."""

import shutil

import numpy as np
import pytest

from tests import helpers

pytestmark = pytest.mark.slow

# Rounding to the nearest value would drop most updates at so small a rate.
SLOW_RATE = "learning_rate=1e-4", "steps=40", "checkpoint_period=20"
NARROW = *SLOW_RATE, "weight_dtype=bfloat16"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return helpers.Run(tmp_path_factory.mktemp("unbroken")).train(*NARROW)


def test_a_resumed_run_is_the_unbroken_one_bit_for_bit(unbroken, tmp_path):
    run = helpers.Run(tmp_path)
    shutil.copytree(unbroken.items(20).parent, run.items(20).parent)
    assert run.train(*NARROW).values() == unbroken.values()[21:]


def test_it_follows_the_float32_run(unbroken, tmp_path):
    wide = helpers.Run(tmp_path).train(*SLOW_RATE)
    fall, expected = (run.values()[0] - run.values()[-1] for run in (unbroken, wide))
    assert expected > 0.1
    assert fall == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize(
    "change", ["ici_tensor_parallelism=2", "optimizer_memory_host_offload=True"]
)
def test_it_is_the_same_run_however_it_is_computed(change, unbroken, tmp_path):
    run = helpers.Run(tmp_path).train(*NARROW, change)
    np.testing.assert_allclose(run.values(), unbroken.values(), rtol=2e-5)
