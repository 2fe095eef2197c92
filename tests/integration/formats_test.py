"""What earlier releases stored. Never make these fixtures again: add new ones beside them."""

import shutil
from pathlib import Path

import numpy as np

from tests import helpers

FIXTURES = Path(__file__).parents[1] / "fixtures"


def test_a_version_1_checkpoint_resumes_to_the_losses_of_its_own_release(tmp_path):
    run = helpers.Run(tmp_path, "v1")
    shutil.copytree(FIXTURES / "checkpoint_v1", run.folder / "checkpoints")
    run.train(
        *("base_emb_dim=8", "base_mlp_dim=8", "base_num_decoder_layers=1", "head_dim=4"),
        *("base_num_query_heads=2", "base_num_kv_heads=1", "max_target_length=16"),
        "sharding_tolerance=1",
    )
    np.testing.assert_allclose(run.values(), [5.854107856750488, 5.807183265686035], rtol=2e-6)
